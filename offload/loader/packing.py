"""Finds the pack that `--compress` asks for in the cache, makes it, or works out what it would hold."""

import hashlib
import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from offload import system
from offload.checkpoint.locate import Checkpoint, open_checkpoint
from offload.checkpoint.pack_format import Manifest, packs_folder
from offload.config import EngineConfig
from offload.errors import UsageError
from offload.limits import host_limits, ram_budget
from offload.loader.settings import check_settings
from offload.models.ollama import modelfile_keys
from offload.pack import folders
from offload.pack.contents import LOSSLESS, PackContents
from offload.sizes import format_size

logger = logging.getLogger(__name__)

_WARNING_SHARE = 0.25  # Norms and routers, which are never quantized, are a far smaller share of the weights.


class PackSize(NamedTuple):
    is_zstd: bool
    stored_nbytes: int
    plain_nbytes: int


def cached_folder(contents: PackContents) -> Path:
    """Return a folder named for the source's path and compression, so that a new pack replaces the old."""
    checkpoint = contents.checkpoint
    name = re.sub(r"[^A-Za-z0-9.]+", "-", folders.source_name(checkpoint).rpartition("/")[2]).strip("-.")[:60]
    path_hash = hashlib.sha256(os.fsencode(checkpoint.path.resolve())).hexdigest()[:8]
    return packs_folder() / f"{name or 'model'}-{contents.compression}-{path_hash}"


def wanted_contents(checkpoint: Checkpoint, compression: str | None) -> PackContents | None:
    """Return what the pack would hold, or None if the checkpoint is to be used as it is."""
    if not compression or (checkpoint.manifest and checkpoint.manifest.compression == compression):
        return None
    contents = _contents(checkpoint, compression)
    return contents if _changes_anything(contents) else None


def open_compressed(model: str | os.PathLike[str], config: EngineConfig) -> Checkpoint:
    checkpoint = open_checkpoint(model)
    if not (contents := wanted_contents(checkpoint, config.compression)):
        return checkpoint
    # Refuse before minutes of packing.
    check_settings(contents.spec.for_context(config.context), config)
    folder = cached_folder(contents)
    _pack(contents, folder, config, reuse=True)
    modelfile = modelfile_keys(checkpoint.config)
    del checkpoint, contents  # A GGUF file's metadata is large.
    packed = open_checkpoint(folder)
    return replace(packed, config={**packed.config, **modelfile})


def as_packed(checkpoint: Checkpoint, compression: str | None) -> tuple[Checkpoint, PackSize | None]:
    """Return the checkpoint as compression would leave it, and its size if it is a pack. Nothing is made."""
    if contents := wanted_contents(checkpoint, compression):
        plain_nbytes = sum(item.nbytes for item in contents.items)
        packed = replace(checkpoint, tensors=contents.expected_tensors(cached_folder(contents)))
        return packed, PackSize(contents.is_zstd, contents.expected_nbytes, plain_nbytes)
    if not (manifest := checkpoint.manifest):
        return checkpoint, None
    stored_nbytes = sum(manifest.files[name].nbytes for name in manifest.weights)
    plain_nbytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    return checkpoint, PackSize(manifest.compression == LOSSLESS, stored_nbytes, plain_nbytes)


def pack(model: str | os.PathLike[str], folder: Path, config: EngineConfig) -> tuple[PackContents, Manifest]:
    from offload.pack.packer import check_destination

    assert config.compression
    check_destination(folder)  # Refuse before a download of many gigabytes.
    contents = _contents(open_checkpoint(model), config.compression)
    if not _changes_anything(contents):
        raise UsageError(
            f"{config.compression} would change no tensor of {model}. "
            "Use it as it is, or pack the original weights."
        )
    if modelfile_keys(contents.checkpoint.config):
        logger.warning("The pack will not hold the system prompt or the parameters of ollama's Modelfile.")
    return contents, _pack(contents, folder, config, reuse=False)


def _changes_anything(contents: PackContents) -> bool:
    return contents.is_zstd or any(item.is_quantized for item in contents.items)


def _contents(checkpoint: Checkpoint, compression: str) -> PackContents:
    contents = PackContents.of(checkpoint, compression)
    kept = sum(item.nbytes for item in contents.items if not item.is_quantized)
    if not contents.is_zstd and kept > _WARNING_SHARE * contents.source_nbytes:
        logger.warning(
            "%s leaves %s of the %s of weights as they are: they are quantized already, or their layout "
            "suits no block format.",
            compression,
            format_size(kept),
            format_size(contents.source_nbytes),
        )
    return contents


def _pack(contents: PackContents, folder: Path, config: EngineConfig, *, reuse: bool) -> Manifest:
    from offload.pack.packer import PackBudget, make_pack

    limits = host_limits()
    ram_nbytes = ram_budget(config.ram_nbytes, limits, system.resident_nbytes())
    budget = PackBudget(ram_nbytes, config.threads or limits.num_cores)
    return make_pack(contents, folder, budget, reuse=reuse)
