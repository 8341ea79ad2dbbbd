"""A job's output file, in OpenAI's batch format: one writer, whole lines, and nothing lost.

A record's `id` names the model and the request that it answers, so a job needs no other state to resume.
"""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple, Self

import filelock

from offload import system
from offload.entrypoints.batch.input import DEFAULT_ID_PREFIX, Line, Worklist
from offload.errors import OffloadError, UsageError
from offload.sizes import MIB

VERSION = 1
INVALID_REQUEST = "invalid_request"  # the one error code that a second run is sure to give again
MAX_RECORD_NBYTES = 64 * MIB

_SYNC_INTERVAL_S = 1.0
_RECORD_PREFIX = b'{"id": "batch_req_'
_RECORD_ID = re.compile(r"batch_req_v(?P<version>[0-9]{1,9})_(?P<rest>.*)")
_RECORD_ID_HASHES = re.compile(r"(?P<model>[0-9a-f]{16})_(?P<digest>[0-9a-f]{16})")


class LineError(NamedTuple):
    code: str
    message: str


class LineResult(NamedTuple):
    line: Line
    outcome: dict[str, Any] | LineError  # the response's body, or an error
    num_tokens: int = 0  # in all its sequences


class RecordInfo(NamedTuple):
    """The parts of a record that resuming needs."""

    custom_id: object
    model: str
    digest: str
    error_code: object  # None for a result

    @classmethod
    def parse(cls, text: bytes) -> Self | None:
        """Return None if the text is not a record that offload wrote."""
        try:
            record = json.loads(text.decode("utf-8-sig"))
            found = _RECORD_ID.fullmatch(record["id"])
            custom_id = record["custom_id"]
            code = record["error"] and record["error"]["code"]
        except (ValueError, RecursionError, TypeError, KeyError):
            return None
        if found and int(found["version"]) > VERSION:
            raise UsageError("A newer offload wrote that output. Upgrade, or give -o another file.")
        hashes = _RECORD_ID_HASHES.fullmatch(found["rest"]) if found else None
        if not hashes or not isinstance(custom_id, str | int):
            return None
        return cls(custom_id, hashes["model"], hashes["digest"], code)


def encode_record(result: LineResult, model: str, digest: str) -> bytes:
    line, outcome, _ = result
    record: dict[str, Any] = {
        "id": f"batch_req_v{VERSION}_{model}_{digest}",
        "custom_id": line.custom_id,
        "response": None,
        "error": None,
    }
    if isinstance(outcome, LineError):
        message = f"Line {line.number}: {outcome.message}"
        record["error"] = {"code": outcome.code, "message": message, "line": line.number}
    else:
        record["response"] = {"status_code": 200, "request_id": f"req_{digest}", "body": outcome}
    return json.dumps(record).encode() + b"\n"  # It is ASCII, since some readers end a line at U+2028.


class OutputFile:
    """The locked output file. Nothing in it changes before `retain`, `repair_end` or `append`."""

    def __init__(self, path: Path) -> None:
        self.name = path
        self._path = Path(os.path.realpath(path))  # Links to one file must share one lock.
        self._lock = filelock.FileLock(self._hidden_sibling("lock"))
        self._file: FileIO | None = None
        self._torn_at: int | None = None
        self._lacks_newline = False
        self._synced_at = 0.0

    def __enter__(self) -> Self:
        try:
            if self._path.exists() and not self._path.is_file():
                raise UsageError(f"{self.name} is not a file, so a job could not resume. Give -o a file.")
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"Another run is writing {self.name}. Wait for it, or stop it.") from None
        except OSError as error:
            raise UsageError(f"{self.name} cannot be written: {error.strerror}. Give -o another.") from error
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._file:
                with self._reporting_write_errors(), self._file:
                    system.sync(self._file)
        finally:
            with contextlib.suppress(OSError):  # Windows refuses, and filelock then removes it.
                self._hidden_sibling("lock").unlink()
            self._lock.release()

    def record_infos(self) -> Iterator[RecordInfo]:
        """Read the records. Raise if the file holds anything else, except for a torn last record."""
        return (info for info, _ in self._read_records())

    def retain(self, wanted: Callable[[RecordInfo], bool]) -> None:
        """Replace the file, atomically, by one with only the wanted records."""
        partial = self._hidden_sibling("partial")
        with self._reporting_write_errors():
            try:
                with partial.open("wb") as file:
                    records = self._read_records()
                    file.writelines(text.rstrip() + b"\n" for info, text in records if wanted(info))
                    system.sync(file)
                shutil.copymode(self._path, partial)
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)
        self._torn_at = None
        self._lacks_newline = False

    def repair_end(self) -> None:
        """Cut off a torn record, so that the next starts on a line of its own."""
        if self._torn_at is not None:
            with self._reporting_write_errors():
                os.truncate(self._path, self._torn_at)
        elif self._lacks_newline:
            self.append(b"\n")

    def append(self, record: bytes) -> None:
        with self._reporting_write_errors():
            file = self._file = self._file or FileIO(self._path, "a")
            while record:
                record = record[file.write(record) :]
            if time.monotonic() - self._synced_at > _SYNC_INTERVAL_S:  # Power may fail.
                system.sync(file)
                self._synced_at = time.monotonic()

    def _read_records(self) -> Iterator[tuple[RecordInfo, bytes]]:
        offset = 0
        for number, text in enumerate(self._read_lines(), 1):
            is_last = not text.endswith(b"\n") and len(text) < MAX_RECORD_NBYTES
            if info := RecordInfo.parse(text):
                self._lacks_newline = is_last
                yield info, text
            elif is_last and _is_torn(text, is_first=offset == 0):
                self._torn_at = offset
            elif text.strip():
                remedy = "Delete that line, or give" if offset else "Give"
                raise UsageError(
                    f"Line {number} of {self.name} is no result of offload batch. {remedy} -o another file."
                )
            offset += len(text)

    def _read_lines(self) -> Iterator[bytes]:
        try:
            with self._path.open("r+b") as file:  # Refuse a read-only file before any work is done.
                yield from iter(lambda: file.readline(MAX_RECORD_NBYTES), b"")
        except FileNotFoundError:
            pass
        except OSError as error:
            raise UsageError(f"{self.name} cannot be opened: {error.strerror}. Give -o another.") from error

    def _hidden_sibling(self, suffix: str) -> Path:
        return self._path.parent / f".{self._path.name}.{suffix}"

    @contextlib.contextmanager
    def _reporting_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OffloadError(
                f"{self.name} cannot be written: {error.strerror}. Mend that, and run the command again."
            ) from error


def resume(output: OutputFile, worklist: Worklist, model: str) -> tuple[int, int]:
    """Mark the lines that the output answers as done, and return how many they are and how many failed.

    An error record is dropped unless its line is still bad.
    """

    def is_current(info: RecordInfo) -> bool:
        return info.digest == worklist.digest(info.custom_id) and info.error_code in (None, INVALID_REQUEST)

    def mismatch(whose: str) -> UsageError:
        return UsageError(f"{output.name} holds results {whose}. Give -o another file.")

    num_done = num_failed = num_stale = 0
    any_known = False
    stale_key = None
    for info in output.record_infos():
        key = f"{json.dumps(info.custom_id):.80}"
        is_known = worklist.digest(info.custom_id) is not None
        any_known |= is_known
        if info.model != model:
            raise mismatch("of another model, or of another --compress")
        if is_current(info):
            if worklist.mark_done(info.custom_id):
                num_done += 1
                num_failed += 1 if info.error_code else 0
        elif info.error_code:
            num_stale += 1
            if not str(info.custom_id).startswith(DEFAULT_ID_PREFIX):  # Mending a line may change such an id.
                stale_key = key
        elif is_known:
            raise mismatch(f"of another input: the request {key}, or a flag for its reply, was different")
        else:
            raise mismatch(f"of another input: this one has no {key}")
    if stale_key and not any_known:
        raise mismatch(f"of another input: this one has no {stale_key}")
    if num_stale:
        output.retain(is_current)
    output.repair_end()
    return num_done, num_failed


def _is_torn(text: bytes, *, is_first: bool) -> bool:
    """Return whether the text is the start of a record, perhaps with zeros from a power failure."""
    # With no record before it, the file could be anybody's, so more of the text has to match.
    prefix = _RECORD_PREFIX if is_first else b"{"
    return prefix.startswith(text.rstrip(b"\0")[: len(prefix)])
