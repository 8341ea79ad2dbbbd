"""Translates request bodies, with every client's names and "off" values, into the engine's parameters."""

import contextlib
import functools
import json
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from offload.chat.messages import normalize_tools
from offload.engine.input_processor import Prompt
from offload.entrypoints.protocols.bodies import ChatBody, CompletionBody, GenerationBody
from offload.errors import UsageError
from offload.inputs import Validator, is_integer
from offload.parsers.dialect import Constraint
from offload.parsers.grammar import Tools
from offload.sampling_params import RULES, InternalParams, SamplingParams, validate_params

logger = logging.getLogger(__name__)

MAX_CHOICES = 128  # `n` times the number of prompts
MAX_STRINGS = {"stop": 256, "banned_strings": 2048, "dry_sequence_breakers": 256}
MAX_STRING_CHARS = 256
MAX_TOKEN_IDS = 4096

_NOT_SAMPLING = {"stop_when", "tools", "chat_template_kwargs"}
_ALIASES = {
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "min_length": "min_tokens",
    "stopping_strings": "stop",
    "sampler_seed": "seed",
    "rep_pen": "repetition_penalty",
    "repeat_penalty": "repetition_penalty",
    "rep_pen_range": "repetition_range",
    "repetition_penalty_range": "repetition_range",
    "repeat_last_n": "repetition_range",
    "dry_penalty_last_n": "dry_range",
    "typical": "typical_p",
    "nsigma": "top_n_sigma",
}
_NAMES = {  # If a request uses two names for one option, the later one here wins.
    **_ALIASES,
    **{name: name for name in RULES if name not in _NOT_SAMPLING},
    "max_completion_tokens": "max_tokens",
}
_UNSET = {
    **{name: -1 for name, own in _NAMES.items() if own in ("seed", "max_tokens")},
    **dict.fromkeys(("dry_allowed_length", "dry_base"), 0),
}
_MINUS_ONE_IS_ZERO = ("top_k", "top_n_sigma", "repetition_range", "dry_range")
# These fields are not implemented. Each maps to its neutral value, and an empty or zero value is neutral too.
_UNSUPPORTED = {
    **dict.fromkeys(("top_a", "epsilon_cutoff", "eta_cutoff", "smoothing_factor", "skew"), 0),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynamic_temperature", "dynatemp_range"), 0),
    **dict.fromkeys(("penalty_alpha", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("grammar", "grammar_string", "guided_grammar", "functions"), ""),
    **dict.fromkeys(
        ("tfs", "tfs_z", "num_beams", "best_of", "guidance_scale", "encoder_repetition_penalty"), 1
    ),
    "verbosity": "medium",
}
# These fields ask for OpenAI's services around a model, even with an empty object.
_SERVICES = ("audio", "moderation", "web_search_options")
_TOKEN_ID = re.compile(r"\s*[0-9]{1,9}\s*")
_STRINGS = Validator(
    "a string or a list of strings",
    lambda value: isinstance(value, str | list) and all(isinstance(item, str) for item in value),
)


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
    parallel_calls: bool = True


def chat_request(data: object, end_ids: Iterable[int]) -> ParsedRequest:
    body = ChatBody.parse(data)
    tools, constraint = _tools_and_constraint(body)
    params = _sampling_params(body, body.model_extra or {}, end_ids)
    params |= SamplingParams(tools=tools, chat_template_kwargs=_template_variables(body))
    num_top_logprobs = None
    if body.logprobs:  # Some clients give the number here.
        num_top_logprobs = body.top_logprobs or (0 if body.logprobs is True else body.logprobs)
    elif body.top_logprobs:
        raise UsageError("top_logprobs needs logprobs. Set that to true.")
    extras = InternalParams(num_top_logprobs, constraint=constraint, background=not body.stream)
    return _request(body, [body.messages], params, extras, parallel_calls=body.parallel_tool_calls)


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
    params = _sampling_params(body, fields | {"max_tokens": 1} if prompt_only else fields, end_ids)
    extras = InternalParams(
        num_top_logprobs=None if body.logprobs is False else int(body.logprobs),
        prompt_logprobs=body.echo and body.logprobs is not False,
        constraint=None if body.reply_schema is None else Constraint(body.reply_schema),
        background=not body.stream,
        verbatim=body.echo,
    )
    return _request(body, body.prompts, params, extras, echo=body.echo, prompt_only=prompt_only)


def _request(
    body: GenerationBody, prompts: list[Any], params: SamplingParams, extras: InternalParams, **flags: bool
) -> ParsedRequest:
    return ParsedRequest(
        isinstance(body, ChatBody),
        prompts,
        params,
        extras,
        count=body.n,
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
        return_progress=body.return_progress,
        **flags,
    )


def _tools_and_constraint(body: ChatBody) -> tuple[Tools, Constraint | None]:
    """Return the tools to show the model, and the constraint on what it may write."""
    tools = normalize_tools(body.tools)
    if body.tool_choice == "none":
        tools = []
    names = tuple(tool["function"]["name"] for tool in tools)
    if body.tool_choice in ("none", "auto"):
        schema = body.reply_schema
        return tools, None if schema is None else Constraint(schema, names, body.parallel_tool_calls)
    if not tools:
        raise UsageError("tool_choice asks for a call, but there are no tools. Send some.")
    if isinstance(body.tool_choice, str):  # "required"
        return tools, Constraint(None, names, body.parallel_tool_calls)
    name = body.tool_choice.function.name
    if name not in names:
        raise UsageError(f"tool_choice names {name!r:.80}, which is not among the tools. Send that tool too.")
    return tools, Constraint(None, (name,), parallel_calls=False)


def _template_variables(body: ChatBody) -> dict[str, Any]:
    variables = body.model_dump(include={"reasoning_effort", "enable_thinking"}, exclude_none=True)
    if body.reasoning_effort == "none":  # Most templates know only `enable_thinking`.
        variables.setdefault("enable_thinking", False)
    return variables | body.chat_template_kwargs


def _sampling_params(
    body: GenerationBody, fields: Mapping[str, Any], end_ids: Iterable[int]
) -> SamplingParams:
    """Read the samplers and stop conditions from a body and its extra `fields`."""
    for name, neutral in _UNSUPPORTED.items():
        if fields.get(name) and fields[name] != neutral:
            _warn_once(name)
    for name in fields.keys() & _SERVICES:
        _warn_once(name)
    target = fields.get("adaptive_target")
    if isinstance(target, int | float) and target > 0:  # A negative one is off.
        _warn_once("adaptive_target")
    given = {
        own: fields[name] for name, own in _NAMES.items() if fields.get(name) not in (None, _UNSET.get(name))
    }
    given |= {name: 0 for name in _MINUS_ONE_IS_ZERO if given.get(name) == -1}
    given |= {name: _strings(name, given[name]) for name in MAX_STRINGS if name in given}
    given["logit_bias"] = _biases(body, end_ids) or None
    if not body.do_sample:
        given["temperature"] = 0
    for name in ("logit_bias", "stop_token_ids"):
        if isinstance(given.get(name), dict | list) and len(given[name]) > MAX_TOKEN_IDS:
            raise UsageError(f"{name} may name {MAX_TOKEN_IDS} tokens. Send fewer.")
    return validate_params(cast(SamplingParams, given))


@functools.cache
def _warn_once(name: str) -> None:
    logger.warning("A request set %s, which is not supported and has no effect.", name)


def _strings(name: str, value: Any) -> list[str]:
    if name == "dry_sequence_breakers" and isinstance(value, str):
        value = _listed_in(value)
    _STRINGS.check(name, value)
    strings = [text for text in dict.fromkeys([value] if isinstance(value, str) else value) if text]
    if len(strings) > MAX_STRINGS[name] or any(len(text) > MAX_STRING_CHARS for text in strings):
        raise UsageError(
            f"{name} may hold {MAX_STRINGS[name]} strings of up to {MAX_STRING_CHARS} characters. "
            "Send fewer or shorter ones."
        )
    return strings


def _listed_in(text: str) -> Any:
    """Parse a JSON list, with or without its brackets, or else plain items between commas."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text if text.startswith("[") else f"[{text}]")
    return text.split(",")


def _biases(body: GenerationBody, end_ids: Iterable[int]) -> dict[int, Any]:
    banned = body.custom_token_bans
    if isinstance(banned, str):
        banned = [token for token in banned.split(",") if token]
    if body.ban_eos_token:
        banned = [*banned, *end_ids]
    pairs = body.logit_bias.items() if isinstance(body.logit_bias, dict) else body.logit_bias
    biases = {_token_id(token): -math.inf if bias is False else bias for token, bias in pairs}
    return biases | {_token_id(token): -math.inf for token in banned}


def _token_id(key: Any) -> int:
    if not is_integer(key) and not (isinstance(key, str) and _TOKEN_ID.fullmatch(key)):
        raise UsageError(f"logit_bias and custom_token_bans take token ids, not {key!r:.80}.")
    return int(key)
