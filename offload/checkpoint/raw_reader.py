"""Reading a file's bytes, as they are stored, into the caller's memory."""

import contextlib
import io
import logging
import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, Protocol, Self

from offload import system
from offload.errors import ModelError, OffloadError, cause_of

# Telling whether a file is still the one whose header was read.


class FileStamp(NamedTuple):
    """Without the time of the last change of status, which a new name, link or owner moves too."""

    inode: int
    nbytes: int
    written_ns: int

    @classmethod
    def of(cls, file: IO[bytes]) -> Self:
        status = os.fstat(file.fileno())
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class Changed(OffloadError):
    """What is read from that file can no longer be trusted."""

    @classmethod
    def of(cls, path: Path, *, shorter: bool) -> Self:
        how = "cut short" if shorter else "changed"
        return cls(f"{path} was {how} while in use. Start again once the file is whole.")


logger = logging.getLogger(__name__)


class RawReader:
    """Holds files open, so they may be renamed, replaced or deleted. Threads may share it.

    A read fails if its file has been written to since it was opened, or since it had its stamp in `stamps`.
    """

    def __init__(self, paths: Iterable[Path], stamps: Mapping[Path, FileStamp] | None = None) -> None:
        self.nbytes_read = 0
        self._stamps = dict(stamps or {})
        self._plain: dict[Path, io.FileIO] = {}
        self._direct: dict[Path, io.FileIO] = {}
        self._refused: set[Path] = set()
        self._lock = threading.Lock()
        with contextlib.ExitStack() as files:
            for path in set(paths):
                try:
                    self._plain[path] = files.enter_context(system.open_scattered(path))
                    self._stamps.setdefault(path, FileStamp.of(self._plain[path]))
                except OSError as error:
                    raise ModelError(f"Cannot open {path}: {error.strerror}. Restore it.") from error
                try:
                    self._direct[path] = files.enter_context(system.open_direct(path))
                    self._check(path, self._direct[path])
                except OSError as error:
                    self._refuse(path, error)
                self._check(path, self._plain[path])
            self._files = files.pop_all()

    def file(self, path: Path) -> "ModelFile":
        return ModelFile(self, path)

    def close(self) -> None:
        self._files.close()

    def read(self, path: Path, offset: int, target: memoryview) -> None:
        """Fill `target` through the page cache: for small reads, at any offset."""
        self._fill(path, offset, target)
        self._check(path, self._plain[path])
        self._count(len(target))

    def read_direct(self, path: Path, offset: int, target: memoryview, nbytes: int) -> None:
        """Read at least `nbytes`, past the page cache where the system allows that.

        `offset` and the address and length of `target` are multiples of `IO_ALIGNMENT`. The file may end
        anywhere after `nbytes`.
        """
        done, refusal = 0, None
        if path not in self._refused:
            try:
                done = system.read_at(self._direct[path], offset, target)
            except OSError as error:
                refusal = error
        if done < nbytes:
            self._fill(path, offset + done, target[done:nbytes])
            system.drop_cached(self._plain[path], offset, len(target))
        self._check(path, self._plain[path])
        if refusal:  # only now is it known that the drive itself works
            self._refuse(path, refusal)
        self._count(nbytes)

    def _fill(self, path: Path, offset: int, target: memoryview) -> None:
        done = 0
        while done < len(target):
            try:
                count = system.read_at(self._plain[path], offset + done, target[done:])
            except OSError as error:
                raise _failed(path, error) from error
            if count == 0:
                raise Changed.of(path, shorter=True)
            done += count

    def _check(self, path: Path, file: io.FileIO) -> None:
        """After a read, since a write moves the file's time before it changes any byte."""
        try:
            now = FileStamp.of(file)
        except OSError as error:
            raise _failed(path, error) from error
        if now != (before := self._stamps[path]):
            raise Changed.of(path, shorter=now.inode == before.inode and now.nbytes < before.nbytes)

    def _count(self, nbytes: int) -> None:
        with self._lock:
            self.nbytes_read += nbytes

    def _refuse(self, path: Path, error: OSError) -> None:
        with self._lock:
            if not self._refused:
                logger.warning("Direct I/O is refused for %s (%s); using plain reads.", path, cause_of(error))
            self._refused.add(path)


def _failed(path: Path, error: OSError) -> OffloadError:
    return OffloadError(f"Reading {path} failed: {error.strerror}. Check the drive.")


class DirectReader(Protocol):
    def read_direct(self, path: Path, offset: int, target: memoryview, nbytes: int) -> None: ...


@dataclass(frozen=True)
class ModelFile:
    """One of a reader's files, as a drive's queue takes it."""

    reader: DirectReader
    path: Path

    def read(self, offset: int, target: memoryview, nbytes: int) -> None:
        self.reader.read_direct(self.path, offset, target, nbytes)

    def write(self, offset: int, source: memoryview) -> None:
        raise TypeError("A model's files are never altered.")
