"""The ways in which models write a tool call's arguments. Each class reads them and gives their grammar."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from offload.errors import UsageError
from offload.parsers import grammar
from offload.parsers.calls import PartialCall, Tool, read_literal, read_run
from offload.parsers.grammar import Lark, Schema, any_of
from offload.parsers.parser import Reading, TextCursor
from offload.parsers.values import BARE_KEY, GEMMA_QUOTE, TAG_KEY, coerce, read_value

_MAX_GEMMA_DEPTH = 16


class JsonArguments:
    syntax = ""

    def read(self, cursor: TextCursor, call: PartialCall) -> Reading[None]:
        call.arguments = yield from read_value(cursor)

    def rule(self, lark: Lark, tool: Tool) -> str:
        return lark.json(grammar.closed_object(tool.parameters))


@dataclass(frozen=True)
class TagArguments:
    """Each argument is `opener`, key, `middle`, value, `closer`. Strings are bare, the rest is JSON."""

    opener: str
    middle: str
    closer: str
    end: str  # after the last argument
    padding: str = ""  # on each side of a value

    @property
    def syntax(self) -> str:
        return f"{self.opener} {self.middle} {self.closer} {self.end}"

    def read(self, cursor: TextCursor, call: PartialCall) -> Reading[None]:
        closer = self.closer.strip()
        tag = yield from cursor.expect(self.opener, self.end)
        while tag == self.opener:
            key = (yield from read_run(cursor, TAG_KEY)).strip()
            yield from read_literal(cursor, self.middle)
            pieces: list[str] = []
            tag = ""
            while not tag:  # nothing is escaped, so a closer that no tag follows is part of the value
                pieces += [(yield from cursor.until(closer)), closer, (yield from cursor.space())]
                tag = (yield from cursor.accept(self.opener, self.end)) or ""
            text = "".join(pieces[:-2]).removeprefix(self.padding).removesuffix(self.padding)
            call.arguments[key] = coerce(text, grammar.member_options(call.tools.get(call.name, {}), key))

    def rule(self, lark: Lark, tool: Tool) -> str:
        variants = grammar.alternatives(tool.parameters, tool.parameters)
        if not all(_has_plain_keys(variant, TAG_KEY) for variant in variants):
            raise UsageError(
                f"The parameters of {tool.name!r:.80} cannot be forced in this model's syntax. "
                "Give them as `properties` with plain names, and `required`."
            )
        members = any_of(self._members(lark, variant, tool.parameters) for variant in variants)
        return f"{members} {lark.literal(self.end)}"

    def _members(self, lark: Lark, variant: Schema, root: Schema) -> str:
        opener, middle = lark.literal(self.opener), lark.literal(self.middle + self.padding)
        rules = []
        for key, (schema, required) in grammar.members(variant).items():
            head = f"{opener} {lark.string(key)} {middle}"
            value = any_of(self._value(lark, option, root) for option in grammar.alternatives(schema, root))
            rules.append(lark.rule(f"{head} {value}") + ("" if required else "?"))
        return lark.rule(" ".join(rules) or '""')

    def _value(self, lark: Lark, option: Schema, root: Schema) -> str:
        closer = self.padding + self.closer
        if grammar.is_free_text(option):
            return lark.text(closer, option)
        if (text := _const_text(option, self.closer.strip())) is not None:
            return f"{lark.string(text)} {lark.literal(closer)}"
        return f"{lark.json_part(option, root)} {lark.literal(closer)}"


class GemmaArguments:
    """Gemma writes `{key:<|"|>text<|"|>,other:[1,2]}`. A schema too rich for that form is forced as JSON."""

    syntax = GEMMA_QUOTE

    def read(self, cursor: TextCursor, call: PartialCall) -> Reading[None]:
        call.arguments = yield from read_value(cursor, gemma=True)

    def rule(self, lark: Lark, tool: Tool) -> str:
        return _GemmaRules(lark, tool.parameters).value(grammar.closed_object(tool.parameters), 0)


class _GemmaRules:
    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._names: dict[int, str] = {}  # by the schema's id, so that a recursive schema terminates

    def value(self, schema: Any, depth: int) -> str:
        if id(schema) not in self._names:
            name = self._names[id(schema)] = self._lark.new_name()
            options = grammar.alternatives(schema, self._root)
            self._lark.define(name, any_of(self._option(option, depth + 1) for option in options))
        return self._names[id(schema)]

    def _option(self, option: Schema, depth: int) -> str:
        lark = self._lark
        kind = option.get("type")
        quote = lark.literal(GEMMA_QUOTE)
        if grammar.is_free_text(option):
            text = f"{quote} {lark.text(GEMMA_QUOTE, option)}"
            return text if kind else f"{text} | {lark.json({})}"
        if (fixed := _const_text(option, GEMMA_QUOTE)) is not None:
            return f"{quote} {lark.string(fixed)} {quote}"
        if depth < _MAX_GEMMA_DEPTH:
            if (
                kind == "array"
                and grammar.uses_only(option, "type", "items")
                and option.get("items") is not False
            ):
                item = self.value(option.get("items"), depth)
                return f'"[" ({item} ("," {item})*)? "]"'
            if kind == "object" and "properties" in option and _has_plain_keys(option, BARE_KEY):
                return f'"{{" {self._members(grammar.members(option), depth)} "}}"'
        return lark.json_part(option, self._root)

    def _members(self, members: Mapping[str, tuple[Any, bool]], depth: int) -> str:
        """Match the members, sorted as in the template. Each tail may come first or after a comma."""
        first = later = '""'
        for key in sorted(members, key=str.lower, reverse=True):
            schema, required = members[key]
            member = f'{self._lark.string(key)} ":" {self.value(schema, depth)}'
            first = self._lark.rule(f"{member} {later}" + ("" if required else f" | {first}"))
            later = self._lark.rule(f'("," {member}){"" if required else "?"} {later}')
        return first


def _has_plain_keys(variant: Schema, characters: re.Pattern[str]) -> bool:
    are_plain = (key and key == key.strip() and characters.fullmatch(key) for key in grammar.members(variant))
    return grammar.has_only_members(variant) and all(are_plain)


def _const_text(option: Schema, closer: str) -> str | None:
    """Return the one string that a schema allows, if that can be written bare before `closer`."""
    text = option.get("const")
    is_plain = isinstance(text, str) and grammar.uses_only(option, "const", "type") and closer not in text
    return text if is_plain and grammar.allows_type(option, text) else None
