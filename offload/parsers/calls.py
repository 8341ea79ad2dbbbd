"""A syntax for calls is a row of pieces. One description both reads calls and gives their grammar."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from offload.errors import UsageError
from offload.outputs import ToolCall
from offload.parsers import grammar
from offload.parsers.grammar import Lark, Schema, moved, one_of, words
from offload.parsers.parser import Malformed, Output, Reading, TextCursor
from offload.parsers.values import parse_json, read_key, read_value

NAME = re.compile(r"[\w./:-]*")


class Tool(NamedTuple):
    name: str
    parameters: Schema


@dataclass
class Call:
    """As far as it has been read."""

    tools: Mapping[str, Schema]
    name: str = ""
    arguments: Any = field(default_factory=dict)

    def emit(self, cursor: TextCursor, output: Output) -> None:
        if not self.name or not isinstance(self.arguments, dict):
            raise Malformed
        output.parts.append(ToolCall(self.name, json.dumps(self.arguments, ensure_ascii=False)))
        output.content.frame()
        cursor.settle()


class Piece(Protocol):
    @property
    def syntax(self) -> str:
        """Text with all its markers in it."""

    def read(self, cursor: TextCursor, call: Call) -> Reading[None]: ...

    def rule(self, lark: Lark, tool: Tool) -> str: ...


def read_literal(cursor: TextCursor, literal: str) -> Reading[None]:
    """Whitespace is optional before each of its words, whatever it has itself."""
    for word in words(literal):
        if not word.isspace():
            yield from cursor.expect(word)


def read_run(cursor: TextCursor, characters: re.Pattern[str]) -> Reading[str]:
    yield from cursor.space()
    if run := (yield from cursor.span(characters)):
        return run
    raise Malformed


@dataclass(frozen=True)
class Name:
    characters: re.Pattern[str] = NAME
    syntax = ""

    def read(self, cursor: TextCursor, call: Call) -> Reading[None]:
        call.name = yield from read_run(cursor, self.characters)

    def rule(self, lark: Lark, tool: Tool) -> str:
        if not self.characters.fullmatch(tool.name):
            raise UsageError(
                f"This model cannot call a tool named {tool.name!r:.80}. Use letters, digits, _ and -."
            )
        return lark.string(tool.name)


@dataclass(frozen=True)
class CallId:
    """Optional, and dropped."""

    syntax: str
    forced: str = '""'  # in Lark

    def read(self, cursor: TextCursor, call: Call) -> Reading[None]:
        if (yield from cursor.accept(self.syntax)):
            yield from read_run(cursor, NAME)

    def rule(self, lark: Lark, tool: Tool) -> str:
        return self.forced


@dataclass(frozen=True)
class Envelope:
    """A JSON object of the name and the arguments. It is given up at the first key that a call has not."""

    key: str = "arguments"
    known_only: bool = False  # where no marker says that this is a call
    syntax = ""

    def read(self, cursor: TextCursor, call: Call) -> Reading[None]:
        separator = yield from cursor.expect("{")
        while separator != "}":
            key = yield from read_key(cursor)
            if key not in ("name", "arguments", "parameters", "type", "id"):
                raise Malformed
            value = yield from read_value(cursor)
            if key in ("arguments", "parameters"):
                call.arguments = parse_json(value) if isinstance(value, str) else value
            elif key == "name":
                if not isinstance(value, str) or (self.known_only and value not in call.tools):
                    raise Malformed
                call.name = value
            separator = yield from cursor.expect(",", "}")

    def rule(self, lark: Lark, tool: Tool) -> str:
        arguments = moved(grammar.closed(tool.parameters), f"/properties/{self.key}")
        properties = {"name": {"const": tool.name}, self.key: arguments}
        return lark.json(grammar.closed({"properties": properties, "required": list(properties)}))


@dataclass(frozen=True)
class Syntax:
    """With no `closer`, each call has its own `opener`. With one, the two enclose all the calls."""

    opener: str  # its first word tells that calls begin. With none, a call can only begin the content
    pieces: tuple[str | Piece, ...]
    separator: str | None = ""  # None if a reply has one call at most
    closer: str = ""

    @property
    def marker(self) -> str:
        return words(self.opener)[0] if self.opener else ""

    @property
    def literals(self) -> Iterable[str]:
        return self.opener, self.closer, *(p if isinstance(p, str) else p.syntax for p in self.pieces)

    def read(self, cursor: TextCursor, output: Output, tools: Mapping[str, Schema]) -> Reading[None]:
        """From after the marker."""
        yield from read_literal(cursor, self.opener.removeprefix(self.marker))
        while True:
            call = Call(tools)
            for piece in self.pieces:
                yield from read_literal(cursor, piece) if isinstance(piece, str) else piece.read(cursor, call)
            call.emit(cursor, output)
            if not self.closer:
                return
            yield from cursor.space()
            if (yield from cursor.accept(self.closer)):
                cursor.settle()
                return
            yield from read_literal(cursor, self.separator or "")

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = lark.rule(one_of(self._call(lark, tool) for tool in tools))
        opener = lark.literal(self.opener)
        more = ""
        if parallel and self.separator is not None:
            more = f"({lark.literal(self.separator)} {'' if self.closer else opener} {call})*"
        return f"{opener} {call} {more} {lark.literal(self.closer)}"

    def _call(self, lark: Lark, tool: Tool) -> str:
        return " ".join(lark.literal(p) if isinstance(p, str) else p.rule(lark, tool) for p in self.pieces)
