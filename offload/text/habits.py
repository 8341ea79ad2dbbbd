"""What a chat template does with tools and reasoning, found by rendering small chats."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from offload.errors import OffloadError
from offload.text.messages import REASONING, REASONING_KEYS, Message
from offload.text.meter import Overrun

AS_PART = "part"  # reasoning as a `thinking` part of the content, in place of a key

_USER = {"role": "user", "content": "QUESTION"}
_SHORT_ID, _LONG_ID = "a1b2c3d4e", "call_a1b2c3d4e5f6"
_NAME, _KEY = "tool_name", "argument_name"
_ARGUMENTS, _ARGUMENTS_TEXT = {_KEY: "value"}, f'{{"{_KEY}": "value"}}'
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "Any."}}}

Render = Callable[..., str]


@dataclass(frozen=True)
class Habits:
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
def habits_of(source: str) -> Habits:
    from offload.text.template import render  # jinja2 takes 10 MB that raw prompts do not need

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
    return Habits(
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
