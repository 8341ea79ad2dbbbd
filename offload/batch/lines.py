"""Reading a job's input, a line at a time."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from offload.errors import UsageError
from offload.inputs import Rule, encoding_of, is_integer, one_of
from offload.protocol.fields import OBJECT, optional, parsed_json, required
from offload.protocol.memory import MAX_BODY_NBYTES, parsing_nbytes
from offload.sizes import MIB, format_size

Route = Literal["chat", "completion", "text"]

DEFAULT_ID = "line-"  # before its number
MAX_ID_CHARS = 512
REQUEST_NBYTES = 16 * MIB  # the most that one may hold on the heap

_ROUTES: dict[str, Route] = {"/v1/chat/completions": "chat", "/v1/completions": "completion"}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TELLING_LINES = 4
_OBJECT = re.compile(r'\s*\{\s*".*\}\s*')
_DOCUMENT_START = re.compile(r'\s*([\[{]\s*$|\[\s*\{\s*")')
_SURROGATES = re.compile("[\ud800-\udfff]")
_ID = Rule(
    f"a string of up to {MAX_ID_CHARS} characters, or a whole number",
    lambda value: (isinstance(value, str) or is_integer(value)) and 0 < len(str(value)) <= MAX_ID_CHARS,
)


class Line(NamedTuple):
    number: int
    custom_id: str | int
    route: Route
    body: str  # JSON. Of a text, the prompt as a string
    fault: str | None = None  # why it is no request


def read_lines(path: Path) -> Iterator[Line]:
    """Those that are not blank. The first few tell JSON from plain prompts, unless the file's name does."""
    texts = _texts(path)
    head = list(itertools.islice(texts, _TELLING_LINES))
    first = head[0][1] if head else ""
    are_objects = 2 * sum(bool(_OBJECT.fullmatch(text)) for _, text in head) >= len(head)
    if _DOCUMENT_START.match(first) and not are_objects:
        raise UsageError(
            f"{path} is one JSON document, not JSON Lines. Put each request on a line of its own, "
            "with no brackets or commas between them."
        )
    is_json = are_objects or first.startswith('{"') or path.suffix.lower() in _JSON_SUFFIXES
    for number, text in itertools.chain(head, texts):
        custom_id: str | int = f"{DEFAULT_ID}{number}"
        try:
            data = _encoded(text)
            if not is_json:
                yield Line(number, custom_id, "text", json.dumps(text, ensure_ascii=False))
                continue
            item = _item(data)
            custom_id = optional(item, "custom_id", _ID, custom_id)
            route, body = _routed(item)
            yield Line(number, custom_id, route, json.dumps(body, ensure_ascii=False))
        except UsageError as error:
            yield Line(number, custom_id, "text", '""', str(error))


def _texts(path: Path) -> Iterator[tuple[int, str]]:
    """Of a line that is too long, only enough to show that."""
    try:
        with path.open("rb") as file:
            encoding = encoding_of(file.peek(4))
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            stream = io.TextIOWrapper(file, encoding, errors)
            for number in itertools.count(1):
                text = rest = stream.readline(MAX_BODY_NBYTES + 1)
                if not text:
                    return
                if number == 1 and "\0" in text:
                    raise UsageError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
                while rest and not rest.endswith("\n"):
                    rest = stream.readline(MAX_BODY_NBYTES)
                # Files that were joined have a mark at the start of each.
                if (text := text.removesuffix("\n").lstrip("\ufeff")).strip():
                    yield number, text
    except UnicodeError as error:
        raise UsageError(f"{path} is not whole {encoding.upper()} text. Save it as UTF-8.") from error
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Give -i a file of requests.") from error


def _encoded(text: str) -> bytes:
    if _SURROGATES.search(text) or "\0" in text:
        raise UsageError("It is not UTF-8 text. Save the file as UTF-8.")
    if len(data := text.encode()) > MAX_BODY_NBYTES:
        raise UsageError(f"It is over {format_size(MAX_BODY_NBYTES)}. Shorten it.")
    return data


def _item(data: bytes) -> dict[str, Any]:
    if parsing_nbytes(data) > REQUEST_NBYTES:
        raise UsageError("It holds too many JSON values. Split it.")
    OBJECT.check("It", item := parsed_json(data, "It"))
    return dict(item)


def _routed(item: dict[str, Any]) -> tuple[Route, dict[str, Any]]:
    if "body" in item:
        optional(item, "method", one_of("POST", "post"))
        body = required(item, "body", OBJECT)
        if url := optional(item, "url", one_of(*_ROUTES)):
            return _ROUTES[url], body
    else:
        body = {name: value for name, value in item.items() if name != "custom_id"}
    if (body.get("messages") is None) == (body.get("prompt") is None):
        raise UsageError("It must have a prompt or messages, but not both.")
    return "completion" if body.get("messages") is None else "chat", body
