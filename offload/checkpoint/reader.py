"""Reading tensor data into the caller's memory. A pack's data is verified and decompressed on the way."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path

from offload.checkpoint import layout
from offload.checkpoint.pack_format import Manifest, damaged
from offload.checkpoint.pack_reader import ChunkedFile, ChunkWorkspace, WorkspacePool
from offload.checkpoint.raw_reader import FileStamp, ModelFile, RawReader
from offload.errors import OffloadError

NUM_DECOMPRESSORS = 8  # enough reads in flight for any drive so slow that zstd pays off
_NUM_VERIFIERS = 2  # without zstd, only a chunk that a read ends inside needs a workspace, and only once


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
        """The bytes read from the drive so far, before any decompression."""
        return self._raw.nbytes_read

    @property
    def stored_share(self) -> float | None:
        """The weights' compressed size as a fraction of their plain size, or None without zstd."""
        headers = [file.header for file in self._packed.values() if file.is_zstd]
        return sum(len(h.stored) for h in headers) / sum(len(h.plain) for h in headers) if headers else None

    def file(self, path: Path) -> ModelFile:
        return ModelFile(self, path)

    def close(self) -> None:
        self._raw.close()

    def read(self, path: Path, offset: int, target: memoryview) -> None:
        if packed := self._packed.get(path):
            packed.read(offset, target, self._row_workspaces)
        else:
            self._raw.read(path, offset, target)

    def read_direct(self, path: Path, offset: int, target: memoryview, nbytes: int) -> None:
        if packed := self._packed.get(path):
            packed.read_direct(offset, target, nbytes, self._direct_workspaces)
        else:
            self._raw.read_direct(path, offset, target, nbytes)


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
