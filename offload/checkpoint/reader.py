"""Reading tensor data into the caller's memory. A pack's data is verified and decompressed on the way."""

import contextlib
import errno
import functools
import io
import logging
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, Self

from offload import system
from offload.checkpoint import layout
from offload.checkpoint.pack_format import Manifest, damaged
from offload.checkpoint.pack_reader import ChunkedFile, ChunkWorkspace, WorkspacePool
from offload.errors import ModelError, OffloadError, cause_of
from offload.ops.reads import BY_PYTHON

logger = logging.getLogger(__name__)

NUM_DECOMPRESSORS = 8  # enough reads in flight for any drive so slow that zstd pays off
_NUM_VERIFIERS = 2  # without zstd, only a chunk that a read ends inside needs a workspace, and only once


class FileStamp(NamedTuple):
    """Shows whether a file has changed. It omits ctime, which a rename, link or new owner moves too."""

    inode: int
    nbytes: int
    mtime_ns: int

    @classmethod
    def of(cls, file: IO[bytes]) -> Self:
        status = os.fstat(file.fileno())
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class FileChangedError(OffloadError):
    """A file changed while it was open, so what is read from it cannot be trusted."""


class RawReader:
    """Reads bytes as they are stored, from any thread. Its open files may be renamed, replaced or deleted.

    A read fails if its file was written to after it was opened, or after its stamp in `stamps` was taken.
    """

    def __init__(self, paths: Iterable[Path], stamps: Mapping[Path, FileStamp] | None = None) -> None:
        self.nbytes_read = 0
        self._stamps = dict(stamps or {})
        self._buffered: dict[Path, io.FileIO] = {}
        self._direct: dict[Path, io.FileIO] = {}
        self._direct_refused: set[Path] = set()
        self._lock = threading.Lock()
        paths = sorted(set(paths))
        num_direct = system.room_for_files(2 * len(paths)) - len(paths)
        with contextlib.ExitStack() as files:
            for index, path in enumerate(paths):
                try:
                    self._buffered[path] = files.enter_context(system.open_random_access(path))
                    self._stamps.setdefault(path, FileStamp.of(self._buffered[path]))
                except OSError as error:
                    raise _open_error(path, error, len(paths)) from error
                if index < num_direct:
                    self._open_direct(path, files)
                self._check_unchanged(path, self._buffered[path])
            self._files = files.pop_all()
        if plain := paths[max(num_direct, 0) :]:
            self._direct_refused.update(plain)
            logger.warning(
                "The limit on open files leaves %d of the model's %d files with plain reads, which are "
                "slower than direct I/O. Raise `ulimit -n`.",
                len(plain),
                len(paths),
            )

    def file(self, path: Path) -> "ModelFile":
        return ModelFile(self, path)

    def close(self) -> None:
        self._files.close()

    def read(self, path: Path, offset: int, target: memoryview) -> None:
        """Fill `target` through the page cache. This suits small reads, at any offset."""
        self._read_buffered(path, offset, target)
        self._check_unchanged(path, self._buffered[path])
        self._count(len(target))

    def read_rows(self, path: Path, offsets: Sequence[int], targets: Sequence[memoryview]) -> None:
        """Do as `read` for many targets of one size. The drive gets every request before the first wait."""
        file = self._buffered[path]
        nbytes = len(targets[0])
        system.prefetch_page_cache(file, offsets[1:], nbytes)
        for offset, target in zip(offsets, targets, strict=True):
            try:
                done = system.read_at(file, offset, target)
            except OSError as error:
                raise _read_error(path, error) from error
            if done < nbytes:
                self._read_buffered(path, offset + done, target[done:])
        self._check_unchanged(path, file)
        self._count(nbytes * len(targets))

    def read_direct(self, path: Path, offset: int, target: memoryview, nbytes: int) -> None:
        """Read at least `nbytes`, bypassing the page cache where the system allows that.

        `offset` and the address and length of `target` must be multiples of `IO_ALIGNMENT`. The file may end
        anywhere after `nbytes`.
        """
        done = 0
        direct_error = None
        if path not in self._direct_refused:
            try:
                done = system.read_at(self._direct[path], offset, target)
            except OSError as error:
                direct_error = error
        if done < nbytes:
            self._read_buffered(path, offset + done, target[done:nbytes])
            system.drop_page_cache(self._buffered[path], offset, len(target))
        self._check_unchanged(path, self._buffered[path])
        if direct_error:  # the buffered read worked, so the drive itself is not at fault
            self._fall_back(path, direct_error)
        self._count(nbytes)

    def descriptor(self, path: Path, offset: int, nbytes: int) -> int:
        return BY_PYTHON if path in self._direct_refused else system.native_descriptor(self._direct[path])

    def check_unchanged(self, path: Path) -> None:
        self._check_unchanged(path, self._buffered[path])

    def _open_direct(self, path: Path, files: contextlib.ExitStack) -> None:
        try:
            self._direct[path] = files.enter_context(system.open_direct(path))
            self._check_unchanged(path, self._direct[path])
        except OSError as error:
            self._fall_back(path, error)

    def _read_buffered(self, path: Path, offset: int, target: memoryview) -> None:
        done = 0
        while done < len(target):
            try:
                count = system.read_at(self._buffered[path], offset + done, target[done:])
            except OSError as error:
                raise _read_error(path, error) from error
            if count == 0:
                raise _changed(path, is_shorter=True)
            done += count

    def _check_unchanged(self, path: Path, file: io.FileIO) -> None:
        """Call this after a read, since a write moves the file's mtime before it changes any byte."""
        try:
            now = FileStamp.of(file)
        except OSError as error:
            raise _read_error(path, error) from error
        before = self._stamps[path]
        if now != before:
            raise _changed(path, is_shorter=now.inode == before.inode and now.nbytes < before.nbytes)

    def _count(self, nbytes: int) -> None:
        with self._lock:
            self.nbytes_read += nbytes

    def _fall_back(self, path: Path, error: OSError) -> None:
        with self._lock:
            if not self._direct_refused:
                logger.warning("Direct I/O is refused for %s (%s); using plain reads.", path, cause_of(error))
            self._direct_refused.add(path)


class Reader:
    """Holds a checkpoint's files open. It is thread-safe, and its reads have the contracts of `RawReader`'s.

    `manifests` (for packs) and `stamps` (for other files) date from when the headers were read. A file that
    no longer matches them is refused.
    """

    def __init__(
        self,
        paths: Iterable[Path],
        *manifests: Manifest | None,
        stamps: Mapping[Path, FileStamp] | None = None,
    ) -> None:
        paths = set(paths)
        with contextlib.ExitStack() as on_error:
            self._raw = on_error.enter_context(contextlib.closing(RawReader(paths, stamps)))
            self._packed = _open_packed(paths, self._raw, list(filter(None, manifests)))
            on_error.pop_all()
        is_zstd = any(file.is_zstd for file in self._packed.values())
        self.workspace_nbytes = workspace_nbytes(is_zstd=is_zstd) if self._packed else 0
        # Row reads have their own workspace, so that the compute thread never waits behind prefetches.
        self._row_workspaces = WorkspacePool(1 if self._packed else 0, is_zstd=is_zstd)
        self._direct_workspaces = WorkspacePool(
            _num_workspaces(is_zstd) if self._packed else 0, is_zstd=is_zstd
        )

    @property
    def nbytes_read(self) -> int:
        """The bytes that this has read from the drive so far, before any decompression."""
        return self._raw.nbytes_read

    def file(self, path: Path) -> "ModelFile":
        return ModelFile(self, path)

    def close(self) -> None:
        self._raw.close()

    def read(self, path: Path, offset: int, target: memoryview) -> None:
        if packed := self._packed.get(path):
            packed.read(offset, target, self._row_workspaces)
        else:
            self._raw.read(path, offset, target)

    def read_rows(self, path: Path, offsets: Sequence[int], targets: Sequence[memoryview]) -> None:
        if packed := self._packed.get(path):
            for offset, target in zip(offsets, targets, strict=True):
                packed.read(offset, target, self._row_workspaces)
        else:
            self._raw.read_rows(path, offsets, targets)

    def read_direct(self, path: Path, offset: int, target: memoryview, nbytes: int) -> None:
        if packed := self._packed.get(path):
            packed.read_direct(offset, target, nbytes, self._direct_workspaces)
        else:
            self._raw.read_direct(path, offset, target, nbytes)

    def descriptor(self, path: Path, offset: int, nbytes: int) -> int:
        if (packed := self._packed.get(path)) and not packed.is_plain(offset, nbytes):
            return BY_PYTHON
        return self._raw.descriptor(path, offset, nbytes)

    def check_unchanged(self, path: Path) -> None:
        self._raw.check_unchanged(path)


@dataclass(frozen=True)
class ModelFile:
    """One of a reader's files, with the interface that the disk's queue expects."""

    reader: Reader | RawReader
    path: Path

    def read(self, offset: int, target: memoryview, nbytes: int) -> None:
        self.reader.read_direct(self.path, offset, target, nbytes)

    def write(self, offset: int, source: memoryview) -> None:
        raise TypeError("A model's files are never altered.")

    def descriptor(self, offset: int, nbytes: int) -> int:
        return self.reader.descriptor(self.path, offset, nbytes)

    def check_unchanged(self) -> None:
        self.reader.check_unchanged(self.path)


def workspace_nbytes(*, is_zstd: bool) -> int:
    """Return the most memory that reading an open pack adds to the process."""
    return (_num_workspaces(is_zstd) + 1) * ChunkWorkspace.nbytes(is_zstd=is_zstd)


def _num_workspaces(is_zstd: bool) -> int:
    return NUM_DECOMPRESSORS if is_zstd else _NUM_VERIFIERS


def _open_packed(paths: Iterable[Path], raw: RawReader, expected: list[Manifest]) -> dict[Path, ChunkedFile]:
    read_manifest = functools.cache(Manifest.read)
    files = {}
    for path in paths:
        if layout.is_pack_weights(path.name):
            manifest = read_manifest(path.parent)
            if expected and manifest not in expected:
                raise OffloadError(
                    f"The pack in {path.parent} was replaced while it was being opened. Start again."
                )
            if path.name not in manifest.files:
                raise damaged(path, f"{layout.MANIFEST} does not list it")
            files[path] = ChunkedFile(path, manifest.files[path.name], raw)
    return files


def _changed(path: Path, *, is_shorter: bool) -> FileChangedError:
    how = "cut short" if is_shorter else "changed"
    return FileChangedError(f"{path} was {how} while in use. Start again once the file is whole.")


def _open_error(path: Path, error: OSError, num_files: int) -> ModelError:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return ModelError(
            f"The model has {num_files} files, more than this process may open. Raise `ulimit -n`."
        )
    return ModelError(f"Cannot open {path}: {error.strerror}. Restore it.")


def _read_error(path: Path, error: OSError) -> OffloadError:
    return OffloadError(f"Reading {path} failed: {error.strerror}. Check the drive.")
