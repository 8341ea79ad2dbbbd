"""Shows the model every kind of tool in a Responses request as a plain function, and maps its calls back."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field

from offload.chat.messages import join_paragraphs
from offload.entrypoints.protocols.bodies import Array, Flag, Object, RequestBody, String
from offload.entrypoints.protocols.chats import check_callers, function_tool, hosted_tool_error
from offload.inputs import InvalidValueError

CUSTOM_INPUT = "input"  # the one argument of a custom tool
TOOL_SEARCH = "tool_search"

_DEFAULT_NAMESPACE = "functions"
_MAX_NAME_CHARS = 128  # A namespace's name is copied into that of each of its tools.
# Codex lists these hosted tools unasked. A model that is not shown them loses nothing else.
_OPTIONAL_TOOLS = ("web_search", "image_generation", TOOL_SEARCH)
_INPUT_START = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
# This matches the whole characters of a JSON string. The halves of a surrogate pair stay together.
_CHARACTERS = re.compile(r'(?i)(?:[^"\\]+|\\[^u]|\\ud[89ab]\w\w\\u\w{4}|\\u(?!d[89ab])\w{4})*+')


class _Format(RequestBody):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Tool(RequestBody):
    type: String
    name: str = Field(
        "", max_length=_MAX_NAME_CHARS, description=f"a string of up to {_MAX_NAME_CHARS} characters"
    )
    description: String = ""
    parameters: Object | None = Field(None, description="a JSON schema")
    strict: Flag = False
    allowed_callers: Array = Field(["direct"])
    format: _Format = Field(_Format(), description="text, or a grammar whose syntax is lark or regex")
    tools: Array = Field([])  # of a namespace
    execution: String = "server"  # of a tool search


class ToolName(NamedTuple):
    """A tool as the client knows it."""

    name: str
    item_type: str = "function_call"  # of the output item that calls it
    namespace: str = ""


class ToolSet:
    def __init__(self) -> None:
        self.functions: dict[str, dict[str, Any]] = {}  # in a chat's form, by the name that the model sees
        self.unlisted: set[str] = set()  # those that only a search has found
        self.hosted: list[str] = []  # the types of the tools that the model is not shown
        self._names: dict[str, ToolName] = {}

    def add(self, tools: Iterable[object], where: str, *, is_found: bool = False) -> list[dict[str, Any]]:
        """Add tools and return them as functions. A search may find one that is already there."""
        functions = []
        for client_name, tool in self._read(tools, where):
            name = function_name(client_name.name, client_name.namespace)
            check_callers(tool.allowed_callers, name)
            functions.append(function_tool(name, tool.description, tool.parameters, strict=tool.strict))
            if name not in self._names:
                self._names[name] = client_name
                self.functions[name] = functions[-1]
                if is_found:
                    self.unlisted.add(name)
            elif self._names[name] != client_name or not (is_found or self.functions[name] == functions[-1]):
                raise InvalidValueError(f"Two tools are named {name!r:.80}. Give each its own name.", "tools")
        return functions

    def client_name(self, name: str) -> ToolName:
        return self._names.get(name, ToolName(name))

    def _read(
        self, tools: Iterable[object], where: str, namespace: str = ""
    ) -> Iterator[tuple[ToolName, _Tool]]:
        for index, given in enumerate(tools):
            tool = _Tool.parse(given, f"{where}[{index}]")
            if tool.type in ("function", "custom", "namespace") and not tool.name:
                raise InvalidValueError(f"{where}[{index}] has no name. Put one beside its type.", "tools")
            if tool.type == "function":
                yield ToolName(tool.name, "function_call", namespace), tool
            elif tool.type == "custom":
                yield ToolName(tool.name, "custom_tool_call", namespace), _as_function(tool)
            elif tool.type == TOOL_SEARCH and tool.execution == "client":
                yield ToolName(TOOL_SEARCH, "tool_search_call"), tool
            elif tool.type == "namespace" and not namespace:
                members = list(self._read(tool.tools, f"{where}[{index}].tools", tool.name))
                for _, first in members[:1]:  # The namespace is described once.
                    first.description = join_paragraphs(tool.description, first.description)
                yield from members
            elif tool.type.startswith(_OPTIONAL_TOOLS):
                self.hosted.append(tool.type)
            else:
                raise hosted_tool_error(tool.type)


def function_name(name: str, namespace: str) -> str:
    """Return the name that the model sees. Not every family's syntax allows a dot in one."""
    if namespace in ("", _DEFAULT_NAMESPACE):
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def _as_function(tool: _Tool) -> _Tool:
    """Restate a custom tool. A regex is enforced. A Lark grammar is only shown, since the text is escaped."""
    schema = {"type": "string", "description": "The tool's whole input, as plain text."}
    notes = [tool.description, f"Pass the text as the argument `{CUSTOM_INPUT}`."]
    if tool.format.type == "grammar" and tool.format.syntax == "regex":
        schema["pattern"] = f"^(?:{tool.format.definition})$"
    elif tool.format.type == "grammar":
        notes.append(f"The text must follow this Lark grammar:\n{tool.format.definition}")
    parameters = {"type": "object", "properties": {CUSTOM_INPUT: schema}, "required": [CUSTOM_INPUT]}
    changes = {
        "description": join_paragraphs(*notes),
        "parameters": parameters,
        "strict": "pattern" in schema,
    }
    return tool.model_copy(update=changes)


def custom_input(arguments: str) -> str:
    """Return the text in a call of a custom tool. If there is no telling which it is, return it all."""
    values = json.loads(arguments)
    match [values[CUSTOM_INPUT]] if CUSTOM_INPUT in values else list(values.values()):
        case [str(text)]:
            return text
    return arguments


class CustomInputDecoder:
    """Reads the text of a custom tool's call out of its arguments, as they are written."""

    def __init__(self) -> None:
        self.text = ""
        self._end = 0  # of what has been decoded

    def advance(self, arguments: str) -> str:
        """Take the arguments so far, and return the new text."""
        if not self._end:
            if not (start := _INPUT_START.match(arguments)):
                return ""
            self._end = start.end()
        characters = _CHARACTERS.match(arguments, self._end)
        assert characters
        self._end = characters.end()
        text: str = json.loads(f'"{characters[0]}"', strict=False)
        self.text += text
        return text
