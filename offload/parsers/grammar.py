"""Writing a grammar in llguidance's Lark. Methods return expressions, which rules are made of."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any

from offload.errors import UsageError

# What little must be known of a JSON schema where arguments are not written as JSON.
#
# Schemas come from clients, so nothing here trusts their shape. What is not understood is left whole, for
# llguidance to follow or refuse.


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


MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # what may be a token of its own

_MAX_CHARS = 256 * 1024
# llguidance's own limits miss these. A chain of references overflows its stack, and it compares every
# property, and every pattern for names, with every other.
_MAX_OBJECTS = 1000
_MAX_KEYS = 2000
_MAX_NAME_PATTERNS = 16

_WORDS = re.compile(rf"({MARKER.pattern}|\s+)")
# Enough to indent with, and too little to get lost in.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,20}"}}
_LOCAL_REFERENCE = re.compile(r'(?<="\$ref":"#)(?=[/"])')


def words(literal: str) -> list[str]:
    """Its markers, its runs of whitespace, and what lies between."""
    return [word for word in _WORDS.split(literal) if word]


def one_of(expressions: Iterable[str]) -> str:
    if not (distinct := dict.fromkeys(expressions)):
        raise UsageError("The schema cannot be used: no value can follow it. Correct the schema.")
    return f"({' | '.join(distinct)})"


def moved(schema: Schema, pointer: str) -> Schema:
    """For use inside another schema, in which what was its root is at `pointer`."""
    text = _dumps({key: value for key, value in schema.items() if key not in ("$id", "$schema")})
    result: Schema = json.loads(_LOCAL_REFERENCE.sub(pointer, text))
    return result


class Lark:
    SPACE = r"/[ \n]{1,2}/?"

    def __init__(self, marker_id: Callable[[str], int | None]) -> None:
        self._marker_id = marker_id
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._num_names = 0
        self._num_chars = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, prefix: str = "rule") -> str:
        self._num_names += 1
        return f"{prefix}_{self._num_names}"

    def define(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression}")
        self._num_chars += len(self._lines[-1])
        if self._num_chars > _MAX_CHARS:
            raise UsageError(f"The schemas make a grammar of over {_MAX_CHARS} characters. Use smaller ones.")

    def rule(self, expression: str, prefix: str = "rule") -> str:
        """A name for it. With a prefix in capitals, it is a terminal."""
        if expression not in self._names:
            self._names[expression] = self.new_name(prefix)
            self.define(self._names[expression], expression)
        return self._names[expression]

    def literal(self, syntax: str) -> str:
        """Markers are their tokens. Words stay apart, as the lexer cannot back out of a longer match."""
        ids = ((word, self._marker_id(word)) for word in words(syntax))
        return " ".join(self.string(word) if i is None else f"<[{i}]>" for word, i in ids) or '""'

    def string(self, text: str) -> str:
        return json.dumps(text)

    def text(self, closer: str, lengths: Schema | None = None) -> str:
        """Any text, and then `closer`. It cannot spell the closer's marker, which would end it early."""
        least, most = ((lengths or {}).get(key, "") for key in ("minLength", "maxLength"))
        if not all(bound == "" or type(bound) is int for bound in (least, most)):
            raise UsageError("The schema cannot be used: minLength and maxLength must be whole numbers.")
        marker = words(closer.strip())[0]
        body = f"/(?s:.{{{least or 0},{most}}})/ & ~(/(?s:.*)/ {self.string(marker)} /(?s:.*)/)"
        if self._marker_id(marker) is not None:
            return f"{self.rule(body, 'TEXT')} {self.literal(closer)}"
        before, _, after = closer.partition(marker)
        return f"{self.rule(f'({body}) {self.string(before + marker)}', 'TEXT')} {self.literal(after)}"

    def json(self, schema: Schema) -> str:
        name = self.rule(f"%json {_dumps({**schema, **_JSON_OPTIONS})}")
        _check_size(schema)
        return name

    def json_part(self, part: Schema, root: Schema) -> str:
        """`part` is from within `root`, and may refer to the rest of it."""
        if not _LOCAL_REFERENCE.search(_dumps(part)):
            return self.json(part)
        return self.json({**moved(part, "/$defs/root"), "$defs": {"root": moved(root, "/$defs/root")}})


def _check_size(schema: Schema) -> None:
    num_objects = num_keys = num_patterns = 0
    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(value := waiting.pop(), Mapping):
            required, patterns = value.get("required"), value.get("patternProperties")
            num_objects += 1
            num_keys += len(value) + (len(required) if isinstance(required, Sized) else 0)
            num_patterns += len(patterns) if isinstance(patterns, Sized) else 0
            waiting += value.values()
        elif isinstance(value, list | tuple):
            waiting += value
    if num_objects > _MAX_OBJECTS or num_keys > _MAX_KEYS or num_patterns > _MAX_NAME_PATTERNS:
        raise UsageError(
            f"The schema is too large: it may have {_MAX_OBJECTS} JSON objects, {_MAX_KEYS} keys and "
            f"required names, and {_MAX_NAME_PATTERNS} patternProperties. Use a smaller one."
        )


def _dumps(schema: Any) -> str:
    try:
        return json.dumps(schema, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The schema cannot be used: {error}. Pass plain JSON.") from None
