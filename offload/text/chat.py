"""Renders a chat so that nothing in it is lost, whatever roles the template knows.

Real templates raise on, or silently skip, a late system message, any system message, or tool use.
The chat is tried as given, then with those turned into plain turns. Marks in a trial rendering
show whether every message came through.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from offload.errors import ModelError, UsageError
from offload.text.escape import BREAK, unique_mark
from offload.text.messages import Message
from offload.text.meter import Overrun

_MARK = unique_mark()
_INDEX_DIGITS = 8
_END = unique_mark()


def render_chat(source: str, chat: list[Message], variables: Mapping[str, Any]) -> str:
    """The prompt for a reply to `chat`, or for the rest of its final assistant message."""
    from offload.text.template import render  # jinja2 takes 10 MB that raw prompts do not need

    continuing = chat[-1]["role"] == "assistant"
    if continuing:
        if "tool_calls" in chat[-1]:
            raise UsageError("The chat ends with a tool call. Add the tool's result as a tool message.")
        chat = [*chat[:-1], chat[-1] | {"content": f"{chat[-1]['content']}{_END} "}]
    shared = {"tools": None, "documents": None, "add_generation_prompt": not continuing, **variables}
    text = _render_whole(lambda messages: render(source, shared | {"messages": messages}), chat)
    if not continuing:
        return text
    head, found, tail = text.rpartition(_END)
    if not found:
        raise UsageError("The chat template drops the final assistant message. End with a user message.")
    # A template that trims messages never showed the model one that ends in a space.
    return head if tail.startswith(" ") else head.rstrip()


def _render_whole(render: Callable[[list[Message]], str], chat: list[Message]) -> str:
    failure: Exception
    for candidate in _candidates(chat):
        marked, marks = _marked(candidate)
        try:
            seen = {after[:_INDEX_DIGITS] for after in render(marked).split(_MARK)[1:]}
            if marks.keys() <= seen:
                return render(candidate)
        except Overrun:
            raise
        except (UsageError, ModelError) as error:
            failure = type(error)(str(error).replace(BREAK, ""))
        else:
            failure = UsageError(
                f"The chat template drops a {marks[min(marks.keys() - seen)]} from this chat. "
                "Reorder the messages, or give a raw prompt."
            )
    raise failure


def _marked(chat: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """A copy with a numbered mark on all that must be rendered, and what each number stands for."""
    marks: dict[str, str] = {}

    def mark(text: str, what: str) -> str:
        index = f"{len(marks):0{_INDEX_DIGITS}}"
        marks[index] = what
        return text + _MARK + index

    marked = [message.copy() for message in chat]
    for message in marked:
        # Templates shorten the assistant's own turns on purpose, as the model was trained.
        if message["content"] and message["role"] != "assistant":
            message["content"] = mark(message["content"], f"{message['role']} message")
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"name": mark(call["function"]["name"], "tool call")}}
                for call in message["tool_calls"]
            ]
    return marked, marks


def _candidates(chat: list[Message]) -> Iterator[list[Message]]:
    """Ever plainer forms of the chat, each once."""
    tried = []
    for base in chat, _as_user_turns([_calls_as_text(message) for message in chat], "tool"):
        for candidate in base, _one_system_message(base), _as_user_turns(base, "system"):
            if candidate not in tried:
                tried.append(candidate)
                yield candidate


def _one_system_message(chat: list[Message]) -> list[Message]:
    """Later system text stays where it was said, which also keeps the prompt's prefix."""
    opening = [message["content"] for message in takewhile(lambda m: m["role"] == "system", chat)]
    rest = _as_user_turns(chat[len(opening) :], "system")
    return [chat[0] | {"content": _paragraphs(*opening)}, *rest] if opening else rest


def _as_user_turns(chat: list[Message], role: str) -> list[Message]:
    """Has the user say what `role` said, merged with neighbours so that turns still alternate."""
    result: list[Message] = []
    previous = None
    for message in chat:
        if message["role"] not in (role, "user"):
            result.append(message)
        elif previous in (role, "user") and role in (previous, message["role"]):
            result[-1] = result[-1] | {"content": _paragraphs(result[-1]["content"], message["content"])}
        else:
            result.append(
                {"role": "user", "content": message["content"]} if message["role"] == role else message
            )
        previous = message["role"]
    return result


def _calls_as_text(message: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": _paragraphs(message["content"], *calls)}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
