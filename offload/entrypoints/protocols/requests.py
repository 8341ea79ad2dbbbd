"""Parses and validates OpenAI's request bodies. Unknown fields are ignored, and so are null ones."""

import contextlib
import functools
import json
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import pydantic_core

from offload.chat.messages import MAX_NESTING, normalize_tools
from offload.engine.input_processor import Prompt
from offload.errors import UsageError
from offload.inputs import Validator, count_up_to, is_integer, nests_within, one_of
from offload.parsers.dialect import Constraint
from offload.parsers.grammar import Schema, Tools
from offload.sampling_params import RULES, InternalParams, SamplingParams, validate_params

Body = Mapping[str, Any]

FLAG = Validator("true or false", lambda value: isinstance(value, bool))
STRING = Validator("a string", lambda value: isinstance(value, str))
LIST = Validator("a list", lambda value: isinstance(value, list))
OBJECT = Validator("a JSON object", lambda value: isinstance(value, dict))


def up_to(most: int) -> Validator:
    return Validator(
        f"a whole number from 0 to {most}", lambda value: is_integer(value) and 0 <= value <= most
    )


def optional(body: Body, name: str, rule: Validator, default: Any = None) -> Any:
    return default if body.get(name) is None else required(body, name, rule)


def required(body: Body, name: str, rule: Validator) -> Any:
    if body.get(name) is None:
        raise UsageError(f"{name} is missing. It must be {rule.expected}.")
    rule.check(name, body[name])
    return body[name]


def parsed_json(data: bytes | bytearray, what: str) -> Any:
    """Parse JSON without a decoded copy. Unlike `json.loads`, refuse lone surrogates and deep nesting."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise UsageError(f"{what} is not valid JSON: {error}.") from None


def checked_body(body: Any) -> Body:
    """Refuse a body that is not an object, or is nested too deep for code that recurses."""
    OBJECT.check("The request's body", body)
    if not nests_within(body, MAX_NESTING):
        raise UsageError(f"The request's body is nested over {MAX_NESTING} deep. Flatten it.")
    return dict(body)


_TOOL_CHOICE = Validator(
    'none, auto, required or {"type": "function", "function": {"name": ...}}',
    lambda value: value in ("none", "auto", "required") or _is_function(value),
)


def schema_of(body: Body) -> Schema | None:
    """Return the JSON schema from OpenAI's `response_format`, or from llama.cpp's or vLLM's own field."""
    response_format = optional(body, "response_format", OBJECT, {"type": "text"})
    one_of("text", "json_object", "json_schema").check("response_format's type", response_format.get("type"))
    match response_format["type"]:
        case "json_object":
            schema = optional(response_format, "schema", OBJECT, {"type": "object"})
        case "json_schema":
            schema = optional(required(response_format, "json_schema", OBJECT), "schema", OBJECT, {})
        case _:
            schema = optional(body, "json_schema", OBJECT, optional(body, "guided_json", OBJECT))
    return cast(Schema | None, schema)


def tools_and_constraint(body: Body, *, parallel_calls: bool) -> tuple[Tools, Constraint | None]:
    """Return the tools to show the model, and the constraint on what it may write."""
    tools, schema = normalize_tools(optional(body, "tools", LIST, [])), schema_of(body)
    choice = optional(body, "tool_choice", _TOOL_CHOICE, "auto")
    if choice == "none":
        tools = []
    names = tuple(tool["function"]["name"] for tool in tools)
    if choice in ("none", "auto"):
        return tools, None if schema is None else Constraint(schema, names, parallel_calls)
    if not tools:
        raise UsageError("tool_choice asks for a call, but there are no tools. Send some.")
    if choice == "required":
        return tools, Constraint(None, names, parallel_calls)
    if (name := choice["function"]["name"]) not in names:
        raise UsageError(f"tool_choice names {name!r:.80}, which is not among the tools. Send that tool too.")
    return tools, Constraint(None, (name,), parallel_calls=False)


def _is_function(value: Any) -> bool:
    match value:
        case {"function": {"name": str(name)}}:
            return bool(name) and value.get("type", "function") == "function"
    return False


logger = logging.getLogger(__name__)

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
_BIASES = Validator(
    "an object of token ids and biases, or a list of such pairs",
    lambda value: (
        isinstance(value, dict)
        or (isinstance(value, list) and all(isinstance(each, list) and len(each) == 2 for each in value))
    ),
)
_STRINGS = Validator(
    "a string or a list of strings",
    lambda value: isinstance(value, str | list) and all(isinstance(each, str) for each in value),
)
_BANS = Validator("a list of token ids, or a string of them", lambda value: isinstance(value, str | list))


def sampling_options(body: Body, end_ids: Iterable[int]) -> SamplingParams:
    """Read the samplers and stop conditions, under every client's names and "off" values."""
    for name, neutral in _UNSUPPORTED.items():
        if body.get(name) and body[name] != neutral:
            _warn_once(name)
    for name in _SERVICES:
        if body.get(name) is not None:
            _warn_once(name)
    if isinstance(target := body.get("adaptive_target"), int | float) and target > 0:  # A negative is off.
        _warn_once("adaptive_target")
    given = {
        own: body[name] for name, own in _NAMES.items() if body.get(name) not in (None, _UNSET.get(name))
    }
    given |= {name: 0 for name in _MINUS_ONE_IS_ZERO if given.get(name) == -1}
    given |= {name: _strings(name, given[name]) for name in MAX_STRINGS if name in given}
    given["logit_bias"] = _biases(body, end_ids) or None
    if not optional(body, "do_sample", FLAG, True):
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
    strings = [each for each in dict.fromkeys([value] if isinstance(value, str) else value) if each]
    if len(strings) > MAX_STRINGS[name] or any(len(each) > MAX_STRING_CHARS for each in strings):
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


def _biases(body: Body, end_ids: Iterable[int]) -> dict[int, Any]:
    given, banned = optional(body, "logit_bias", _BIASES, {}), optional(body, "custom_token_bans", _BANS, [])
    if isinstance(banned, str):
        banned = [each for each in banned.split(",") if each]
    if optional(body, "ban_eos_token", FLAG):
        banned = [*banned, *end_ids]
    pairs = [*(given.items() if isinstance(given, dict) else given), *((each, False) for each in banned)]
    return {_token_id(key): -math.inf if bias is False else bias for key, bias in pairs}


def _token_id(key: Any) -> int:
    if not is_integer(key) and not (isinstance(key, str) and _TOKEN_ID.fullmatch(key)):
        raise UsageError(f"logit_bias and custom_token_bans take token ids, not {key!r:.80}.")
    return int(key)


MAX_N = 16
MAX_CHOICES = 128  # `n` times the number of prompts
MAX_TOP_LOGPROBS = 20

_MESSAGES = Validator(
    "a list of one or more messages",
    lambda value: isinstance(value, list) and bool(value) and all(map(OBJECT.allows, value)),
)
_PROMPT = Validator(
    "a string, a list of token ids, or a list of either",
    lambda value: _is_prompt(value) or (isinstance(value, list) and all(map(_is_prompt, value))),
)
_LOGPROBS = Validator(
    up_to(MAX_TOP_LOGPROBS).expected,
    lambda value: FLAG.allows(value) or up_to(MAX_TOP_LOGPROBS).allows(value),
)


@dataclass(frozen=True)
class ParsedRequest:
    """A valid request. Its choices are `count` replies to the first prompt, then as many to the next."""

    is_chat: bool
    prompts: Sequence[Prompt]
    options: SamplingParams
    extras: InternalParams
    count: int
    stream: bool
    include_usage: bool  # in a chunk of its own
    return_progress: bool
    echo: bool = False
    prompt_only: bool = False  # `max_tokens` was 0, so the one token that is generated is not reported.
    parallel_calls: bool = True


def chat_request(body: Any, end_ids: Iterable[int]) -> ParsedRequest:
    body = checked_body(body)
    messages = required(body, "messages", _MESSAGES)
    parallel_calls = optional(body, "parallel_tool_calls", FLAG, True)
    tools, constraint = tools_and_constraint(body, parallel_calls=parallel_calls)
    options = sampling_options(body, end_ids)
    options |= SamplingParams(tools=tools, chat_template_kwargs=_template_variables(body))

    num_top = optional(body, "top_logprobs", up_to(MAX_TOP_LOGPROBS))
    if logprobs := optional(body, "logprobs", _LOGPROBS):  # Some clients give the number here.
        num_top = num_top or (0 if logprobs is True else logprobs)
    elif num_top:
        raise UsageError("top_logprobs needs logprobs. Set that to true.")
    shared = _shared(body)
    extras = InternalParams(
        num_top if logprobs else None, constraint=constraint, background=not shared["stream"]
    )
    return ParsedRequest(True, [messages], options, extras, **shared, parallel_calls=parallel_calls)


def completion_request(body: Any, end_ids: Iterable[int]) -> ParsedRequest:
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
    extras = InternalParams(
        num_top_logprobs=None if logprobs is False else int(logprobs),
        prompt_logprobs=echo and logprobs is not False,
        constraint=None if schema is None else Constraint(schema),
        background=not shared["stream"],
        verbatim=echo,
    )
    return ParsedRequest(False, prompts, options, extras, **shared, echo=echo, prompt_only=prompt_only)


def _template_variables(body: Body) -> dict[str, Any]:
    variables = {
        name: required(body, name, rule)
        for name, rule in (("reasoning_effort", STRING), ("enable_thinking", FLAG))
        if body.get(name) is not None
    }
    if variables.get("reasoning_effort") == "none":  # Most templates know only `enable_thinking`.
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
