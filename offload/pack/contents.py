"""What a pack will hold, and where. Headers alone decide it, so a plan needs no packing."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from offload.checkpoint import Checkpoint, frames, layout
from offload.errors import ModelError
from offload.pack.recipe import LEVELS, choose_formats, choose_importance
from offload.sizes import GIB, round_up
from offload.spec.families.mtp import with_mtp
from offload.spec.mixture import Mixture, Stored
from offload.spec.model import ModelSpec
from offload.spec.parts import Vector
from offload.spec.tensors import FP8, Format, TensorInfo
from offload.spec.units import find
from offload.system import IO_ALIGNMENT

LOSSLESS = "zstd"
COMPRESSIONS = (LOSSLESS, *LEVELS)

_FILE_NBYTES = 16 * GIB  # unless one tensor is larger. The hub advises against files of over 20 GB


@dataclass(frozen=True, eq=False)
class Item:
    """One tensor."""

    source: TensorInfo
    format: Format
    by_row: bool  # whether a run reads single rows of it
    importance: Vector | None = None
    scales: TensorInfo | None = None  # of an FP8 source, which quantizing folds in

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
class Contents:
    checkpoint: Checkpoint  # the source
    spec: ModelSpec  # of the source
    compression: str
    items: tuple[Item, ...]  # in the order of a sweep

    @classmethod
    def of(cls, checkpoint: Checkpoint, compression: str) -> Self:
        spec = checkpoint.spec()
        with contextlib.suppress(ModelError):  # a head that cannot be used is left out
            spec = with_mtp(spec, checkpoint.config, checkpoint.tensors, is_gguf=checkpoint.is_gguf) or spec
        formats = {} if compression == LOSSLESS else choose_formats(spec, compression)
        importance, by_row = choose_importance(spec), {tensor.name for tensor in spec.row_tensors}
        items = []
        for name in dict.fromkeys(_used_names(spec)):
            source = checkpoint.tensors[name]
            format = formats.get(name, source.format)
            if not _shrinks(source, format):
                items.append(Item(source, source.format, name in by_row))
                continue
            scales = checkpoint.tensors[f"{name}_scale_inv"] if source.format == FP8 else None
            items.append(Item(source, format, name in by_row, importance.get(name), scales))
        folded = {item.scales for item in items}
        kept = tuple(item for item in items if item.source not in folded)
        return cls(checkpoint, spec, compression, kept)

    @property
    def framed(self) -> bool:
        return self.compression == LOSSLESS

    @functools.cached_property
    def files(self) -> dict[str, list[Item]]:
        groups: list[list[Item]] = []
        room = 0
        for item in self.items:
            if item.padded_nbytes > room:
                groups.append([])
                room = _FILE_NBYTES
            groups[-1].append(item)
            room -= item.padded_nbytes
        return dict(zip(layout.pack_weights(len(groups)), groups, strict=True))

    @property
    def source_nbytes(self) -> int:
        return sum(item.source.nbytes for item in self.items)

    @property
    def expected_nbytes(self) -> int:
        """Of the weights on disk. With zstd it is an estimate."""
        if self.framed:
            return round(sum(item.nbytes * frames.expected_share(item.format) for item in self.items))
        return sum(item.padded_nbytes for item in self.items)

    def expected_tensors(self, folder: Path) -> dict[str, TensorInfo]:
        """Those of the pack, were it made there."""
        return {
            item.source.name: replace(item.source, path=folder / name, offset=offset, format=item.format)
            for name, items in self.files.items()
            for item, offset in zip(items, plain_offsets(items), strict=False)
        }


def plain_offsets(items: list[Item]) -> list[int]:
    """Of each in the plain file's data, and last of its end."""
    return list(itertools.accumulate((item.padded_nbytes for item in items), initial=0))


def _shrinks(source: TensorInfo, format: Format) -> bool:
    """By the stored shape, which may have dimensions of 1 that the spec drops."""
    width = source.shape[-1] if source.shape else 1
    return width % format.block_size == 0 and format.nbytes(width) < source.format.nbytes(width)


def _used_names(spec: ModelSpec) -> Iterator[str]:
    for unit in spec.all_units:
        yield from (tensor.name for tensor in find(TensorInfo, unit))
        if isinstance(unit, Mixture):
            yield from (tensor.name for tensor in find(TensorInfo, unit.experts))
            for index in range(unit.routing.num_experts):
                yield from (each.name.replace("*", str(index)) for each in find(Stored, unit.experts))
    yield from (tensor.name for tensor in find(TensorInfo, spec))
