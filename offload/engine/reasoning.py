"""Has a chat template turn reasoning on or off and set its effort, or refuses what the model cannot do."""

import re
from collections.abc import Mapping
from typing import Any

from offload.chat.capabilities import prompt_for_reply
from offload.inputs import InvalidValueError
from offload.parsers.dialect import Dialect
from offload.sampling_params import THINK_EFFORTS, Think

_SWITCHES = ("enable_thinking", "thinking")  # DeepSeek's and Granite's templates read the second.
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_UNKNOWN_EFFORT = "unheard-of"
_DEFAULT_EFFORT = "medium"  # OpenAI's, which clients send without being told to
_LOW_EFFORTS = ("minimal", "low")  # A model that has no levels reasons as long as it likes.


def states_reasoning(variables: Mapping[str, Any]) -> bool:
    return any(name in variables for name in (*_SWITCHES, "reasoning_effort"))


def with_think(variables: Mapping[str, Any], think: Think, template: str, dialect: Dialect) -> dict[str, Any]:
    """Add the variables by which this template follows the option `think`."""
    if states_reasoning(variables):
        raise InvalidValueError("think and chat_template_kwargs both set reasoning. Give one.", "think")
    wanted: dict[str, Any] = {"enable_thinking": think not in (False, "off")}
    if think in THINK_EFFORTS:
        wanted["reasoning_effort"] = think
    return with_switches({**variables, **wanted}, "think", template, dialect, effort_field="think")


def with_switches(
    given: Mapping[str, Any],
    field: str,
    template: str,
    dialect: Dialect,
    *,
    effort_field: str = "reasoning_effort",
    is_preference: bool = False,
) -> dict[str, Any]:
    """Restate the variables `enable_thinking` and `reasoning_effort` as this template reads them.

    Errors name `field` or `effort_field`. With `is_preference` there are none: the model does the nearest
    that it can.
    """
    variables = dict(given)
    effort = variables.get("reasoning_effort")
    is_on = bool(variables.get("enable_thinking", True))
    may_be_unmeant = effort_field == "reasoning_effort" and effort == _DEFAULT_EFFORT

    def reads(name: str, one: object, other: object) -> bool:
        return prompt_for_reply(template, {name: one}) != prompt_for_reply(template, {name: other})

    switches = [name for name in _SWITCHES if reads(name, True, False)]
    has_levels = reads("reasoning_effort", "low", "high")
    always_reasons = dialect.opens_reasoning(prompt_for_reply(template, dict.fromkeys(switches, False)))
    can_reason = bool(switches) or has_levels or dialect.has_reasoning
    if is_preference:
        if not is_on and always_reasons and effort == "none":
            variables["reasoning_effort"] = "low"
    elif not is_on and always_reasons:
        raise InvalidValueError(
            f"{field} turns reasoning off, but this model always reasons. Leave it out.", field
        )
    elif is_on and not can_reason and not may_be_unmeant:
        raise InvalidValueError(
            f"{field} asks for reasoning, but this model does not reason. Leave it out.", field
        )
    elif is_on and effort in _LOW_EFFORTS and not has_levels:
        remedy = "send none" if effort_field == "reasoning_effort" else "set a budget for its reasoning"
        raise InvalidValueError(
            f"{effort_field} is {effort}, but this model has no levels of effort. Leave it out, or {remedy}.",
            effort_field,
        )
    if is_on and has_levels and not switches and not always_reasons:  # Mistral's default effort is none.
        variables.setdefault("reasoning_effort", "high")
    if (effort := variables.get("reasoning_effort")) in _EFFORTS:
        variables["reasoning_effort"] = _nearest_effort(template, str(effort), switches)
    return dict.fromkeys(switches, is_on) | variables


def _nearest_effort(template: str, effort: str, switches: list[str]) -> str:
    """Return the nearest level that the template knows, and the higher one of two that are as near."""

    def prompt(level: str) -> str:
        return prompt_for_reply(template, {**dict.fromkeys(switches, True), "reasoning_effort": level})

    otherwise = prompt(_UNKNOWN_EFFORT)
    known = [level for level in _EFFORTS if re.search(f"['\"]{level}['\"]", template) and prompt(level)]
    if _UNKNOWN_EFFORT in otherwise:  # gpt-oss is told any word, but was trained on three.
        known += THINK_EFFORTS
    elif otherwise and otherwise not in map(prompt, known):  # All other levels share a default with no name.
        return effort
    wanted = _EFFORTS.index(effort)
    ranks = sorted(map(_EFFORTS.index, known), reverse=True)
    return _EFFORTS[min(ranks, key=lambda rank: abs(rank - wanted), default=wanted)]
