"""The folder that a pack goes into. Whenever the process dies, it holds a whole pack or none that loads.

Files are written and synced in a subfolder, which is on the same drive even if the folder is a mount point.
They are then renamed into place, and the manifest, without which there is no pack, goes last.
"""

import contextlib
import io
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import xxhash

from offload import system
from offload.checkpoint import layout
from offload.checkpoint.gguf import parse_gguf
from offload.checkpoint.local import Checkpoint
from offload.checkpoint.pack_format import Manifest
from offload.checkpoint.parsing import MAX_HEADER_NBYTES, ByteCursor, open_model_file
from offload.errors import ModelError, UsageError

logger = logging.getLogger(__name__)

_LOCK, _STAGING = ".offload-lock", ".offload-partial"
_IGNORED = (_LOCK, _STAGING, "lost+found", ".DS_Store")


class Destination:
    def __init__(self, folder: Path) -> None:
        self.folder, self.staging = folder, folder / _STAGING

    @property
    def is_ours(self) -> bool:
        """Whether it holds a pack or the remains of one."""
        return self._has_manifest() or self.staging.is_dir()

    def files(self) -> list[Path]:
        """Those that `delete` removes."""
        own = [
            path
            for path in self._paths()
            if path.name == layout.MANIFEST or layout.is_pack_content(path.name)
        ]
        return [*(own if self._has_manifest() else ()), *self.staging.glob("*")]

    @contextlib.contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Raises `filelock.Timeout` rather than wait. A folder that it made is not left behind empty."""
        is_new, lock = not self.folder.exists(), filelock.FileLock(self.folder / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            if not wait:
                raise
            logger.warning("Waiting for another process, which is packing into %s.", self.folder)
            lock.acquire()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows refuses, and filelock then removes it
                (self.folder / _LOCK).unlink()
            lock.release()
            if is_new:
                with contextlib.suppress(OSError):
                    self.folder.rmdir()

    def check(self, *, is_ours: bool = False) -> None:
        """Refuse a folder in which a pack would replace, or mix with, files that are not a pack's."""
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            raise UsageError(f"{self.folder} is not a folder. Give -o a new folder, or an empty one.")
        if not is_ours and (others := self._in_the_way()):
            raise UsageError(
                f"{self.folder} holds {min(others)}, and is not a pack. "
                "Give -o a new folder, or an empty one."
            )

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields where to write, with the manifest last. A pack that is there stays until the block ends."""
        self._reclaim()
        try:
            self.staging.mkdir(exist_ok=True)
            yield self.staging
            system.sync_folder(self.staging)
            self._delete_pack()
            names = [path.name for path in self.staging.iterdir() if path.name != layout.MANIFEST]
            for group in (names, [layout.MANIFEST]):
                for name in group:
                    (self.staging / name).replace(self.folder / name)
                system.sync_folder(self.folder)
        finally:
            with contextlib.suppress(OSError):  # the next run tries again
                self._reclaim()

    def delete(self) -> None:
        """A pack's files, and no others."""
        if self._has_manifest():
            self.staging.mkdir(exist_ok=True)  # until the end, it marks what is left as ours
            if (manifest := self.folder / layout.MANIFEST).exists():
                manifest.replace(self.staging / layout.MANIFEST)
        self._reclaim(forget=True)

    def _in_the_way(self) -> list[str]:
        names = [path.name for path in self._paths() if path.name not in _IGNORED]
        replaced = list(filter(layout.is_pack_content, names))
        if not self._has_manifest():
            return replaced if self.staging.is_dir() else names
        try:
            return [name for name in replaced if name not in Manifest.read(self.folder).files]
        except ModelError:  # a damaged pack, one that was being moved, or none at all
            return [] if self.staging.is_dir() or any(map(layout.is_pack_weights, names)) else names

    def _has_manifest(self) -> bool:
        """One in the subfolder alone means that a process died while it was moving files."""
        return any((folder / layout.MANIFEST).exists() for folder in (self.folder, self.staging))

    def _reclaim(self, *, forget: bool = False) -> None:
        if self._has_manifest() and not (self.folder / layout.MANIFEST).exists():
            self._delete_pack()
        if self.staging.exists():
            (self.staging / layout.MANIFEST).unlink(missing_ok=True)
            for path in self.staging.iterdir():
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            is_marked = (self.folder / layout.MANIFEST).exists()
            # Beside the user's files, it is the only sign that a pack was here and that another may come.
            if is_marked or forget or all(path.name in _IGNORED for path in self._paths()):
                self.staging.rmdir()

    def _delete_pack(self) -> None:
        (self.folder / layout.MANIFEST).unlink(missing_ok=True)
        system.sync_folder(self.folder)
        for path in self._paths():
            if layout.is_pack_content(path.name):
                path.unlink()

    def _paths(self) -> list[Path]:
        return list(self.folder.iterdir()) if self.folder.is_dir() else []


def write_synced(path: Path, data: bytes) -> None:
    with path.open("xb") as file:
        file.write(data)
        system.sync(file)


# What a pack takes from its source beside the weights, and how it notices that the source has changed.


_NUM_TENSORS = slice(8, 16)  # of a GGUF file's bytes


def name_of(checkpoint: Checkpoint) -> str:
    """Without the folders around it, since a pack may be published."""
    if checkpoint.manifest:
        return checkpoint.manifest.source
    for folder in checkpoint.path.parents:
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            repo = folder.parent.name.removeprefix("models--").replace("--", "/")
            return f"{repo}:{layout.quant_of(checkpoint.path.name)}" if checkpoint.is_gguf else repo
    return Path(os.path.normpath(checkpoint.path)).name


def settings_paths(checkpoint: Checkpoint) -> dict[str, Path]:
    """By their names in the pack."""
    folder = checkpoint.path
    if checkpoint.manifest:
        return {name: folder / name for name in checkpoint.manifest.settings}
    if checkpoint.is_gguf:
        return {layout.PACK_METADATA: checkpoint.path}
    names = [name for name in layout.PACK_SETTINGS if (folder / name).is_file()]
    if not (tokenizer := layout.tokenizer_files(names)):
        raise ModelError(
            f"{folder} has no tokenizer, so its pack could not run. Copy the model's tokenizer.json into it."
        )
    return {name: folder / name for name in (layout.CONFIG, *layout.SETTINGS, *tokenizer) if name in names}


def read_setting(checkpoint: Checkpoint, name: str, path: Path) -> bytes:
    with open_model_file(path) as cursor:
        if name != layout.PACK_METADATA:
            return cursor.read(cursor.file_nbytes)
        starts = [tensor.offset for tensor in checkpoint.tensors.values() if tensor.path == path]
        header = bytearray(cursor.read(min(*starts, cursor.file_nbytes, MAX_HEADER_NBYTES)))
    # The metadata comes first. With no tensors declared, the parser stops at its end.
    header[_NUM_TENSORS] = bytes(8)
    parse_gguf(ByteCursor(stream := io.BytesIO(header), len(header), path))
    return bytes(header[: stream.tell()])


def fingerprint(checkpoint: Checkpoint) -> str:
    """Reading all of a model at every start would cost too much. Any write changes a file's times."""
    digest = xxhash.xxh3_64()
    for path in sorted(
        {*settings_paths(checkpoint).values(), *(t.path for t in checkpoint.tensors.values())}
    ):
        try:
            status = path.stat()
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}. Restore it.") from error
        digest.update(ascii((path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()
