"""Puts tools, calls and reasoning in the form that a template takes, or in text if it has none."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from offload.text.habits import Habits, with_reasoning_as
from offload.text.messages import REASONING, Message, paragraphs

Tool = dict[str, Any]

_EXAMPLE_CALL = '<tool_call>{"name": "tool_name", "arguments": {"argument_name": "value"}}</tool_call>'
_LIST_OPENER = "<|tool_call|>"  # Granite's template asks for this and a JSON list, but renders no calls
_SHORT_ID = re.compile("[0-9A-Za-z]{9}")  # Mistral's


def fit_tools(chat: list[Message], tools: list[Tool], habits: Habits) -> tuple[list[Message], list[Tool]]:
    """If the template ignores tools, the system message describes them."""
    if habits.needs_descriptions:
        blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [tool | {"function": _with_defaults(tool["function"], blanks)} for tool in tools]
    if habits.lists_tools or not tools:
        return chat, tools
    description = paragraphs(
        "You can call these tools:",
        "\n".join(_json(tool["function"]) for tool in tools),
        f"To call one, write this and wait for its result:\n{habits.example_call or _EXAMPLE_CALL}",
    )
    system, *rest = chat if chat[0]["role"] == "system" else [{"role": "system", "content": ""}, *chat]
    return [system | {"content": paragraphs(system["content"], description)}, *rest], []


def fit_calls(chat: list[Message], habits: Habits, source: str) -> list[Message]:
    """A call that the template would drop is written as the model was asked to write it."""
    if not habits.renders_calls:
        if _LIST_OPENER in source:
            return [_calls_as_list(message) for message in chat]
        return calls_as_text(chat)
    if not habits.takes_parallel_calls:
        chat = list(_one_call_a_turn(chat))
    return [_fit_message(message, habits) for message in chat]


def fit_content(chat: list[Message], habits: Habits) -> Iterator[Message]:
    """The last step, since the content that it leaves may not be a string."""
    for message in chat:
        if habits.needs_null_content and "tool_calls" in message:
            if message["content"]:
                yield {"role": "assistant", "content": message["content"]}
            yield message | {"content": None}
        else:
            yield with_reasoning_as(habits.reasoning_key, message)


def calls_as_text(chat: list[Message]) -> list[Message]:
    """Tool use in plain turns, which every template renders."""
    return as_user_turns([_as_text(message) for message in chat], "tool")


def as_user_turns(chat: list[Message], role: str) -> list[Message]:
    """Has the user say what `role` said, merged with neighbours so that turns still alternate."""
    result: list[Message] = []
    previous = None
    for message in chat:
        if message["role"] not in (role, "user"):
            result.append(message)
        elif previous in (role, "user") and role in (previous, message["role"]):
            result[-1] = result[-1] | {"content": paragraphs(result[-1]["content"], message["content"])}
        else:
            result.append(
                {"role": "user", "content": message["content"]} if message["role"] == role else message
            )
        previous = message["role"]
    return result


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return message | {"content": f"<tool_response>{message['content']}</tool_response>"}
    rest, calls = _take_calls(message)
    texts = [rest["content"], *(f"<tool_call>{_json(call)}</tool_call>" for call in calls)]
    return rest | {"content": "\n".join(filter(None, texts))}


def _calls_as_list(message: Message) -> Message:
    rest, calls = _take_calls(message)
    return rest | {"content": rest["content"] + _LIST_OPENER + _json(calls)} if calls else message


def _take_calls(message: Message) -> tuple[Message, list[dict[str, Any]]]:
    rest = message.copy()
    functions = [call["function"] for call in rest.pop("tool_calls", ())]
    return rest, [{"name": function["name"], "arguments": function["arguments"]} for function in functions]


def _one_call_a_turn(chat: list[Message]) -> Iterator[Message]:
    """Each of a message's calls gets a turn of its own, just before its result."""
    opening: Message = {}  # what the first of those turns says besides
    waiting: list[Message] = []

    def turn(call: Message) -> Message:
        nonlocal opening
        waiting.remove(call)
        message, opening = opening, {"role": "assistant", "content": ""}
        return message | {"tool_calls": [call]}

    for message in chat:
        if message["role"] != "tool":
            yield from map(turn, waiting.copy())
        elif call := next((call for call in waiting if call["id"] == message.get("tool_call_id")), None):
            yield turn(call)
        elif waiting:
            yield turn(waiting[0])
        if len(message.get("tool_calls", ())) > 1:
            opening, waiting = message, message["tool_calls"].copy()
        else:
            yield message
    yield from map(turn, waiting.copy())


def _fit_message(message: Message, habits: Habits) -> Message:
    message = message.copy()
    if "tool_call_id" in message:
        message["tool_call_id"] = _fit_id(message["tool_call_id"], habits)
    if "tool_calls" in message:
        message["tool_calls"] = [_fit_call(call, habits) for call in message["tool_calls"]]
        if REASONING in message and not habits.takes_content_beside_reasoning:
            message |= {REASONING: paragraphs(message[REASONING], message["content"]), "content": ""}
    return message


def _fit_call(call: Message, habits: Habits) -> Message:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, Mapping):
        arguments = arguments if habits.takes_object_arguments else _json(arguments)
    elif habits.takes_text_arguments:
        arguments = arguments if isinstance(arguments, str) else _json(arguments)
    else:  # a model's malformed call
        arguments = {"arguments": arguments}
    return call | {"id": _fit_id(call["id"], habits), "function": call["function"] | {"arguments": arguments}}


def _fit_id(call_id: str, habits: Habits) -> str:
    if habits.takes_long_ids or _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _with_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return given | {key: value for key, value in defaults.items() if key not in given}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
