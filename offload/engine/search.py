"""Looking for many strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple


class Search(NamedTuple):
    """How far it has come. Offsets count characters from the start of the text."""

    strings: tuple[str, ...]  # sorted
    start: int = 0  # of the tail
    tail: str = ""  # the longest end of the text that may begin one of the strings
    found: int | None = None  # the start of the earliest string that the last piece completed

    @classmethod
    def of(cls, strings: Iterable[str]) -> "Search":
        return cls(tuple(sorted(set(strings))))

    def after(self, piece: str) -> "Search":
        text, num_old = self.tail + piece, len(self.tail)
        starts = [text.find(each, max(num_old - len(each) + 1, 0)) for each in self.strings if each in text]
        found = min((self.start + start for start in starts if start >= 0), default=None)
        num_safe = next((n for n in range(len(text)) if self._may_begin(text[n:])), len(text))
        return Search(self.strings, self.start + num_safe, text[num_safe:], found)

    def _may_begin(self, text: str) -> bool:
        index = bisect_left(self.strings, text)
        return index < len(self.strings) and self.strings[index].startswith(text)


def fold(text: str) -> str:
    """Without case, and with every character at its offset."""
    if len(folded := text.casefold()) == len(text):
        return folded
    return "".join(each.casefold() if len(each.casefold()) == 1 else each.lower()[0] for each in text)
