"""A family's way of replying, joined to a tokenizer."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from offload.errors import UsageError
from offload.events import Reasoning, Text, ToolCall
from offload.text.detokenizer import Detokenizer
from offload.text.replies.calls import Tool
from offload.text.replies.families import family_of
from offload.text.replies.harmony import Harmony
from offload.text.replies.lark import MARKER, Lark
from offload.text.replies.markup import Markup
from offload.text.replies.parser import Parser
from offload.text.replies.schemas import Schema, Tools, parameters_by_name
from offload.text.tokenizer import Tokenizer

_RAW = Markup()


@dataclass(frozen=True)
class Constraint:
    """The form that a reply must have, after any reasoning."""

    schema: Schema | None = None  # its content is JSON of this schema
    callable_tools: tuple[str, ...] = ()  # or it is calls of these. With a schema too, either
    parallel_calls: bool = True


class Dialect:
    def __init__(self, tokenizer: Tokenizer, family: Markup | Harmony) -> None:
        self._tokenizer, self._family = tokenizer, family
        ids = {marker: tokenizer.token_id(marker) for marker in MARKER.findall(" ".join(family.literals))}
        self.marker_ids = {marker: i for marker, i in ids.items() if i is not None}  # those that are tokens

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        """That of its chat template."""
        return cls(tokenizer, family_of(tokenizer.chat_template or ""))

    @classmethod
    def raw(cls, tokenizer: Tokenizer) -> Self:
        """In which all is content."""
        return cls(tokenizer, _RAW)

    def detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer:
        """One that spells the control tokens which the parser must see."""
        return self._tokenizer.detokenizer(prompt_ids, shown=frozenset(self.marker_ids))

    def parser(self, prompt_ids: Sequence[int], tools: Tools) -> Parser:
        return Parser(functools.partial(self._family.read, self._turn(prompt_ids), parameters_by_name(tools)))

    def meaning(self, prompt_ids: Sequence[int], reply_ids: Sequence[int], tools: Tools) -> object:
        """Equal for two replies exactly if a client would send them back as the same message."""
        detokenizer, parser = self.detokenizer(prompt_ids), self.parser(prompt_ids, tools)
        parts = parser.feed("".join(map(detokenizer.push, reply_ids)) + detokenizer.flush()) + parser.finish()
        calls = [part for part in parts if isinstance(part, ToolCall)]
        return (
            "".join(part.text for part in parts if isinstance(part, Reasoning)).strip(),
            "".join(part.text for part in parts if isinstance(part, Text)).strip(),
            # As text, since to Python `true` equals 1.
            tuple((call.name, json.dumps(json.loads(call.arguments), sort_keys=True)) for call in calls),
        )

    def grammar(self, constraint: Constraint, prompt_ids: Sequence[int], tools: Tools) -> str:
        """In llguidance's Lark."""
        parameters = parameters_by_name(tools) if self._family != _RAW else {}
        if unknown := [name for name in constraint.callable_tools if name not in parameters]:
            raise UsageError(f"There is no tool named {unknown[0]!r:.80}. Choose one of the chat's tools.")
        forced = [Tool(name, parameters[name]) for name in dict.fromkeys(constraint.callable_tools)]
        lark = Lark(self.marker_ids.get)
        content = None if constraint.schema is None else lark.json(constraint.schema)
        turn = self._turn(prompt_ids)
        return lark.source(self._family.rule(lark, turn, content, forced, constraint.parallel_calls))

    def _turn(self, prompt_ids: Sequence[int]) -> str:
        """What the prompt has of the reply's turn: all after the last control token that is no marker."""
        if isinstance(self._family, Markup) and not self._family.thought:
            return ""  # nothing depends on it
        inner = {i for marker, i in self.marker_ids.items() if marker != self._family.turn_marker}
        borders = self._tokenizer.control_ids - inner
        tail = list(takewhile(lambda token_id: token_id not in borders, reversed(prompt_ids)))
        return b"".join(map(self._tokenizer.spelling, reversed(tail))).decode(errors="replace")
