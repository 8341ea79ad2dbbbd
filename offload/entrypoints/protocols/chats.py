"""Helps a protocol to restate its request as a chat completion, which is the form that is validated."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from offload.chat.messages import REASONING, Message, join_paragraphs
from offload.inputs import InvalidValueError

Part = dict[str, Any]

# Claude Code starts its system prompt with this, and changes it in each request. A proxy may leave no line
# end after it.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")
_PARAGRAPH_BREAK = {"type": "text", "text": "\n\n"}
# These fields of a chat ask for something that only its own response can hold.
_CHAT_ONLY = {"n": 1, "logprobs": False, "top_logprobs": 0, "functions": [], "return_progress": False}


class ChatHistory:
    """Collects messages. The reasoning, text and calls of one reply become one message."""

    def __init__(self) -> None:
        self.messages: list[Message] = []

    def add(self, role: str, parts: list[Part], **fields: Any) -> None:
        self.messages.append({"role": role, "content": as_paragraphs(parts), **fields})

    def add_reasoning(self, text: str) -> None:
        reply = self._reply()
        reply[REASONING] = join_paragraphs(reply.get(REASONING, ""), text)

    def add_answer(self, parts: list[Part]) -> None:
        self._reply()["content"] += parts

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._reply().setdefault("tool_calls", []).append(call)

    def _reply(self) -> Message:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.add("assistant", [])
        return self.messages[-1]


def text_part(text: object) -> Part:
    return {"type": "text", "text": text}


def as_paragraphs(parts: Iterable[Part]) -> list[Part]:
    separated = [each for part in parts if part.get("text") != "" for each in (_PARAGRAPH_BREAK, part)]
    return separated[1:]


def function_tool(name: str, description: str, parameters: object, *, strict: bool = False) -> dict[str, Any]:
    function = {"name": name, "description": description or None, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": True} if strict else function}


def tool_notice(tool: Mapping[str, Any]) -> Part:
    """Describe a tool in a message. Adding it to the template's list would lose the whole chat's cache."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return text_part(f"You can now call this tool: {json.dumps(function, ensure_ascii=False)}")


def chat_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request's fields without its nulls. Those that its protocol lacks are read as a chat's."""
    for name, off in _CHAT_ONLY.items():
        if fields.get(name) not in (None, off):
            raise InvalidValueError(f"{name} is not supported here. Use /v1/chat/completions.", name)
    return {name: value for name, value in fields.items() if value is not None}


def set_chat_field(fields: dict[str, Any], name: str, value: object, source: str) -> None:
    """Restate the protocol's field `source` under a chat's `name`, which the request may also have."""
    if fields.setdefault(name, value) != value:
        raise InvalidValueError(f"{name} contradicts {source}. Send one.", name)


def hosted_tool_error(kind: object) -> InvalidValueError:
    return InvalidValueError(
        f"The tool {kind!r:.80} is not supported: this server has no built-in tools, and runs none. "
        "Leave it out, or offer a function that the client runs.",
        "tools",
    )


def check_callers(allowed_callers: list[Any], name: str) -> None:
    if "direct" not in allowed_callers:
        raise InvalidValueError(
            f"The tool {name!r:.80} may be called only from code, but this server runs none. "
            "Add direct to its allowed_callers.",
            "tools",
        )


def without_billing_header(messages: list[Message]) -> list[Message]:
    """Remove the line that would make each of Claude Code's requests miss the prefix cache."""
    first, *rest = messages
    content = first.get("content")
    parts = [text_part(content)] if isinstance(content, str) else content
    if first.get("role") not in ("system", "developer") or not isinstance(parts, list):
        return messages
    match parts:
        case [{"text": str(text)}, *others] if header := _BILLING_HEADER.match(text):
            parts = [text_part(text[header.end() :]), *others]
        case _:
            return messages
    while parts and parts[0] in (text_part(""), _PARAGRAPH_BREAK):
        del parts[0]
    return [first | {"content": parts}, *rest] if parts or not rest else rest
