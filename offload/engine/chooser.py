"""A reply's next token."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from offload.engine.gate import Gate
from offload.engine.grammar import Grammar
from offload.engine.penalties import BAN, Penalties
from offload.engine.sampling import Sampler, Sampling
from offload.errors import UsageError

_MAX_DRAWS = 8  # of tokens that complete a banned string, before the likeliest are checked all at once
_NUM_LIKELIEST = 2048


@dataclass(frozen=True)
class Chooser:
    sampler: Sampler
    num_prompt_tokens: int
    penalties: Penalties
    banned_ids: Collection[int] = ()
    grammar: Grammar | None = None

    def __call__(self, logits: NDArray[np.float32], gate: Gate) -> int:
        """It depends only on the settings, the gate and the logits, which stay as they are."""
        logits = self.penalties(logits, gate.token_ids)
        if self.grammar:
            logits = np.where(self.grammar.allowed(gate.token_ids)[: len(logits)], logits, -np.inf)
        for _ in range(_MAX_DRAWS):
            if not gate.forbids(token_id := self._draw(logits, gate)):
                return token_id
            logits = _without(logits, [token_id])
        return self._draw(_likeliest_permitted(logits, gate), gate)

    def foresee(
        self, ids: NDArray[np.intp], logits: NDArray[np.float32], reply_ids: Sequence[int]
    ) -> NDArray[np.float64]:
        """From a guess at some tokens' logits to scores, of which the highest would follow `reply_ids`."""
        if self.penalties:
            spread = np.zeros(ids.max() + 1, np.float32)
            spread[ids] = logits
            logits = self.penalties(spread, reply_ids)[ids]
        if self.banned_ids:
            logits = logits + BAN * np.isin(ids, list(self.banned_ids)).astype(np.float32)
        if not isinstance(self.sampler, Sampling):
            return logits.astype(np.float64)
        return self.sampler.foresee(ids, logits, self.num_prompt_tokens + len(reply_ids))

    def _draw(self, logits: NDArray[np.float32], gate: Gate) -> int:
        if logits.max() == -np.inf:
            raise UsageError(
                "No token can continue the reply without breaking its format or completing a banned "
                "string. Ban fewer strings, or loosen the format."
            )
        # Each of these gives way if it would leave nothing after those before it.
        for unwanted in (self.banned_ids, gate.premature_ids, gate.refused_ids):
            if unwanted and (rest := _without(logits, unwanted)).max() > -np.inf:
                logits = rest
        return self.sampler(logits, self.num_prompt_tokens + len(gate.token_ids))


def _without(logits: NDArray[np.float32], token_ids: Collection[int]) -> NDArray[np.float32]:
    ids, logits = np.fromiter(token_ids, np.intp), logits.copy()
    logits[ids[(ids >= 0) & (ids < len(logits))]] = -np.inf  # the others only pad the vocabulary
    return logits


def _likeliest_permitted(logits: NDArray[np.float32], gate: Gate) -> NDArray[np.float32]:
    likeliest = np.argpartition(logits, -min(_NUM_LIKELIEST, len(logits)))[-_NUM_LIKELIEST:].tolist()
    ids = [each for each in likeliest if logits[each] > -np.inf and not gate.forbids(each)]
    permitted = np.full_like(logits, -np.inf)
    permitted[ids] = logits[ids]
    return permitted
