"""Finds and deletes what offload has put in its cache folder, and leaves anything else there alone."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from offload import system
from offload.cache_records import records_folder
from offload.checkpoint.pack_format import Manifest, packs_folder
from offload.checkpoint.stores import PACK_NAME, file_nbytes
from offload.errors import ModelError, OffloadError
from offload.pack.folders import PackFolder

KINDS = ("packs", "kernels", "calibration")

_KEY = re.compile(r"[0-9a-f]{16}")
_KERNEL = re.compile(r".+\.nb[ic](\.tmp\.\w+)?")  # numba's index and code


class CacheItem(NamedTuple):
    kind: str
    name: str  # a pack's name, or else the kind
    path: Path
    files: list[Path]
    note: str = ""

    @property
    def nbytes(self) -> int:
        return sum(map(file_nbytes, self.files))


def cache_items() -> list[CacheItem]:
    root = system.cache_folder()
    try:
        keyed = (path for path in _children(root / "kernels") if _KEY.fullmatch(path.name))
        kernels = [file for folder in keyed for file in _files(folder) if _KERNEL.fullmatch(file.name)]
        calibrations = [path for path in _children(records_folder()) if _is_calibration(path)]
        items = list(_packs())
        for kind, files in (("kernels", kernels), ("calibration", calibrations)):
            if files:
                items.append(CacheItem(kind, kind, root / kind, files))
        return items
    except OSError as error:
        raise OffloadError(
            f"{error.filename} cannot be read: {error.strerror}. Check its permissions."
        ) from error


def delete(item: CacheItem) -> bool:
    """Delete the item. Return False, and keep it, if it is a pack that another process is making."""
    try:
        if item.kind == "packs":
            destination = PackFolder(item.path)
            with destination.locked(wait=False):
                destination.delete()
        else:
            for file in item.files:
                file.unlink(missing_ok=True)
    except filelock.Timeout:
        return False
    except OSError as error:
        raise OffloadError(
            f"{error.filename} cannot be deleted: {error.strerror}. Check its permissions."
        ) from error
    folders = {parent for file in item.files for parent in file.parents if parent.is_relative_to(item.path)}
    for folder in sorted({item.path, *folders}, reverse=True):
        with contextlib.suppress(OSError):  # A folder that is not empty stays.
            folder.rmdir()
    return True


def _packs() -> Iterator[CacheItem]:
    for folder in _children(packs_folder()):
        if PACK_NAME.fullmatch(folder.name) and (destination := PackFolder(folder)).holds_pack:
            try:
                manifest = Manifest.read(folder)
                note = f"{manifest.compression} of {manifest.source}"
            except ModelError:
                note = "unfinished" if destination.staging.exists() else "not readable by this offload"
            yield CacheItem("packs", folder.name, folder, destination.files(), note)


def _is_calibration(path: Path) -> bool:
    return path.suffix == ".json" and bool(_KEY.fullmatch(path.stem)) and path.is_file()


def _children(folder: Path) -> list[Path]:
    """List a folder without its links, which lead to things that someone else put there."""
    return sorted(path for path in folder.iterdir() if not path.is_symlink()) if folder.is_dir() else []


def _files(folder: Path) -> Iterator[Path]:
    for path in _children(folder):
        yield from _files(path) if path.is_dir() else [path]
