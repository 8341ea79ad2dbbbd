"""Renders a chat so that nothing in it is lost, whatever roles the template knows.

Real templates raise on, or silently skip, a late system message, any system message, or tool use. The chat
is first tried as it is, and then with those turned into plain turns. Each attempt is preceded by a probe,
in which every message carries a mark, to see whether all of them reach the prompt.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from offload.chat.capabilities import (
    Tool,
    adapt_calls,
    adapt_content,
    adapt_tools,
    as_user_turns,
    calls_as_text,
    detect_capabilities,
)
from offload.chat.messages import ESCAPE_MARK, Message, join_paragraphs, normalize_messages, unique_mark
from offload.chat.sandbox import TemplateLimitError
from offload.chat.template import render_template
from offload.errors import ModelError, UsageError

_PROBE_MARK = unique_mark()  # followed by an index
_INDEX_DIGITS = 8
_END_MARK = unique_mark()  # where the message to continue ends
_QUESTION, _CALL, _RESULT = normalize_messages(
    [
        {"role": "user", "content": "?"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "tool"}}]},
        {"role": "tool", "content": "."},
    ]
)


class Rendered(NamedTuple):
    text: str
    # The end of the text, which opens the reply. A template may open it differently once it is history.
    generation_prompt: str


def render_chat(
    source: str, chat: list[Message], tools: list[Tool], variables: Mapping[str, Any]
) -> Rendered:
    """Render the prompt for a reply to `chat`, or for the rest of its final assistant message.

    If `add_generation_prompt` is given, that message is closed like any other.
    """
    continuing = chat[-1]["role"] == "assistant" and "add_generation_prompt" not in variables
    if continuing and "tool_calls" in chat[-1]:
        raise UsageError("The chat ends with a tool call. Add the tool's result as a tool message.")
    capabilities = detect_capabilities(source)
    try:
        text = _render_prompt(source, *adapt_tools(chat, tools, capabilities), variables, continuing)
    except ModelError as error:
        if not capabilities.renders_plain_chat:
            raise
        raise UsageError(
            "The chat template renders a plain chat, but not this one. Check its length, tools and "
            f"chat_template_kwargs. {error}"
        ) from error
    # The generation prompt depends only on how the chat ends, so a short chat with the same ending shows it.
    sample = [_QUESTION, _CALL, _RESULT] if chat[-1]["role"] == "tool" else [_QUESTION]
    with suppress(UsageError, ModelError):
        closed = _render_prompt(
            source, sample, [], {**variables, "add_generation_prompt": False}, continuing=False
        )
        opened = _render_prompt(
            source, [*sample, chat[-1]] if continuing else sample, [], variables, continuing
        )
        num_common = sum(takewhile(bool, map(operator.eq, closed, opened)))
        return Rendered(text, opened[num_common:].replace(ESCAPE_MARK, ""))
    return Rendered(text, "")


def _render_prompt(
    source: str, chat: list[Message], tools: list[Tool], variables: Mapping[str, Any], continuing: bool
) -> str:
    capabilities = detect_capabilities(source)
    context = {
        "tools": tools or None,
        "documents": None,
        "add_generation_prompt": not continuing,
        **variables,
    }

    def render_messages(messages: list[Message]) -> str:
        return render_template(source, context | {"messages": list(adapt_content(messages, capabilities))})

    if continuing:
        chat = [*chat[:-1], chat[-1] | {"content": f"{chat[-1]['content']}{_END_MARK} "}]
    text = _render_losslessly(render_messages, adapt_calls(chat, capabilities, source))
    if not continuing:
        return text
    head, found, tail = text.rpartition(_END_MARK)
    if not found:
        raise UsageError("The chat template drops the final assistant message. End with a user message.")
    # A template that trims messages never showed the model one that ends in a space.
    return head if tail.startswith(" ") else head.rstrip()


def _render_losslessly(render: Callable[[list[Message]], str], chat: list[Message]) -> str:
    """Render the first form of the chat from which the template drops nothing."""
    failure: Exception
    for candidate in _candidates(chat):
        marked, marks = _with_probe_marks(candidate)
        try:
            seen = {after[:_INDEX_DIGITS] for after in render(marked).split(_PROBE_MARK)[1:]}
            if marks.keys() <= seen:
                return render(candidate)
        except TemplateLimitError:
            raise
        except (UsageError, ModelError) as error:
            failure = type(error)(str(error).replace(ESCAPE_MARK, ""))
        else:
            failure = UsageError(
                f"The chat template drops a {marks[min(marks.keys() - seen)]} from this chat. "
                "Reorder the messages, or give a raw prompt."
            )
    raise failure


def _with_probe_marks(chat: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """Copy the chat with a numbered mark on all that must be rendered, and say what each one stands for."""
    marks: dict[str, str] = {}

    def mark(text: str, what: str) -> str:
        index = f"{len(marks):0{_INDEX_DIGITS}}"
        marks[index] = what
        return text + _PROBE_MARK + index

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
    """Yield ever plainer forms of the chat, each once."""
    tried = []
    for base in chat, calls_as_text(chat):
        plainer = _one_system_message(base), as_user_turns(base, "system")
        for candidate in base, *plainer, *(as_user_turns(form, "user") for form in plainer):
            if candidate not in tried:
                tried.append(candidate)
                yield candidate


def _one_system_message(chat: list[Message]) -> list[Message]:
    """Merge the opening system messages. Later ones become user turns in place, which keeps the prefix."""
    opening = [message["content"] for message in takewhile(lambda m: m["role"] == "system", chat)]
    rest = as_user_turns(chat[len(opening) :], "system")
    return [chat[0] | {"content": join_paragraphs(*opening)}, *rest] if opening else rest
