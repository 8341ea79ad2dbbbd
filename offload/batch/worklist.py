"""A job's lines, and which are done. They wait on disk, so memory does not grow with their number."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple, Self

from offload.batch.lines import Line
from offload.errors import OffloadError, UsageError
from offload.sizes import KIB, MIB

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
