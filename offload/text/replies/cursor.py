"""Reading text that is still arriving.

A reader is a generator that yields whenever it cannot go on without more text. It decides nothing on a part
of a marker, so it does the same however the text is split, and it never goes back, so its time is linear.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """What looked like a call is none."""


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._taken: list[str] = []

    def extend(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def holding(self) -> bool:
        return self._at < len(self._text) or bool(self._taken)

    @property
    def taken(self) -> str:
        """All that was read since `settle`, apart from what was streamed."""
        return "".join(self._taken)

    def settle(self) -> str:
        """Returns `taken`, and forgets it."""
        taken, self._taken = self.taken, []
        return taken

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def accept(self, *options: str) -> Reading[str | None]:
        """Takes the one of `options` that comes next, if any does."""
        while True:
            for option in options:
                if self._text.startswith(option, self._at):
                    return self._take(self._at + len(option))
            if not self._may_become(options, self._at):
                return None
            yield

    def expect(self, *options: str) -> Reading[str]:
        """As `accept`, after any whitespace, and one must come."""
        yield from self.space()
        if found := (yield from self.accept(*options)):
            return found
        raise Malformed

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes the longest run of a pattern such as `[a-z]*`."""
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            assert match
            pieces.append(self._take(match.end()))
            if self._at < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def stream(self, markers: tuple[str, ...], write: Callable[[str], None]) -> Reading[str | None]:
        """Passes on all before the first of `markers`, and takes that marker. None if the text ends first."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        longest = max(map(len, markers), default=0)
        while not (match := pattern.search(self._text, self._at)):
            size = len(self._text)
            starts = range(max(self._at, size - longest), size)
            safe = next((start for start in starts if self._may_become(markers, start)), size)
            write(self._text[self._at : safe])
            self._at = safe
            if self.ended:
                return None
            yield
        write(self._text[self._at : match.start()])
        self._at = match.start()
        return self._take(match.end())

    def until(self, marker: str) -> Reading[str]:
        """Takes and returns all before `marker`, which must come, and is taken too."""
        first = len(self._taken)
        if not (yield from self.stream((marker,), self._taken.append)):
            raise Malformed
        return "".join(self._taken[first:-1])

    def character(self) -> Reading[str]:
        if (yield from self.at_end()):
            raise Malformed
        return self._take(self._at + 1)

    def _take(self, end: int) -> str:
        piece, self._at = self._text[self._at : end], end
        if piece:
            self._taken.append(piece)
        return piece

    def _may_become(self, markers: tuple[str, ...], start: int) -> bool:
        """Whether more text could make one of `markers` out of what follows `start`."""
        return not self.ended and any(m.startswith(self._text[start : start + len(m)]) for m in markers)
