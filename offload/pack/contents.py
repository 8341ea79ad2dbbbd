"""What a pack will hold: each tensor's format and file. Headers alone decide, so planning packs nothing."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from offload.checkpoint import layout, pack_reader
from offload.checkpoint.locate import Checkpoint
from offload.errors import ModelError
from offload.layers.base import find
from offload.layers.model import ModelSpec
from offload.layers.moe import MoE
from offload.models.mtp import with_mtp
from offload.ops.linear import Vector
from offload.ops.moe import ExpertTensor
from offload.pack.recipe import LEVELS, choose_formats, choose_importance
from offload.quant.formats import FP8, Format, TensorInfo
from offload.sizes import GIB, round_up
from offload.system import IO_ALIGNMENT

LOSSLESS = "zstd"
COMPRESSIONS = (LOSSLESS, *LEVELS)

_FILE_NBYTES = 16 * GIB  # unless one tensor is larger. The hub advises against files of over 20 GB


@dataclass(frozen=True, eq=False)
class PackedTensor:
    source: TensorInfo
    format: Format
    by_row: bool  # whether inference reads single rows of it, as of an embedding
    importance: Vector | None = None
    scales: TensorInfo | None = None  # an FP8 source's block scales, which quantizing folds in

    @property
    def is_quantized(self) -> bool:
        return self.format != self.source.format

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(math.prod(self.source.shape))

    @property
    def padded_nbytes(self) -> int:
        return round_up(self.nbytes, IO_ALIGNMENT)


@dataclass(frozen=True)
class PackContents:
    checkpoint: Checkpoint  # the source model
    spec: ModelSpec
    compression: str
    items: tuple[PackedTensor, ...]  # in the order of a sweep

    @classmethod
    def of(cls, checkpoint: Checkpoint, compression: str) -> Self:
        spec = checkpoint.spec()
        with contextlib.suppress(ModelError):  # an MTP head that cannot be used is left out
            spec = with_mtp(spec, checkpoint.config, checkpoint.tensors, is_gguf=checkpoint.is_gguf) or spec
        formats = {} if compression == LOSSLESS else choose_formats(spec, compression)
        importance = choose_importance(spec)
        by_row = {tensor.name for tensor in spec.row_tensors}
        items = []
        for name in dict.fromkeys(_used_tensor_names(spec)):
            source = checkpoint.tensors[name]
            format = formats.get(name, source.format)
            if not _shrinks(source, format):
                items.append(PackedTensor(source, source.format, name in by_row))
                continue
            scales = checkpoint.tensors[f"{name}_scale_inv"] if source.format == FP8 else None
            items.append(PackedTensor(source, format, name in by_row, importance.get(name), scales))
        folded = {item.scales for item in items}
        return cls(checkpoint, spec, compression, tuple(item for item in items if item.source not in folded))

    @property
    def is_zstd(self) -> bool:
        return self.compression == LOSSLESS

    @functools.cached_property
    def files(self) -> dict[str, list[PackedTensor]]:
        groups: list[list[PackedTensor]] = []
        room = 0
        for item in self.items:
            if item.padded_nbytes > room:
                groups.append([])
                room = _FILE_NBYTES
            groups[-1].append(item)
            room -= item.padded_nbytes
        return dict(zip(layout.pack_weight_names(len(groups)), groups, strict=True))

    @property
    def source_nbytes(self) -> int:
        return sum(item.source.nbytes for item in self.items)

    @property
    def expected_nbytes(self) -> int:
        """The weights' size on disk, which is an estimate with zstd."""
        if self.is_zstd:
            return round(sum(item.nbytes * pack_reader.expected_ratio(item.format) for item in self.items))
        return sum(item.padded_nbytes for item in self.items)

    def expected_tensors(self, folder: Path) -> dict[str, TensorInfo]:
        """Return the tensors that the pack would have if it were made in `folder`."""
        return {
            item.source.name: replace(item.source, path=folder / name, offset=offset, format=item.format)
            for name, items in self.files.items()
            for item, offset in zip(items, plain_offsets(items), strict=False)
        }


def plain_offsets(items: list[PackedTensor]) -> list[int]:
    """Return each item's offset in the plain file's data, followed by the data's size."""
    return list(itertools.accumulate((item.padded_nbytes for item in items), initial=0))


def _shrinks(source: TensorInfo, format: Format) -> bool:
    """Return whether `format` fits and is smaller, by the stored shape: the spec drops dimensions of 1."""
    width = source.shape[-1] if source.shape else 1
    return width % format.block_size == 0 and format.nbytes(width) < source.format.nbytes(width)


def _used_tensor_names(spec: ModelSpec) -> Iterator[str]:
    for unit in spec.all_units:
        yield from (tensor.name for tensor in find(TensorInfo, unit))
        if isinstance(unit, MoE):
            yield from (tensor.name for tensor in find(TensorInfo, unit.experts))
            for index in range(unit.routing.num_experts):
                yield from (part.name.replace("*", str(index)) for part in find(ExpertTensor, unit.experts))
    yield from (tensor.name for tensor in find(TensorInfo, spec))
