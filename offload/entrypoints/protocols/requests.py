"""Translates request bodies into the engine's prompts and parameters."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from offload.engine.input_processor import Prompt
from offload.entrypoints.protocols.bodies import ChatBody, CompletionBody, GenerationBody
from offload.entrypoints.protocols.chats import without_billing_header
from offload.entrypoints.protocols.constraints import content_form, tools_and_constraint
from offload.entrypoints.protocols.samplers import BUDGET_FIELDS, filter_order, sampling_params
from offload.errors import UsageError
from offload.inputs import InvalidValueError, is_integer
from offload.parsers.dialect import Constraint
from offload.sampling_params import InternalParams, SamplingParams, num_top_logprobs

MAX_CHOICES = 128  # `n` times the number of prompts

_REASONING_FIELDS = ("enable_thinking", "think", "reasoning_effort")
_TEMPLATE_FIELDS = ("reasoning_effort", "enable_thinking", "add_generation_prompt")


@dataclass(frozen=True)
class ParsedRequest:
    """A valid request. Its choices are `count` replies to the first prompt, then as many to the next."""

    is_chat: bool
    prompts: Sequence[Prompt]
    params: SamplingParams
    extras: InternalParams
    count: int
    stream: bool
    include_usage: bool  # in a chunk of its own
    return_progress: bool
    echo: bool = False
    prompt_only: bool = False  # `max_tokens` was 0, so the one token that is generated is not reported.
    function_calls: bool = False  # It offered `functions`, so a call is reported in OpenAI's older form.
    states_form: bool = False  # It has a `response_format`, if only to ask for plain text.
    states_budget: bool = False  # It has a budget for reasoning, if only to ask for no limit.
    reasoning_field: str | None = None  # the field that turns reasoning on or off, if the request has one
    # Agents ask for reasoning whatever the model is, so one that cannot follow does the nearest that it can.
    reasoning_is_preference: ClassVar[bool] = False


def chat_request(data: object, end_ids: Iterable[int]) -> ParsedRequest:
    body = ChatBody.parse(data)
    tools, constraint = tools_and_constraint(body)
    params = sampling_params(body, body.model_extra or {}, end_ids)
    params |= SamplingParams(tools=tools, chat_template_kwargs=_template_variables(body))
    extras = InternalParams(
        num_top_logprobs(body.logprobs, body.top_logprobs),
        constraint=constraint,
        background=not body.stream,
        stream_calls=body.stream,
    )
    reasoning_field = next((name for name in _REASONING_FIELDS if getattr(body, name) is not None), None)
    return _request(
        body,
        [without_billing_header(body.messages)],
        params,
        extras,
        function_calls=bool(body.functions),
        reasoning_field=reasoning_field,
        states_budget=not BUDGET_FIELDS.isdisjoint(body.model_extra or ()),
    )


def with_unlisted_tools(request: ParsedRequest, names: Collection[str]) -> ParsedRequest:
    """Take some tools out of the prompt's list. The model can still call them."""
    tools = request.params.get("tools") or ()
    listed = [tool for tool in tools if tool["function"]["name"] not in names]
    unlisted = tuple(tool for tool in tools if tool["function"]["name"] in names)
    extras = replace(request.extras, unlisted_tools=unlisted)
    return replace(request, params=request.params | SamplingParams(tools=listed), extras=extras)


def completion_request(data: object, end_ids: Iterable[int]) -> ParsedRequest:
    body = CompletionBody.parse(data)
    num_choices = len(body.prompts) * body.n
    if num_choices > MAX_CHOICES:
        raise UsageError(
            f"The request asks for {num_choices} choices (prompts times n), "
            f"but the limit is {MAX_CHOICES}. Split it."
        )
    if body.suffix:
        raise UsageError(
            "suffix is not supported. Write the model's fill-in-the-middle tokens into the prompt."
        )
    fields = body.model_extra or {}
    prompt_only = is_integer(fields.get("max_tokens")) and fields["max_tokens"] == 0
    params = sampling_params(body, fields | {"max_tokens": 1} if prompt_only else fields, end_ids)
    form = content_form(body)
    extras = InternalParams(
        num_top_logprobs=None if body.logprobs is False else int(body.logprobs),
        prompt_logprobs=body.echo and body.logprobs is not False,
        constraint=None if form is None else Constraint(form),
        background=not body.stream,
        verbatim=body.echo,
        add_bos=body.add_bos_token and body.add_special_tokens,
    )
    return _request(body, body.prompts, params, extras, echo=body.echo, prompt_only=prompt_only)


def _request(
    body: GenerationBody, prompts: list[Any], params: SamplingParams, extras: InternalParams, **flags: Any
) -> ParsedRequest:
    order = filter_order(body.model_extra or {})
    extras = replace(extras, skip_special_tokens=body.skip_special_tokens, filter_order=order)
    return ParsedRequest(
        isinstance(body, ChatBody),
        prompts,
        params,
        extras,
        count=body.n,
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
        return_progress=body.return_progress,
        states_form="response_format" in body.model_fields_set,
        **flags,
    )


def _template_variables(body: ChatBody) -> dict[str, Any]:
    variables = {name: value for name, value in body.chat_template_kwargs.items() if value is not None}
    stated = {name: (name, getattr(body, name)) for name in _TEMPLATE_FIELDS}
    stated["think"] = "enable_thinking", body.think
    for field, (name, value) in stated.items():
        if value is not None and variables.setdefault(name, value) != value:
            raise InvalidValueError(f"{field} contradicts another field that sets {name}. Send one.", field)
    ends_with_reply = body.messages[-1].get("role") == "assistant"
    if body.continue_final_message:  # A final reply is continued unless `add_generation_prompt` is given.
        if variables.pop("add_generation_prompt", False) or not ends_with_reply:
            raise InvalidValueError(
                "continue_final_message needs a final assistant message, and no add_generation_prompt.",
                "continue_final_message",
            )
    elif body.continue_final_message is False and ends_with_reply:
        variables.setdefault("add_generation_prompt", True)
    if body.reasoning_effort == "none":  # Most templates know only `enable_thinking`.
        variables.setdefault("enable_thinking", False)
    return variables
