"""What a pack will hold: each tensor's format, its file, and how it is cut into chunks.

Headers alone decide this, so planning needs no packing. A tensor's format goes by what the tensor does.
Whatever `_uses` does not name stays as it is: every vector, the position embedding, and the small matrices
that choose or gate, which are routers, indexers, a shared expert's gate and the delta rule's rates.
"""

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
from offload.layers.inputs import MTPInput
from offload.layers.mla import MLA
from offload.layers.mlp import FeedForward
from offload.layers.model import ModelSpec
from offload.layers.moe import MoE
from offload.layers.ngram_memory import NgramMemory
from offload.layers.residual import HyperConnections, ResidualBlock
from offload.models.mtp import with_mtp
from offload.ops.linear import MLP, Linear, Norm, Vector
from offload.ops.moe import ExpertTensor
from offload.quant.formats import FP8, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format, TensorInfo
from offload.sizes import GIB, KIB, ceil_div, round_up
from offload.system import IO_ALIGNMENT

LOSSLESS = "zstd"

_FILE_NBYTES = 16 * GIB  # unless one tensor is larger. The hub advises against files of over 20 GB
_CHUNK_NBYTES = MAX_CHUNK_NBYTES - IO_ALIGNMENT  # a tensor's last chunk also holds its padding
_ROW_CHUNK_NBYTES = 64 * KIB  # smaller, since a row cannot be read without its whole chunk
_ROW_MULTIPLE = 32  # this many rows fill the quantizer's vectors


class _Precision(IntEnum):
    """How much precision a matrix needs. A step up pays where errors cost about four times as much."""

    USUAL = auto()
    MORE = auto()
    MOST = auto()
    FULL = auto()


USUAL, MORE, MOST, FULL = _Precision

# A tensor gets the first of its formats whose block size divides its rows.
_Q4, _Q5, _Q6, _Q8 = (Q4_K, Q5_0), (Q5_K, Q5_0), (Q6_K, Q8_0), (Q8_0,)
LEVELS: dict[str, dict[_Precision, tuple[Format, ...]]] = {
    "q8": dict.fromkeys(_Precision, _Q8),
    "q6": {USUAL: _Q6, MORE: _Q6, MOST: _Q8, FULL: _Q8},
    "q4": {USUAL: _Q4, MORE: _Q5, MOST: _Q6, FULL: _Q8},
}
COMPRESSIONS = (LOSSLESS, *LEVELS)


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


class TensorSlice(NamedTuple):
    """The weights that are packed at once. They are whole chunks, so the slice size changes no byte."""

    item: PackedTensor
    weights: range  # indices into the flattened tensor
    chunk_nbytes: int

    @property
    def source_range(self) -> range:
        tensor = self.item.source
        start = tensor.offset + tensor.format.nbytes(self.weights.start)
        return range(start, start + tensor.format.nbytes(len(self.weights)))

    @property
    def is_last(self) -> bool:
        return self.weights.stop == math.prod(self.item.source.shape)


def min_slice_nbytes(item: PackedTensor) -> int:
    return _working_nbytes(item, _weights_per_chunk(item))


def slices_of(item: PackedTensor, max_nbytes: int) -> Iterator[TensorSlice]:
    """Cut a tensor into slices that fit in `max_nbytes`, whether as stored, as floats or quantized."""
    shape = item.source.shape
    chunk_weights = _weights_per_chunk(item)
    total = matrix_size = math.prod(shape)
    if len(shape) > 2 and item.nbytes // shape[0] >= _ROW_CHUNK_NBYTES:
        matrix_size = total // shape[0]  # an expert is read by itself, so it shares no chunk
    step = max_nbytes // _working_nbytes(item, chunk_weights) * chunk_weights
    for first in range(0, total, matrix_size):
        for start in range(first, first + matrix_size, step):
            stop = min(start + step, first + matrix_size)
            yield TensorSlice(item, range(start, stop), item.format.nbytes(chunk_weights))


def _weights_per_chunk(item: PackedTensor) -> int:
    nbytes = _ROW_CHUNK_NBYTES if item.by_row else _CHUNK_NBYTES
    count = nbytes // item.format.block_nbytes * item.format.block_size
    if not item.is_quantized:
        return count
    width = item.source.shape[-1]  # the quantizer takes whole rows
    num_rows = max(count // width, 1)
    return width * (num_rows // _ROW_MULTIPLE * _ROW_MULTIPLE or num_rows)


def _working_nbytes(item: PackedTensor, num_weights: int) -> int:
    return 4 * num_weights if item.is_quantized else item.format.nbytes(num_weights)


class _Use(NamedTuple):
    linear: Linear
    precision: _Precision
    norm: Norm | None = None  # the norm whose output is its input
    names: tuple[str, ...] = ()  # for an expert's matrix, the stored tensors of all the experts


def choose_formats(spec: ModelSpec, level: str) -> dict[str, Format]:
    """Return the new format of each tensor to quantize, by stored name. Quantized tensors are left alone."""
    chosen = {}
    for name, (linear, precision, *_) in _uses_by_name(spec).items():
        fitting = [
            format for format in LEVELS[level][precision] if linear.num_inputs % format.block_size == 0
        ]
        # Kernels cannot multiply by the transpose of a matrix in blocks.
        if fitting and not linear.transposed and linear.weight.format.block_size == 1:
            chosen[name] = fitting[0]
    return chosen


def choose_importance(spec: ModelSpec) -> dict[str, Vector]:
    """Return the norm weights that scale each matrix's inputs, by stored name, for `Quantizer.encode`."""
    uses = _uses_by_name(spec).items()
    return {name: use.norm.weight for name, use in uses if use.norm and use.norm.weight}


def _uses_by_name(spec: ModelSpec) -> dict[str, _Use]:
    """Return each tensor's most demanding use. A tied embedding, for example, has two."""
    uses = sorted(_uses(spec), key=lambda use: use.precision)
    return {name: use for use in uses for name in use.names or (use.linear.weight.name,)}


def _uses(spec: ModelSpec) -> Iterator[_Use]:
    if spec.draft_head:  # it goes first, so that the model's own use of a shared tensor wins a tie
        yield from _uses(spec.draft_head.spec)
    if isinstance(spec.project_in, MTPInput):
        yield from (_Use(linear, MOST) for linear in spec.project_in.matrices)
    yield _Use(Linear(spec.token_embedding), USUAL)
    for connection in find(HyperConnections, spec.units):
        yield from (_Use(linear, FULL) for linear in (connection.down, connection.up))
    # In an MoE model, the weights that every token uses are little of the size but much of the error.
    floor = MORE if spec.moe_layers else USUAL
    for index, (*mixers, last) in enumerate(spec.layers):
        for mixer in mixers:
            yield from _mixer_uses(mixer, floor)
        yield from _feed_forward_uses(last, floor, index, len(spec.layers))
    for block in spec.head:
        yield _Use(block.linear, MOST, None if spec.project_out else spec.final_norm)


def _mixer_uses(mixer: Unit, floor: _Precision) -> Iterator[_Use]:
    norm = _input_norm(mixer)
    match mixer:
        case Attention(heads=heads, inputs=(*others, values)):  # one matrix may give all three
            yield from (_Use(linear, floor, norm) for linear in others)
            yield _Use(values, MOST if others and heads.num_kv_heads < heads.num_heads else MORE, norm)
            yield _Use(mixer.output, floor)
        case MLA():
            if mixer.query_down:
                yield _Use(mixer.query_down, MORE, norm)
            yield _Use(mixer.query, floor, mixer.query_norm or norm)
            yield _Use(mixer.latent, MOST, norm)
            if not mixer.keys.transposed:  # otherwise the values share their tensor
                yield from (_Use(linear.stack, MOST) for linear in (mixer.keys, mixer.values))
            yield _Use(mixer.output, floor)
        case DeltaNet():
            yield _Use(mixer.inputs[0], MORE, norm)
            yield _Use(mixer.gate, floor, norm)
            yield _Use(mixer.output, MORE)
        case NgramMemory():
            yield from (_Use(Linear(shard), USUAL) for shard in mixer.table.shards)
            yield from (_Use(linear, MOST) for linear in (mixer.key, mixer.value))


def _feed_forward_uses(block: Unit, floor: _Precision, index: int, num_layers: int) -> Iterator[_Use]:
    """Give outer layers more bits: early ones write a few huge activations, and the last cancel them."""
    norm = _input_norm(block)
    num_after = num_layers - 1 - index
    is_outer = min(index, num_after) < ceil_div(num_layers, 8)
    inputs = MORE if num_after < 2 else floor
    output = MOST if is_outer else MORE
    match block:
        case FeedForward():
            yield from _mlp_uses(block.mlp, norm, inputs, output)
        case MoE(experts=experts):
            if block.shared:
                yield from _mlp_uses(block.shared, block.shared_norm or norm, inputs, output)
            # Only the last layer's experts differ, since a cache slot holds experts of only one size.
            uses = _mlp_uses(experts.mlp, norm, USUAL if num_after else MORE, MORE)
            for use, (stored, *_) in zip(uses, experts.stored, strict=True):
                names = (stored.name.replace("*", str(n)) for n in range(block.routing.num_experts))
                yield use._replace(names=tuple(names))


def _mlp_uses(mlp: MLP, norm: Norm | None, inputs: _Precision, output: _Precision) -> Iterator[_Use]:
    yield from (_Use(linear, inputs, norm) for linear in mlp.inputs)
    yield _Use(mlp.output, output)


def _input_norm(unit: Unit) -> Norm | None:
    return unit.residual.norm if isinstance(unit, ResidualBlock) and not unit.residual.post_norm else None
