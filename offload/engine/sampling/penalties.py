"""Changes to the logits that follow from the options and the tokens so far."""

import functools
import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offload.sampling_params import LONGEST_REPEAT

Ids = NDArray[np.int32]
Logits = NDArray[np.float32]
Penalty = Callable[[Logits, Ids], None]  # changes the logits in place, given the prompt and the reply

BAN = -100  # a bias of this or less is no penalty: it takes the token out of the running
_LARGEST = 1e30  # of logits and penalties, so that nothing made of them overflows
_BREAKERS = ("\n", ":", '"', "*")


@dataclass(frozen=True)
class Bias:
    ids: Ids
    amounts: Logits

    def __call__(self, logits: Logits, history: Ids) -> None:
        logits[self.ids] += self.amounts


@dataclass(frozen=True)
class Repetition:
    factor: float
    num_last: int  # 0 is all

    def __call__(self, logits: Logits, history: Ids) -> None:
        seen = np.zeros(len(logits), np.bool_)
        seen[history[-self.num_last :]] = True
        values = logits[ids := np.flatnonzero(seen)]
        logits[ids] = np.where(values < 0, values * self.factor, values / self.factor)


@dataclass(frozen=True)
class Occurrence:
    """OpenAI's two penalties, which count the reply alone."""

    presence: float
    frequency: float
    num_prompt_tokens: int

    def __call__(self, logits: Logits, history: Ids) -> None:
        ids, counts = np.unique(history[self.num_prompt_tokens :], return_counts=True)
        logits[ids] -= self.presence + self.frequency * counts


class Breakers:
    """Strings that a repeat does not reach across. Only tokens that come up are spelled."""

    def __init__(self, strings: Iterable[str], spelling: Callable[[int], bytes]) -> None:
        self._strings = encoded = [each.encode(errors="replace") for each in strings]
        self._spelling = spelling
        self.within = functools.lru_cache(4096)(lambda i: any(map(spelling(i).__contains__, encoded)))

    def num_after_last(self, token_ids: Sequence[int]) -> int:
        """How many of the tokens begin after the end of the last breaker."""
        pieces = list(map(self._spelling, token_ids))
        text = b"".join(pieces)
        end = max((text.rfind(each) + len(each) for each in self._strings if each in text), default=0)
        return len(pieces) - bisect_left(list(itertools.accumulate(map(len, pieces), initial=0)), end)


@dataclass(frozen=True)
class Dry:
    """Penalizes each token that would extend a repeat, exponentially in the repeat's length."""

    multiplier: float
    base: float
    allowed_length: int
    num_last: int  # 0 is all
    breakers: Breakers

    def __call__(self, logits: Logits, history: Ids) -> None:
        history = history[-self.num_last :]
        most = self.breakers.num_after_last(history[-LONGEST_REPEAT:].tolist())
        if most < self.allowed_length:
            return
        longest = np.zeros(len(logits), np.uint8)
        np.maximum.at(longest, history, _repeat_lengths(history, most))
        extending = np.flatnonzero(longest >= self.allowed_length).tolist()
        ids = list(itertools.filterfalse(self.breakers.within, extending))
        excess = longest[ids].astype(np.float64) - self.allowed_length
        logits[ids] -= np.minimum(self.multiplier * self.base**excess, _LARGEST)


def _repeat_lengths(history: Ids, most: int) -> NDArray[np.uint8]:
    """For each token, how many of those just before it are also the last ones, up to `most`."""
    lengths, matching = np.zeros(len(history), np.uint8), np.ones(len(history), np.bool_)
    for back in range(1, most + 1):
        matching[back - 1] = False
        matching[back:] &= history[:-back] == history[-back]
        if not matching.any():
            break
        lengths += matching.view(np.uint8)
    return lengths


class Penalties:
    """Those that `options` turn on, in the order in which they apply."""

    def __init__(
        self, options: Mapping[str, Any], prompt_ids: Ids, num_ids: int, spelling: Callable[[int], bytes]
    ) -> None:
        self._prompt_ids, self._num_ids = prompt_ids, num_ids
        self._penalties: list[Penalty] = []
        if bias := {i: amount for i, amount in options.get("logit_bias", {}).items() if amount > BAN}:
            self._penalties.append(Bias(np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)))
        if (factor := options.get("repetition_penalty", 1)) != 1:
            self._penalties.append(Repetition(float(factor), int(options.get("repetition_range", 0))))
        presence, frequency = options.get("presence_penalty", 0), options.get("frequency_penalty", 0)
        if presence or frequency:
            self._penalties.append(Occurrence(float(presence), float(frequency), len(prompt_ids)))
        if multiplier := options.get("dry_multiplier"):
            dry = Dry(
                float(multiplier),
                float(options.get("dry_base", 1.75)),
                int(options.get("dry_allowed_length", 2)),
                int(options.get("dry_range", 0)),
                Breakers(options.get("dry_sequence_breakers", _BREAKERS), spelling),
            )
            self._penalties.append(dry)

    def __len__(self) -> int:
        return len(self._penalties)

    def __call__(self, logits: Logits, reply_ids: Sequence[int]) -> Logits:
        """`logits` stay as they are, and what is returned is finite."""
        if not self._penalties:
            return logits
        history = np.concatenate([self._prompt_ids, np.fromiter(reply_ids, np.int32)], dtype=np.int32)
        padded = np.zeros(self._num_ids, np.float32)  # a prompt may hold ids that only pad the vocabulary
        np.clip(logits, -_LARGEST, _LARGEST, out=padded[: len(logits)])
        for penalty in self._penalties:
            penalty(padded, history)
        return padded[: len(logits)]
