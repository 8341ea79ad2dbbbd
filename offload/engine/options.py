"""The keywords of a request, and what each may be."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, cast

from offload.errors import UsageError
from offload.inputs import COUNT, Rule, is_integer, is_number
from offload.text.replies import Constraint, Tools


class Options(TypedDict, total=False):
    """One that is left out, or None, takes the model's default."""

    max_tokens: int | None
    stop: str | Iterable[str] | None
    stop_token_ids: Iterable[int] | None
    stop_when: Callable[[Any], object] | None
    ignore_eos: bool
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    tools: Tools | None
    chat_template_kwargs: Mapping[str, Any] | None
    cache_prompt: bool


@dataclass(frozen=True)
class Extras:
    """What the front ends may ask for beyond the public options."""

    num_top_logprobs: int | None = None  # unless None, the reply's tokens are scored
    score_prompt: bool = False  # and the prompt's
    constraint: Constraint | None = None
    background: bool = False  # nobody is watching the reply come
    verbatim: bool = False  # text is tokenized the usual way, even if the model generated it


_SHARE = Rule("a number from 0 to 1", lambda value: is_number(value, 1))
RULES = {
    "max_tokens": COUNT,
    "stop": Rule(
        "strings that are not empty", lambda value: all(isinstance(each, str) and each for each in value)
    ),
    "stop_token_ids": Rule("whole numbers", lambda value: all(map(is_integer, value))),
    "stop_when": Rule("a function of the reply so far", callable),
    "ignore_eos": Rule("True or False", lambda value: value in (True, False)),
    "temperature": Rule("a number of 0 or more", lambda value: is_number(value, 1e30)),
    "top_k": Rule("a whole number of 0 or more", lambda value: is_integer(value) and value >= 0),
    "top_p": _SHARE,
    "min_p": _SHARE,
    "seed": Rule("a whole number", is_integer),
    "tools": Rule("a list of tools", lambda value: isinstance(value, list | tuple)),
    "chat_template_kwargs": Rule("a dict", lambda value: isinstance(value, Mapping)),
    "cache_prompt": Rule("True or False", lambda value: value in (True, False)),
}


def checked(options: Options) -> Options:
    """The options that are set, with their collections as lists. Refuses any that is wrong."""
    if unknown := sorted(options.keys() - RULES.keys()):
        raise UsageError(f"There is no option {unknown[0]}. There are: {', '.join(RULES)}.")
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name in ("stop", "stop_token_ids"):
            given[name] = [value] if isinstance(value, str) else as_list(name, value)
        RULES[name].check(name, given[name])
    return cast(Options, given)


def as_list(name: str, value: object) -> list[Any]:
    if not isinstance(value, Iterable):
        raise UsageError(f"{name} must be a list, not {type(value).__name__}.")
    return list(value)
