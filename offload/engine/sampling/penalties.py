"""Logit processors: logit bias, and the repetition, presence, frequency and DRY penalties."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offload.sampling_params import DEFAULTS, MAX_DRY_REPEAT

Ids = NDArray[np.int32]
_Logits = NDArray[np.float32]
_Processor = Callable[[_Logits, Ids], None]  # changes the logits in place, given the prompt and the reply

BAN_BIAS = -100  # A bias of this or less bans the token, which the sampler sees to.
_MAX_MAGNITUDE = 1e30  # Logits and penalties are clipped to this, so that no sum or multiple overflows.


class Penalties:
    """The logit processors that a request's parameters turn on, in the order in which they apply."""

    def __init__(
        self, params: Mapping[str, Any], prompt_ids: Ids, vocab_size: int, spelling: Callable[[int], bytes]
    ) -> None:
        params = {**DEFAULTS, **params}
        self._prompt_ids = prompt_ids
        self._vocab_size = vocab_size  # with padding, since a prompt may hold ids that have no logit
        self._processors: list[_Processor] = []
        bias = {token_id: amount for token_id, amount in params["logit_bias"].items() if amount > BAN_BIAS}
        if bias:
            amounts = np.fromiter(bias.values(), np.float32)
            self._processors.append(partial(_add_bias, np.fromiter(bias, np.int32), amounts))
        if (factor := float(params["repetition_penalty"])) != 1:
            last_n = int(params["repetition_range"])
            self._processors.append(partial(_penalize_repetition, factor, last_n))
        presence = float(params["presence_penalty"])
        frequency = float(params["frequency_penalty"])
        if presence or frequency:
            self._processors.append(partial(_penalize_occurrence, presence, frequency, len(prompt_ids)))
        if multiplier := params["dry_multiplier"]:
            dry = _DryPenalty(
                multiplier=float(multiplier),
                base=float(params["dry_base"]),
                allowed_length=int(params["dry_allowed_length"]),
                last_n=int(params["dry_range"]),
                breakers=_Breakers(params["dry_sequence_breakers"], spelling),
            )
            self._processors.append(dry)

    def __bool__(self) -> bool:
        return bool(self._processors)

    def __call__(self, logits: _Logits, reply_ids: Sequence[int]) -> _Logits:
        """Return the penalized logits, which are finite. `logits` is left unchanged."""
        if not self._processors:
            return logits
        history = np.concatenate([self._prompt_ids, np.fromiter(reply_ids, np.int32)], dtype=np.int32)
        padded = np.zeros(self._vocab_size, np.float32)
        np.clip(logits, -_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=padded[: len(logits)])
        for processor in self._processors:
            processor(padded, history)
        return padded[: len(logits)]


def _add_bias(ids: Ids, amounts: _Logits, logits: _Logits, history: Ids) -> None:
    logits[ids] += amounts


def _penalize_repetition(factor: float, last_n: int, logits: _Logits, history: Ids) -> None:
    """Penalize every token among the `last_n` of the history, or in all of it if that is 0."""
    seen = np.zeros(len(logits), np.bool_)
    seen[history[-last_n:]] = True
    ids = np.flatnonzero(seen)
    values = logits[ids]
    logits[ids] = np.where(values < 0, values * factor, values / factor)


def _penalize_occurrence(
    presence: float, frequency: float, num_prompt_tokens: int, logits: _Logits, history: Ids
) -> None:
    """Apply OpenAI's presence and frequency penalties, which count the reply and not the prompt."""
    ids, counts = np.unique(history[num_prompt_tokens:], return_counts=True)
    logits[ids] -= presence + frequency * counts


class _Breakers:
    """DRY's sequence breakers: strings that no repeat reaches across. Tokens are spelled on demand."""

    def __init__(self, strings: Iterable[str], spelling: Callable[[int], bytes]) -> None:
        self._strings = encoded = [string.encode(errors="replace") for string in strings]
        self._spelling = spelling
        self.occur_in = lru_cache(4096)(lambda token_id: any(map(spelling(token_id).__contains__, encoded)))

    def num_after_last(self, token_ids: Sequence[int]) -> int:
        """Return how many of the tokens begin after the end of the last breaker."""
        pieces = list(map(self._spelling, token_ids))
        text = b"".join(pieces)
        end = max((text.rfind(string) + len(string) for string in self._strings if string in text), default=0)
        token_starts = list(itertools.accumulate(map(len, pieces), initial=0))
        return len(pieces) - bisect_left(token_starts, end)


@dataclass(frozen=True)
class _DryPenalty:
    """Penalizes each token that would extend a repeat, exponentially in the repeat's length."""

    multiplier: float
    base: float
    allowed_length: int
    last_n: int  # tokens to search, or 0 for all
    breakers: _Breakers

    def __call__(self, logits: _Logits, history: Ids) -> None:
        history = history[-self.last_n :]
        max_length = self.breakers.num_after_last(history[-MAX_DRY_REPEAT:].tolist())
        if max_length < self.allowed_length:
            return
        longest = np.zeros(len(logits), np.uint8)
        np.maximum.at(longest, history, _repeat_lengths(history, max_length))
        extending = np.flatnonzero(longest >= self.allowed_length).tolist()
        ids = list(itertools.filterfalse(self.breakers.occur_in, extending))
        excess = longest[ids].astype(np.float64) - self.allowed_length
        logits[ids] -= np.minimum(self.multiplier * self.base**excess, _MAX_MAGNITUDE)


def _repeat_lengths(history: Ids, max_length: int) -> NDArray[np.uint8]:
    """Return, for each position, how many of the tokens just before it match the end of the history."""
    lengths = np.zeros(len(history), np.uint8)
    matching = np.ones(len(history), np.bool_)
    for back in range(1, max_length + 1):
        matching[back - 1] = False
        matching[back:] &= history[:-back] == history[-back]
        if not matching.any():
            break
        lengths += matching.view(np.uint8)
    return lengths
