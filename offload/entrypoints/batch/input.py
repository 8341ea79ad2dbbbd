"""Reading a job's input, a line at a time."""

import contextlib
import hashlib
import io
import itertools
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from offload.entrypoints.protocols.intake import MAX_BODY_NBYTES, parsing_nbytes
from offload.entrypoints.protocols.requests import (
    OBJECT,
    ParsedRequest,
    chat_request,
    completion_request,
    optional,
    parsed_json,
    required,
)
from offload.errors import OffloadError, UsageError
from offload.inputs import Rule, encoding_of, is_integer, one_of
from offload.sampling_params import SamplingParams
from offload.sizes import KIB, MIB, format_size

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


# What the command's flags add to each line.


@dataclass(frozen=True)
class Defaults:
    options: SamplingParams = field(default_factory=SamplingParams)  # for those that a line leaves out
    system: str | None = None  # for chats that have no system message
    raw: bool = False  # lines of text are continued, not answered

    def request(self, line: Line, end_ids: Iterable[int] = (), has_template: bool = True) -> ParsedRequest:
        """Without a model's `end_ids`, good only for finding a line's faults."""
        if line.fault:
            raise UsageError(line.fault)
        route, body = line.route, json.loads(line.body)
        if route == "text" and (self.system is not None or (has_template and not self.raw)):
            route, body = "chat", {"messages": [{"role": "user", "content": body}]}
        elif route == "text":
            body = {"prompt": body}
        request = (chat_request if route == "chat" else completion_request)(body, end_ids)
        prompts = request.prompts
        if route == "chat" and self.system is not None:
            messages = body["messages"]
            if not any(each.get("role") in ("system", "developer") for each in messages):
                prompts = [[{"role": "system", "content": self.system}, *messages]]
        # No result depends on the text that others have generated.
        extras = replace(request.extras, background=True, verbatim=True)
        options = self.options | request.options
        return replace(request, prompts=prompts, options=options, extras=extras, stream=False)

    def digest(self, line: Line) -> str:
        """Of what is asked, however it is spelled. Outputs hold it, so it must never change."""
        flags = {**self.options, "system": self.system, "raw": self.raw}
        given = {
            name: value for name, value in flags.items() if value not in (None, []) and value is not False
        }
        facts = line.custom_id, line.route, json.loads(line.body), line.fault is None, given
        return hashlib.blake2b(json.dumps(facts, sort_keys=True).encode(), digest_size=8).hexdigest()


# A job's lines, and which are done. They wait on disk, so memory does not grow with their number.


CACHE_NBYTES = 2 * MIB

_SAMPLE_LINES, _SAMPLE_CHARS = 48, MIB
_COLUMNS = "number, id, route, body, fault"


class Survey(NamedTuple):
    """Of the lines that are not done."""

    num_lines: int
    sample: list[Line]


class Worklist:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # a temporary file, which the system deletes however the process ends
        self._db.executescript(f"""
            PRAGMA cache_size = -{CACHE_NBYTES // KIB};
            PRAGMA journal_mode = OFF;
            CREATE TABLE lines (
                number INTEGER PRIMARY KEY, id TEXT UNIQUE, digest TEXT, done INTEGER DEFAULT 0,
                route TEXT, fault TEXT, body TEXT
            );
        """)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        self._db.close()
        if isinstance(error, sqlite3.OperationalError):
            raise OffloadError(
                f"The input cannot be kept in a temporary file: {error}. Set TMPDIR to a folder with room."
            ) from error

    def add(self, line: Line, digest: str) -> None:
        key = json.dumps(line.custom_id)
        with contextlib.suppress(sqlite3.IntegrityError):
            values = line.number, key, line.route, line.body, line.fault, digest
            self._db.execute(f"INSERT INTO lines ({_COLUMNS}, digest) VALUES (?, ?, ?, ?, ?, ?)", values)
            return
        (first,) = self._db.execute("SELECT number FROM lines WHERE id = ?", [key]).fetchone()
        raise UsageError(f"Lines {first} and {line.number} both have the custom_id {key}. Give each its own.")

    def digest(self, custom_id: object) -> str | None:
        row = self._db.execute("SELECT digest FROM lines WHERE id = ?", [json.dumps(custom_id)]).fetchone()
        return row[0] if row else None

    def finish(self, custom_id: object) -> bool:
        """Returns whether it was not done before."""
        change = "UPDATE lines SET done = 1 WHERE id = ? AND NOT done"
        return self._db.execute(change, [json.dumps(custom_id)]).rowcount > 0

    def pending(self) -> Iterator[Line]:
        return self._lines("NOT done ORDER BY number")

    def survey(self) -> Survey:
        """Digests are as good as random, and the same in every run."""
        (count,) = self._db.execute("SELECT count(*) FROM lines WHERE NOT done").fetchone()
        chosen = (
            f"SELECT number FROM lines WHERE NOT done AND fault IS NULL ORDER BY digest LIMIT {_SAMPLE_LINES}"
        )
        sample, num_chars = [], 0
        for line in self._lines(f"number IN ({chosen})"):
            sample.append(line)
            if (num_chars := num_chars + len(line.body)) > _SAMPLE_CHARS:
                break
        return Survey(count, sample)

    def _lines(self, condition: str) -> Iterator[Line]:
        for number, key, *rest in self._db.execute(f"SELECT {_COLUMNS} FROM lines WHERE {condition}"):
            yield Line(number, json.loads(key), *rest)
