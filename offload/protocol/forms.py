"""Tools, and the form that a reply must have."""

from typing import Any, cast

from offload.errors import UsageError
from offload.inputs import Rule, one_of
from offload.protocol.fields import LIST, OBJECT, Body, optional, required
from offload.text.messages import normalize_tools
from offload.text.replies import Constraint, Tools
from offload.text.replies.schemas import Schema

_TOOL_CHOICE = Rule(
    'none, auto, required or {"type": "function", "function": {"name": ...}}',
    lambda value: value in ("none", "auto", "required") or _is_function(value),
)


def schema_of(body: Body) -> Schema | None:
    """From OpenAI's `response_format`, or the field that llama.cpp and vLLM have for it."""
    response_format = optional(body, "response_format", OBJECT, {"type": "text"})
    one_of("text", "json_object", "json_schema").check("response_format's type", response_format.get("type"))
    match response_format["type"]:
        case "json_object":
            schema = optional(response_format, "schema", OBJECT, {"type": "object"})
        case "json_schema":
            schema = optional(required(response_format, "json_schema", OBJECT), "schema", OBJECT, {})
        case _:
            schema = optional(body, "json_schema", OBJECT, optional(body, "guided_json", OBJECT))
    return cast(Schema | None, schema)


def tools_and_constraint(body: Body, *, parallel_calls: bool) -> tuple[Tools, Constraint | None]:
    """The tools that the model is shown, and what it is then forced to write."""
    tools, schema = normalize_tools(optional(body, "tools", LIST, [])), schema_of(body)
    choice = optional(body, "tool_choice", _TOOL_CHOICE, "auto")
    if choice == "none":
        tools = []
    names = tuple(tool["function"]["name"] for tool in tools)
    if choice in ("none", "auto"):
        return tools, None if schema is None else Constraint(schema, names, parallel_calls)
    if not tools:
        raise UsageError("tool_choice asks for a call, but there are no tools. Send some.")
    if choice == "required":
        return tools, Constraint(None, names, parallel_calls)
    if (name := choice["function"]["name"]) not in names:
        raise UsageError(f"tool_choice names {name!r:.80}, which is not among the tools. Send that tool too.")
    return tools, Constraint(None, (name,), parallel_calls=False)


def _is_function(value: Any) -> bool:
    match value:
        case {"function": {"name": str(name)}}:
            return bool(name) and value.get("type", "function") == "function"
    return False
