"""Describes a tool call's syntax as a list of elements, which both reads calls and gives their grammar."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from offload.errors import UsageError
from offload.outputs import ToolCall
from offload.parsers import grammar
from offload.parsers.grammar import Lark, Schema, any_of, relocated, split_words
from offload.parsers.parser import Malformed, Reading, ReplyOutput, TextCursor
from offload.parsers.values import parse_json, read_key, read_value

NAME_CHARS = re.compile(r"[\w./:-]*")


class Tool(NamedTuple):
    name: str
    parameters: Schema


@dataclass
class PartialCall:
    """A tool call, as far as it has been read."""

    tools: Mapping[str, Schema]
    name: str = ""
    arguments: Any = field(default_factory=dict)

    def emit(self, cursor: TextCursor, output: ReplyOutput) -> None:
        if not self.name or not isinstance(self.arguments, dict):
            raise Malformed
        output.parts.append(ToolCall(self.name, json.dumps(self.arguments, ensure_ascii=False)))
        output.content.note_marker()
        cursor.commit()


class Element(Protocol):
    @property
    def syntax(self) -> str:
        """Return text that contains all of the element's markers."""

    def read(self, cursor: TextCursor, call: PartialCall) -> Reading[None]: ...

    def rule(self, lark: Lark, tool: Tool) -> str: ...


def read_literal(cursor: TextCursor, literal: str) -> Reading[None]:
    """Read the words of `literal`, with any whitespace or none before each."""
    for word in split_words(literal):
        if not word.isspace():
            yield from cursor.expect(word)


def read_run(cursor: TextCursor, characters: re.Pattern[str]) -> Reading[str]:
    yield from cursor.space()
    if run := (yield from cursor.span(characters)):
        return run
    raise Malformed


@dataclass(frozen=True)
class ToolName:
    characters: re.Pattern[str] = NAME_CHARS
    syntax = ""

    def read(self, cursor: TextCursor, call: PartialCall) -> Reading[None]:
        call.name = yield from read_run(cursor, self.characters)

    def rule(self, lark: Lark, tool: Tool) -> str:
        if not self.characters.fullmatch(tool.name):
            raise UsageError(
                f"This model cannot call a tool named {tool.name!r:.80}. Use letters, digits, _ and -."
            )
        return lark.string(tool.name)


@dataclass(frozen=True)
class CallId:
    """An optional id after the marker `syntax`. It is read and dropped."""

    syntax: str
    forced: str = '""'  # the Lark expression that a grammar puts here

    def read(self, cursor: TextCursor, call: PartialCall) -> Reading[None]:
        if (yield from cursor.accept(self.syntax)):
            yield from read_run(cursor, NAME_CHARS)

    def rule(self, lark: Lark, tool: Tool) -> str:
        return self.forced


@dataclass(frozen=True)
class JsonCall:
    """A JSON object with the name and the arguments. Reading fails at the first key that no call has."""

    key: str = "arguments"
    known_only: bool = False  # refuse unknown tools, where no marker says that this is a call
    syntax = ""

    def read(self, cursor: TextCursor, call: PartialCall) -> Reading[None]:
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
        arguments = relocated(grammar.closed_object(tool.parameters), f"/properties/{self.key}")
        properties = {"name": {"const": tool.name}, self.key: arguments}
        return lark.json(grammar.closed_object({"properties": properties, "required": list(properties)}))


@dataclass(frozen=True)
class CallSyntax:
    """A family's syntax for tool calls.

    `opener` and `closer` enclose all the calls. If there is no `closer`, each call has its own `opener`.
    """

    opener: str  # starts with the marker of a call. If it is empty, a call can only begin the content
    elements: tuple[str | Element, ...]
    separator: str | None = ""  # None if a reply has one call at most
    closer: str = ""

    @property
    def marker(self) -> str:
        return split_words(self.opener)[0] if self.opener else ""

    @property
    def literals(self) -> Iterable[str]:
        texts = (element if isinstance(element, str) else element.syntax for element in self.elements)
        return self.opener, self.closer, *texts

    def read(self, cursor: TextCursor, output: ReplyOutput, tools: Mapping[str, Schema]) -> Reading[None]:
        """Read the calls that follow the marker, which has already been taken."""
        yield from read_literal(cursor, self.opener.removeprefix(self.marker))
        while True:
            call = PartialCall(tools)
            for element in self.elements:
                if isinstance(element, str):
                    yield from read_literal(cursor, element)
                else:
                    yield from element.read(cursor, call)
            call.emit(cursor, output)
            if not self.closer:
                return
            yield from cursor.space()
            if (yield from cursor.accept(self.closer)):
                cursor.commit()
                return
            yield from read_literal(cursor, self.separator or "")

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = lark.rule(any_of(self._call(lark, tool) for tool in tools))
        opener = lark.literal(self.opener)
        more = ""
        if parallel and self.separator is not None:
            more = f"({lark.literal(self.separator)} {'' if self.closer else opener} {call})*"
        return f"{opener} {call} {more} {lark.literal(self.closer)}"

    def _call(self, lark: Lark, tool: Tool) -> str:
        return " ".join(lark.literal(e) if isinstance(e, str) else e.rule(lark, tool) for e in self.elements)
