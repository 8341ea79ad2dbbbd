"""Probes what a chat template does with tools and reasoning, and adapts a chat to that.

Tools, calls and reasoning are put in the form that the template takes, or written as text if it takes none.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from offload.chat.messages import REASONING, REASONING_KEYS, Message, join_paragraphs
from offload.chat.sandbox import TemplateLimitError
from offload.chat.template import render_template
from offload.errors import OffloadError

Tool = dict[str, Any]

_THINKING_PART = "part"  # a `reasoning_key` that stands for a `thinking` part of the content
_DEFAULT_EXAMPLE = '<tool_call>{"name": "tool_name", "arguments": {"argument_name": "value"}}</tool_call>'
_LIST_OPENER = "<|tool_call|>"  # Granite's template asks for this and a JSON list, but renders no calls
_SHORT_ID_PATTERN = re.compile("[0-9A-Za-z]{9}")  # the only call ids that Mistral's templates take

# The probes are small chats made of these.
_USER = {"role": "user", "content": "QUESTION"}
_SHORT_ID, _LONG_ID = "a1b2c3d4e", "call_a1b2c3d4e5f6"
_NAME, _KEY = "tool_name", "argument_name"
_ARGUMENTS, _ARGUMENTS_TEXT = {_KEY: "value"}, f'{{"{_KEY}": "value"}}'
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "Any."}}}


@dataclass(frozen=True)
class TemplateCapabilities:
    renders_plain_chat: bool
    lists_tools: bool
    needs_tool_descriptions: bool
    needs_null_content: bool  # in a message that calls a tool
    takes_object_arguments: bool
    takes_text_arguments: bool
    takes_long_ids: bool
    takes_parallel_calls: bool
    takes_content_beside_reasoning: bool  # in a message that calls a tool
    reasoning_key: str
    example_call: str  # in the template's own syntax, or empty if that is unknown

    @property
    def renders_calls(self) -> bool:
        return self.takes_object_arguments or self.takes_text_arguments


@lru_cache(maxsize=4)
def detect_capabilities(source: str) -> TemplateCapabilities:
    def probe(*messages: Message, **variables: Any) -> str:
        """Render a user's question followed by `messages`. Return nothing if the template fails."""
        defaults = {"bos_token": "", "eos_token": "", "tools": None, "add_generation_prompt": False}
        try:
            return render_template(source, defaults | variables | {"messages": [_USER, *messages]})
        except TemplateLimitError:
            raise
        except OffloadError:
            return ""

    def lists_tool(**function: Any) -> bool:
        return _NAME in probe(tools=[{"type": "function", "function": {"name": _NAME, **function}}])

    def shows_call(content: str | None) -> bool:
        return any(_KEY in probe(*_call_and_result(content, form)) for form in (_ARGUMENTS, _ARGUMENTS_TEXT))

    blank = None if not shows_call("") and shows_call(None) else ""
    as_object, as_text = (
        probe(*_call_and_result(blank, _ARGUMENTS)),
        probe(*_call_and_result(blank, _ARGUMENTS_TEXT)),
    )
    # A template that prints whatever it is given would show an object as Python writes it.
    takes_objects = _NAME in as_object and _KEY in as_object and str(_ARGUMENTS) not in as_object
    arguments = _ARGUMENTS if takes_objects else _ARGUMENTS_TEXT
    calling, result = _call_and_result(blank, arguments)
    second, other_result = _call_and_result(blank, arguments, "f6g7h8i9j", "other_name")
    both = calling | {"tool_calls": calling["tool_calls"] + second["tool_calls"]}
    key = _reasoning_key(probe, calling, result)
    with_everything = _with_reasoning_as(key, calling | {"content": "ANSWER", REASONING: "THOUGHT"})
    lists_tools = lists_tool(description="Any.", parameters=_PARAMETERS)
    return TemplateCapabilities(
        renders_plain_chat=bool(probe()),
        lists_tools=lists_tools,
        needs_tool_descriptions=lists_tools and not lists_tool(),
        needs_null_content=blank is None,
        takes_object_arguments=takes_objects,
        takes_text_arguments=_NAME in as_text and _KEY in as_text,
        takes_long_ids=bool(probe(*_call_and_result(blank, arguments, _LONG_ID))),
        takes_parallel_calls=probe(both, result, other_result).count(_KEY) > 1,
        takes_content_beside_reasoning=bool(probe(with_everything, result)),
        reasoning_key=key,
        example_call=_example_call(probe, calling),
    )


def _call_and_result(
    content: str | None, arguments: object, call_id: str = _SHORT_ID, name: str = _NAME
) -> tuple[Message, Message]:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return (
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": "RESULT", "tool_call_id": call_id, "name": name},
    )


def _reasoning_key(probe: Callable[..., str], calling: Message, result: Message) -> str:
    for key in *REASONING_KEYS, _THINKING_PART:
        for first, *rest in [{"role": "assistant", "content": "ANSWER"}], [calling, result]:
            text = probe(_with_reasoning_as(key, first | {REASONING: "THOUGHT"}), *rest)
            if "THOUGHT" in text and "'THOUGHT'" not in text:
                return key
    return REASONING  # the template may still read it, if some variable says so


def _example_call(probe: Callable[..., str], calling: Message) -> str:
    """Return what a turn with a tool call has where a plain turn has its content."""
    before, _, after = probe({"role": "assistant", "content": "ANSWER"}).partition("ANSWER")
    text = probe(calling)
    if _NAME in text and text.startswith(before):
        return text.removeprefix(before).removesuffix(after).strip()
    return ""


def adapt_tools(
    chat: list[Message], tools: list[Tool], capabilities: TemplateCapabilities
) -> tuple[list[Message], list[Tool]]:
    """Return the chat and tools to render. If the template ignores tools, the system message lists them."""
    if capabilities.needs_tool_descriptions:
        defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [tool | {"function": _with_defaults(tool["function"], defaults)} for tool in tools]
    if capabilities.lists_tools or not tools:
        return chat, tools
    description = join_paragraphs(
        "You can call these tools:",
        "\n".join(_json(tool["function"]) for tool in tools),
        f"To call one, write this and wait for its result:\n{capabilities.example_call or _DEFAULT_EXAMPLE}",
    )
    system, *rest = chat if chat[0]["role"] == "system" else [{"role": "system", "content": ""}, *chat]
    return [system | {"content": join_paragraphs(system["content"], description)}, *rest], []


def adapt_calls(chat: list[Message], capabilities: TemplateCapabilities, source: str) -> list[Message]:
    """Adapt the tool calls. If the template would drop them, write them as the model is asked to."""
    if not capabilities.renders_calls:
        if _LIST_OPENER in source:
            return [_calls_as_list(message) for message in chat]
        return calls_as_text(chat)
    if not capabilities.takes_parallel_calls:
        chat = list(_one_call_per_turn(chat))
    return [_adapt_message(message, capabilities) for message in chat]


def adapt_content(chat: list[Message], capabilities: TemplateCapabilities) -> Iterator[Message]:
    """Adapt content and reasoning. This must come last, since the new content may not be a string."""
    for message in chat:
        if capabilities.needs_null_content and "tool_calls" in message:
            if message["content"]:
                yield {"role": "assistant", "content": message["content"]}
            yield message | {"content": None}
        else:
            yield _with_reasoning_as(capabilities.reasoning_key, message)


def calls_as_text(chat: list[Message]) -> list[Message]:
    """Write tool calls and results as plain turns, which every template renders."""
    return as_user_turns([_as_text(message) for message in chat], "tool")


def as_user_turns(chat: list[Message], role: str) -> list[Message]:
    """Turn the messages of `role` into the user's, merged with neighbours so that turns still alternate."""
    result: list[Message] = []
    previous = None
    for message in chat:
        if message["role"] not in (role, "user"):
            result.append(message)
        elif previous in (role, "user") and role in (previous, message["role"]):
            result[-1] = result[-1] | {"content": join_paragraphs(result[-1]["content"], message["content"])}
        elif message["role"] == role:
            result.append({"role": "user", "content": message["content"]})
        else:
            result.append(message)
        previous = message["role"]
    return result


def _with_reasoning_as(key: str, message: Message) -> Message:
    if REASONING not in message:
        return message
    rest = message.copy()
    reasoning = rest.pop(REASONING)
    if key != _THINKING_PART:
        return rest | {key: reasoning}
    text = [{"type": "text", "text": rest["content"]}] if rest["content"] else []
    return rest | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return message | {"content": f"<tool_response>{message['content']}</tool_response>"}
    rest, calls = _split_off_calls(message)
    texts = [rest["content"], *(f"<tool_call>{_json(call)}</tool_call>" for call in calls)]
    return rest | {"content": "\n".join(filter(None, texts))}


def _calls_as_list(message: Message) -> Message:
    rest, calls = _split_off_calls(message)
    return rest | {"content": rest["content"] + _LIST_OPENER + _json(calls)} if calls else message


def _split_off_calls(message: Message) -> tuple[Message, list[dict[str, Any]]]:
    rest = message.copy()
    functions = [call["function"] for call in rest.pop("tool_calls", ())]
    return rest, [{"name": function["name"], "arguments": function["arguments"]} for function in functions]


def _one_call_per_turn(chat: list[Message]) -> Iterator[Message]:
    """Give each of a message's calls a turn of its own, just before its result."""
    opening: Message = {}  # the rest of the message, which goes into the first of those turns
    waiting: list[Message] = []

    def turn(call: Message) -> Message:
        nonlocal opening
        waiting.remove(call)
        message = opening | {"tool_calls": [call]}
        opening = {"role": "assistant", "content": ""}
        return message

    for message in chat:
        if message["role"] != "tool":
            yield from map(turn, waiting.copy())
        elif call := next((call for call in waiting if call["id"] == message.get("tool_call_id")), None):
            yield turn(call)
        elif waiting:
            yield turn(waiting[0])
        if len(message.get("tool_calls", ())) > 1:
            opening = message
            waiting = message["tool_calls"].copy()
        else:
            yield message
    yield from map(turn, waiting.copy())


def _adapt_message(message: Message, capabilities: TemplateCapabilities) -> Message:
    message = message.copy()
    if "tool_call_id" in message:
        message["tool_call_id"] = _adapt_id(message["tool_call_id"], capabilities)
    if "tool_calls" in message:
        message["tool_calls"] = [_adapt_call(call, capabilities) for call in message["tool_calls"]]
        if REASONING in message and not capabilities.takes_content_beside_reasoning:
            message |= {REASONING: join_paragraphs(message[REASONING], message["content"]), "content": ""}
    return message


def _adapt_call(call: Message, capabilities: TemplateCapabilities) -> Message:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, Mapping):
        arguments = arguments if capabilities.takes_object_arguments else _json(arguments)
    elif capabilities.takes_text_arguments:
        arguments = arguments if isinstance(arguments, str) else _json(arguments)
    else:  # the model's call was malformed
        arguments = {"arguments": arguments}
    function = call["function"] | {"arguments": arguments}
    return call | {"id": _adapt_id(call["id"], capabilities), "function": function}


def _adapt_id(call_id: str, capabilities: TemplateCapabilities) -> str:
    if capabilities.takes_long_ids or _SHORT_ID_PATTERN.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _with_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return given | {key: value for key, value in defaults.items() if key not in given}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
