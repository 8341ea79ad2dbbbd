"""`--compress`: finding a model's pack in the cache, or making it."""

import hashlib
import logging
import os
import re
from pathlib import Path

from offload import system
from offload.checkpoint.local import Checkpoint
from offload.checkpoint.locate import open_checkpoint
from offload.checkpoint.pack_format import Manifest
from offload.config import EngineConfig
from offload.errors import UsageError
from offload.limits import host_limits
from offload.pack import folders
from offload.pack.contents import Contents
from offload.planner.request import ram_budget
from offload.planner.search import check_context
from offload.sizes import format_size

logger = logging.getLogger(__name__)

_NOTABLE_SHARE = 0.25  # of the weights. Norms and routers, which are never quantized, are far less


def packs_folder() -> Path:
    return system.cache_folder() / "packs"


def cached_folder(contents: Contents) -> Path:
    """One for each source and compression, so that the pack of a changed source replaces the old one."""
    checkpoint = contents.checkpoint
    name = re.sub(r"[^A-Za-z0-9.]+", "-", folders.name_of(checkpoint).rpartition("/")[2]).strip("-.")[:60]
    place = hashlib.sha256(os.fsencode(checkpoint.path.resolve())).hexdigest()[:8]
    return packs_folder() / f"{name or 'model'}-{contents.compression}-{place}"


def wanted_contents(checkpoint: Checkpoint, compression: str | None) -> Contents | None:
    """None if the model is to be used as it is."""
    if not compression or (checkpoint.manifest and checkpoint.manifest.compression == compression):
        return None
    contents = _contents(checkpoint, compression)
    return contents if _changes_anything(contents) else None


def open_compressed(model: str | os.PathLike[str], settings: EngineConfig) -> Checkpoint:
    checkpoint = open_checkpoint(model)
    if not (contents := wanted_contents(checkpoint, settings.compression)):
        return checkpoint
    check_context(contents.spec, settings.context)  # before minutes of packing
    _pack(contents, folder := cached_folder(contents), settings, reuse=True)
    del checkpoint, contents  # a GGUF file's metadata is large
    return open_checkpoint(folder)


def pack(model: str | os.PathLike[str], folder: Path, settings: EngineConfig) -> tuple[Contents, Manifest]:
    from offload.pack.packer import check_destination

    assert settings.compression
    check_destination(folder)  # before a download of many gigabytes
    contents = _contents(open_checkpoint(model), settings.compression)
    if not _changes_anything(contents):
        raise UsageError(
            f"{settings.compression} would change no tensor of {model}. "
            "Use it as it is, or pack the original weights."
        )
    return contents, _pack(contents, folder, settings, reuse=False)


def _changes_anything(contents: Contents) -> bool:
    return contents.framed or any(item.is_quantized for item in contents.items)


def _contents(checkpoint: Checkpoint, compression: str) -> Contents:
    contents = Contents.of(checkpoint, compression)
    kept = sum(item.nbytes for item in contents.items if not item.is_quantized)
    if not contents.framed and kept > _NOTABLE_SHARE * contents.source_nbytes:
        logger.warning(
            "%s leaves %s of the %s of weights as they are: they are quantized already, or their layout "
            "suits no block format.",
            compression,
            format_size(kept),
            format_size(contents.source_nbytes),
        )
    return contents


def _pack(contents: Contents, folder: Path, settings: EngineConfig, *, reuse: bool) -> Manifest:
    from offload.pack.packer import PackBudget, make_pack

    limits = host_limits()
    ram_nbytes = ram_budget(settings.ram_nbytes, limits, system.resident_nbytes())
    return make_pack(
        contents, folder, PackBudget(ram_nbytes, settings.threads or limits.num_cores), reuse=reuse
    )
