"""Reads what a request holds its reply to: a form for the content, and the tools that it may or must call."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from offload.chat.messages import MAX_NESTING, is_strict, normalize_tools
from offload.entrypoints.protocols.bodies import AllowedToolChoice, ChatBody, GenerationBody, parsed_json
from offload.errors import UsageError
from offload.inputs import InvalidValueError, nests_within
from offload.parsers.dialect import Constraint
from offload.parsers.forms import Choice, Form, FreeText, Regex
from offload.parsers.gbnf import Gbnf
from offload.parsers.grammar import Schema, Tools

_ANY_OBJECT = {"type": "object"}
_WRAPPER_KEYS = {"name", "description", "strict", "schema"}
_SCHEMA_KEYS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def content_form(body: GenerationBody) -> Form | None:
    """Return the form that the request's fields agree on."""
    forms = dict(_stated_forms(body))
    if any(isinstance(form, Mapping) and form not in ({}, _ANY_OBJECT) for form in forms.values()):
        # Asking for JSON does not contradict a schema.
        forms = {name: form for name, form in forms.items() if form not in ({}, _ANY_OBJECT)}
    if not forms:
        return None
    (first, form), *others = forms.items()
    for name, other in others:
        if other != form:
            raise InvalidValueError(f"{first} and {name} ask for different forms of reply. Send one.", name)
    return form


def schema_in(name: str, given: object) -> Schema:
    """Return a schema that is given by itself, or in either of OpenAI's wrappers. Errors call it `name`."""
    if isinstance(given, dict) and given.get("type") == "json_schema":
        given = given.get("json_schema", given)
    schema = _unwrapped(name, given) if isinstance(given, dict) else None
    if schema is None or (schema and not schema.keys() & _SCHEMA_KEYS):  # An example would allow any JSON.
        raise UsageError(
            f'{name} is not a JSON schema. One is like {{"type": "object", "properties": {{...}}}}.'
        )
    return schema


def tools_and_constraint(body: ChatBody) -> tuple[Tools, Constraint | None]:
    """Return the tools to show the model, and the constraint on what it may write."""
    if body.tools and body.functions:
        raise InvalidValueError("tools and functions are two ways to offer tools. Send one.", "functions")
    tools = normalize_tools(body.tools or [{"function": function} for function in body.functions])
    form = content_form(body)
    field, choice = _tool_choice(body)
    if choice == "none" and tools:  # They stay in the prompt, which would otherwise miss the prefix cache.
        return tools, Constraint(FreeText() if form is None else form)
    names = tuple(tool["function"]["name"] for tool in tools)
    loose = frozenset(name for name, tool in zip(names, tools, strict=True) if not is_strict(tool))
    parallel = body.parallel_tool_calls and not body.functions
    if isinstance(body.tool_choice, AllowedToolChoice):  # The prompt lists them all, so it stays cached.
        names = _allowed_names(body.tool_choice, names)
        if choice == "auto" and form is None:
            return tools, Constraint(FreeText(), names, parallel, loose)
    if choice in ("none", "auto"):
        if form is not None:
            return tools, Constraint(form, names, parallel)
        if tools and (len(loose) < len(tools) or not parallel):
            return tools, Constraint(FreeText(), names, parallel, loose)
        return tools, None
    if not tools:
        raise InvalidValueError(f"{field} asks for a call, but there are no tools. Send some.", field)
    if choice == "required":
        return tools, Constraint(None, names, parallel)
    if choice[0] not in names:
        message = f"{field} names {choice[0]!r:.80}, which is not among the tools. Send that tool too."
        raise InvalidValueError(message, field)
    return tools, Constraint(None, tuple(choice), parallel_calls=False)


def _tool_choice(body: ChatBody) -> tuple[str, str | tuple[str]]:
    """Return the field that says which tools to call, and its mode or else the one tool's name."""
    choices: dict[str, str | tuple[str]] = {}
    if isinstance(choice := body.tool_choice, AllowedToolChoice):
        choices["tool_choice"] = choice.allowed_tools.mode
    elif choice is not None:
        choices["tool_choice"] = choice if isinstance(choice, str) else (choice.function.name,)
    if (call := body.function_call) is not None:
        choices["function_call"] = call if isinstance(call, str) else (call.name,)
    if len(set(choices.values())) > 1:
        raise InvalidValueError("tool_choice and function_call differ. Send one.", "function_call")
    return next(iter(choices.items()), ("tool_choice", "auto"))


def _allowed_names(choice: AllowedToolChoice, offered: Collection[str]) -> tuple[str, ...]:
    names = tuple(tool.function.name for tool in choice.allowed_tools.tools)
    if unknown := set(names).difference(offered):
        message = (
            f"tool_choice allows {min(unknown)!r:.80}, which is not among the tools. Send that tool too."
        )
        raise InvalidValueError(message, "tool_choice")
    return names


def _stated_forms(body: GenerationBody) -> Iterator[tuple[str, Form]]:
    response_format = body.response_format
    outputs = body.structured_outputs
    schemas = {
        "response_format.json_schema": response_format.json_schema,
        "response_format.schema": response_format.schema_,
        "json_schema": body.json_schema,
        "guided_json": body.guided_json,
        "structured_outputs.json": outputs.json_,
    }
    for name, schema in schemas.items():
        if schema is not None:
            yield name, _unwrapped(name, schema)
    has_schema = response_format.json_schema is not None or response_format.schema_ is not None
    if response_format.type == "json_schema" and not has_schema:
        raise InvalidValueError("response_format has no json_schema. Give it one.", "response_format")
    if response_format.type == "text" and has_schema:
        raise InvalidValueError("response_format has a schema, but its type is text.", "response_format")
    if response_format.type == "json_object":
        yield "response_format", _ANY_OBJECT
    if outputs.json_object:
        yield "structured_outputs.json_object", _ANY_OBJECT
    for name, texts in ("guided_choice", body.guided_choice), ("structured_outputs.choice", outputs.choice):
        if texts is not None:
            yield name, Choice(tuple(texts))
    for name, regex in ("guided_regex", body.guided_regex), ("structured_outputs.regex", outputs.regex):
        if regex:
            yield name, Regex(regex)
    grammars = {name: getattr(body, name) for name in ("grammar", "grammar_string", "guided_grammar")}
    for name, grammar in (grammars | {"structured_outputs.grammar": outputs.grammar}).items():
        if grammar.strip():
            yield name, Gbnf(grammar)


def _unwrapped(name: str, given: Any) -> Schema:
    """Return a schema that is given by itself, as JSON text, or under OpenAI's key `schema`."""
    field = name.partition(".")[0]
    schema = parsed_json(given.encode(errors="replace"), name) if isinstance(given, str) else given
    if isinstance(schema, dict) and "schema" in schema and schema.keys() & _SCHEMA_KEYS <= {"type"}:
        schema = schema["schema"]
    elif name == "response_format.json_schema":
        if not schema.keys() & _SCHEMA_KEYS:
            raise InvalidValueError(f"{name} has no schema. Put one under its key `schema`.", field)
        schema = {key: value for key, value in schema.items() if key not in _WRAPPER_KEYS}
    if not isinstance(schema, dict) or not nests_within(schema, MAX_NESTING):
        raise InvalidValueError(f"{name} must be a JSON schema, nested at most {MAX_NESTING} deep.", field)
    return schema
