"""Renders a chat so that nothing in it is lost, whatever roles the template knows.

Real templates raise on, or silently skip, a late system message, any system message, or tool use.
The chat is tried in the template's own form, then with those turned into plain turns. Marks in a
trial rendering show whether every message came through.
"""

import operator
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from offload.chat.capabilities import (
    Tool,
    as_user_turns,
    calls_as_text,
    fit_calls,
    fit_content,
    fit_tools,
    habits_of,
)
from offload.chat.messages import Message, normalize, paragraphs
from offload.chat.sandbox import Overrun
from offload.errors import ModelError, UsageError

# Keeps a message that spells a control token as text.
#
# A break goes inside each such spelling. It rides through the template, stops the tokenizer from
# matching the token, and is removed before words are formed. The prompt is thus tokenized in one
# piece, and everything around the spelling gets its usual ids.


def unique_mark() -> str:
    """Text that no prompt contains. Digits survive JSON, repr, trimming and changes of case."""
    return str(10**19 + secrets.randbits(64))


BREAK = unique_mark()


class Escaper:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        self._tokens = sorted(token for token in control_tokens if len(token) > 1)

    def __call__(self, text: str) -> str:
        return self._first_character.sub(rf"\g<0>{BREAK}", text) if self._tokens else text

    @cached_property
    def _first_character(self) -> re.Pattern[str]:
        """Only looks ahead at the rest of a spelling, so that overlapping ones are all found."""
        return re.compile(
            "|".join(
                f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in tokens)})"
                for first, tokens in groupby(self._tokens, key=lambda token: token[0])
            )
        )


_MARK = unique_mark()
_INDEX_DIGITS = 8
_END = unique_mark()
_QUESTION, _CALL, _RESULT = normalize(
    [
        {"role": "user", "content": "?"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "tool"}}]},
        {"role": "tool", "content": "."},
    ]
)


class Rendered(NamedTuple):
    text: str
    suffix: str  # its end, which opens the reply. In the history, a template may open it otherwise


def render_chat(
    source: str, chat: list[Message], tools: list[Tool], variables: Mapping[str, Any]
) -> Rendered:
    """The prompt for a reply to `chat`, or for the rest of its final assistant message.

    Where `add_generation_prompt` is given, that message is closed like any other.
    """
    continuing = chat[-1]["role"] == "assistant" and "add_generation_prompt" not in variables
    if continuing and "tool_calls" in chat[-1]:
        raise UsageError("The chat ends with a tool call. Add the tool's result as a tool message.")
    capabilities = habits_of(source)
    try:
        text = _prompt(source, *fit_tools(chat, tools, capabilities), variables, continuing)
    except ModelError as error:
        if not capabilities.works:
            raise
        raise UsageError(
            "The chat template renders a plain chat, but not this one. Check its length, tools and "
            f"chat_template_kwargs. {error}"
        ) from error
    # The suffix depends only on how the chat ends, so a short chat that ends alike shows it.
    short = [_QUESTION, _CALL, _RESULT] if chat[-1]["role"] == "tool" else [_QUESTION]
    with suppress(UsageError, ModelError):
        closed = _prompt(source, short, [], {**variables, "add_generation_prompt": False}, False)
        opened = _prompt(source, [*short, chat[-1]] if continuing else short, [], variables, continuing)
        num_alike = sum(takewhile(bool, map(operator.eq, closed, opened)))
        return Rendered(text, opened[num_alike:].replace(BREAK, ""))
    return Rendered(text, "")


def _prompt(
    source: str, chat: list[Message], tools: list[Tool], variables: Mapping[str, Any], continuing: bool
) -> str:
    from offload.chat.template import render

    capabilities = habits_of(source)
    shared = {"tools": tools or None, "documents": None, "add_generation_prompt": not continuing, **variables}

    def render_messages(messages: list[Message]) -> str:
        return render(source, shared | {"messages": list(fit_content(messages, capabilities))})

    if continuing:
        chat = [*chat[:-1], chat[-1] | {"content": f"{chat[-1]['content']}{_END} "}]
    text = _render_whole(render_messages, fit_calls(chat, capabilities, source))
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
    for base in chat, calls_as_text(chat):
        plainer = _one_system_message(base), as_user_turns(base, "system")
        for candidate in base, *plainer, *(as_user_turns(each, "user") for each in plainer):
            if candidate not in tried:
                tried.append(candidate)
                yield candidate


def _one_system_message(chat: list[Message]) -> list[Message]:
    """Later system text stays where it was said, which also keeps the prompt's prefix."""
    opening = [message["content"] for message in takewhile(lambda m: m["role"] == "system", chat)]
    rest = as_user_turns(chat[len(opening) :], "system")
    return [chat[0] | {"content": paragraphs(*opening)}, *rest] if opening else rest
