"""What `--think`, `--think-budget` and `--schema` ask of every reply whose request does not say."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, cast

from offload import system
from offload.checkpoint.parsing import parse_json
from offload.config import EngineConfig
from offload.engine.input_processor import InputProcessor
from offload.errors import UsageError
from offload.inputs import one_of, read_text
from offload.parsers.dialect import Constraint
from offload.parsers.forms import FreeText
from offload.parsers.grammar import Schema
from offload.sampling_params import (
    RULES,
    THINK_WORDS,
    InternalParams,
    SamplingParams,
    Think,
)
from offload.sizes import MIB

if TYPE_CHECKING:  # A command that reads no request bodies does not import pydantic.
    from offload.entrypoints.protocols.requests import ParsedRequest

_MAX_SCHEMA_NBYTES = MIB
_QUESTION = [{"role": "user", "content": "Hi"}]
_AMPLE_CONTEXT = 1 << 14  # for that question, in any template


@dataclass(frozen=True)
class ReplyDefaults:
    think: Think | None = None
    think_budget: int | None = None
    schema: Schema | None = None

    @classmethod
    def checked(cls, think: str | None, think_budget: int | None, schema_path: str | None) -> Self:
        if think is not None:
            one_of(*THINK_WORDS).check("--think", think)
        if think_budget is not None:
            RULES["think_budget"].check("--think-budget", think_budget)
        schema = None if schema_path is None else _read_schema(schema_path)
        return cls(cast(Think | None, think), think_budget, schema)

    @property
    def params(self) -> SamplingParams:
        """The options for a chat."""
        params = SamplingParams(think=self.think, think_budget=self.think_budget)
        return cast(SamplingParams, {name: value for name, value in params.items() if value is not None})

    @property
    def turns_reasoning_on(self) -> bool:
        return self.think not in (None, False, "off")

    @property
    def extras(self) -> InternalParams:
        return InternalParams(constraint=None if self.schema is None else Constraint(self.schema))

    def with_room(self, config: EngineConfig) -> EngineConfig:
        """Add the memory that the schema needs to a config that has none for grammars."""
        return config if self.schema is None else config.with_grammars()

    def check(self, model: InputProcessor) -> None:
        """Raise `UsageError` if the model cannot follow these defaults."""
        if self.params and not model.tokenizer.has_chat_template:
            raise UsageError(
                "--think and --think-budget apply to chats, but this model has no chat template. "
                "Leave them out, or give one with --chat-template."
            )
        if self.params or self.schema is not None:
            prompt = _QUESTION if model.tokenizer.has_chat_template else "Hi"
            encoded = model.encode(prompt, _AMPLE_CONTEXT, self.params, ())
            model.new_sequence(encoded, _AMPLE_CONTEXT, self.params, self.extras)

    def apply(self, request: "ParsedRequest") -> "ParsedRequest":
        """Return the request with each default that it does not overrule."""
        from offload.engine.reasoning import states_reasoning

        params = self.params if request.is_chat else SamplingParams()
        if request.reasoning_field or states_reasoning(request.params.get("chat_template_kwargs") or {}):
            params.pop("think", None)
        if request.states_budget:
            params.pop("think_budget", None)
        extras = request.extras
        if self.schema is not None and not request.states_form:
            tools = (*(request.params.get("tools") or ()), *extras.unlisted_tools)
            names = tuple(tool["function"]["name"] for tool in tools)
            constraint = extras.constraint or Constraint(FreeText(), names)
            if isinstance(constraint.content, FreeText):  # Otherwise it has a form, or must call a tool.
                extras = replace(extras, constraint=replace(constraint, content=self.schema))
        return replace(request, params=params | request.params, extras=extras)

    def identity(self) -> dict[str, object]:
        """Return what a batch job's results depend on. The order of a schema's properties is among that."""
        schema = {} if self.schema is None else {"schema": json.dumps(self.schema)}
        return {**self.params, **schema}


def _read_schema(given: str) -> Schema:
    from offload.entrypoints.protocols.constraints import schema_in

    if given.lstrip().startswith("{"):
        raise UsageError("--schema takes the name of a file. Save the schema in one.")
    name = f"The schema {given}"
    text = read_text(system.expand_path(given), name, _MAX_SCHEMA_NBYTES)
    try:
        return schema_in(given, parse_json(text.encode()))
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"{name} is not valid JSON: {error}. Correct it.") from None
