"""A family's way of replying, joined to a tokenizer."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from offload.errors import UsageError
from offload.outputs import Reasoning, Text, ToolCall
from offload.parsers.arguments import GemmaArguments, JsonArguments, TagArguments
from offload.parsers.calls import CallId, Envelope, Name, Syntax, Tool
from offload.parsers.grammar import MARKER, Lark, Schema, Tools, parameters_by_name
from offload.parsers.harmony import Harmony
from offload.parsers.markup import Markup, Thought
from offload.parsers.parser import ReplyParser
from offload.tokenizer.detokenizer import Detokenizer
from offload.tokenizer.tokenizer import Tokenizer

# Each family's markers, and how its chat template gives it away.


# Qwen2.5's and Qwen3's. It is also what a model is asked for if its template does not describe tools.
_JSON = Syntax("<tool_call>\n", (Envelope(), "\n</tool_call>"), "\n")
_QWEN_TAGS = TagArguments("<parameter=", ">", "</parameter>\n", "</function>", padding="\n")
_QWEN_XML = Syntax("<tool_call>\n<function=", (Name(), ">\n", _QWEN_TAGS, "\n</tool_call>"), "\n")
_LLAMA = Syntax("", (Envelope("parameters", known_only=True),), separator=None)
_LLAMA_TAGGED = Syntax("<|python_tag|>", (Envelope("parameters"),), separator=None)
_MISTRAL = Syntax("[TOOL_CALLS]", (Name(), CallId("[CALL_ID]"), "[ARGS]", JsonArguments()))
_MISTRAL_LIST = Syntax("[TOOL_CALLS][", (Envelope(),), ", ", "]")
_GRANITE = Syntax("<|tool_call|>[", (Envelope(),), ", ", "]")
_GEMMA = Syntax("<|tool_call>call:", (Name(), GemmaArguments(), "<tool_call|>"))
_KIMI = Syntax(
    "<|tool_calls_section_begin|>",
    (
        *("<|tool_call_begin|>functions.", Name(re.compile(r"[\w./-]*")), CallId(":", '":" /[0-9]{1,4}/')),
        *("<|tool_call_argument_begin|>", JsonArguments(), "<|tool_call_end|>"),
    ),
    closer="<|tool_calls_section_end|>",
)
_DEEPSEEK = Syntax(
    "<｜tool▁calls▁begin｜>",
    ("<｜tool▁call▁begin｜>", Name(), "<｜tool▁sep｜>", JsonArguments(), "<｜tool▁call▁end｜>"),
    closer="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_FENCED = Syntax(
    _DEEPSEEK.opener,
    (
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        Name(),
        "\n```json\n",
        JsonArguments(),
        "\n```<｜tool▁call▁end｜>",
    ),
    "\n",
    _DEEPSEEK.closer,
)


def _glm(gap: str) -> Syntax:
    tags = TagArguments("<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}", "</tool_call>")
    return Syntax("<tool_call>", (Name(), gap, tags), gap)


# The first row is taken whose texts are all in the template.
_CALLS = {
    ("<arg_key>", "<tool_call>{function-name}<arg_key>"): (_glm(""),),
    ("<arg_key>",): (_glm("\n"),),
    ("<tool_call>", "<parameter="): (_QWEN_XML,),
    ("<|tool_call>",): (_GEMMA,),
    ("[TOOL_CALLS]", "[ARGS]"): (_MISTRAL, _MISTRAL_LIST),
    ("[TOOL_CALLS]",): (_MISTRAL_LIST, _MISTRAL),
    (_DEEPSEEK.opener, "```json"): (_DEEPSEEK_FENCED,),
    (_DEEPSEEK.opener,): (_DEEPSEEK,),
    (_KIMI.opener,): (_KIMI,),
    ("<|tool_call|>", "<|start_of_role|>"): (_GRANITE,),
    ("<|start_header_id|>", '"parameters"'): (_LLAMA, _LLAMA_TAGGED),
}
_THOUGHTS = (
    Thought("<|channel>thought", "<channel|>"),
    Thought("[THINK]", "[/THINK]"),
    Thought("<think>", "</think>"),
)


def family_of(template: str) -> Markup | Harmony:
    if "<|channel|>" in template and "<|message|>" in template:
        return Harmony()
    thought = next((each for each in _THOUGHTS if any(marker in template for marker in each)), None)
    own = next((each for texts, each in _CALLS.items() if all(text in template for text in texts)), ())
    return Markup(thought, (*own, _JSON))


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

    def parser(self, prompt_ids: Sequence[int], tools: Tools) -> ReplyParser:
        return ReplyParser(
            functools.partial(self._family.read, self._turn(prompt_ids), parameters_by_name(tools))
        )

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
