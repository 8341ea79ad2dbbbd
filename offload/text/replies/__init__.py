"""How each family writes reasoning and tool calls: reading them out of a reply, and forcing their form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from offload.events import Part, Text
from offload.text.detokenizer import Detokenizer
from offload.text.tokenizer import Tokenizer

Tools = Sequence[Mapping[str, Any]]  # in OpenAI's shape


@dataclass(frozen=True)
class Constraint:
    """The form that a reply must have, after any reasoning."""

    schema: Mapping[str, Any] | None = None  # its content is JSON of this schema
    callable_tools: tuple[str, ...] = ()  # or it is calls of these. With a schema too, either
    parallel_calls: bool = True


class Parser:
    holding = False  # text that may be a marker, or part of a tool call

    def feed(self, text: str) -> list[Part]:
        return [Text(text)] if text else []

    def finish(self) -> list[Part]:
        return []


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        """That of its chat template."""
        return cls(tokenizer)

    @classmethod
    def raw(cls, tokenizer: Tokenizer) -> Self:
        """In which all is content."""
        return cls(tokenizer)

    def detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer:
        """One that spells the control tokens which the parser must see."""
        return self._tokenizer.detokenizer(prompt_ids)

    def parser(self, prompt_ids: Sequence[int], tools: Tools) -> Parser:
        return Parser()

    def meaning(self, prompt_ids: Sequence[int], reply_ids: Sequence[int], tools: Tools) -> object:
        """Equal for two replies exactly if a client would send them back as the same message."""
        detokenizer = self.detokenizer(prompt_ids)
        return ("".join(map(detokenizer.push, reply_ids)) + detokenizer.flush()).strip()

    def grammar(self, constraint: Constraint, prompt_ids: Sequence[int], tools: Tools) -> str:
        """In llguidance's Lark."""
        raise NotImplementedError
