"""A request's sampling parameters, and the rules that validate them."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypedDict, cast

from offload.errors import UsageError
from offload.inputs import COUNT, Validator, count_up_to, is_integer, is_number
from offload.parsers.dialect import Constraint
from offload.parsers.grammar import Tools

MAX_DRY_REPEAT = 64  # DRY counts a repeat of more tokens as this long, which bounds its work.


class SamplingParams(TypedDict, total=False):
    """The public options of a request. One that is missing or None takes the model's default."""

    max_tokens: int | None
    min_tokens: int | None
    stop: str | Iterable[str] | None
    stop_token_ids: Iterable[int] | None
    stop_when: Callable[[Any], object] | None
    ignore_eos: bool
    banned_strings: str | Iterable[str] | None
    logit_bias: Mapping[int, float] | None
    repetition_penalty: float | None
    repetition_range: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_range: int | None
    dry_sequence_breakers: str | Iterable[str] | None
    temperature: float | None
    top_n_sigma: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    seed: int | None
    tools: Tools | None
    chat_template_kwargs: Mapping[str, Any] | None
    cache_prompt: bool


@dataclass(frozen=True)
class InternalParams:
    """The options of a request that only the entry points can set."""

    num_top_logprobs: int | None = None  # With None, the reply has no logprobs at all.
    prompt_logprobs: bool = False  # whether the prompt's tokens get logprobs too
    constraint: Constraint | None = None
    background: bool = False  # Nobody is watching the stream, so throughput comes before latency.
    verbatim: bool = False  # Tokenize the prompt afresh, without reusing the ids of generated text.


def _between(low: float, high: float) -> Validator:
    def allows(value: Any) -> bool:
        return isinstance(value, Real) and not isinstance(value, bool) and low <= cast(float, value) <= high

    return Validator(f"a number from {low} to {high}", allows)


_PROBABILITY = _between(0, 1)
_PENALTY = _between(-100, 100)
_BIAS = _between(-math.inf, 10**6)
_NON_NEGATIVE = Validator("a number of 0 or more", lambda value: is_number(value, 1e30))
_WHOLE_NUMBER = Validator("a whole number of 0 or more", lambda value: is_integer(value) and value >= 0)
_BOOLEAN = Validator("True or False", lambda value: value in (True, False))
_IDS = Validator("whole numbers", lambda value: all(map(is_integer, value)))
_STRINGS = Validator("strings that are not empty", lambda value: all(isinstance(s, str) and s for s in value))
RULES = {
    "max_tokens": COUNT,
    "min_tokens": _WHOLE_NUMBER,
    "stop": _STRINGS,
    "stop_token_ids": _IDS,
    "stop_when": Validator("a function of the reply so far", callable),
    "ignore_eos": _BOOLEAN,
    "banned_strings": _STRINGS,
    "logit_bias": Validator(
        "a mapping of token ids to numbers up to a million",
        lambda value: (
            isinstance(value, Mapping) and _IDS.allows(value) and all(map(_BIAS.allows, value.values()))
        ),
    ),
    "repetition_penalty": _between(0.01, 100),
    "repetition_range": _WHOLE_NUMBER,
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "dry_multiplier": _NON_NEGATIVE,
    "dry_base": _between(1, 100),
    "dry_allowed_length": count_up_to(MAX_DRY_REPEAT),
    "dry_range": _WHOLE_NUMBER,
    "dry_sequence_breakers": _STRINGS,
    "temperature": _NON_NEGATIVE,
    "top_n_sigma": _NON_NEGATIVE,
    "top_k": _WHOLE_NUMBER,
    "top_p": _PROBABILITY,
    "min_p": _PROBABILITY,
    "typical_p": _PROBABILITY,
    "xtc_probability": _PROBABILITY,
    "xtc_threshold": _PROBABILITY,
    "seed": Validator("a whole number", is_integer),
    "tools": Validator("a list of tools", lambda value: isinstance(value, list | tuple)),
    "chat_template_kwargs": Validator("a dict", lambda value: isinstance(value, Mapping)),
    "cache_prompt": _BOOLEAN,
}


def validate_params(options: SamplingParams) -> SamplingParams:
    """Return the options that are set, with iterables as lists. Raise `UsageError` for an invalid one."""
    if unknown := sorted(options.keys() - RULES.keys()):
        raise UsageError(f"There is no option {unknown[0]}. There are: {', '.join(RULES)}.")
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if RULES[name] in (_STRINGS, _IDS):
            given[name] = [value] if isinstance(value, str) else as_list(name, value)
        RULES[name].check(name, given[name])
    return cast(SamplingParams, given)


def as_list(name: str, value: object) -> list[Any]:
    if not isinstance(value, Iterable):
        raise UsageError(f"{name} must be a list, not {type(value).__name__}.")
    return list(value)
