"""Reading one field of a request's body. A null is the same as no field."""

from collections.abc import Mapping
from typing import Any

import pydantic_core

from offload.errors import UsageError
from offload.inputs import Rule, is_integer, nests_within
from offload.text.messages import MAX_NESTING

Body = Mapping[str, Any]

FLAG = Rule("true or false", lambda value: isinstance(value, bool))
STRING = Rule("a string", lambda value: isinstance(value, str))
LIST = Rule("a list", lambda value: isinstance(value, list))
OBJECT = Rule("a JSON object", lambda value: isinstance(value, dict))


def up_to(most: int) -> Rule:
    return Rule(f"a whole number from 0 to {most}", lambda value: is_integer(value) and 0 <= value <= most)


def optional(body: Body, name: str, rule: Rule, default: Any = None) -> Any:
    return default if body.get(name) is None else required(body, name, rule)


def required(body: Body, name: str, rule: Rule) -> Any:
    if body.get(name) is None:
        raise UsageError(f"{name} is missing. It must be {rule.wanted}.")
    rule.check(name, body[name])
    return body[name]


def parsed_json(data: bytes | bytearray, what: str) -> Any:
    """Unlike the standard parser, this refuses lone surrogates and deep nesting, and decodes no copy."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise UsageError(f"{what} is not valid JSON: {error}.") from None


def checked_body(body: Any) -> Body:
    """Refuses what is not an object, or is too deep for code that recurses."""
    OBJECT.check("The request's body", body)
    if not nests_within(body, MAX_NESTING):
        raise UsageError(f"The request's body is nested over {MAX_NESTING} deep. Flatten it.")
    return dict(body)
