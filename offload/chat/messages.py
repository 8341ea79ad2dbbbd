"""Checks the messages that clients send, and puts them in the one form that templates expect."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from offload.errors import UsageError

Message = dict[str, Any]

MAX_NESTING = 64
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SURROGATE = re.compile("[\ud800-\udfff]")


def normalize(messages: object) -> list[Message]:
    """Copies with string content, parsed tool arguments, no nulls and no `developer` role.

    Reasoning is under `REASONING`. Each call has an id, and its result that id and its name.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError("The chat is not a list of messages. Pass at least one, with a role and content.")
    chat = [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]
    _pair_calls_with_results(chat)
    return chat


def normalize_tools(tools: object) -> list[dict[str, Any]]:
    if not isinstance(tools, list | tuple):
        raise UsageError(f"tools is of type {type(tools).__name__}. Pass a list.")
    checked = [_tool(tool, f"tools[{i}]") for i, tool in enumerate(tools)]
    for name, count in Counter(tool["function"]["name"] for tool in checked).most_common(1):
        if count > 1:
            raise UsageError(f"{count} tools are named {name!r:.80}. Give each its own name.")
    return checked


def normalize_variables(variables: object) -> dict[str, Any]:
    """A template's variables. A null is left out, since templates test whether one is defined."""
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise UsageError("chat_template_kwargs is not a dict with names as its keys. Pass one.")
    given = _without_nulls(variables)
    for name in "messages", "tools":
        if name in given:
            raise UsageError(f"chat_template_kwargs cannot hold {name}. Pass them by themselves.")
    if not isinstance(given.get("add_generation_prompt", True), bool):
        raise UsageError("add_generation_prompt is not a boolean. Pass true or false.")
    return given


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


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


def _without_nulls(given: Mapping[str, Any]) -> dict[str, Any]:
    """Templates test for keys, and would print a null as "None"."""
    return {key: value for key, value in given.items() if value is not None}


def _message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise UsageError(
            f"{where} has no known role. Make it a dict whose role is one of {', '.join(_ROLES)}."
        )
    message = _without_nulls(given)
    if message["role"] == "developer":
        message["role"] = "system"
    message["content"] = _content(message.get("content", ""), where)
    for key in *REASONING_KEYS, "name", "tool_call_id":
        if not isinstance(message.get(key, ""), str):
            raise UsageError(f"The {key} of {where} is of type {type(message[key]).__name__}. Pass a string.")
    reasonings = [text for key in REASONING_KEYS if (text := message.pop(key, ""))]
    if reasonings and message["role"] == "assistant":
        message[REASONING] = reasonings[0]
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant":
            raise UsageError(f"{where} has tool_calls, but only the assistant calls tools. Change its role.")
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
    if not isinstance(call.get("id"), str | None):
        raise UsageError(
            f"A tool call in {where} has an id of type {type(call['id']).__name__}. Pass a string."
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model's malformed call is still history
            arguments = json.loads(arguments)
    return {"type": "function", **_without_nulls(call), "function": {**function, "arguments": arguments}}


def _pair_calls_with_results(chat: list[Message]) -> None:
    """A result that does not say which call it answers takes the first that is still open."""
    unanswered: dict[str, str] = {}  # each call's name, by id
    for i, message in enumerate(chat):
        if "tool_calls" in message:
            for number, call in enumerate(message["tool_calls"]):
                call["id"] = call.get("id") or f"call_{i}_{number}"
            unanswered = {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        elif message["role"] == "tool" and unanswered:
            call_id = message["tool_call_id"] = message.get("tool_call_id") or next(iter(unanswered))
            if call_id in unanswered:
                message.setdefault("name", unanswered.pop(call_id))


def _tool(tool: Any, where: str) -> dict[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        raise UsageError(
            f"{where} is not a function, the only kind of tool that is supported. "
            'Pass {"type": "function", "function": {"name": ..., "parameters": ...}}.'
        )
    function = _without_nulls(function)
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise UsageError(f"The function of {where} has no name. Give it one, as a string.")
    if not isinstance(function.get("description", ""), str):
        raise UsageError(f"The description of {where} is not text. Pass a string.")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, Mapping) or not isinstance(parameters.get("properties", {}), Mapping):
        raise UsageError(f"The parameters of {where} do not describe an object. Pass a JSON schema of one.")
    return {"type": "function", **tool, "function": function}
