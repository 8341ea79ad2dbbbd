"""Validates the messages and tools that clients send, and normalizes them."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from offload.errors import UsageError
from offload.inputs import Validator

Message = dict[str, Any]
Tool = dict[str, Any]

MAX_NESTING = 64
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking")
_ROLES = ("system", "developer", "user", "assistant", "tool")
# Other APIs and templates keep a message's substance under these keys.
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "video", "files", "attachments")
_CONTENT_KEYS = frozenset(
    {*_MEDIA_KEYS, "text", "documents", "tools", "tool_call", "toolCalls", "function_calls", "tool_responses"}
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_MISPLACED_PARTS = ("tool_use", "tool_result", "tool-call", "tool-result")  # These belong in other fields.
# A message that has no content may have these, which are either rendered or not meant for the model.
_USUAL_KEYS = frozenset(
    {"role", "name", "tool_call_id", "id", "type", "status", "model", "finish_reason", "timestamp"}
    | {"cache_control", "metadata", "provider_specific_fields", "reasoning_details", "thinking_blocks"}
)
# Other APIs have these where OpenAI's has `arguments` in a call, and `parameters` in a tool.
_ARGUMENT_KEYS = ("arguments", "args", "input", "params", "parameters")
_SCHEMA_KEYS = (*_ARGUMENT_KEYS, "schema", "args_schema", "input_schema", "inputSchema", "properties")
_SURROGATE = re.compile("[\ud800-\udfff]")


def normalize_messages(messages: object) -> list[Message]:
    """Return copies with string content, parsed tool arguments, no nulls and no `developer` role.

    Reasoning is under `REASONING`. Each tool call has an id, and its result has that id and the tool's name.
    What the model cannot read is refused in the message that the user has just written, and noted elsewhere.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError("The chat is not a list of messages. Pass at least one, with a role and content.")
    latest = _latest_question(messages)
    chat = [_normalize_message(each, f"messages[{i}]", is_new=i == latest) for i, each in enumerate(messages)]
    _pair_calls_with_results(chat)
    return chat


def with_opening(chat: list[Message], opening: Sequence[Mapping[str, str]]) -> list[Message]:
    """Put a model's own messages before a chat. The chat's system message replaces the model's."""
    if chat[0]["role"] == "system":
        return [chat[0], *(dict(each) for each in opening if each["role"] != "system"), *chat[1:]]
    return [*map(dict, opening), *chat]


def unusual_keys(messages: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """Return the keys outside OpenAI's format that hold something for the model, each with a message's index.

    Clients add many keys of their own. One counts if it is known to carry content, or if the message has
    nothing else to say.
    """
    found: dict[str, int] = {}
    latest = _latest_question(messages)
    for i, message in enumerate(messages):
        has_substance = message.get("content") is not None or any(
            message.get(key) for key in ("tool_calls", "function_call", "refusal", *REASONING_KEYS)
        )
        for key, value in message.items():
            is_suspect = key in _CONTENT_KEYS if has_substance else key not in _USUAL_KEYS
            if key in _MEDIA_KEYS and i != latest:
                continue
            if is_suspect and value != message.get("content") and any(iter_strings(value)):
                found.setdefault(str(key), i)
    return found


def normalize_tools(tools: object) -> list[dict[str, Any]]:
    if not isinstance(tools, list | tuple):
        raise UsageError(f"tools is of type {type(tools).__name__}. Pass a list.")
    checked = [_normalize_tool(tool, f"tools[{i}]") for i, tool in enumerate(tools)]
    for name, count in Counter(tool["function"]["name"] for tool in checked).most_common(1):
        if count > 1:
            raise UsageError(f"{count} tools are named {name!r:.80}. Give each its own name.")
    return checked


def is_strict(tool: Mapping[str, Any]) -> bool:
    """Return whether a normalized tool's arguments must follow its schema."""
    strict = tool["function"].get("strict", tool.get("strict"))
    Validator("true or false", lambda value: value is None or isinstance(value, bool)).check("strict", strict)
    return bool(strict)


def normalize_variables(variables: object) -> dict[str, Any]:
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise UsageError("chat_template_kwargs is not a dict with names as its keys. Pass one.")
    given = _without_nulls(variables)
    for name in "messages", "tools":
        if name in given:
            raise UsageError(f"chat_template_kwargs cannot hold {name}. Pass them by themselves.")
    if not isinstance(given.get("add_generation_prompt", True), bool):
        raise UsageError("add_generation_prompt is not a boolean. Pass true or false.")
    return given


def join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def check_unicode(text: str) -> None:
    if surrogate := _SURROGATE.search(text):
        raise UsageError(
            f"The prompt holds a lone surrogate (U+{ord(surrogate[0]):04X}), which is not text. "
            "Check that its source is valid UTF-8."
        )


def valid_unicode(text: str) -> str:
    """Replace each half of a character, as JavaScript leaves when it cuts a string, by U+FFFD."""
    return (
        text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if _SURROGATE.search(text)
        else text
    )


def iter_strings(value: object, depth: int = 0) -> Iterator[str]:
    """Yield every string in JSON-like data. Refuse other objects, whose methods a template could call."""
    if depth > MAX_NESTING:
        raise UsageError(f"The chat's data is nested over {MAX_NESTING} deep. Flatten it.")
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in (*value, *value.values()) if isinstance(value, Mapping) else value:
            yield from iter_strings(item, depth + 1)
    elif value is not None and type(value) not in (bool, int, float):
        raise UsageError(f"The chat holds a value of type {type(value).__name__}. Pass only JSON types.")


def map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Copy data that `iter_strings` accepts into plain dicts and lists, and `transform` each string."""
    if isinstance(value, str):
        return transform(str.__str__(value))
    if isinstance(value, Mapping):
        return {map_strings(key, transform): map_strings(item, transform) for key, item in value.items()}
    return [map_strings(item, transform) for item in value] if isinstance(value, list | tuple) else value


def _without_nulls(given: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the nulls, because templates test whether a key is defined, and would print a null as "None"."""
    return {key: value for key, value in given.items() if value is not None}


def _latest_question(messages: Sequence[Any]) -> int | None:
    """Return the index of the message that the user has just written, and so can still change.

    Agents pass on the image from a tool in a user's message after its result. No user wrote that one.
    """
    roles = {i: each.get("role") if isinstance(each, Mapping) else None for i, each in enumerate(messages)}
    turns = [i for i, role in roles.items() if role not in ("system", "developer")]
    if turns and roles[turns[-1]] == "assistant":  # It is to be continued.
        turns.pop()
    if turns and roles[turns[-1]] == "user" and roles.get(turns[-1] - 1) not in ("tool", "function"):
        return turns[-1]
    return None


def _normalize_message(given: object, where: str, *, is_new: bool) -> Message:
    if not isinstance(given, Mapping) or given.get("role") not in (*_ROLES, "function"):
        raise UsageError(
            f"{where} has no known role. Make it a dict whose role is one of {', '.join(_ROLES)}."
        )
    message = _without_nulls(given)
    if message["role"] == "developer":
        message["role"] = "system"
    # OpenAI's older API has `function` messages and one `function_call`.
    if message["role"] == "function":
        message["role"] = "tool"
    if function := message.pop("function_call", None):
        if message.get("tool_calls"):
            raise UsageError(f"{where} has both tool_calls and a function_call. Pass one.")
        message["tool_calls"] = [{"function": function}]
    message["content"], reasoning_parts = _normalize_content(message, where, is_new=is_new)
    if is_new:
        check_unicode(message["content"])
    elif media := [key for key in _MEDIA_KEYS if any(iter_strings(message.pop(key, None)))]:
        message["content"] = join_paragraphs(message["content"], *map(_omission, media))
    for key in *REASONING_KEYS, "refusal", "name", "tool_call_id":
        if not isinstance(message.get(key, ""), str):
            raise UsageError(f"The {key} of {where} is of type {type(message[key]).__name__}. Pass a string.")
    reasonings = [*(message.pop(key, "") for key in REASONING_KEYS), reasoning_parts]
    if refusal := message.pop("refusal", ""):
        message["content"] = join_paragraphs(message["content"], refusal)
    if any(reasonings):
        if message["role"] != "assistant":
            raise UsageError(f"{where} has reasoning, but only the assistant reasons. Put it in content.")
        message[REASONING] = next(filter(None, reasonings))
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant":
            raise UsageError(f"{where} has tool_calls, but only the assistant calls tools. Change its role.")
        if not isinstance(calls, list | tuple):
            raise UsageError(f"The tool_calls of {where} are of type {type(calls).__name__}. Pass a list.")
        message["tool_calls"] = [_normalize_tool_call(call, where) for call in calls]
    return message


def _normalize_content(message: Message, where: str, *, is_new: bool) -> tuple[str, str]:
    """Return a message's text, and the reasoning among its parts."""
    content = message.get("content", "")
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list | tuple):
        raise UsageError(
            f"The content of {where} is of type {type(content).__name__}. Pass a string or parts."
        )
    texts: list[str] = []
    reasonings: list[str] = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        is_part = isinstance(part, Mapping) and isinstance(kind, str) and kind not in _MISPLACED_PARTS
        if is_part and kind in _REASONING_PARTS:
            (reasonings if message["role"] == "assistant" else texts).append(_reasoning_of(part))
        elif is_part and kind in _TEXT_PARTS and isinstance(text := part.get(kind, part.get("text")), str):
            texts.append(text)
        elif is_part and kind not in _TEXT_PARTS and not is_new:
            texts.append(_omission(str(kind)))
        else:
            raise UsageError(
                f"{where} has a part of type {kind!r:.80} with no text, and only text is supported. "
                'Pass parts as {"type": "text", "text": "..."}.'
            )
    return "".join(texts), join_paragraphs(*reasonings)


def _reasoning_of(part: Mapping[str, Any]) -> str:
    """Return the text of a reasoning part. Mistral's holds parts in turn, and a redacted one has none."""
    value = part.get(part["type"], part.get("text"))
    pieces = value if isinstance(value, list | tuple) else [value]
    texts = (piece.get("text") if isinstance(piece, Mapping) else piece for piece in pieces)
    return "".join(text for text in texts if isinstance(text, str))


def _omission(kind: str) -> str:
    """Tell the model what it was not shown, so that it does not guess or ask for it again."""
    noun = kind.removeprefix("input_").removesuffix("_url")
    return f"[{noun:.40} omitted: you can read only text]"


def _normalize_tool_call(call: Any, where: str) -> Message:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UsageError(
            f"A tool call in {where} names no function. Give it a `function` with a `name` and `arguments`."
        )
    if not isinstance(call.get("id"), str | None):
        raise UsageError(
            f"A tool call in {where} has an id of type {type(call['id']).__name__}. Pass a string."
        )
    _refuse_misplaced(call, "arguments", _ARGUMENT_KEYS, f"A tool call in {where}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model's malformed call still belongs in the history
            arguments = json.loads(arguments)
    return {"type": "function", **_without_nulls(call), "function": {**function, "arguments": arguments}}


def _pair_calls_with_results(chat: list[Message]) -> None:
    """Fill in missing call ids. A result that names no call answers the first that is still unanswered."""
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


def _normalize_tool(tool: Any, where: str) -> dict[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        raise UsageError(
            f"{where} is not a function, the only kind of tool that is supported. "
            'Pass {"type": "function", "function": {"name": ..., "parameters": ...}}.'
        )
    function = _without_nulls(function)
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise UsageError(f"The function of {where} has no name. Give it one, as a string.")
    _refuse_misplaced(tool, "parameters", _SCHEMA_KEYS, where)
    _refuse_misplaced(tool, "description", ["description"], where)
    if not isinstance(function.get("description", ""), str):
        raise UsageError(f"The description of {where} is not text. Pass a string.")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, Mapping) or not isinstance(parameters.get("properties", {}), Mapping):
        raise UsageError(f"The parameters of {where} do not describe an object. Pass a JSON schema of one.")
    return {"type": "function", **tool, "function": function}


def _refuse_misplaced(item: Mapping[str, Any], key: str, other_keys: Iterable[str], where: str) -> None:
    """Refuse a tool or call that has its function's `key` under another name, or beside the function."""
    function = item["function"]
    if function.get(key):
        return
    for other in other_keys:
        if function.get(other) or item.get(other):
            raise UsageError(
                f"{where} has {other!r} where the model would not see it. Pass it as function.{key}."
            )
