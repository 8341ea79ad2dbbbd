"""From a request's body to the arguments of `Runtime.sequences`. Unknown fields are ignored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from offload.engine.conventions import Prompt
from offload.engine.options import Extras, Options
from offload.errors import UsageError
from offload.inputs import Rule, count_up_to, is_integer
from offload.protocol.fields import FLAG, OBJECT, STRING, Body, checked_body, optional, required, up_to
from offload.protocol.forms import schema_of, tools_and_constraint
from offload.protocol.sampling import sampling_options
from offload.text.replies import Constraint

MAX_N = 16
MAX_CHOICES = 128  # `n` times the number of prompts
MAX_TOP_LOGPROBS = 20

_MESSAGES = Rule(
    "a list of one or more messages",
    lambda value: isinstance(value, list) and bool(value) and all(map(OBJECT.allows, value)),
)
_PROMPT = Rule(
    "a string, a list of token ids, or a list of either",
    lambda value: _is_prompt(value) or (isinstance(value, list) and all(map(_is_prompt, value))),
)
_LOGPROBS = Rule(
    up_to(MAX_TOP_LOGPROBS).wanted, lambda value: FLAG.allows(value) or up_to(MAX_TOP_LOGPROBS).allows(value)
)


@dataclass(frozen=True)
class Request:
    """Its choices are `count` replies to the first prompt, then as many to the next."""

    is_chat: bool
    prompts: Sequence[Prompt]
    options: Options
    extras: Extras
    count: int
    stream: bool
    include_usage: bool  # in a chunk of its own
    return_progress: bool
    echo: bool = False
    prompt_only: bool = False  # `max_tokens` was 0, so the one token that is generated is not reported
    parallel_calls: bool = True


def chat_request(body: Any, end_ids: Iterable[int]) -> Request:
    body = checked_body(body)
    messages = required(body, "messages", _MESSAGES)
    parallel_calls = optional(body, "parallel_tool_calls", FLAG, True)
    tools, constraint = tools_and_constraint(body, parallel_calls=parallel_calls)
    options = sampling_options(body, end_ids)
    options |= Options(tools=tools, chat_template_kwargs=_template_variables(body))

    num_top = optional(body, "top_logprobs", up_to(MAX_TOP_LOGPROBS))
    if logprobs := optional(body, "logprobs", _LOGPROBS):  # some clients give the number here
        num_top = num_top or (0 if logprobs is True else logprobs)
    elif num_top:
        raise UsageError("top_logprobs needs logprobs. Set that to true.")
    shared = _shared(body)
    extras = Extras(num_top if logprobs else None, constraint=constraint, background=not shared["stream"])
    return Request(True, [messages], options, extras, **shared, parallel_calls=parallel_calls)


def completion_request(body: Any, end_ids: Iterable[int]) -> Request:
    body = checked_body(body)
    prompt, shared = required(body, "prompt", _PROMPT), _shared(body)
    prompts = [prompt] if _is_prompt(prompt) else prompt
    if len(prompts) * shared["count"] > MAX_CHOICES:
        raise UsageError(
            f"The request asks for {len(prompts) * shared['count']} choices (prompts times n), "
            f"but the limit is {MAX_CHOICES}. Split it."
        )
    if optional(body, "suffix", STRING):
        raise UsageError(
            "suffix is not supported. Write the model's fill-in-the-middle tokens into the prompt."
        )
    prompt_only = is_integer(body.get("max_tokens")) and body["max_tokens"] == 0
    options = sampling_options({**body, "max_tokens": 1} if prompt_only else body, end_ids)

    echo, schema = optional(body, "echo", FLAG, False), schema_of(body)
    logprobs = optional(body, "logprobs", _LOGPROBS, False)
    extras = Extras(
        num_top_logprobs=None if logprobs is False else int(logprobs),
        score_prompt=echo and logprobs is not False,
        constraint=None if schema is None else Constraint(schema),
        background=not shared["stream"],
        verbatim=echo,
    )
    return Request(False, prompts, options, extras, **shared, echo=echo, prompt_only=prompt_only)


def _template_variables(body: Body) -> dict[str, Any]:
    variables = {
        name: required(body, name, rule)
        for name, rule in (("reasoning_effort", STRING), ("enable_thinking", FLAG))
        if body.get(name) is not None
    }
    if variables.get("reasoning_effort") == "none":  # most templates know only the switch
        variables.setdefault("enable_thinking", False)
    return {**variables, **optional(body, "chat_template_kwargs", OBJECT, {})}


def _shared(body: Body) -> dict[str, Any]:
    return {
        "count": optional(body, "n", count_up_to(MAX_N), 1),
        "stream": optional(body, "stream", FLAG, False),
        "include_usage": optional(optional(body, "stream_options", OBJECT, {}), "include_usage", FLAG, False),
        "return_progress": optional(body, "return_progress", FLAG, False),
    }


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(each) is int for each in value))
