"""Samplers and stop conditions, under the names and with the "off" values of each client."""

import contextlib
import functools
import json
import logging
import math
import re
from collections.abc import Iterable
from typing import Any, cast

from offload.engine.options import RULES, Options, checked
from offload.errors import UsageError
from offload.inputs import Rule, is_integer
from offload.protocol.fields import FLAG, Body, optional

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
_NAMES = {  # of two, the later wins
    **_ALIASES,
    **{name: name for name in RULES if name not in _NOT_SAMPLING},
    "max_completion_tokens": "max_tokens",
}
_UNSET = {
    **{name: -1 for name, own in _NAMES.items() if own in ("seed", "max_tokens")},
    **dict.fromkeys(("dry_allowed_length", "dry_base"), 0),
}
_MINUS_ONE_IS_ZERO = ("top_k", "top_n_sigma", "repetition_range", "dry_range")
# What is not implemented, and its value when it would do nothing. An empty or zero value does nothing too.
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
# OpenAI's services around a model. Even an empty object asks for one.
_SERVICES = ("audio", "moderation", "web_search_options")
_TOKEN_ID = re.compile(r"\s*[0-9]{1,9}\s*")
_BIASES = Rule(
    "an object of token ids and biases, or a list of such pairs",
    lambda value: (
        isinstance(value, dict)
        or (isinstance(value, list) and all(isinstance(each, list) and len(each) == 2 for each in value))
    ),
)
_STRINGS = Rule(
    "a string or a list of strings",
    lambda value: isinstance(value, str | list) and all(isinstance(each, str) for each in value),
)
_BANS = Rule("a list of token ids, or a string of them", lambda value: isinstance(value, str | list))


def sampling_options(body: Body, end_ids: Iterable[int]) -> Options:
    for name, neutral in _UNSUPPORTED.items():
        if body.get(name) and body[name] != neutral:
            _warn_once(name)
    for name in _SERVICES:
        if body.get(name) is not None:
            _warn_once(name)
    if isinstance(target := body.get("adaptive_target"), int | float) and target > 0:  # any negative is off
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
    return checked(cast(Options, given))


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
    """A JSON list, with or without its brackets, or plain items between commas."""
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
