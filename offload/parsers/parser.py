"""A reply's text to events."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from offload.outputs import Part, Reasoning, Text

# Reading text that is still arriving.
#
# A reader is a generator that yields whenever it cannot go on without more text. It decides nothing on a part
# of a marker, so it does the same however the text is split, and it never goes back, so its time is linear.


T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """What looked like a call is none."""


class TextCursor:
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


class Channel:
    """Content or reasoning. Whitespace between a marker and either end of it is no part of it."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self.awaits_marker = True  # so that whitespace at the end must be held
        self._emit = emit
        self._space: list[str] = []
        self._begun = False
        self._framed = False  # there was a marker since the last text

    @property
    def holding(self) -> bool:
        return bool(self._space)

    def write(self, text: str) -> None:
        body = text.rstrip() if self.awaits_marker else text
        if body.strip() or (body and (self._begun or not self._framed)):
            joined = "".join(self._space) + body
            self._emit(joined.lstrip() if self._framed and not self._begun else joined)
            self._space, self._begun, self._framed = [], True, False
        if space := text[len(body) :]:
            self._space.append(space)

    def frame(self) -> None:
        """There is a marker here."""
        self._framed = True

    def flush(self) -> None:
        if self._space and not self._framed:
            self._emit("".join(self._space))
            self._space = []


class Output:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.content = Channel(lambda text: self.parts.append(Text(text)))
        self.reasoning = Channel(lambda text: self.parts.append(Reasoning(text)))


class ReplyParser:
    def __init__(self, read: Callable[[TextCursor, Output], Reading[None]]) -> None:
        self._cursor, self._output = TextCursor(), Output()
        self._reading = read(self._cursor, self._output)

    @property
    def holding(self) -> bool:
        """Whether it has text that may be a marker, or part of a tool call."""
        return self._cursor.holding or self._output.content.holding or self._output.reasoning.holding

    def feed(self, text: str) -> list[Part]:
        self._cursor.extend(text)
        next(self._reading, None)
        return self._release()

    def finish(self) -> list[Part]:
        """The reply has ended. What was unfinished comes out as text."""
        self._cursor.ended = True
        next(self._reading, None)
        self._output.reasoning.flush()
        self._output.content.flush()
        return self._release()

    def _release(self) -> list[Part]:
        parts, self._output.parts = self._output.parts, []
        return parts
