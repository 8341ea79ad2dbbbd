"""Has the chat template follow a request's `enable_thinking` and `reasoning_effort`, or refuses them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offload.chat.messages import REASONING_KEYS
from offload.engine.input_processor import InputProcessor
from offload.engine.reasoning import with_switches
from offload.entrypoints.protocols.requests import ParsedRequest
from offload.sampling_params import SamplingParams

# Qwen3.6 and Gemma 4 read the first, GLM the second, and Nemotron the third.
_KEEPS_PAST_REASONING = {
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
}


def with_reasoning(request: ParsedRequest, model: InputProcessor) -> ParsedRequest:
    """Return the request with the variables by which this model's template handles reasoning."""
    return _with_past_reasoning(_with_switches(request, model), model.tokenizer.chat_template or "")


def _with_past_reasoning(request: ParsedRequest, template: str) -> ParsedRequest:
    """Keep the reasoning that an agent sends back, or its user's next message would undo the cached steps."""
    switches = {name: value for name, value in _KEEPS_PAST_REASONING.items() if name in template}
    if not (switches and request.is_chat and request.params.get("tools")):
        return request
    messages: list[Any] = list(request.prompts[0])
    if not any(isinstance(each, Mapping) and any(map(each.get, REASONING_KEYS)) for each in messages):
        return request  # The template would show every past turn with empty reasoning.
    variables = {**switches, **(request.params.get("chat_template_kwargs") or {})}
    return replace(request, params=request.params | SamplingParams(chat_template_kwargs=variables))


def _with_switches(request: ParsedRequest, model: InputProcessor) -> ParsedRequest:
    template = model.tokenizer.chat_template
    if not request.reasoning_field or not template:
        return request
    variables = with_switches(
        request.params.get("chat_template_kwargs") or {},
        request.reasoning_field,
        template,
        model.dialect,
        is_preference=request.reasoning_is_preference,
    )
    return replace(request, params=request.params | SamplingParams(chat_template_kwargs=variables))
