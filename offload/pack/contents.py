"""What a pack will hold, and where. Headers alone decide it, so a plan needs no packing."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from pathlib import Path
from typing import NamedTuple, Self

from offload.checkpoint import layout, pack_reader
from offload.checkpoint.local import Checkpoint
from offload.checkpoint.pack_format import MAX_CHUNK_NBYTES
from offload.errors import ModelError
from offload.layers.attention import Attention
from offload.layers.base import Unit, find
from offload.layers.deltanet import DeltaNet
from offload.layers.mla import MLA
from offload.layers.mlp import FeedForward
from offload.layers.model import ModelSpec
from offload.layers.moe import MoE
from offload.layers.mtp import MTPInput
from offload.layers.ngram_memory import NgramMemory
from offload.layers.residual import HyperConnections, ResidualBlock
from offload.models.mtp import with_mtp
from offload.ops.linear import MLP, Linear, Norm, Vector
from offload.ops.moe import ExpertTensor
from offload.quant.formats import FP8, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format, TensorInfo
from offload.sizes import GIB, KIB, ceil_div, round_up
from offload.system import IO_ALIGNMENT

# Which tensors a level of compression quantizes, and to which formats. It goes by what each one does.
#
# Whatever is not named here stays as it is: every vector, the position embedding, and the small matrices that
# choose or gate, which are routers, indexers, a shared expert's gate and the delta rule's rates.


class _Need(IntEnum):
    """For precision. A step is worth its bit where an error costs about four times as much."""

    USUAL = auto()
    MORE = auto()
    MOST = auto()
    FULL = auto()


USUAL, MORE, MOST, FULL = _Need

# The first format whose blocks divide a tensor's rows.
_FOUR, _FIVE, _SIX, _EIGHT = (Q4_K, Q5_0), (Q5_K, Q5_0), (Q6_K, Q8_0), (Q8_0,)
LEVELS: dict[str, dict[_Need, tuple[Format, ...]]] = {
    "q8": dict.fromkeys(_Need, _EIGHT),
    "q6": {USUAL: _SIX, MORE: _SIX, MOST: _EIGHT, FULL: _EIGHT},
    "q4": {USUAL: _FOUR, MORE: _FIVE, MOST: _SIX, FULL: _EIGHT},
}


class _Use(NamedTuple):
    linear: Linear
    need: _Need
    norm: Norm | None = None  # whose result it multiplies
    names: tuple[str, ...] = ()  # of an expert's matrix: the tensors that hold every expert's


def choose_formats(spec: ModelSpec, level: str) -> dict[str, Format]:
    """By stored name, for only the tensors that are to be quantized. None that is in blocks already is."""
    chosen = {}
    for name, (linear, need, *_) in _uses_by_name(spec).items():
        fitting = [each for each in LEVELS[level][need] if linear.num_inputs % each.block_size == 0]
        # Kernels cannot multiply by the transpose of a matrix in blocks.
        if fitting and not linear.transposed and linear.weight.format.block_size == 1:
            chosen[name] = fitting[0]
    return chosen


def choose_importance(spec: ModelSpec) -> dict[str, Vector]:
    """By stored name, the vector whose values, once adjusted, are `Quantizer.encode`'s `importance`."""
    uses = _uses_by_name(spec).items()
    return {name: use.norm.weight for name, use in uses if use.norm and use.norm.weight}


def _uses_by_name(spec: ModelSpec) -> dict[str, _Use]:
    """A tensor with several uses, such as a tied embedding, goes by the one that needs most."""
    uses = sorted(_uses(spec), key=lambda use: use.need)
    return {name: use for use in uses for name in use.names or (use.linear.weight.name,)}


def _uses(spec: ModelSpec) -> Iterator[_Use]:
    if spec.draft_head:  # first, so that the model has the last word on what they share
        yield from _uses(spec.draft_head.spec)
    if isinstance(spec.project_in, MTPInput):
        yield from (_Use(each, MOST) for each in spec.project_in.matrices)
    yield _Use(Linear(spec.token_embedding), USUAL)
    for streams in find(HyperConnections, spec.units):
        yield from (_Use(each, FULL) for each in (streams.down, streams.up))
    # Beside experts, what every token passes through is little of the size and much of the error.
    least = MORE if spec.moe_layers else USUAL
    for index, (*mixers, last) in enumerate(spec.layers):
        for mixer in mixers:
            yield from _mixer_uses(mixer, least)
        yield from _feed_forward_uses(last, least, index, len(spec.layers))
    for block in spec.head:
        yield _Use(block.linear, MOST, None if spec.project_out else spec.final_norm)


def _mixer_uses(mixer: Unit, least: _Need) -> Iterator[_Use]:
    norm = _input_norm(mixer)
    match mixer:
        case Attention(heads=heads, inputs=(*others, values)):  # one matrix may give all three
            yield from (_Use(each, least, norm) for each in others)
            yield _Use(values, MOST if others and heads.num_kv_heads < heads.num_heads else MORE, norm)
            yield _Use(mixer.output, least)
        case MLA():
            if mixer.query_down:
                yield _Use(mixer.query_down, MORE, norm)
            yield _Use(mixer.query, least, mixer.query_norm or norm)
            yield _Use(mixer.latent, MOST, norm)
            if not mixer.keys.transposed:  # otherwise the values share their tensor
                yield from (_Use(each.stack, MOST) for each in (mixer.keys, mixer.values))
            yield _Use(mixer.output, least)
        case DeltaNet():
            yield _Use(mixer.inputs[0], MORE, norm)
            yield _Use(mixer.gate, least, norm)
            yield _Use(mixer.output, MORE)
        case NgramMemory():
            yield from (_Use(Linear(shard), USUAL) for shard in mixer.table.shards)
            yield from (_Use(each, MOST) for each in (mixer.key, mixer.value))


def _feed_forward_uses(block: Unit, least: _Need, index: int, num_layers: int) -> Iterator[_Use]:
    """Early layers write a few huge activations, and the last ones cancel them. Both magnify errors."""
    norm, num_after = _input_norm(block), num_layers - 1 - index
    is_outer = min(index, num_after) < ceil_div(num_layers, 8)
    needs = MORE if num_after < 2 else least, MOST if is_outer else MORE
    match block:
        case FeedForward():
            yield from _mlp_uses(block.mlp, norm, *needs)
        case MoE(experts=experts):
            if block.shared:
                yield from _mlp_uses(block.shared, block.shared_norm or norm, *needs)
            # Only the last layer's differ, since slots of one size cannot hold experts of another.
            uses = _mlp_uses(experts.mlp, norm, USUAL if num_after else MORE, MORE)
            for use, (stored, *_) in zip(uses, experts.stored, strict=True):
                names = (stored.name.replace("*", str(n)) for n in range(block.routing.num_experts))
                yield use._replace(names=tuple(names))


def _mlp_uses(mlp: MLP, norm: Norm | None, inputs: _Need, output: _Need) -> Iterator[_Use]:
    yield from (_Use(each, inputs, norm) for each in mlp.inputs)
    yield _Use(mlp.output, output)


def _input_norm(unit: Unit) -> Norm | None:
    return unit.residual.norm if isinstance(unit, ResidualBlock) and not unit.residual.post_norm else None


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
            return round(sum(item.nbytes * pack_reader.expected_share(item.format) for item in self.items))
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
        if isinstance(unit, MoE):
            yield from (tensor.name for tensor in find(TensorInfo, unit.experts))
            for index in range(unit.routing.num_experts):
                yield from (each.name.replace("*", str(index)) for each in find(ExpertTensor, unit.experts))
    yield from (tensor.name for tensor in find(TensorInfo, spec))


# Cutting a tensor into chunks, which are checked as one, and slices, which are packed as one.


_CHUNK_NBYTES = MAX_CHUNK_NBYTES - IO_ALIGNMENT  # a tensor's last chunk also holds its padding
_ROW_CHUNK_NBYTES = 64 * KIB  # a row cannot be read without its whole chunk
_ROW_MULTIPLE = 32  # fills the quantizer's vectors


class Slice(NamedTuple):
    """Whole chunks, so that a pack's bytes do not depend on the size of the slices."""

    item: Item
    weights: range  # of the flattened tensor
    chunk_nbytes: int

    @property
    def source(self) -> range:
        """Its bytes in the source's file."""
        tensor = self.item.source
        return range(
            *(tensor.offset + tensor.format.nbytes(n) for n in (self.weights.start, self.weights.stop))
        )

    @property
    def is_last(self) -> bool:
        return self.weights.stop == math.prod(self.item.source.shape)


def least_slice_nbytes(item: Item) -> int:
    return _working_nbytes(item, _chunk_weights(item))


def slices_of(item: Item, most_nbytes: int) -> Iterator[Slice]:
    """In any of the forms that it takes, a slice is no larger than `most_nbytes`."""
    shape, chunk_weights = item.source.shape, _chunk_weights(item)
    total = each = math.prod(shape)
    if len(shape) > 2 and item.nbytes // shape[0] >= _ROW_CHUNK_NBYTES:
        each = total // shape[0]  # an expert is read by itself, so it shares no chunk
    step = most_nbytes // _working_nbytes(item, chunk_weights) * chunk_weights
    for first in range(0, total, each):
        for start in range(first, first + each, step):
            yield Slice(
                item, range(start, min(start + step, first + each)), item.format.nbytes(chunk_weights)
            )


def _chunk_weights(item: Item) -> int:
    format, nbytes = item.format, _ROW_CHUNK_NBYTES if item.by_row else _CHUNK_NBYTES
    count = nbytes // format.block_nbytes * format.block_size
    if not item.is_quantized:
        return count
    width = item.source.shape[-1]  # the quantizer takes whole rows
    return width * (count // width // _ROW_MULTIPLE * _ROW_MULTIPLE or max(count // width, 1))


def _working_nbytes(item: Item, num_weights: int) -> int:
    return 4 * num_weights if item.is_quantized else item.format.nbytes(num_weights)
