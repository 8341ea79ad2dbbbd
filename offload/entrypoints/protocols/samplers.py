"""Reads a request's samplers and stop conditions, with every client's names and "off" values.

A field that would shape the reply is honoured or refused. Clients send many such fields whether or not they
are turned on, so only a value that would have an effect is refused.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sized
from typing import Any, cast

from offload.entrypoints.protocols.bodies import ChatBody, GenerationBody
from offload.entrypoints.protocols.misnamed import refuse_misnamed
from offload.inputs import InvalidValueError, Validator, is_integer
from offload.sampling_params import ORDERED_FILTERS, RULES, SamplingParams, validate_params

MAX_STRINGS = {"stop": 256, "banned_strings": 2048, "dry_sequence_breakers": 256}
MAX_STRING_CHARS = 256
MAX_TOKEN_IDS = 4096

_NOT_SAMPLING = {"stop_when", "tools", "chat_template_kwargs"}
_BUDGET_NAMES = (
    "reasoning_budget",
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "thinking_token_budget",
)
BUDGET_FIELDS = frozenset({"think_budget", *_BUDGET_NAMES})
_ALIASES = {
    "max_tokens": ("max_new_tokens", "n_predict", "num_predict"),
    "min_tokens": ("min_length",),
    "stop": ("stopping_strings",),
    "seed": ("sampler_seed",),
    "repetition_penalty": ("rep_pen", "repeat_penalty"),
    "repetition_range": ("rep_pen_range", "repetition_penalty_range", "repeat_last_n"),
    "dry_range": ("dry_penalty_last_n",),
    "think_budget": _BUDGET_NAMES,
    "typical_p": ("typical",),
    "top_n_sigma": ("nsigma",),
}
_UNSET = {"seed": -1, "max_tokens": -1, "think_budget": -1, "dry_allowed_length": 0, "dry_base": 0}
_MINUS_ONE_IS_ZERO = ("top_k", "top_n_sigma", "repetition_range", "dry_range")
_PENALTIES_OFF = {  # by the names of llama.cpp's samplers
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {"dry_multiplier": 0},
}
# In llama.cpp, a range of 0 turns these options off.
_OFF_WITHOUT_RANGE = {
    "repeat_last_n": _PENALTIES_OFF["penalties"],
    "dry_penalty_last_n": _PENALTIES_OFF["dry"],
}

# These fields are not implemented. Each maps to the values at which it does nothing.
_EMPTY: tuple[Any, ...] = (0, "", [], {})
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("top_a", "epsilon_cutoff", "eta_cutoff", "smoothing_factor", "skew"), _EMPTY),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynamic_temperature", "dynatemp_range"), _EMPTY),
    **dict.fromkeys(("penalty_alpha", "no_repeat_ngram_size", "repetition_decay", "use_beam_search"), _EMPTY),
    **dict.fromkeys(("tfs", "tfs_z", "num_beams", "guidance_scale", "cfg_scale", "min_keep"), (0, 1)),
    **dict.fromkeys(("encoder_repetition_penalty", "rep_pen_slope"), (0, 1)),
    **dict.fromkeys(("bad_words", "allowed_token_ids", "banned_tokens", "logits_processors"), _EMPTY),
    **dict.fromkeys(("structural_tag", "guided_whitespace_pattern", "regex", "ebnf"), _EMPTY),
    **dict.fromkeys(("grammar_lazy", "grammar_triggers", "include_stop_str_in_output"), _EMPTY),
    **dict.fromkeys(
        ("truncate_prompt_tokens", "prompt_embeds", "chat_template", "documents", "lora"), _EMPTY
    ),
    # These are from the other route.
    **dict.fromkeys(("tools", "functions", "suffix", "echo", "chat_template_kwargs"), _EMPTY),
    **dict.fromkeys(("enable_thinking", "think"), ()),
    **dict.fromkeys(("reasoning", "thinking"), ({},)),
    **dict.fromkeys(("audio", "moderation", "web_search_options", "prompt_logprobs"), ()),
    "modalities": (["text"],),
    **dict.fromkeys(("verbosity", "reasoning_effort"), ("medium",)),  # A chat has `reasoning_effort`.
}

_STEPS_OFF = {
    **dict.fromkeys(("temperature", "top_p", "typical_p"), 1),
    **dict.fromkeys(("top_n_sigma", "top_k", "min_p", "xtc_probability"), 0),
}
_LEADING_FILTERS = ("top_n_sigma", "top_k")  # No temperature changes these, so they go before it.
# These are the names in text-generation-webui's and llama.cpp's orders of samplers, and KoboldCpp's numbers.
# Case, hyphens and underscores do not count in a name.
_ORDER_NAMES: dict[str | int, str] = {
    **{name.replace("_", ""): name for name in _STEPS_OFF},
    **{"typp": "typical_p", "typ": "typical_p", "xtc": "xtc_probability"},
    **{"nucleus": "top_p", "temp": "temperature"},
    **{0: "top_k", 2: "top_p", 4: "typical_p", 5: "temperature"},
}
_ORDER = Validator(
    "a list of samplers", lambda value: isinstance(value, list) and all(type(x) in (str, int) for x in value)
)
_STRINGS = Validator(
    "a string or a list of strings",
    lambda value: isinstance(value, str | list) and all(isinstance(item, str) for item in value),
)
_TOKEN_ID = re.compile(r"\s*[0-9]{1,9}\s*")


def sampling_params(
    body: GenerationBody, fields: Mapping[str, Any], end_ids: Iterable[int]
) -> SamplingParams:
    """Read the samplers and stop conditions from a body and its extra `fields`."""
    _refuse_unsupported(body, fields)
    refuse_misnamed(fields)
    given = {name: _option(name, fields) for name in RULES if name not in _NOT_SAMPLING}
    given["logit_bias"] = _biases(body, end_ids) or None
    _check_num_ids("stop_token_ids", given["stop_token_ids"])
    if not body.do_sample:
        given["temperature"] = 0
    # SillyTavern sends llama.cpp's names together with KoboldCpp's, and means KoboldCpp's 0, which is all.
    if not fields.keys() & {"rep_pen_range", "repetition_penalty_range"}:
        for name, off in _OFF_WITHOUT_RANGE.items():
            if fields.get(name) == 0:
                given |= off
    return _in_order(fields, validate_params(cast(SamplingParams, given)))


def _refuse_unsupported(body: GenerationBody, fields: Mapping[str, Any]) -> None:
    names = [name for name, off in _UNSUPPORTED.items() if name in fields and fields[name] not in off]
    if not isinstance(body, ChatBody):  # A raw prompt's reply has no reasoning.
        names += [name for name in sorted(BUDGET_FIELDS) if fields.get(name, -1) != -1]
    if fields.get("best_of", 1) not in (1, body.n):
        names.append("best_of")
    target = fields.get("adaptive_target", 0)
    if not isinstance(target, int | float) or target > 0:
        names.append("adaptive_target")
    if names:
        name = names[0]
        message = f"{name} is not supported here, and the request sets it to {fields[name]!r:.80}."
        raise InvalidValueError(f"{message} Turn it off, or leave it out.", name)


def _option(option: str, fields: Mapping[str, Any]) -> Any:
    """Return an option's value, under any of its names, or None. Two names must not contradict each other."""
    names = (option, *_ALIASES.get(option, ()))
    if option == "max_tokens" and fields.get("max_completion_tokens", -1) != -1:
        names = ("max_completion_tokens",)  # It supersedes the others.
    values = {name: fields[name] for name in names if fields.get(name) not in (None, _UNSET.get(option))}
    if not values:
        return None
    if option in MAX_STRINGS:
        return _strings(option, values.values())
    if option in _MINUS_ONE_IS_ZERO:
        values = {name: 0 if value == -1 else value for name, value in values.items()}
    if option == "max_tokens":  # lm-eval sends its own limit beside a task's. The least keeps to both.
        for name, value in values.items():
            RULES[option].check(name, value)
        return min(values.values())
    (first, value), *others = values.items()
    for name, other in others:
        if other != value:
            raise InvalidValueError(
                f"{first} is {value!r:.40} and {name} is {other!r:.40}, but they are one option. Send one.",
                name,
            )
    return value


def filter_order(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the filters in the request's order. Those that it does not place come last."""
    _, steps = _stated_order(fields)
    return tuple(name for name in dict.fromkeys([*steps, *ORDERED_FILTERS]) if name in ORDERED_FILTERS)


def _stated_order(fields: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return the field that orders the samplers, if any, and our names for those that it lists."""
    names = [name for name in ("sampler_priority", "samplers", "sampler_order") if name in fields]
    if not names:
        return "", []
    if len(names) > 1:
        raise InvalidValueError(f"{names[0]} and {names[1]} both order the samplers. Send one.", names[1])
    order = fields[names[0]]
    _ORDER.check(names[0], order)
    steps = map(_step_name, order)
    return names[0], list(dict.fromkeys(_ORDER_NAMES[step] for step in steps if step in _ORDER_NAMES))


def _step_name(step: str | int) -> str | int:
    return step.lower().replace("_", "").replace("-", "") if isinstance(step, str) else step


def _in_order(fields: Mapping[str, Any], params: SamplingParams) -> SamplingParams:
    """Place the temperature where the request's order has it, and refuse an order that cannot be followed."""
    field, steps = _stated_order(fields)
    if field == "samplers" and fields[field]:
        params = _without_unlisted(params, steps, fields[field])
    if not steps or params.get("temperature") == 0:
        return params
    steps = [
        name
        for name in steps
        if name == "temperature" or params.get(name, _STEPS_OFF[name]) != _STEPS_OFF[name]
    ]
    filters = [name for name in steps if name != "temperature"]
    leading = [name for name in _LEADING_FILTERS if name in filters]
    is_followed = filters[: len(leading)] == leading
    steps = [name for name in steps if name not in leading]
    if params.get("temperature") != 1 and "temperature" in steps[1:] and not params.get("temperature_last"):
        is_followed &= steps[-1] == "temperature"
        params = params | SamplingParams(temperature_last=True)
    if not is_followed:
        raise InvalidValueError(
            f"{field} asks for an order that is not supported. Put top_n_sigma and then top_k before "
            "the other filters, and the temperature first or last.",
            field,
        )
    return params


def _without_unlisted(params: SamplingParams, steps: list[str], order: list[str | int]) -> SamplingParams:
    """Turn off what llama.cpp's `samplers` leaves out. Greedy sampling stays greedy."""
    off = {}
    if params.get("temperature") != 0:
        off = {name: value for name, value in _STEPS_OFF.items() if name not in steps}
    for penalty in _PENALTIES_OFF.keys() - map(_step_name, order):
        off |= _PENALTIES_OFF[penalty]
    return params | cast(SamplingParams, {name: value for name, value in off.items() if name in params})


def _strings(name: str, values: Iterable[Any]) -> list[str]:
    strings: dict[str, None] = {}
    for given in values:
        value = _listed_in(given) if name == "dry_sequence_breakers" and isinstance(given, str) else given
        _STRINGS.check(name, value)
        for text in filter(None, [value] if isinstance(value, str) else value):
            strings[text] = None
            if len(strings) > MAX_STRINGS[name] or len(text) > MAX_STRING_CHARS:
                raise InvalidValueError(
                    f"{name} may hold {MAX_STRINGS[name]} strings of up to {MAX_STRING_CHARS} characters. "
                    "Send fewer or shorter ones.",
                    name,
                )
    return list(strings)


def _listed_in(text: str) -> Any:
    """Parse a JSON list, with or without its brackets, or else plain items between commas."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text if text.startswith("[") else f"[{text}]")
    return text.split(",")


def _biases(body: GenerationBody, end_ids: Iterable[int]) -> dict[int, Any]:
    banned = body.custom_token_bans
    if isinstance(banned, str):
        banned = [token for token in banned.split(",", MAX_TOKEN_IDS) if token]
    _check_num_ids("custom_token_bans", banned)
    _check_num_ids("logit_bias", body.logit_bias)
    if body.ban_eos_token:
        banned = [*banned, *end_ids]
    pairs = body.logit_bias.items() if isinstance(body.logit_bias, dict) else body.logit_bias
    biases = {_token_id(token): -math.inf if bias is False else bias for token, bias in pairs}
    return biases | {_token_id(token): -math.inf for token in banned}


def _check_num_ids(name: str, ids: object) -> None:
    if isinstance(ids, Sized) and len(ids) > MAX_TOKEN_IDS:
        raise InvalidValueError(f"{name} may name {MAX_TOKEN_IDS} tokens. Send fewer.", name)


def _token_id(key: Any) -> int:
    if not is_integer(key) and not (isinstance(key, str) and _TOKEN_ID.fullmatch(key)):
        raise InvalidValueError(f"logit_bias and custom_token_bans take token ids, not {key!r:.80}.")
    return int(key)
