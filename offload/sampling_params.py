"""A request's sampling parameters, declared once for Python, the command line and HTTP.

docs/replies.md says what each one does. `--help` imports this module, so it must stay light.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, cast

from offload.errors import UsageError
from offload.inputs import COUNT, Option, Validator, count_up_to, declared_options, is_integer, is_number
from offload.sizes import MIB

if TYPE_CHECKING:
    from offload.parsers.dialect import Constraint

Strings = str | Iterable[str]
Think = bool | Literal["on", "off", "low", "medium", "high"]

THINK_EFFORTS = ("low", "medium", "high")
THINK_WORDS = ("on", "off", *THINK_EFFORTS)
MAX_TOP_LOGPROBS = 20
MAX_DRY_REPEAT = 64  # DRY counts a repeat of more tokens as this long, which bounds its work.
GRAMMARS_NBYTES = 32 * MIB  # for the grammars of all requests together
# These filters can come in any order, after `top_n_sigma` and `top_k`. This is the order in transformers.
ORDERED_FILTERS = ("top_p", "min_p", "typical_p", "xtc_probability")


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
_FUNCTION = Validator("a function of the reply so far", callable)
_BIASES = Validator(
    "a mapping of token ids to numbers up to a million",
    lambda value: (
        isinstance(value, Mapping) and _IDS.allows(value) and all(map(_BIAS.allows, value.values()))
    ),
)
_THINK = Validator(
    f"True, False or one of {', '.join(THINK_WORDS)}",
    lambda value: isinstance(value, bool) or (isinstance(value, str) and value in THINK_WORDS),
)
_TOOLS = Validator("a list of tools", lambda value: isinstance(value, list | tuple))
_MAPPING = Validator("a dict", lambda value: isinstance(value, Mapping))


class SamplingParams(TypedDict, total=False):
    """The public options of a request. One that is missing or None takes a default, the model's first."""

    max_tokens: Annotated[int | None, Option(COUNT, "N", "Longest reply. Default: the rest of the context.")]
    min_tokens: Annotated[int | None, Option(_WHOLE_NUMBER, default=0)]
    think: Annotated[Think | None, Option(_THINK)]
    think_budget: Annotated[int | None, Option(_WHOLE_NUMBER)]
    stop: Annotated[
        Strings | None, Option(_STRINGS, "TEXT", r"End before this text. Repeatable; \n is a newline.", ())
    ]
    stop_token_ids: Annotated[Iterable[int] | None, Option(_IDS, default=())]
    stop_when: Annotated[Callable[[Any], object] | None, Option(_FUNCTION)]
    ignore_eos: Annotated[bool, Option(_BOOLEAN, help="Go on past the model's end tokens.", default=False)]
    banned_strings: Annotated[Strings | None, Option(_STRINGS, default=())]
    logit_bias: Annotated[Mapping[int, float] | None, Option(_BIASES, default={})]
    repetition_penalty: Annotated[float | None, Option(_between(0.01, 100), default=1)]
    repetition_range: Annotated[int | None, Option(_WHOLE_NUMBER, default=0)]
    presence_penalty: Annotated[float | None, Option(_PENALTY, default=0)]
    frequency_penalty: Annotated[float | None, Option(_PENALTY, default=0)]
    dry_multiplier: Annotated[float | None, Option(_NON_NEGATIVE, default=0)]
    dry_base: Annotated[float | None, Option(_between(1, 100), default=1.75)]
    dry_allowed_length: Annotated[int | None, Option(count_up_to(MAX_DRY_REPEAT), default=2)]
    dry_range: Annotated[int | None, Option(_WHOLE_NUMBER, default=0)]
    dry_sequence_breakers: Annotated[Strings | None, Option(_STRINGS, default=("\n", ":", '"', "*"))]
    # Temperature and the filters have no defaults here, since the sampler is greedy unless one is set.
    temperature: Annotated[
        float | None, Option(_NON_NEGATIVE, "T", "0 is greedy. Sampling defaults are the model's own.")
    ]
    temperature_last: Annotated[bool | None, Option(_BOOLEAN)]
    top_n_sigma: Annotated[float | None, Option(_NON_NEGATIVE)]
    top_k: Annotated[int | None, Option(_WHOLE_NUMBER, "K", "Sample among the K likeliest tokens. 0 is off.")]
    top_p: Annotated[
        float | None, Option(_PROBABILITY, "P", "Sample among the likeliest tokens that add up to P.")
    ]
    min_p: Annotated[
        float | None, Option(_PROBABILITY, "P", "Drop tokens under P times as likely as the best.")
    ]
    typical_p: Annotated[float | None, Option(_PROBABILITY)]
    xtc_probability: Annotated[float | None, Option(_PROBABILITY)]
    xtc_threshold: Annotated[float | None, Option(_PROBABILITY)]
    seed: Annotated[
        int | None, Option(Validator("a whole number", is_integer), "N", "Makes sampling repeatable.")
    ]
    tools: Annotated[Sequence[Mapping[str, Any]] | None, Option(_TOOLS, default=())]
    chat_template_kwargs: Annotated[Mapping[str, Any] | None, Option(_MAPPING, default={})]
    cache_prompt: Annotated[bool, Option(_BOOLEAN, default=True)]


SAMPLING_OPTIONS = declared_options(SamplingParams)
RULES = {name: option.validator for name, option in SAMPLING_OPTIONS.items()}
DEFAULTS = {name: option.default for name, option in SAMPLING_OPTIONS.items()}


@dataclass(frozen=True)
class InternalParams:
    """The options of a request that only the entry points can set."""

    num_top_logprobs: int | None = None  # With None, the reply has no logprobs at all.
    prompt_logprobs: bool = False  # whether the prompt's tokens get logprobs too
    constraint: "Constraint | None" = None
    background: bool = False  # Nobody is watching the stream, so throughput comes before latency.
    verbatim: bool = False  # Tokenize the prompt afresh, without reusing the ids of generated text.
    add_bos: bool = True  # whether a raw prompt gets a BOS, if the model has one
    skip_special_tokens: bool = True  # whether the reply's text leaves out control tokens
    unlisted_tools: tuple[
        Mapping[str, Any], ...
    ] = ()  # These may be called, but only messages describe them.
    stream_calls: bool = False  # whether a `ToolCall` comes after `ToolCallDelta`s of its arguments
    filter_order: tuple[str, ...] = ORDERED_FILTERS


def validate_params(params: SamplingParams) -> SamplingParams:
    """Return the options that are set, with iterables as lists. Raise `UsageError` for an invalid one."""
    if unknown := sorted(params.keys() - RULES.keys()):
        raise UsageError(f"There is no option {unknown[0]}. There are: {', '.join(RULES)}.")
    given = {name: value for name, value in params.items() if value is not None}
    for name, value in given.items():
        if RULES[name] in (_STRINGS, _IDS):
            given[name] = [value] if isinstance(value, str) else as_list(name, value)
        RULES[name].check(name, given[name])
    return cast(SamplingParams, given)


def num_top_logprobs(logprobs: bool | int, top_logprobs: int) -> int | None:
    """Return how many alternatives a chat's two fields ask for, or None if they ask for no logprobs."""
    if logprobs:  # Some clients give the number here.
        return top_logprobs or (0 if logprobs is True else logprobs)
    if top_logprobs:
        raise UsageError("top_logprobs needs logprobs. Set that to true.")
    return None


def as_list(name: str, value: object) -> list[Any]:
    if not isinstance(value, Iterable):
        raise UsageError(f"{name} must be a list, not {type(value).__name__}.")
    return list(value)
