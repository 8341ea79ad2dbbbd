"""Checks the messages that clients send, and puts them in the one form that templates expect."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from offload.errors import UsageError

Message = dict[str, Any]

MAX_NESTING = 64
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SURROGATE = re.compile("[\ud800-\udfff]")


def normalize(messages: object) -> list[Message]:
    """Copies with string content, parsed tool arguments, no nulls and no `developer` role."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError("The chat is not a list of messages. Pass at least one, with a role and content.")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def check_unicode(text: str) -> None:
    if surrogate := _SURROGATE.search(text):
        raise UsageError(
            f"The prompt holds a lone surrogate (U+{ord(surrogate[0]):04X}), which is not text. "
            "Check that its source is valid UTF-8."
        )


def strings(value: object, depth: int = 0) -> Iterator[str]:
    """Every string in JSON-like data. Refuses other objects, whose methods a template could call."""
    if depth > MAX_NESTING:
        raise UsageError(f"The chat's data is nested over {MAX_NESTING} deep. Flatten it.")
    if isinstance(value, str):
        check_unicode(value)
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in (*value, *value.values()) if isinstance(value, Mapping) else value:
            yield from strings(item, depth + 1)
    elif value is not None and type(value) not in (bool, int, float):
        raise UsageError(f"The chat holds a value of type {type(value).__name__}. Pass only JSON types.")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of data that `strings` accepts, in plain dicts, lists and strings."""
    if isinstance(value, str):
        return change(str.__str__(value))
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value


def _message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise UsageError(
            f"{where} has no known role. Make it a dict whose role is one of {', '.join(_ROLES)}."
        )
    # Templates test for keys, and would print a null as "None".
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    message["content"] = _content(message.get("content", ""), where)
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise UsageError(f"The tool_calls of {where} are of type {type(calls).__name__}. Pass a list.")
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    return message


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise UsageError(
            f"The content of {where} is of type {type(content).__name__}. Pass a string or parts."
        )
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise UsageError(
                f"{where} has a part of type {kind!r} with no text, and only text is supported. "
                'Pass parts as {"type": "text", "text": "..."}.'
            )
    return "".join(part["text"] for part in content)


def _tool_call(call: Any, where: str) -> Message:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UsageError(
            f"A tool call in {where} names no function. Give it a `function` with a `name` and `arguments`."
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model's malformed call is still history
            arguments = json.loads(arguments)
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}
