"""What a chat template does with tools and reasoning, found by rendering small chats."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from offload.chat.messages import REASONING, REASONING_KEYS, Message, paragraphs
from offload.chat.sandbox import Overrun
from offload.errors import OffloadError

AS_PART = "part"  # reasoning as a `thinking` part of the content, in place of a key

_USER = {"role": "user", "content": "QUESTION"}
_SHORT_ID, _LONG_ID = "a1b2c3d4e", "call_a1b2c3d4e5f6"
_NAME, _KEY = "tool_name", "argument_name"
_ARGUMENTS, _ARGUMENTS_TEXT = {_KEY: "value"}, f'{{"{_KEY}": "value"}}'
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "Any."}}}

Render = Callable[..., str]


@dataclass(frozen=True)
class TemplateCapabilities:
    works: bool  # on a plain chat
    lists_tools: bool
    needs_descriptions: bool  # of tools
    needs_null_content: bool  # to render a message's calls
    takes_object_arguments: bool
    takes_text_arguments: bool
    takes_long_ids: bool
    takes_parallel_calls: bool
    takes_content_beside_reasoning: bool  # in a message that calls a tool
    reasoning_key: str
    example_call: str  # in the template's own syntax, if that can be told

    @property
    def renders_calls(self) -> bool:
        return self.takes_object_arguments or self.takes_text_arguments


def with_reasoning_as(key: str, message: Message) -> Message:
    if REASONING not in message:
        return message
    rest = message.copy()
    reasoning = rest.pop(REASONING)
    if key != AS_PART:
        return rest | {key: reasoning}
    text = [{"type": "text", "text": rest["content"]}] if rest["content"] else []
    return rest | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}


@lru_cache(maxsize=4)
def habits_of(source: str) -> TemplateCapabilities:
    from offload.chat.template import render

    def attempt(*messages: Message, **variables: Any) -> str:
        """Empty if the template fails."""
        usual = {"bos_token": "", "eos_token": "", "tools": None, "add_generation_prompt": False}
        try:
            return render(source, usual | variables | {"messages": [_USER, *messages]})
        except Overrun:
            raise
        except OffloadError:
            return ""

    def lists(**function: Any) -> bool:
        return _NAME in attempt(tools=[{"type": "function", "function": {"name": _NAME, **function}}])

    def shows_call(content: str | None) -> bool:
        return any(_KEY in attempt(*_use(content, each)) for each in (_ARGUMENTS, _ARGUMENTS_TEXT))

    blank = None if not shows_call("") and shows_call(None) else ""
    as_object, as_text = attempt(*_use(blank, _ARGUMENTS)), attempt(*_use(blank, _ARGUMENTS_TEXT))
    # One that prints whatever it is given would show an object as Python writes it.
    takes_objects = _NAME in as_object and _KEY in as_object and str(_ARGUMENTS) not in as_object
    arguments = _ARGUMENTS if takes_objects else _ARGUMENTS_TEXT
    calling, result = _use(blank, arguments)
    second, other_result = _use(blank, arguments, "f6g7h8i9j", "other_name")
    both = calling | {"tool_calls": calling["tool_calls"] + second["tool_calls"]}
    key = _reasoning_key(attempt, calling, result)
    crowded = with_reasoning_as(key, calling | {"content": "ANSWER", REASONING: "THOUGHT"})
    lists_tools = lists(description="Any.", parameters=_PARAMETERS)
    return TemplateCapabilities(
        works=bool(attempt()),
        lists_tools=lists_tools,
        needs_descriptions=lists_tools and not lists(),
        needs_null_content=blank is None,
        takes_object_arguments=takes_objects,
        takes_text_arguments=_NAME in as_text and _KEY in as_text,
        takes_long_ids=bool(attempt(*_use(blank, arguments, _LONG_ID))),
        takes_parallel_calls=attempt(both, result, other_result).count(_KEY) > 1,
        takes_content_beside_reasoning=bool(attempt(crowded, result)),
        reasoning_key=key,
        example_call=_example_call(attempt, calling),
    )


def _use(
    content: str | None, arguments: object, call_id: str = _SHORT_ID, name: str = _NAME
) -> tuple[Message, Message]:
    """A call and its result."""
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return (
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": "RESULT", "tool_call_id": call_id, "name": name},
    )


def _reasoning_key(attempt: Render, calling: Message, result: Message) -> str:
    for key in *REASONING_KEYS, AS_PART:
        for first, *rest in [{"role": "assistant", "content": "ANSWER"}], [calling, result]:
            text = attempt(with_reasoning_as(key, first | {REASONING: "THOUGHT"}), *rest)
            if "THOUGHT" in text and "'THOUGHT'" not in text:
                return key
    return REASONING  # it may still be read, when a variable asks for that


def _example_call(attempt: Render, calling: Message) -> str:
    """What stands in a turn with a call where another turn has its content."""
    before, _, after = attempt({"role": "assistant", "content": "ANSWER"}).partition("ANSWER")
    text = attempt(calling)
    return (
        text.removeprefix(before).removesuffix(after).strip()
        if _NAME in text and text.startswith(before)
        else ""
    )


# Puts tools, calls and reasoning in the form that a template takes, or in text if it has none.


Tool = dict[str, Any]

_EXAMPLE_CALL = '<tool_call>{"name": "tool_name", "arguments": {"argument_name": "value"}}</tool_call>'
_LIST_OPENER = "<|tool_call|>"  # Granite's template asks for this and a JSON list, but renders no calls
_SHORT_ID_PATTERN = re.compile("[0-9A-Za-z]{9}")  # Mistral's


def fit_tools(
    chat: list[Message], tools: list[Tool], capabilities: TemplateCapabilities
) -> tuple[list[Message], list[Tool]]:
    """If the template ignores tools, the system message describes them."""
    if capabilities.needs_descriptions:
        blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [tool | {"function": _with_defaults(tool["function"], blanks)} for tool in tools]
    if capabilities.lists_tools or not tools:
        return chat, tools
    description = paragraphs(
        "You can call these tools:",
        "\n".join(_json(tool["function"]) for tool in tools),
        f"To call one, write this and wait for its result:\n{capabilities.example_call or _EXAMPLE_CALL}",
    )
    system, *rest = chat if chat[0]["role"] == "system" else [{"role": "system", "content": ""}, *chat]
    return [system | {"content": paragraphs(system["content"], description)}, *rest], []


def fit_calls(chat: list[Message], capabilities: TemplateCapabilities, source: str) -> list[Message]:
    """A call that the template would drop is written as the model was asked to write it."""
    if not capabilities.renders_calls:
        if _LIST_OPENER in source:
            return [_calls_as_list(message) for message in chat]
        return calls_as_text(chat)
    if not capabilities.takes_parallel_calls:
        chat = list(_one_call_a_turn(chat))
    return [_fit_message(message, capabilities) for message in chat]


def fit_content(chat: list[Message], capabilities: TemplateCapabilities) -> Iterator[Message]:
    """The last step, since the content that it leaves may not be a string."""
    for message in chat:
        if capabilities.needs_null_content and "tool_calls" in message:
            if message["content"]:
                yield {"role": "assistant", "content": message["content"]}
            yield message | {"content": None}
        else:
            yield with_reasoning_as(capabilities.reasoning_key, message)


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


def _fit_message(message: Message, capabilities: TemplateCapabilities) -> Message:
    message = message.copy()
    if "tool_call_id" in message:
        message["tool_call_id"] = _fit_id(message["tool_call_id"], capabilities)
    if "tool_calls" in message:
        message["tool_calls"] = [_fit_call(call, capabilities) for call in message["tool_calls"]]
        if REASONING in message and not capabilities.takes_content_beside_reasoning:
            message |= {REASONING: paragraphs(message[REASONING], message["content"]), "content": ""}
    return message


def _fit_call(call: Message, capabilities: TemplateCapabilities) -> Message:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, Mapping):
        arguments = arguments if capabilities.takes_object_arguments else _json(arguments)
    elif capabilities.takes_text_arguments:
        arguments = arguments if isinstance(arguments, str) else _json(arguments)
    else:  # a model's malformed call
        arguments = {"arguments": arguments}
    return call | {
        "id": _fit_id(call["id"], capabilities),
        "function": call["function"] | {"arguments": arguments},
    }


def _fit_id(call_id: str, capabilities: TemplateCapabilities) -> str:
    if capabilities.takes_long_ids or _SHORT_ID_PATTERN.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _with_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return given | {key: value for key, value in defaults.items() if key not in given}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
