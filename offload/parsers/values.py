"""Reads the values of arguments: JSON, Gemma's variant of it, and text whose type only a schema gives."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from offload.parsers.grammar import Schema, allows_type, is_free_text
from offload.parsers.parser import Malformed, Reading, TextCursor

GEMMA_QUOTE = '<|"|>'
BARE_KEY = re.compile(r'[^:,{}\[\]<"\n]*')
TAG_KEY = re.compile(r"[^<>\n]*")

_MAX_DEPTH = 48  # a client must be able to send the call back, inside a message
_SCALAR = re.compile(r"[\w.+-]*")
_UNESCAPED = re.compile(r'[^"\\]*')
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # some templates print values with `str`
_LITERAL_ERRORS = SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError


def read_value(cursor: TextCursor, *, gemma: bool = False, depth: int = 0) -> Reading[Any]:
    """Read a JSON value. Gemma's variant adds bare keys, and unescaped strings between `GEMMA_QUOTE`s."""
    if depth > _MAX_DEPTH:
        raise Malformed
    yield from cursor.space()
    opener = yield from cursor.accept("{", "[", '"', *([GEMMA_QUOTE] if gemma else []))
    if opener == GEMMA_QUOTE:
        return (yield from cursor.until(GEMMA_QUOTE))
    if opener == '"':
        return (yield from _read_rest_of_string(cursor))
    if opener is None:
        word = yield from cursor.span(_SCALAR)
        return _PYTHON_CONSTANTS[word] if gemma and word in _PYTHON_CONSTANTS else _parse_scalar(word)

    closer = "}" if opener == "{" else "]"
    keys, items = [], []
    yield from cursor.space()
    separator = yield from cursor.accept(closer)
    while separator != closer:
        if opener == "{":
            keys.append((yield from read_key(cursor, gemma=gemma)))
        items.append((yield from read_value(cursor, gemma=gemma, depth=depth + 1)))
        separator = yield from cursor.expect(",", closer)
    return dict(zip(keys, items, strict=True)) if opener == "{" else items


def read_key(cursor: TextCursor, *, gemma: bool = False) -> Reading[str]:
    """Read an object's key and the colon after it."""
    yield from cursor.space()
    if (yield from cursor.accept('"')):
        key = yield from _read_rest_of_string(cursor)
    elif gemma and (yield from cursor.accept(GEMMA_QUOTE)):
        key = yield from cursor.until(GEMMA_QUOTE)
    else:
        key = (yield from cursor.span(BARE_KEY)).rstrip() if gemma else ""
        if not key:
            raise Malformed
    yield from cursor.expect(":")
    return key


def parse_json(text: str) -> Any:
    cursor = TextCursor()
    cursor.extend(text)
    cursor.ended = True
    values = []

    def read() -> Iterator[None]:
        values.append((yield from read_value(cursor)))
        yield from cursor.space()
        if not (yield from cursor.at_end()):
            raise Malformed

    next(read(), None)
    return values[0]


def coerce(text: str, options: list[Schema]) -> Any:
    """Convert untyped `text` to a value of one of the schemas. It stays a string if nothing else fits."""
    if any(option.get("const") == text for option in options):
        return text
    if all(option.get("type") == "string" and is_free_text(option) for option in options):
        return text
    try:
        value = _json_or_python(text.strip())
    except Malformed:
        return text
    if isinstance(value, str):  # where a string may be written bare, its quotes are part of it
        return text if any(map(is_free_text, options)) else value
    fits = any(allows_type(option, value) for option in options)
    return value if fits or not any(allows_type(option, text) for option in options) else text


def _json_or_python(text: str) -> Any:
    with contextlib.suppress(Malformed):
        return parse_json(text)
    if text in _PYTHON_CONSTANTS or text.startswith(("{", "[")):
        with contextlib.suppress(*_LITERAL_ERRORS):
            return parse_json(json.dumps(ast.literal_eval(text)))
    raise Malformed


def _read_rest_of_string(cursor: TextCursor) -> Reading[str]:
    pieces = [(yield from cursor.span(_UNESCAPED))]
    while (yield from cursor.character()) == "\\":
        pieces += ["\\", (yield from cursor.character()), (yield from cursor.span(_UNESCAPED))]
    text: str = _parse_scalar(f'"{"".join(pieces)}"')
    return text


def _parse_scalar(scalar: str) -> Any:
    try:
        value = json.loads(scalar, strict=False)  # models put real line ends in strings
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # refuses NaN and lone surrogates
    except ValueError:
        raise Malformed from None
    return value
