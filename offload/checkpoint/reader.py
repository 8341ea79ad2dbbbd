"""Reading tensor data into the caller's memory. A pack's is verified and unpacked on the way."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path

from offload.checkpoint import layout
from offload.checkpoint.pack_format import Manifest, damaged
from offload.checkpoint.pack_reader import ChunkedFile, Workspace, Workspaces
from offload.checkpoint.raw_reader import FileStamp, ModelFile, RawReader
from offload.errors import OffloadError

NUM_DECOMPRESSORS = 8  # enough reads in flight for a drive that is slow enough to be worth it
_NUM_VERIFIERS = 2  # without zstd, only a chunk that a read ends inside needs a workspace, and only once


def workspace_nbytes(*, framed: bool) -> int:
    """The most that reading a pack adds to the process, once it is open."""
    return (_num_workspaces(framed) + 1) * Workspace.nbytes(framed=framed)


def _num_workspaces(framed: bool) -> int:
    return NUM_DECOMPRESSORS if framed else _NUM_VERIFIERS


class Reader:
    """Holds a checkpoint's files open. Threads may share it. `RawReader` has the contracts of its reads."""

    def __init__(
        self,
        paths: Iterable[Path],
        *manifests: Manifest | None,
        stamps: Mapping[Path, FileStamp] | None = None,
    ) -> None:
        """`manifests` are those of the packs, and `stamps` of the other files, as they were when listed."""
        paths = set(paths)
        with contextlib.ExitStack() as on_error:
            self._raw = on_error.enter_context(contextlib.closing(RawReader(paths, stamps)))
            self._packed = _open_packed(paths, self._raw, list(filter(None, manifests)))
            on_error.pop_all()
        framed = any(file.framed for file in self._packed.values())
        self.workspace_nbytes = workspace_nbytes(framed=framed) if self._packed else 0
        # Rows have their own, since the compute thread must not wait behind reads that run ahead.
        counts = (1, _num_workspaces(framed)) if self._packed else (0, 0)
        self._for_rows, self._for_direct = (Workspaces(count, framed=framed) for count in counts)

    @property
    def nbytes_read(self) -> int:
        """As stored."""
        return self._raw.nbytes_read

    @property
    def stored_share(self) -> float | None:
        """Of the weights' size, what zstd leaves. None without zstd."""
        headers = [file.header for file in self._packed.values() if file.framed]
        return sum(len(h.stored) for h in headers) / sum(len(h.plain) for h in headers) if headers else None

    def file(self, path: Path) -> ModelFile:
        return ModelFile(self, path)

    def close(self) -> None:
        self._raw.close()

    def read(self, path: Path, offset: int, target: memoryview) -> None:
        if packed := self._packed.get(path):
            packed.read(offset, target, self._for_rows)
        else:
            self._raw.read(path, offset, target)

    def read_direct(self, path: Path, offset: int, target: memoryview, nbytes: int) -> None:
        if packed := self._packed.get(path):
            packed.read_direct(offset, target, nbytes, self._for_direct)
        else:
            self._raw.read_direct(path, offset, target, nbytes)


def _open_packed(paths: Iterable[Path], raw: RawReader, listed: list[Manifest]) -> dict[Path, ChunkedFile]:
    manifest_of, files = functools.cache(Manifest.read), {}
    for path in paths:
        if layout.is_pack_weights(path.name):
            if listed and manifest_of(path.parent) not in listed:
                raise OffloadError(
                    f"The pack in {path.parent} was replaced while it was being opened. Start again."
                )
            if not (entry := manifest_of(path.parent).files.get(path.name)):
                raise damaged(path, f"{layout.MANIFEST} does not list it")
            files[path] = ChunkedFile(path, entry, raw)
    return files
