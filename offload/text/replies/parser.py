"""A reply's text to events."""

from collections.abc import Callable

from offload.events import Part, Reasoning, Text
from offload.text.replies.cursor import Cursor, Reading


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


class Parser:
    def __init__(self, read: Callable[[Cursor, Output], Reading[None]]) -> None:
        self._cursor, self._output = Cursor(), Output()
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
