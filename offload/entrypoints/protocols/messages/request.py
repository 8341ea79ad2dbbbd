"""Translates a Messages request into a chat."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from offload.entrypoints.protocols.blocks import unpack_reasoning
from offload.entrypoints.protocols.bodies import Array, Flag, Object, Parts, RequestBody, String
from offload.entrypoints.protocols.chats import (
    ChatHistory,
    Part,
    chat_fields,
    hosted_tool_error,
    set_chat_field,
    text_part,
)
from offload.entrypoints.protocols.messages.tools import ToolSet
from offload.entrypoints.protocols.requests import ParsedRequest, chat_request, with_unlisted_tools
from offload.inputs import InvalidValueError, is_integer

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_REASONING_FIELDS = {"enable_thinking", "think", "reasoning_effort", "chat_template_kwargs"}
_FOREIGN_BLOCKS = ("redacted_thinking", "server_tool_use", "mcp_tool_use")


class _Thinking(RequestBody):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"


class _Format(RequestBody):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class _OutputConfig(RequestBody):
    effort: str | None = None
    format: _Format | None = None


class _TurnConfig(RequestBody):
    effort: str | None = None


class _ToolChoice(RequestBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesBody(RequestBody):
    messages: list[Object] = Field(min_length=1, fail_fast=True, description="a list of one or more messages")
    system: Parts = ""
    stop_sequences: list[str] = Field([], fail_fast=True, description="a list of strings")
    tools: Array = Field([])
    tool_choice: _ToolChoice = Field(
        _ToolChoice(), description="an object whose type is auto, any, tool or none"
    )
    thinking: _Thinking | None = Field(
        None, description='{"type": "enabled", "budget_tokens": N}, or of the type adaptive or disabled'
    )
    output_config: _OutputConfig = Field(
        _OutputConfig(),
        description='an object with an effort, or a format {"type": "json_schema", "schema": {...}}',
    )
    output_format: _Format | None = Field(  # the older name
        None, description='{"type": "json_schema", "schema": {...}}'
    )
    mcp_servers: Array = Field([])
    thread: Object = Field({})
    resumption: Object = Field({})


class _Message(RequestBody):
    role: Literal["user", "assistant", "system"] = Field(description="user, assistant or system")
    content: Parts


class _SystemMessage(RequestBody):
    content: Parts = ""  # It may only set the effort.
    clear_at: Literal["next_user_message", "never"] = Field("never", description="next_user_message or never")
    output_config: _TurnConfig = Field(_TurnConfig(), description="an object whose effort is a string")


class _ThinkingBlock(RequestBody):
    thinking: String = ""
    signature: String = ""


class _ToolUse(RequestBody):
    id: String
    name: String
    input: Object = Field({})


class _ToolResult(RequestBody):
    tool_use_id: String
    content: Parts = ""
    is_error: Flag = False
    status: Literal["completed", "failed"] = Field("completed", description="completed or failed")


@dataclass(frozen=True, kw_only=True)
class MessagesRequest(ParsedRequest):
    reasoning_is_preference = True

    shows_thinking: bool


def messages_request(
    data: object, end_ids: Iterable[int], *, thinks_unasked: bool = False
) -> MessagesRequest:
    """With `thinks_unasked`, a request that says nothing about reasoning is left to the server's default."""
    body = MessagesBody.parse(data)
    fields = chat_fields(body.model_extra or {})
    _refuse_unsupported(body, fields)
    prompt_only = is_integer(fields.get("max_tokens")) and fields["max_tokens"] == 0  # It warms the cache.
    if prompt_only:
        fields["max_tokens"] = 1
    tools = ToolSet(body.tools)
    system_messages = {
        index: _SystemMessage.parse(message, f"messages[{index}]")
        for index, message in enumerate(body.messages)
        if message.get("role") == "system"
    }
    fields["messages"] = _messages(body, system_messages, tools)
    _set_tool_fields(fields, body, tools)
    efforts = [body.output_config.effort, *(each.output_config.effort for each in system_messages.values())]
    _set_reasoning_fields(fields, body, next(filter(None, reversed(efforts)), None), thinks_unasked)
    if body.stop_sequences:  # This name adds to any `stop`.
        set_chat_field(fields, "stopping_strings", body.stop_sequences, "stop_sequences")
    if form := body.output_config.format or body.output_format:
        response_format = {"type": "json_schema", "schema": form.schema_}
        set_chat_field(fields, "response_format", response_format, "output_config.format")
    chat = with_unlisted_tools(chat_request(fields, end_ids), tools.unlisted)
    return MessagesRequest(
        **vars(replace(chat, prompt_only=prompt_only)),
        shows_thinking=not body.thinking or body.thinking.display != "omitted",
    )


def _refuse_unsupported(body: MessagesBody, fields: dict[str, Any]) -> None:
    stateless = "is not supported: this server stores no messages. Send the whole conversation."
    if body.thread.get("type", "create") != "create":
        raise InvalidValueError(f"thread {stateless}", "thread")
    if body.resumption.get("type", "disabled") != "disabled":
        raise InvalidValueError(f"resumption {stateless}", "resumption")
    if "compaction" in fields:
        raise InvalidValueError("compaction is not supported. Ask for a summary in a message.", "compaction")
    if fields.get("container"):
        message = "container is not supported: this server runs no code and no skills. Leave it out."
        raise InvalidValueError(message, "container")


def _set_reasoning_fields(
    fields: dict[str, Any], body: MessagesBody, effort: str | None, thinks_unasked: bool
) -> None:
    thinking = body.thinking
    if thinking and thinking.type == "disabled":
        set_chat_field(fields, "enable_thinking", False, "thinking")
        set_chat_field(fields, "think_budget", 0, "thinking")  # This stops a model that its template cannot.
        return
    if thinking:
        set_chat_field(fields, "enable_thinking", True, "thinking")
        if thinking.budget_tokens is not None:
            set_chat_field(fields, "think_budget", thinking.budget_tokens, "thinking.budget_tokens")
    elif not (thinks_unasked or fields.keys() & _REASONING_FIELDS):
        fields["enable_thinking"] = False  # Anthropic's models think only when they are asked to.
    if effort:
        set_chat_field(fields, "reasoning_effort", effort, "output_config.effort")


def _set_tool_fields(fields: dict[str, Any], body: MessagesBody, tools: ToolSet) -> None:
    if body.mcp_servers:
        raise hosted_tool_error("mcp_servers")
    choice = body.tool_choice
    fields["tools"] = tools.functions
    fields["tool_choice"] = _TOOL_CHOICES.get(choice.type, {"function": {"name": choice.name}})
    if choice.disable_parallel_tool_use:
        set_chat_field(fields, "parallel_tool_calls", False, "tool_choice.disable_parallel_tool_use")


def _messages(
    body: MessagesBody, system_messages: dict[int, _SystemMessage], tools: ToolSet
) -> list[dict[str, Any]]:
    history = ChatHistory()
    if body.system:
        history.add("system", _parts(body.system, tools))
    last_user_index = max(
        (i for i, each in enumerate(body.messages) if each.get("role") == "user"), default=0
    )
    for index, given in enumerate(body.messages):
        where = f"messages[{index}]"
        if system := system_messages.get(index):
            blocks = _blocks(system.content) if system.content else []
            if system.clear_at == "next_user_message" and index < last_user_index:
                blocks = [block for block in blocks if block.get("type") != "text"]
            if blocks:
                _add_input(history, tools, "system", blocks, where)
            continue
        message = _Message.parse(given, where)
        if message.role == "assistant":
            _add_reply(history, _blocks(message.content), where)
        else:
            _add_input(history, tools, message.role, _blocks(message.content), where)
    return history.messages


def _blocks(content: str | list[Part]) -> list[Part]:
    return [text_part(content)] if isinstance(content, str) else content


def _add_reply(history: ChatHistory, blocks: list[Part], where: str) -> None:
    history.add_answer([])
    for index, block in enumerate(blocks):
        match block.get("type"):
            case "thinking":
                thinking = _ThinkingBlock.parse(block, f"{where}.content[{index}]")
                history.add_reasoning(thinking.thinking or unpack_reasoning(thinking.signature))
            case "tool_use":
                call = _ToolUse.parse(block, f"{where}.content[{index}]")
                history.add_call(call.id, call.name, call.input)
            case str(kind) if kind in _FOREIGN_BLOCKS or kind.endswith("_tool_result"):
                pass  # Only the server that wrote these can read them.
            case _:
                history.add_answer(_block_parts(block))


def _add_input(history: ChatHistory, tools: ToolSet, role: str, blocks: list[Part], where: str) -> None:
    """Add a message for each tool's result, and then one for whatever else the blocks say."""
    others = []
    for index, block in enumerate(blocks):
        if block.get("type") != "tool_result":
            others.append(block)
            continue
        result = _ToolResult.parse(block, f"{where}.content[{index}]")
        parts = _parts(result.content, tools)
        if result.is_error or result.status == "failed":  # Chat templates have no such flag.
            parts.insert(0, text_part("The tool failed."))
        history.add("tool", parts, tool_call_id=result.tool_use_id)
    if others or not blocks:
        history.add(role, _parts(others, tools))


def _parts(content: str | list[Part], tools: ToolSet) -> list[Part]:
    if isinstance(content, str):
        return [text_part(content)]
    return [part for block in content for part in _block_parts(tools.as_text(block) or block)]


def _block_parts(block: Part) -> list[Part]:
    """Return whatever text a block holds. Any other block is left for the chat to note or refuse."""
    match block:
        case {"type": "text", "text": text} | {"type": "compaction", "content": str(text)}:
            return [text_part(text)]
        case {"type": "document", "source": {"type": "text", "data": content} | {"content": content}}:
            labels = [block.get("title"), block.get("context")]
        case {"type": "search_result", "content": content}:
            labels = [block.get("title"), block.get("source")]
        case _:
            return [block]
    parts = [text_part(label) for label in labels if label]
    if isinstance(content, list) and all(isinstance(each, dict) for each in content):
        return parts + [part for each in content for part in _block_parts(each)]
    return [*parts, text_part(content)]
