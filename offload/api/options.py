"""The options of a call in Python. Those that the server has too are read by the server's code."""

import functools
import json
import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, cast

from offload.api.runtime import ApiRuntime
from offload.chat.messages import is_strict, normalize_tools
from offload.engine.input_processor import Prompt
from offload.engine.sequence import Sequence
from offload.errors import UsageError
from offload.inputs import Option, Validator, declared_options, is_integer
from offload.outputs import Event, Finished, Logprob, Logprobs, Reply, TokenLogprob
from offload.parsers.dialect import Constraint
from offload.runtime import Runtime
from offload.sampling_params import (
    MAX_TOP_LOGPROBS,
    RULES,
    InternalParams,
    SamplingParams,
    num_top_logprobs,
    validate_params,
)
from offload.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def _is_pydantic_class(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


_FORMAT = Validator(
    "a pydantic class or a dict", lambda value: isinstance(value, dict) or _is_pydantic_class(value)
)
_CHOICE = Validator(
    '"none", "auto", "required" or a dict',
    lambda value: isinstance(value, dict) or value in ("none", "auto", "required"),
)
_NUM_LOGPROBS = Validator(
    f"a whole number from 0 to {MAX_TOP_LOGPROBS}",
    lambda value: is_integer(value) and 0 <= value <= MAX_TOP_LOGPROBS,
)
_LOGPROBS = Validator(
    f"True, False or {_NUM_LOGPROBS.expected}",
    lambda value: isinstance(value, bool) or _NUM_LOGPROBS.allows(value),
)


class Options(SamplingParams, total=False):
    """The keywords of `LLM.generate` and its like. docs/python.md describes them."""

    response_format: Annotated[dict[str, Any] | type | None, Option(_FORMAT)]
    tool_choice: Annotated[str | dict[str, Any] | None, Option(_CHOICE)]
    logprobs: Annotated[bool | int | None, Option(_LOGPROBS)]
    top_logprobs: Annotated[int | None, Option(_NUM_LOGPROBS)]


_ALL_RULES = {name: option.validator for name, option in declared_options(Options).items()}


class CallOptions:
    """Validated options, which make a prompt's sequence and complete its reply."""

    def __init__(self, options: Options) -> None:
        if unknown := sorted(options.keys() - _ALL_RULES.keys()):
            raise UsageError(f"There is no option {unknown[0]}. There are: {', '.join(_ALL_RULES)}.")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        own = {name: given.pop(name) for name in _ALL_RULES if name in given and name not in RULES}
        for name, value in own.items():
            _ALL_RULES[name].check(name, value)
        self.params = validate_params(cast(SamplingParams, given))
        self._format = own.get("response_format")
        if self._format in ({}, {"type": "text"}):
            self._format = None
        self._tool_choice = own.get("tool_choice", "auto")
        self._num_top_logprobs = num_top_logprobs(own.get("logprobs", False), own.get("top_logprobs", 0))

    @functools.cached_property
    def needs_grammars(self) -> bool:
        if self._format is not None or self._tool_choice not in ("auto", "none"):
            return True
        tools = normalize_tools(self.params.get("tools") or ())
        return bool(tools) if self._tool_choice == "none" else any(map(is_strict, tools))

    def new_sequence(self, runtime: ApiRuntime, prompt: Prompt, *, in_bulk: bool = False) -> Sequence:
        if self.needs_grammars:
            runtime.enable_grammars()
        extras = InternalParams(
            self._num_top_logprobs, constraint=self._constraint, background=in_bulk, verbatim=in_bulk
        )
        return runtime.new_sequences(prompt, self.params, extras)[0]

    def completed(self, reply: Reply, logprobs: Iterable[Logprob], tokenizer: Tokenizer) -> Reply:
        if self._num_top_logprobs is not None:
            reply = replace(reply, logprobs=tuple(_spelled(tokenizer, *logprob) for logprob in logprobs))
        return replace(reply, parsed=self._parsed(reply))

    @functools.cached_property
    def _constraint(self) -> Constraint | None:
        if not self.needs_grammars:
            return None
        # These import pydantic, which a program that asks for no form is spared.
        from offload.entrypoints.protocols.bodies import ChatBody
        from offload.entrypoints.protocols.constraints import tools_and_constraint

        body = {
            "messages": [{}],  # The constraint does not depend on them.
            "tools": list(self.params.get("tools") or ()),
            "tool_choice": self._tool_choice,
            "response_format": _as_dict(self._format) if _is_pydantic_class(self._format) else self._format,
        }
        return tools_and_constraint(ChatBody.parse(body))[1]

    def _parsed(self, reply: Reply) -> Any:
        if self._format is None or reply.tool_calls:
            return None
        if reply.finish_reason == "length":  # What there is may be valid, as 12 is of 123.
            logger.warning("The reply was cut short, so its `parsed` is None. Allow it more tokens.")
            return None
        parse = json.loads if isinstance(self._format, dict) else self._format.model_validate_json
        try:
            return parse(reply.text)
        except ValueError as error:  # A stop string cut it, or the class has validators that no schema shows.
            logger.warning("The reply does not fit response_format, so its `parsed` is None: %s", error)
            return None


class ReplyEvents:
    """Turns one sequence's events into those that the caller sees. Logprobs wait for the reply."""

    def __init__(self, options: CallOptions, runtime: Runtime) -> None:
        self._options = options
        self._tokenizer = runtime.input_processor.tokenizer
        self._logprobs: list[Logprob] = []

    def public(self, event: Event) -> Event | None:
        if isinstance(event, Logprobs):
            self._logprobs += event.logprobs
            return None
        if isinstance(event, Finished):
            return Finished(self._options.completed(event.reply, self._logprobs, self._tokenizer))
        return event


def _as_dict(model_class: Any) -> dict[str, Any]:
    from pydantic import PydanticUserError

    try:
        schema = model_class.model_json_schema()
    except (PydanticUserError, AttributeError) as error:
        raise UsageError(f"response_format {model_class.__name__} has no JSON schema: {error}") from error
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:  # The class would drop other keys, so the model need not write any.
            each.setdefault("additionalProperties", False)
    return {"type": "json_schema", "schema": schema}


def _spelled(
    tokenizer: Tokenizer, token_id: int, logprob: float, top: Iterable[tuple[int, float]] = ()
) -> TokenLogprob:
    alternatives = tuple(_spelled(tokenizer, *pair) for pair in top)
    return TokenLogprob(token_id, tokenizer.token_to_piece(token_id), logprob, alternatives)
