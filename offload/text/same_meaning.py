"""Matching a generated reply with a chat's turn that the template wrote a little differently."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from offload.text.same_text import Point
from offload.text.tokenizer import Tokenizer

Meaning = Callable[[Sequence[int], Sequence[int]], object]  # of a reply, after a prompt

# Every family's markers look like this, whether or not they are single tokens.
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_EMPTY_BLOCK = re.compile(r"<(\w+)>\s*</\1>|\[([A-Z]+)\]\s*\[/\2\]|<\|channel>thought\s*<channel\|>")
# A turn that is longer than this holds more than the reply, and is not worth reading.
_MAX_GROWTH, _MAX_ADDED = 4, 64


class SameMeaning:
    def __init__(
        self, prompt: NDArray[np.int32], tokenizer: Tokenizer, end_ids: Collection[int], meaning: Meaning
    ) -> None:
        self._prompt, self._tokenizer, self._meaning = prompt, tokenizer, meaning
        self._turn_ends = np.append(np.flatnonzero(np.isin(prompt, list(end_ids))), len(prompt))

    def whole_reply(
        self, known: NDArray[np.int32], start: Point, reply_start: int, stops: Sequence[int]
    ) -> Point | None:
        """The end of the turn, if the client sent back what `known` has up to one of the `stops`.

        `start` is before the reply where the text that led up to it forms a token with the reply's.
        """
        end = int(self._turn_ends[np.searchsorted(self._turn_ends, start.prompt)])
        for stop in stops:
            if not 0 < end - start.prompt <= _MAX_GROWTH * (stop - start.known) + _MAX_ADDED:
                break
            reply, turn = known[start.known : stop].tolist(), self._prompt[start.prompt : end].tolist()
            before = known.data[: start.known]
            if not self._leads(reply[: max(0, reply_start - start.known)], turn):
                break
            meant = self._meaning(before, turn)
            if self._meaning(before, reply) != meant:
                continue
            reply_text, turn_text = self._spelled(reply), self._spelled(turn)
            if end == len(self._prompt) and not _end_alike(reply_text, turn_text):
                continue
            ours, theirs = _markers(reply_text), _markers(turn_text)
            # A parser forgives a block that is left open, and may skip another speaker's turn.
            if Counter(theirs) <= Counter(ours) and all(
                (stray := self._tokenizer.control_id(marker)) is not None
                and self._meaning(before, [stray, *turn]) == meant
                for marker in _after_the_last(theirs, ours)
            ):
                return Point(stop, end)
        return None

    def allows(self, known: NDArray[np.int32], start: Point, end: Point) -> bool:
        """Whether the control tokens that only `known` has between two points change nothing."""
        ours, theirs = (
            known[start.known : end.known].tolist(),
            self._prompt[start.prompt : end.prompt].tolist(),
        )
        is_control, before = self._tokenizer.control_ids.__contains__, known.data[: start.known]
        if sum(map(is_control, ours)) == sum(map(is_control, theirs)):
            return True
        return self._meaning(before, ours) == self._meaning(before, theirs)

    def _leads(self, lead: list[int], turn: list[int]) -> bool:
        """Whether the turn starts with the text of the earlier prompt's last tokens."""
        if not self._tokenizer.control_ids.isdisjoint(lead):
            return False
        text = b"".join(map(self._tokenizer.token_bytes, lead))
        return b"".join(map(self._tokenizer.token_bytes, turn[: len(text)])).startswith(text)

    def _spelled(self, token_ids: list[int]) -> str:
        return b"".join(map(self._tokenizer.spelling, token_ids)).decode(errors="replace")


def _markers(text: str) -> list[str]:
    """An empty block, which templates add or drop, is well-formed wherever it is."""
    return _MARKER.findall(_EMPTY_BLOCK.sub("", text))


def _after_the_last(theirs: list[str], ours: list[str]) -> set[str]:
    """Our markers that follow the one which ends theirs."""
    return set(ours[len(ours) - ours[::-1].index(theirs[-1]) :] if theirs else ours)


def _end_alike(first: str, second: str) -> bool:
    """A message that is being continued must end just as the client's does, and in a whole character."""
    ending, other = (text[max(0, len(text.rstrip()) - 1) :] for text in (first, second))
    return ending == other and not ending.endswith("\ufffd")
