"""A job's input: reading its lines, applying the command's defaults, and tracking which are done."""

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

from offload.entrypoints.batch import table
from offload.entrypoints.protocols.bodies import parsed_json
from offload.entrypoints.protocols.intake import MAX_BODY_NBYTES, parsing_nbytes
from offload.entrypoints.protocols.requests import ParsedRequest, chat_request, completion_request
from offload.entrypoints.reply_defaults import ReplyDefaults
from offload.entrypoints.reserves import MAX_REQUEST_NBYTES, WORKLIST_CACHE_NBYTES
from offload.errors import OffloadError, UsageError
from offload.inputs import Validator, detect_encoding, is_integer, one_of
from offload.sampling_params import SamplingParams
from offload.sizes import KIB, MIB, format_size

Endpoint = Literal["chat", "completion", "text"]

DEFAULT_ID_PREFIX = "line-"  # The line's number follows.
MAX_ID_CHARS = 512

_ENDPOINTS: dict[str, Endpoint] = {"/v1/chat/completions": "chat", "/v1/completions": "completion"}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NUM_SNIFFED_LINES = 4
_MAX_SAMPLE_LINES = 48
_MAX_SAMPLE_CHARS = MIB
_COLUMNS = "number, id, endpoint, body, problem"
_JSON_OBJECT = re.compile(r'\s*\{\s*".*\}\s*')
_DOCUMENT_START = re.compile(r'\s*([\[{]\s*$|\[\s*\{\s*")')
_SURROGATES = re.compile("[\ud800-\udfff]")
_OBJECT = Validator("a JSON object", lambda value: isinstance(value, dict))
_CUSTOM_ID = Validator(
    f"a string of up to {MAX_ID_CHARS} characters, or a whole number",
    lambda value: (isinstance(value, str) or is_integer(value)) and 0 < len(str(value)) <= MAX_ID_CHARS,
)


class Line(NamedTuple):
    number: int
    custom_id: str | int
    endpoint: Endpoint
    body: str  # JSON; for a line of plain text, the prompt as a JSON string
    problem: str | None = None  # why the line is not a request


def read_lines(path: Path) -> Iterator[Line]:
    """Yield the requests. The file's name or first lines tell JSON, a table and plain prompts apart."""
    texts: Iterator[tuple[int, str]] = itertools.dropwhile(
        lambda line: not line[1].strip(), _read_texts(path)
    )
    if first := next(texts, None):
        texts = itertools.chain([first], texts)
        if table.is_table(path, first[1]):
            yield from map(_table_line, table.read_rows(path, texts))
        else:
            yield from _plain_or_json_lines(path, (line for line in texts if line[1].strip()))


def _table_line(row: table.Row) -> Line:
    custom_id = f"{DEFAULT_ID_PREFIX}{row.number}"
    try:
        if row.custom_id:
            _encode_line(row.custom_id)
            _CUSTOM_ID.check("custom_id", row.custom_id)
            custom_id = row.custom_id
        if row.problem:
            raise UsageError(row.problem)
        _encode_line(row.prompt)
        return Line(row.number, custom_id, "text", json.dumps(row.prompt, ensure_ascii=False))
    except UsageError as error:
        return Line(row.number, custom_id, "text", '""', str(error))


def _plain_or_json_lines(path: Path, texts: Iterator[tuple[int, str]]) -> Iterator[Line]:
    head = list(itertools.islice(texts, _NUM_SNIFFED_LINES))
    _, first = head[0]
    objects = [text for _, text in head if _JSON_OBJECT.fullmatch(text)]
    mostly_objects = 2 * len(objects) >= len(head)
    if _DOCUMENT_START.match(first) and not mostly_objects:
        raise UsageError(
            f"{path} is one JSON document, not JSON Lines. Put each request on a line of its own, "
            "with no brackets or commas between them."
        )
    is_json = mostly_objects or first.startswith('{"') or path.suffix.lower() in _JSON_SUFFIXES
    for number, text in itertools.chain(head, texts):
        custom_id: str | int = f"{DEFAULT_ID_PREFIX}{number}"
        try:
            data = _encode_line(text)
            if not is_json:
                yield Line(number, custom_id, "text", json.dumps(text, ensure_ascii=False))
                continue
            item = _parse_object(data)
            custom_id = _optional(item, "custom_id", _CUSTOM_ID, custom_id)
            endpoint, body = _endpoint_and_body(item)
            yield Line(number, custom_id, endpoint, json.dumps(body, ensure_ascii=False))
        except UsageError as error:
            yield Line(number, custom_id, "text", '""', str(error))


def _read_texts(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line's number and text. A line that is too long is cut, but stays over the limit."""
    try:
        with path.open("rb") as file:
            encoding = detect_encoding(file.peek(4))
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
                # Concatenated files have a byte-order mark at the start of each.
                yield number, text.removesuffix("\n").lstrip("\ufeff")
    except UnicodeError as error:
        raise UsageError(f"{path} is not whole {encoding.upper()} text. Save it as UTF-8.") from error
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Give -i a file of requests.") from error


def _encode_line(text: str) -> bytes:
    if "\0" in text:
        raise UsageError("It holds a NUL byte. Remove that, or save the file as UTF-8.")
    if _SURROGATES.search(text):
        raise UsageError("It is not UTF-8 text. Save the file as UTF-8.")
    data = text.encode()
    if len(data) > MAX_BODY_NBYTES:
        raise UsageError(f"It is over {format_size(MAX_BODY_NBYTES)}. Shorten it.")
    return data


def _parse_object(data: bytes) -> dict[str, Any]:
    if parsing_nbytes(data) > MAX_REQUEST_NBYTES:
        raise UsageError("It holds too many JSON values. Split it.")
    item = parsed_json(data, "It")
    _OBJECT.check("It", item)
    return dict(item)


def _optional(item: dict[str, Any], name: str, validator: Validator, default: Any = None) -> Any:
    if item.get(name) is None:
        return default
    validator.check(name, item[name])
    return item[name]


def _endpoint_and_body(item: dict[str, Any]) -> tuple[Endpoint, dict[str, Any]]:
    if "body" in item:
        _optional(item, "method", one_of("POST", "post"))
        body = item["body"]
        _OBJECT.check("body", body)
        if misplaced := table.REQUEST_FIELDS.intersection(item):
            raise UsageError(f"{min(misplaced)} is beside the body, where it has no effect. Move it inside.")
        if url := _optional(item, "url", one_of(*_ENDPOINTS)):
            return _ENDPOINTS[url], body
    else:
        body = {name: value for name, value in item.items() if name != "custom_id"}
    if (body.get("messages") is None) == (body.get("prompt") is None):
        raise UsageError("It must have a prompt or messages, but not both.")
    return "completion" if body.get("messages") is None else "chat", body


@dataclass(frozen=True)
class RequestDefaults:
    """What the command's flags add to each line."""

    params: SamplingParams = field(default_factory=SamplingParams)  # for those that a line leaves out
    system: str | None = None  # for chats that have no system message
    raw: bool = False  # Lines of text are continued, not answered as chats.
    reply: ReplyDefaults = field(default_factory=ReplyDefaults)

    def request(self, line: Line, end_ids: Iterable[int] = (), has_template: bool = True) -> ParsedRequest:
        """Parse the line. Without the model's `end_ids`, the result serves only to validate it."""
        if line.problem:
            raise UsageError(line.problem)
        endpoint = line.endpoint
        body = json.loads(line.body)
        if endpoint == "text" and (self.system is not None or (has_template and not self.raw)):
            endpoint = "chat"
            body = {"messages": [{"role": "user", "content": body}]}
        elif endpoint == "text":
            body = {"prompt": body}
        parse = chat_request if endpoint == "chat" else completion_request
        request = parse(body, end_ids)
        prompts = request.prompts
        if endpoint == "chat" and self.system is not None:
            messages = body["messages"]
            if not any(message.get("role") in ("system", "developer") for message in messages):
                prompts = [[{"role": "system", "content": self.system}, *messages]]
        # `verbatim` keeps a result from depending on the tokens that other lines generated.
        extras = replace(request.extras, background=True, verbatim=True)
        params = self.params | request.params
        return self.reply.apply(replace(request, prompts=prompts, params=params, extras=extras, stream=False))

    def digest(self, line: Line) -> str:
        """Hash what the line asks, however its JSON is laid out. Outputs store this, so never change it."""
        flags = {**self.params, "system": self.system, "raw": self.raw}
        given = {
            name: value for name, value in flags.items() if value not in (None, []) and value is not False
        }
        given |= self.reply.identity()
        fields = line.custom_id, line.endpoint, json.loads(line.body), line.problem is None, given
        return hashlib.blake2b(json.dumps(fields, sort_keys=True).encode(), digest_size=8).hexdigest()


class PendingLines(NamedTuple):
    num_lines: int
    sample: list[Line]
    began_in_version_1: bool = False  # Then they are sampled as the job's earlier lines were.


class Worklist:
    """A job's lines, and which are done. They wait on disk, so memory does not grow with their number."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # This temporary file is deleted however the process ends.
        self._db.executescript(f"""
            PRAGMA cache_size = -{WORKLIST_CACHE_NBYTES // KIB};
            PRAGMA journal_mode = OFF;
            CREATE TABLE lines (
                number INTEGER PRIMARY KEY, id TEXT UNIQUE, digest TEXT, done INTEGER DEFAULT 0,
                cut_at INTEGER, endpoint TEXT, problem TEXT, body TEXT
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
            values = line.number, key, line.endpoint, line.body, line.problem, digest
            self._db.execute(f"INSERT INTO lines ({_COLUMNS}, digest) VALUES (?, ?, ?, ?, ?, ?)", values)
            return
        (first,) = self._db.execute("SELECT number FROM lines WHERE id = ?", [key]).fetchone()
        raise UsageError(f"Lines {first} and {line.number} both have the custom_id {key}. Give each its own.")

    def digest(self, custom_id: object) -> str | None:
        row = self._db.execute("SELECT digest FROM lines WHERE id = ?", [json.dumps(custom_id)]).fetchone()
        return row[0] if row else None

    def line(self, custom_id: object) -> Line:
        return next(self._lines("id = ?", json.dumps(custom_id)))

    def mark_all_pending(self) -> None:
        self._db.execute("UPDATE lines SET done = 0, cut_at = NULL WHERE done")

    def mark_done(self, custom_id: object, cut_at: int | None) -> bool:
        """Mark the line as done, and return whether it was pending. See `LineResult` for `cut_at`."""
        change = "UPDATE lines SET done = 1, cut_at = ? WHERE id = ? AND NOT done"
        return self._db.execute(change, [cut_at, json.dumps(custom_id)]).rowcount > 0

    def has_cut_below(self, context: int) -> bool:
        return next(self._lines("cut_at < ? LIMIT 1", context), None) is not None

    def pending(self) -> Iterator[Line]:
        """Yield the lines that are pending when the first one is asked for."""
        return self._lines("NOT done ORDER BY number")

    def sample_pending(self, context: float) -> PendingLines:
        """Count and sample the lines that would run in that context.

        Ordering by digest is as good as random, and repeatable.
        """
        wanted = "(NOT done OR cut_at < ?)"
        (count,) = self._db.execute(f"SELECT count(*) FROM lines WHERE {wanted}", [context]).fetchone()
        valid = f"SELECT number FROM lines WHERE {wanted} AND problem IS NULL"
        sample = []
        num_chars = 0
        for line in self._lines(f"number IN ({valid} ORDER BY digest LIMIT {_MAX_SAMPLE_LINES})", context):
            sample.append(line)
            num_chars += len(line.body)
            if num_chars > _MAX_SAMPLE_CHARS:
                break
        return PendingLines(count, sample)

    def _lines(self, condition: str, *values: object) -> Iterator[Line]:
        for number, key, *rest in self._db.execute(f"SELECT {_COLUMNS} FROM lines WHERE {condition}", values):
            yield Line(number, json.loads(key), *rest)
