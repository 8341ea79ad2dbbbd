"""A pack's folder, and what a pack takes from its source's folder besides the weights.

Whenever the process dies, the folder holds a whole pack or none that loads. Files are written and synced in a
staging subfolder, which is on the same drive even if the folder is a mount point. They are then renamed into
place. The manifest goes last, since without it there is no pack.

Only the pack's own files are ever deleted. Weights are known by their names. A user may have added or edited
any other file, so that is the pack's only while a manifest holds its checksum.
"""

import contextlib
import hashlib
import itertools
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock
import xxhash

from offload import system
from offload.checkpoint import layout, ollama_store
from offload.checkpoint.gguf import without_tensors
from offload.checkpoint.locate import Checkpoint
from offload.checkpoint.parsing import open_model_file
from offload.errors import ModelError, UsageError

logger = logging.getLogger(__name__)

_LOCK = ".offload-lock"
_STAGING = ".offload-partial"
_IGNORED = (_LOCK, _STAGING, "lost+found", ".DS_Store")


class PackFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.staging = folder / _STAGING
        self._manifest = folder / layout.MANIFEST

    @property
    def holds_pack(self) -> bool:
        """Whether the folder holds a pack or the remains of one."""
        return self._has_manifest() or self.staging.is_dir()

    def files(self) -> list[Path]:
        """Return the files that `delete` would remove."""
        manifests = [self._manifest] if self._manifest.exists() else []
        return [*self._own_paths(), *manifests, *self.staging.glob("*")]

    @contextlib.contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Lock the folder, or without `wait` raise `filelock.Timeout`. A new folder is removed if empty."""
        is_new = not self.folder.exists()
        lock = filelock.FileLock(self.folder / _LOCK)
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

    def check(self) -> None:
        """Refuse a folder that is neither new, nor empty, nor a pack."""
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            raise UsageError(f"{self.folder} is not a folder. Give -o a new folder, or an empty one.")
        names = [path.name for path in self._paths() if path.name not in _IGNORED]
        has_contents = any(map(layout.is_pack_weights, names)) or bool(self._own_paths())
        if names and not (self.staging.is_dir() or (self._manifest.exists() and has_contents)):
            raise UsageError(
                f"{self.folder} holds {min(names)}, and is not a pack. Give -o a new folder, or an empty one."
            )

    def foreign_settings(self, new: Mapping[str, str]) -> list[Path]:
        """Return the files that a new pack would replace or mix with, given its settings' checksums.

        A file that the new pack would write again unchanged is not among them, since nothing is lost.
        """
        others = set(self._settings_paths()).difference(self._own_paths())
        return sorted(path for path in others if _checksum(path) != new.get(path.name, ""))

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield the folder to write in, manifest last. An existing pack stays until the block ends."""
        self._clean_up()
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
                self._clean_up()

    def delete(self) -> None:
        """Delete the pack's files, and no others."""
        if self._has_manifest():
            self.staging.mkdir(exist_ok=True)  # until the end, it marks the remaining files as a pack's
            if self._manifest.exists():
                self._manifest.replace(self.staging / layout.MANIFEST)
        self._clean_up(remove_staging=True)

    def _own_paths(self) -> list[Path]:
        """Return the pack's weights and settings. What is left of a damaged manifest still counts."""
        if not self._has_manifest():
            return []
        manifests = self._manifest, self.staging / layout.MANIFEST
        text = b"".join(path.read_bytes() for path in manifests if path.is_file()).decode("latin-1")
        settings = [path for path in self._settings_paths() if f'"{_checksum(path)}"' in text]
        return [*(path for path in self._paths() if layout.is_pack_weights(path.name)), *settings]

    def _settings_paths(self) -> list[Path]:
        paths = (path for path in self._paths() if not layout.is_pack_weights(path.name))
        return [path for path in paths if layout.is_pack_content(path.name)]

    def _has_manifest(self) -> bool:
        """Look in staging too, where a process that died while moving files leaves the manifest."""
        return self._manifest.exists() or (self.staging / layout.MANIFEST).exists()

    def _clean_up(self, *, remove_staging: bool = False) -> None:
        if self._has_manifest() and not self._manifest.exists():
            self._delete_pack()
        if self.staging.exists():
            (self.staging / layout.MANIFEST).unlink(missing_ok=True)
            for path in self.staging.iterdir():
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            # Among a user's files, the staging folder is the only sign that a pack may be written here.
            if (
                remove_staging
                or self._manifest.exists()
                or all(path.name in _IGNORED for path in self._paths())
            ):
                self.staging.rmdir()

    def _delete_pack(self) -> None:
        """Delete the manifest last, since it is the proof that the other files are the pack's."""
        for path in self._own_paths():
            system.delete_file(path)
        system.sync_folder(self.folder)
        self._manifest.unlink(missing_ok=True)
        system.sync_folder(self.folder)

    def _paths(self) -> list[Path]:
        paths = self.folder.iterdir() if self.folder.is_dir() else ()
        return [path for path in paths if not path.name.startswith(system.DELETED_PREFIX)]


def _checksum(path: Path) -> str | None:
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def set_aside(path: Path) -> None:
    """Rename a file so that it is kept, and no longer affects the pack in its folder."""
    names = (path.with_name(f"{path.name}.kept-{number}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    logger.warning("%s is not as offload wrote it, so it is kept as %s.", path, kept.name)


def write_synced(path: Path, data: bytes) -> None:
    with path.open("xb") as file:
        file.write(data)
        system.sync(file)


def source_name(checkpoint: Checkpoint) -> str:
    """Return the source's name without the folders around it, since a pack may be published."""
    if checkpoint.manifest:
        return checkpoint.manifest.source
    if manifest := ollama_store.manifest_of(checkpoint.path):
        return ollama_store.name_of(manifest)
    for folder in checkpoint.path.parents:
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            repo = folder.parent.name.removeprefix("models--").replace("--", "/")
            return f"{repo}:{layout.quant_of(checkpoint.path.name)}" if checkpoint.is_gguf else repo
    return Path(os.path.normpath(checkpoint.path)).name


def settings_paths(checkpoint: Checkpoint) -> dict[str, Path]:
    """Return the source's config and tokenizer files, by their names in the pack."""
    folder = checkpoint.path
    if checkpoint.manifest:
        return {name: folder / name for name in checkpoint.manifest.settings}
    if checkpoint.is_gguf:
        return {layout.PACK_METADATA: checkpoint.path}
    names = [name for name in layout.PACK_SETTINGS if (folder / name).is_file()]
    tokenizer = layout.tokenizer_files(names)
    if not tokenizer:
        raise ModelError(
            f"{folder} has no tokenizer, so its pack could not run. Copy the model's tokenizer.json into it."
        )
    paths = {name: folder / name for name in (layout.CONFIG, *layout.SETTINGS, *tokenizer) if name in names}
    if (folder / layout.TOOL_TEMPLATE).is_file():
        paths[layout.PACK_TOOL_TEMPLATE] = folder / layout.TOOL_TEMPLATE
    return paths


def read_setting(name: str, path: Path) -> bytes:
    with open_model_file(path) as cursor:
        return without_tensors(cursor) if name == layout.PACK_METADATA else cursor.read(cursor.file_nbytes)


def fingerprint(checkpoint: Checkpoint) -> str:
    """Hash the source's file names, sizes and times. Reading a whole model at each start costs too much."""
    digest = xxhash.xxh3_64()
    weight_paths = {tensor.path for tensor in checkpoint.tensors.values()}
    for path in sorted(weight_paths.union(settings_paths(checkpoint).values())):
        try:
            status = path.stat()
            changed_ns = system.change_time_ns(path)
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}. Restore it.") from error
        digest.update(ascii((path.name, status.st_size, status.st_mtime_ns, changed_ns)).encode())
    return digest.hexdigest()
