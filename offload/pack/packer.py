"""Making a pack within a memory budget."""

import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from offload import system
from offload.checkpoint import layout
from offload.checkpoint.local import open_pack, open_path
from offload.checkpoint.pack_format import Manifest, ManifestEntry, hex_checksum
from offload.checkpoint.raw_reader import Changed
from offload.checkpoint.reader import Reader
from offload.errors import BudgetError, ModelError, OffloadError, UsageError, cause_of
from offload.outputs import Progress
from offload.pack import folders
from offload.pack.contents import Contents, least_slice_nbytes
from offload.pack.folders import Destination, write_synced
from offload.pack.pipeline import BUFFERS_PER_SLICE, Pipeline
from offload.sizes import MIB, ceil_div, format_size

logger = logging.getLogger(__name__)
progress_logger = logging.getLogger("offload.progress")  # its records carry a `Progress`

_SLICE_NBYTES_PER_THREAD = 8 * MIB
_HEAP_NBYTES, _THREAD_NBYTES = 16 * MIB, 4 * MIB
_COMPILER_NBYTES, _FORMAT_NBYTES = 64 * MIB, 16 * MIB  # when no kernel is cached
_TABLE_SHARE = 1 / 2048  # of the weights, at most: the table of chunks
_DRIFT_NBYTES = 8 * MIB  # between two runs, added to a suggested budget
_SPARE_DISK_NBYTES = 64 * MIB  # a pack never takes the last of a disk
_MAKE_ROOM = "Make room, or choose another drive with `offload pack -o` or OFFLOAD_CACHE."


class PackBudget(NamedTuple):
    ram_nbytes: int  # for the whole process
    num_threads: int


def check_destination(folder: Path) -> None:
    with _explained(folder):
        Destination(folder).check()


def make_pack(contents: Contents, folder: Path, allowance: PackBudget, *, reuse: bool = False) -> Manifest:
    """A pack that is there is replaced, unless `reuse` is set and its source has not changed."""
    checkpoint, destination = contents.checkpoint, Destination(folder)
    fingerprint = folders.fingerprint(checkpoint)
    if reuse and (manifest := _current(folder, fingerprint)):
        return manifest
    with _explained(folder):
        destination.check(is_ours=reuse)
        is_staged = checkpoint.path.resolve().is_relative_to(destination.staging.resolve())
        if is_staged or (folder.exists() and folder.samefile(checkpoint.path)):
            raise UsageError(f"{folder} is the model that is to be packed. Give -o another folder.")
        with destination.locked():
            if reuse and (manifest := _current(folder, fingerprint, report=True)):
                return manifest  # another process has just made it
            destination.check(is_ours=reuse)
            if open_path(checkpoint.path).tensors != checkpoint.tensors:  # since before the fingerprint
                raise _changed(checkpoint.path)
            if reuse:
                destination.delete()  # it is of no use, and takes room
            with destination.staged() as staging:
                try:
                    files = _write(contents, staging, allowance)
                except Changed as error:
                    raise _changed(checkpoint.path) from error
                if folders.fingerprint(checkpoint) != fingerprint:
                    raise _changed(checkpoint.path)
                manifest = Manifest(contents.compression, folders.name_of(checkpoint), fingerprint, files)
                write_synced(staging / layout.MANIFEST, manifest.encode())
    return manifest


def _changed(path: Path) -> ModelError:
    return ModelError(f"{path} changed while it was being packed. Pack it again.")


def _current(folder: Path, fingerprint: str, *, report: bool = False) -> Manifest | None:
    """That of the pack in the folder, if it opens and is of this source."""
    if not os.path.exists(folder / layout.MANIFEST):  # noqa: PTH110 (pathlib's raises if it may not look)
        return None
    try:
        manifest = open_pack(folder).manifest
        if manifest and manifest.fingerprint == fingerprint:
            return manifest
        cause = "The model's files have changed since they were packed."
    except ModelError as error:
        cause = str(error).rpartition(". ")[0] + "."  # without the remedy, which is about to be applied
    if report:
        logger.warning("%s", cause)
    return None


def _write(contents: Contents, staging: Path, allowance: PackBudget) -> dict[str, ManifestEntry]:
    checkpoint, total, done = contents.checkpoint, contents.source_nbytes, 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        event = Progress("load", done, total, "packing")
        progress_logger.debug("Packed %d of %d bytes.", done, total, extra={"progress": event})

    with contextlib.ExitStack() as resources:
        reader = resources.enter_context(
            contextlib.closing(Reader((item.source.path for item in contents.items), checkpoint.manifest))
        )
        slice_nbytes = _slice_nbytes(contents, allowance, reader.workspace_nbytes)
        _require_disk(contents, staging.parent)
        logger.info(
            "Packing %s of weights as %s in %s.", format_size(total), contents.compression, staging.parent
        )
        files = {}
        for name, path in folders.settings_paths(checkpoint).items():
            write_synced(staging / name, data := folders.read_setting(checkpoint, name, path))
            files[name] = ManifestEntry(len(data), hex_checksum(data))
        del data
        pipeline = Pipeline(contents, reader, allowance.num_threads, slice_nbytes, resources)
        return files | pipeline.write_all(staging, advance)


def _slice_nbytes(contents: Contents, allowance: PackBudget, reader_nbytes: int) -> int:
    """Enough to keep the threads busy, or else what fits."""
    coming = _HEAP_NBYTES + _THREAD_NBYTES * allowance.num_threads + reader_nbytes
    coming += int(_TABLE_SHARE * max(sum(item.nbytes for item in items) for items in contents.files.values()))
    if formats := {
        f for item in contents.items if item.is_quantized for f in (item.format, item.source.format)
    }:
        import offload.pack.encoder  # noqa: F401 (to be measured with the rest)

        coming += _COMPILER_NBYTES + _FORMAT_NBYTES * len(formats)
    if contents.checkpoint.is_gguf:  # its metadata is parsed once more
        coming += 256 * len(contents.checkpoint.config.get("tokenizer.ggml.tokens", ()))
    else:  # each is copied whole
        coming += max(path.stat().st_size for path in folders.settings_paths(contents.checkpoint).values())
    system.trim_heap()
    held, least = system.resident_nbytes() + coming, max(map(least_slice_nbytes, contents.items))
    fitting = int((allowance.ram_nbytes - held) / BUFFERS_PER_SLICE)
    if fitting < least:
        enough = ceil_div(held + int(BUFFERS_PER_SLICE * least) + _DRIFT_NBYTES, MIB)
        raise BudgetError(
            f"The memory allowed is too little for packing this model. It needs --ram {enough}M or more, "
            f"and has {format_size(allowance.ram_nbytes)}. Allow more."
        )
    return max(min(fitting, _SLICE_NBYTES_PER_THREAD * allowance.num_threads), least)


def _require_disk(contents: Contents, folder: Path) -> None:
    needed, free = contents.expected_nbytes + _SPARE_DISK_NBYTES, shutil.disk_usage(folder).free
    if needed > free:
        raise UsageError(
            f"The pack needs about {format_size(needed)} of disk, but {folder} has {format_size(free)} free. "
            f"{_MAKE_ROOM}"
        )


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OffloadError(
                f"Writing the pack in {folder} failed: {error.strerror}. {_MAKE_ROOM}"
            ) from error
        kind = OffloadError if error.errno == errno.EIO else UsageError
        raise kind(
            f"Cannot write a pack in {folder}: {cause_of(error)}. "
            "Put that right, or choose another folder with `offload pack -o` or OFFLOAD_CACHE."
        ) from error
