"""A job's output file: one writer, whole lines, and nothing lost."""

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
from offload.entrypoints.batch.input import DEFAULT_ID, Line, Worklist
from offload.errors import OffloadError, UsageError
from offload.sizes import MIB

# A line of the output, in OpenAI's format. Its `id` says what it answers, so a job needs no other state.


VERSION = 1
INVALID = "invalid_request"  # the code of the one error that is sure to come again
OPENING = b'{"id": "batch_req_'

_ID = re.compile(r"batch_req_v(?P<version>[0-9]{1,9})_(?P<rest>.*)")
_REST = re.compile(r"(?P<model>[0-9a-f]{16})_(?P<digest>[0-9a-f]{16})")


class Failure(NamedTuple):
    code: str
    message: str


class Result(NamedTuple):
    line: Line
    outcome: dict[str, Any] | Failure  # a response's body
    num_tokens: int = 0  # in all its sequences


class Stamp(NamedTuple):
    """What resuming needs of a record."""

    custom_id: object
    model: str
    digest: str
    error_code: object  # None for a result

    @classmethod
    def of(cls, text: bytes) -> Self | None:
        """None if it is no record of ours."""
        try:
            record = json.loads(text.decode("utf-8-sig"))
            found, custom_id = _ID.fullmatch(record["id"]), record["custom_id"]
            code = record["error"] and record["error"]["code"]
        except (ValueError, RecursionError, TypeError, KeyError):
            return None
        if found and int(found["version"]) > VERSION:
            raise UsageError("A newer offload wrote that output. Upgrade, or give -o another file.")
        if not (found and (rest := _REST.fullmatch(found["rest"])) and isinstance(custom_id, str | int)):
            return None
        return cls(custom_id, rest["model"], rest["digest"], code)


def model_digest(identity: bytes) -> str:
    return identity[:8].hex()


def record_of(result: Result, model: str, digest: str) -> bytes:
    line, outcome, _ = result
    record: dict[str, Any] = {
        "id": f"batch_req_v{VERSION}_{model}_{digest}",
        "custom_id": line.custom_id,
        "response": None,
        "error": None,
    }
    if isinstance(outcome, Failure):
        message = f"Line {line.number}: {outcome.message}"
        record["error"] = {"code": outcome.code, "message": message, "line": line.number}
    else:
        record["response"] = {"status_code": 200, "request_id": f"req_{digest}", "body": outcome}
    return json.dumps(record).encode() + b"\n"  # in ASCII, since some readers end a line at U+2028


MAX_RECORD_NBYTES = 64 * MIB

_SYNC_INTERVAL_S = 1.0


class OutputFile:
    """Nothing in the file changes before `keep`, `mend` or `append`."""

    def __init__(self, path: Path) -> None:
        self.name, self._path = path, Path(os.path.realpath(path))  # so that links share one lock
        self._lock = filelock.FileLock(self._beside("lock"))
        self._file: FileIO | None = None
        self._torn_at: int | None = None
        self._lacks_newline, self._synced_at = False, 0.0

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
                with self._writing(), self._file:
                    system.sync(self._file)
        finally:
            with contextlib.suppress(OSError):  # Windows refuses, and filelock then removes it
                self._beside("lock").unlink()
            self._lock.release()

    def stamps(self) -> Iterator[Stamp]:
        """Refuses a file that holds anything but records, and perhaps the start of a last one."""
        return (stamp for stamp, _ in self._records())

    def keep(self, wanted: Callable[[Stamp], bool]) -> None:
        """The file is replaced at once, or not at all."""
        partial = self._beside("partial")
        with self._writing():
            try:
                with partial.open("wb") as file:
                    file.writelines(text.rstrip() + b"\n" for stamp, text in self._records() if wanted(stamp))
                    system.sync(file)
                shutil.copymode(self._path, partial)
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)
        self._torn_at, self._lacks_newline = None, False

    def mend(self) -> None:
        """Cut off a torn record, so that the next starts on a line of its own."""
        if self._torn_at is not None:
            with self._writing():
                os.truncate(self._path, self._torn_at)
        elif self._lacks_newline:
            self.append(b"\n")

    def append(self, record: bytes) -> None:
        with self._writing():
            file = self._file = self._file or FileIO(self._path, "a")
            while record:
                record = record[file.write(record) :]
            if time.monotonic() - self._synced_at > _SYNC_INTERVAL_S:  # against a loss of power
                system.sync(file)
                self._synced_at = time.monotonic()

    def _records(self) -> Iterator[tuple[Stamp, bytes]]:
        offset = 0
        for number, text in enumerate(self._texts(), 1):
            is_last = not text.endswith(b"\n") and len(text) < MAX_RECORD_NBYTES
            if stamp := Stamp.of(text):
                self._lacks_newline = is_last
                yield stamp, text
            elif is_last and _is_torn(text, alone=not offset):
                self._torn_at = offset
            elif text.strip():
                remedy = "Delete that line, or give" if offset else "Give"
                raise UsageError(
                    f"Line {number} of {self.name} is no result of offload batch. {remedy} -o another file."
                )
            offset += len(text)

    def _texts(self) -> Iterator[bytes]:
        try:
            with self._path.open("r+b") as file:  # one that cannot be written is refused before any work
                yield from iter(lambda: file.readline(MAX_RECORD_NBYTES), b"")
        except FileNotFoundError:
            pass
        except OSError as error:
            raise UsageError(f"{self.name} cannot be opened: {error.strerror}. Give -o another.") from error

    def _beside(self, suffix: str) -> Path:
        return self._path.parent / f".{self._path.name}.{suffix}"

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OffloadError(
                f"{self.name} cannot be written: {error.strerror}. Mend that, and run the command again."
            ) from error


def _is_torn(text: bytes, *, alone: bool) -> bool:
    """A loss of power can leave zeros. With no record before it, it could be anybody's file."""
    text, opening = text.rstrip(b"\0"), OPENING if alone else OPENING[:1]
    return opening.startswith(text[: len(opening)])


# What an output already holds of a job.


class Earlier(NamedTuple):
    num_answered: int
    num_failed: int


def resume(output: OutputFile, worklist: Worklist, model: str) -> Earlier:
    """Mark those lines as done. An error record goes, unless its line is still there and still bad."""

    def stands(stamp: Stamp) -> bool:
        return stamp.digest == worklist.digest(stamp.custom_id) and stamp.error_code in (None, INVALID)

    def refusal(whose: str) -> UsageError:
        return UsageError(f"{output.name} holds results {whose}. Give -o another file.")

    counts, num_stale, any_known, stranger = [0, 0], 0, False, None
    for stamp in output.stamps():
        key, is_known = f"{json.dumps(stamp.custom_id):.80}", worklist.digest(stamp.custom_id) is not None
        any_known |= is_known
        if stamp.model != model:
            raise refusal("of another model, or of another --compress")
        if stands(stamp):
            counts[bool(stamp.error_code)] += worklist.finish(stamp.custom_id)
        elif stamp.error_code:
            num_stale += 1
            if not str(stamp.custom_id).startswith(DEFAULT_ID):  # which a mended line may have lost
                stranger = key
        elif is_known:
            raise refusal(f"of another input: the request {key}, or a flag for its reply, was different")
        else:
            raise refusal(f"of another input: this one has no {key}")
    if stranger and not any_known:
        raise refusal(f"of another input: this one has no {stranger}")
    if num_stale:
        output.keep(stands)
    output.mend()
    return Earlier(*counts)
