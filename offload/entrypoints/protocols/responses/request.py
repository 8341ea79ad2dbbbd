"""Translates a Responses request into a chat."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from offload.chat.messages import REASONING, join_paragraphs
from offload.entrypoints.protocols.blocks import unpack_reasoning
from offload.entrypoints.protocols.bodies import Array, Object, Parts, RequestBody, String
from offload.entrypoints.protocols.chats import (
    ChatHistory,
    Part,
    chat_fields,
    hosted_tool_error,
    set_chat_field,
    text_part,
    tool_notice,
)
from offload.entrypoints.protocols.requests import ParsedRequest, chat_request, with_unlisted_tools
from offload.entrypoints.protocols.responses.tools import CUSTOM_INPUT, TOOL_SEARCH, ToolSet, function_name
from offload.inputs import InvalidValueError

_STATELESS = "this server stores no responses. Send the whole conversation in input"
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background")
_TEXT_TYPES = ("input_text", "output_text", "text")
# These record what another server did on its side. The model's own words about it follow them.
_HOSTED_ITEMS = ("web_search_call", "image_generation_call", "file_search_call", "code_interpreter_call")
_VERBOSITY_NOTES = {"low": "Keep your answers brief.", "medium": "", "high": "Give detailed answers."}


class _Reasoning(RequestBody):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None  # the older name
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: str = "standard"
    experimental: Object = Field({})


class _Format(RequestBody):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Object | None = Field(None, alias="schema")


class _Text(RequestBody):
    format: _Format = _Format.model_validate({})
    verbosity: Literal["low", "medium", "high"] = "medium"


class _CacheOptions(RequestBody):
    prewarm: Literal[False] = False


class _ToolChoice(RequestBody):
    type: String
    name: String = ""
    namespace: String = ""
    mode: Literal["auto", "required"] = Field("auto", description="auto or required")
    tools: Array = Field([])


class ResponsesBody(RequestBody):
    input: Parts = Field([], description="a string or a list of items")
    instructions: String = ""
    max_output_tokens: int | None = Field(None, ge=1, description="a whole number of 1 or more")
    tools: Array = Field([])
    tool_choice: Literal["none", "auto", "required"] | Object = Field(
        "auto", description="none, auto, required or an object that names a tool"
    )
    reasoning: _Reasoning = Field(
        _Reasoning.model_validate({}),
        description="an object whose effort and summary are strings, and whose context is auto, "
        "current_turn or all_turns",
    )
    text: _Text = Field(
        _Text(),
        description="an object whose format is text, json_object or json_schema, "
        "and whose verbosity is low, medium or high",
    )
    include: Array = Field([])
    prompt_cache_options: _CacheOptions = Field(
        _CacheOptions(), description="an object without prewarm, which is not supported"
    )


class _Message(RequestBody):
    role: Literal["system", "developer", "user", "assistant"] = Field(
        description="system, developer, user or assistant"
    )
    content: Parts = ""


class _TextPart(RequestBody):
    text: str


_TextParts = Annotated[list[_TextPart], Field(fail_fast=True, description="a list of parts with text")]


class _ReasoningItem(RequestBody):
    content: _TextParts = Field([])
    summary: _TextParts = Field([])
    encrypted_content: String = ""

    @property
    def text(self) -> str:
        content = join_paragraphs(*(part.text for part in self.content))
        summary = join_paragraphs(*(part.text for part in self.summary))
        return content or unpack_reasoning(self.encrypted_content) or summary


class _Call(RequestBody):
    call_id: String = ""
    name: String
    namespace: String = ""
    arguments: str | Object = Field("", description="a string of JSON")
    input: String = ""


class _Result(RequestBody):
    call_id: String = ""
    output: Parts = ""
    tools: Array = Field([])  # that a search found


@dataclass(frozen=True, kw_only=True)
class ResponsesRequest(ParsedRequest):
    reasoning_is_preference = True

    tool_set: ToolSet
    settings: dict[str, Any]  # what the response repeats of the request
    reasons_in_summary: bool  # Clients that ask for a summary show only that.
    packs_reasoning: bool  # Some clients send back only reasoning that has `encrypted_content`.


def responses_request(data: object, end_ids: Iterable[int]) -> ResponsesRequest:
    body = ResponsesBody.parse(data)
    fields = chat_fields(body.model_extra or {})
    for name in _STATEFUL_FIELDS:
        if fields.get(name):
            raise InvalidValueError(f"{name} is not supported: {_STATELESS}.", name)
    if "message.output_text.logprobs" in body.include:
        raise InvalidValueError("Logprobs are not supported here. Use /v1/chat/completions.", "include")
    if "messages" in fields:
        raise InvalidValueError("A request for a response has no field messages. Send input.", "messages")
    if body.reasoning.mode != "standard" or body.reasoning.experimental:
        message = "reasoning.mode and reasoning.experimental are not supported. Set reasoning.effort."
        raise InvalidValueError(message, "reasoning")
    tools = ToolSet()
    tools.add(body.tools, "tools")
    fields["messages"] = _messages(body, tools)
    fields.setdefault("continue_final_message", False)
    if body.max_output_tokens:
        set_chat_field(fields, "max_completion_tokens", body.max_output_tokens, "max_output_tokens")
    if body.reasoning.effort:
        set_chat_field(fields, "reasoning_effort", body.reasoning.effort, "reasoning.effort")
    if body.reasoning.effort == "none":  # The budget stops a model that its template cannot.
        fields.setdefault("think_budget", 0)
    if "format" in body.text.model_fields_set:  # Asking for plain text overrules the server's schema.
        set_chat_field(fields, "response_format", _response_format(body.text.format), "text.format")
    chat = _chat_with_tools(body, tools, fields, end_ids)
    settings = {
        "max_output_tokens": body.max_output_tokens,
        "parallel_tool_calls": fields.get("parallel_tool_calls", True),
        "temperature": chat.params.get("temperature"),
        "top_p": chat.params.get("top_p"),
        "tool_choice": _repeated_choice(body.tool_choice),
    }
    return ResponsesRequest(
        **vars(chat),
        tool_set=tools,
        settings=settings,
        reasons_in_summary=(body.reasoning.summary or body.reasoning.generate_summary or "none") != "none",
        packs_reasoning="reasoning.encrypted_content" in body.include,
    )


def _repeated_choice(choice: str | dict[str, Any]) -> str | dict[str, Any]:
    """Return a valid `tool_choice` as a response repeats it. A list of tools is left out, like `tools`."""
    if isinstance(choice, str):
        return choice
    parsed = _ToolChoice.parse(choice, "tool_choice")
    return parsed.mode if parsed.type == "allowed_tools" else {"type": parsed.type, "name": parsed.name}


def _response_format(form: _Format) -> dict[str, Any]:
    if form.type == "json_schema" and form.schema_ is None:
        raise InvalidValueError("text.format has no schema. Give it one.", "text")
    return {"type": form.type, "schema": form.schema_}


def _chat_with_tools(
    body: ResponsesBody, tools: ToolSet, fields: dict[str, Any], end_ids: Iterable[int]
) -> ParsedRequest:
    if tools.hosted and not tools.functions:  # The request is then about that tool.
        raise hosted_tool_error(tools.hosted[0])
    fields = fields | {"tools": list(tools.functions.values()), "tool_choice": body.tool_choice}
    if not isinstance(body.tool_choice, str):
        choice = _ToolChoice.parse(body.tool_choice, "tool_choice")
        if choice.type == "allowed_tools":
            allowed = [_as_chat_choice(_ToolChoice.parse(each, "tool_choice.tools")) for each in choice.tools]
            fields["tool_choice"] = {
                "type": choice.type,
                choice.type: {"mode": choice.mode, "tools": allowed},
            }
        else:
            fields["tool_choice"] = _as_chat_choice(choice)
    return with_unlisted_tools(chat_request(fields, end_ids), tools.unlisted)


def _as_chat_choice(choice: _ToolChoice) -> dict[str, Any]:
    if choice.type not in ("function", "custom"):
        raise hosted_tool_error(choice.type)
    return {"function": {"name": function_name(choice.name, choice.namespace)}}


def _messages(body: ResponsesBody, tools: ToolSet) -> list[dict[str, Any]]:
    """Return the chat, and add to `tools` any that its items bring."""
    history = ChatHistory()
    if body.instructions:
        history.add("system", [text_part(body.instructions)])
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        _add_item(history, tools, item, f"input[{index}]")
    if not history.messages:
        raise InvalidValueError("input is missing. It must be a string or a list of items.", "input")
    if body.reasoning.context == "current_turn":
        _drop_past_reasoning(history.messages)
    if note := _VERBOSITY_NOTES[body.text.verbosity]:
        _add_instruction(history.messages, note)
    return history.messages


def _drop_past_reasoning(messages: list[dict[str, Any]]) -> None:
    turn_start = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
    for message in messages[:turn_start]:
        message.pop(REASONING, None)


def _add_instruction(messages: list[dict[str, Any]], text: str) -> None:
    if messages[0]["role"] in ("system", "developer"):
        messages[0]["content"].append(text_part(f"\n\n{text}"))
    else:
        messages.insert(0, {"role": "system", "content": [text_part(text)]})


def _add_item(history: ChatHistory, tools: ToolSet, item: dict[str, Any], where: str) -> None:
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    match kind:
        case "message":
            message = _Message.parse(item, where)
            if message.role == "assistant":
                history.add_answer(_parts(message.content))
            else:
                history.add(message.role, _parts(message.content))
        case "reasoning":
            if text := _ReasoningItem.parse(item, where).text:
                history.add_reasoning(text)
        case "function_call" | "custom_tool_call" | "tool_search_call":
            call = _Call.parse({"name": TOOL_SEARCH} | item if kind == "tool_search_call" else item, where)
            arguments = {CUSTOM_INPUT: call.input} if kind == "custom_tool_call" else call.arguments
            history.add_call(call.call_id, function_name(call.name, call.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = _Result.parse(item, where)
            history.add("tool", _parts(result.output), tool_call_id=result.call_id)
        case "tool_search_output":
            result = _Result.parse(item, where)
            found = list(map(tool_notice, tools.add(result.tools, f"{where}.tools", is_found=True)))
            history.add("tool", found or [text_part("No tool was found.")], tool_call_id=result.call_id)
        case "additional_tools":
            tools.add(_Result.parse(item, where).tools, f"{where}.tools")
        case "item_reference":
            raise InvalidValueError(f"{where} refers to an earlier item, but {_STATELESS}.", "input")
        case _ if kind not in _HOSTED_ITEMS:
            raise InvalidValueError(
                f"{where} has the type {kind!r:.80}, which is not supported. "
                "Send messages, reasoning, and calls of the client's tools with their outputs.",
                "input",
            )


def _parts(content: str | list[Part]) -> list[Part]:
    if isinstance(content, str):
        return [text_part(content)]
    return [text_part(part.get("text")) if part.get("type") in _TEXT_TYPES else part for part in content]
