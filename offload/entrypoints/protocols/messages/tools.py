"""Reads the tools of a Messages request, including those that are revealed in the middle of a chat."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic import Field

from offload.chat.messages import join_paragraphs
from offload.entrypoints.protocols.bodies import Array, Flag, Object, RequestBody, String
from offload.entrypoints.protocols.chats import (
    Part,
    check_callers,
    function_tool,
    hosted_tool_error,
    text_part,
    tool_notice,
)

_HOSTED_SEARCH = "tool_search"
# Agents list these hosted tools unasked. A model that is not shown them loses nothing else.
_OPTIONAL_TOOLS = ("web_search", "web_fetch", "advisor", _HOSTED_SEARCH)


class _Tool(RequestBody):
    name: String
    description: String = ""
    input_schema: Object
    input_examples: Array = Field([])
    strict: Flag = False
    defer_loading: Flag = False
    allowed_callers: Array = Field(["direct"])

    def as_function(self) -> dict[str, Any]:
        check_callers(self.allowed_callers, self.name)
        examples = (f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples)
        description = join_paragraphs(self.description, *examples)
        return function_tool(self.name, description, self.input_schema, strict=self.strict)


class ToolSet:
    """A deferred tool is left out of the template's list, and described where the chat refers to it."""

    def __init__(self, listed: Iterable[object]) -> None:
        tools = []
        hosted = []
        for index, given in enumerate(listed):
            kind = given.get("type") if isinstance(given, dict) else None
            if kind in (None, "custom"):
                tools.append(_Tool.parse(given, f"tools[{index}]"))
            elif isinstance(kind, str) and kind.startswith(_OPTIONAL_TOOLS):
                hosted.append(kind)
            else:
                raise hosted_tool_error(kind)
        if hosted and not tools:  # This is how Claude Code asks for a search, whose results would be made up.
            raise hosted_tool_error(hosted[0])
        self.functions = [tool.as_function() for tool in tools]
        self._names = {tool.name for tool in tools}
        self.unlisted = {tool.name for tool in tools if tool.defer_loading}
        if self.unlisted == self._names or any(kind.startswith(_HOSTED_SEARCH) for kind in hosted):
            self.unlisted = set()  # The model could never find them.
        self._undescribed = {
            tool.name: function
            for tool, function in zip(tools, self.functions, strict=True)
            if tool.name in self.unlisted
        }

    def as_text(self, block: Part) -> Part | None:
        """Put a block that adds, finds or removes a tool into words. Return None for any other."""
        match block:
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"type": "tool_reference", "name": str(name)},
            }:
                # A schema is spelled only once, so that a small request cannot make a huge prompt.
                function = self._undescribed.pop(name, None)
                return tool_notice(function) if function else text_part(f"You can call the tool {name}.")
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}:
                tool = _Tool.parse(definition, "tool_addition.tool.definition")
                if tool.name not in self._names:
                    self._names.add(tool.name)
                    self.unlisted.add(tool.name)
                    self.functions.append(tool.as_function())
                return tool_notice(tool.as_function())
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                return text_part(f"You can no longer call the tool {name}.")
        return None
