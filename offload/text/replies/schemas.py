"""What little must be known of a JSON schema where arguments are not written as JSON.

Schemas come from clients, so nothing here trusts their shape. What is not understood is left whole, for
llguidance to follow or refuse.
"""

from collections.abc import Mapping, Sequence
from typing import Any

Tools = Sequence[Mapping[str, Any]]  # in OpenAI's shape
Schema = Mapping[str, Any]

_NOTES = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable"),
    *("$comment", "$schema", "$id", "$defs", "definitions", "discriminator"),
}
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def parameters_by_name(tools: Tools) -> dict[str, Schema]:
    functions = (tool.get("function", tool) for tool in tools)
    return {
        function["name"]: _mapping(function.get("parameters")) or {"properties": {}}
        for function in functions
        if isinstance(function, Mapping) and isinstance(function.get("name"), str)
    }


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def admits(option: Schema, value: Any) -> bool:
    """By its type alone."""
    wanted = option.get("type")
    return wanted in (None, type_of(value)) or (wanted, type_of(value)) == ("number", "integer")


def only(schema: Schema, *keywords: str) -> bool:
    """Whether it constrains by no other keywords."""
    return all(key in _NOTES or key in keywords for key in schema)


def is_text(option: Schema) -> bool:
    """Whether it takes any string of the right length."""
    return only(option) or (option.get("type") == "string" and only(option, "type", "minLength", "maxLength"))


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """With references, unions, enums and lists of types taken apart."""
    found: list[Schema] = []
    waiting, seen = [schema], {}
    while waiting:
        if (each := waiting.pop()) is False or id(each) in seen:
            continue
        seen[id(each)] = each  # kept alive, so that the id stays its own
        if (parts := _parts(_mapping(each), root)) is None:
            found.append(_mapping(each))
        else:
            waiting += reversed(parts)
    return found


def members(option: Schema) -> dict[str, tuple[Any, bool]]:
    """The properties that an object lists or requires: the schema of each, and whether it is required."""
    listed, stated = _mapping(option.get("properties")), option.get("required")
    required = dict.fromkeys(key for key in stated if type(key) is str) if isinstance(stated, list) else {}
    others = option.get("additionalProperties", True)
    return {
        key: (listed.get(key, others), key in required)
        for key in {**listed, **required}
        if key in required or listed[key] is not False
    }


def has_only_members(option: Schema) -> bool:
    """Whether any object of its `members` is valid."""
    return only(option, "type", "properties", "required", "additionalProperties")


def member_options(parameters: Schema, key: str) -> list[Schema]:
    return [
        option
        for whole in alternatives(parameters, parameters)
        for schema in [_mapping(whole.get("properties")).get(key, whole.get("additionalProperties", True))]
        for option in alternatives(schema, parameters)
    ] or [{}]


def closed(parameters: Schema) -> Schema:
    """An object, and one with no invented arguments unless the schema speaks of such."""
    listed = _mapping(parameters.get("properties"))
    is_list = "properties" in parameters and has_only_members(parameters)
    unlisted = (
        {"additionalProperties": False} if is_list and members(parameters).keys() <= listed.keys() else {}
    )
    return {**unlisted, **parameters, "type": "object"}


def _parts(schema: Schema, root: Schema) -> list[Any] | None:
    """Schemas of which a value must follow one, if `schema` says no more than that."""
    match schema:
        case {"$ref": str(pointer)} if only(schema, "$ref") and pointer.partition("/")[0] == "#":
            target: Any = root
            for step in pointer.split("/")[1:]:
                target = _mapping(target).get(step.replace("~1", "/").replace("~0", "~"))
            return None if target is None else [target]
        case {"anyOf": [*parts]} | {"oneOf": [*parts]} if only(schema, "anyOf") or only(schema, "oneOf"):
            return parts
        case {"allOf": [part]} if only(schema, "allOf"):
            return [part]
        case {"type": [*types]}:
            return [{**schema, "type": each} for each in dict.fromkeys(map(str, types))]
        case {"enum": [*values]} if only(schema, "enum", "type"):
            return [{"const": value, "type": type_of(value)} for value in values if admits(schema, value)]
        case {"const": value} if "type" not in schema:
            return [{**schema, "type": type_of(value)}]
    return None


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}
