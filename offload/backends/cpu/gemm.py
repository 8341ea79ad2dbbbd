"""The matmul for many tokens, where arithmetic is the limit: each weight is decoded once.

The work is blocked for the registers and the caches:

- A band is the outputs whose sums fill the registers.
- A patch is the stored weights of one band by one span. It is decoded into a tile in L1.
- A strip is a band's patches for a run of spans whose activations fit in L2.
- A panel is the bands that take each run of spans in turn, and so share one fetch of its activations.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from offload.backends.cpu.arithmetic import Arithmetic, Cell, Float32
from offload.backends.cpu.dequantize import QUANTIZED_SPAN, dequantize_span
from offload.backends.cpu.groups import EXPERT, FIRST, STOP, mapped_row, packed_rows, write_sums
from offload.backends.cpu.jit import native
from offload.backends.cpu.memory import LINE_NBYTES, address_of, clear, copy, prefetch_lines, zero_padded
from offload.backends.cpu.patches import (
    PATCH_WORKSPACE_NBYTES,
    SCALES,
    SPARE,
    ScaleGrid,
    open_patch,
    scale_address,
)
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import target
from offload.backends.cpu.vectors import F32, I32, Emitter, Index, Value, Variable, emitted
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.recurrent import IntTable
from offload.quant import formats
from offload.quant.formats import Format
from offload.sizes import KIB

_PANEL_OUTPUTS = 512
_STRIP_NBYTES = 1600  # one token's packed activations for a strip
_TILE, _SUMS = PATCH_WORKSPACE_NBYTES, 112 * KIB  # workspace offsets


def band_size(arithmetic: Arithmetic) -> int:
    return arithmetic.tile_shape[1] * target().lanes


@kernel
def gemm(arithmetic: Arithmetic, transposed: bool) -> Body:
    """A task is a band of one group's matrix. The arguments are those of `gemv`."""
    step, num_vectors = arithmetic.tile_shape
    band, span_size = band_size(arithmetic), arithmetic.span_size
    patch_rows, patch_width = (span_size, band) if transposed else (band, span_size)
    patch_nbytes, packed_nbytes = arithmetic.format.nbytes(patch_width), arithmetic.packed_nbytes
    panel_bands = _PANEL_OUTPUTS // band
    strip_spans = 1 if transposed else _STRIP_NBYTES // packed_nbytes
    unpack = _column_unpacker(arithmetic) if transposed else _row_unpacker(arithmetic)
    multiply = _multiplier(arithmetic)
    prefetch_weights = _strip_prefetcher(patch_nbytes)

    def body(
        start: int, stop: int, workspace: int,
        base: IntTable, groups: IntTable, offset_column: int, num_rows: int, row_nbytes: int, scratch: Array,
        scales: ScaleGrid | None, bias: Array, out: Array, out_rows: Indices, out_column: int,
        accumulate: bool,
    ) -> None:  # fmt: skip
        down, across = patch_rows * row_nbytes, patch_nbytes  # the bytes from a patch to its neighbours
        band_stride, span_stride = (across, down) if transposed else (down, across)
        num_down, num_across = (num_rows + patch_rows - 1) // patch_rows, (row_nbytes + across - 1) // across
        all_bands, num_spans = (num_across, num_down) if transposed else (num_down, num_across)
        num_outputs = row_nbytes * band // patch_nbytes if transposed else num_rows
        while start < stop:  # Each pass computes one panel.
            group, first_band = divmod(start, all_bands)
            num_bands = min(panel_bands, stop - start, all_bands - first_band)
            start += num_bands
            matrix = base[0] + groups[group, offset_column]
            next_panel = base[0] + groups[min(start // all_bands, len(groups) - 1), offset_column]
            next_panel += start % all_bands * band_stride
            first_packed, num_packed = packed_rows(groups, group, step)
            packed = address_of(scratch) + first_packed * num_spans * packed_nbytes
            x_stride = num_packed * packed_nbytes
            # A patch has a phase to unpack each vector of its tile, then one to multiply each `step` tokens.
            num_phases = num_vectors + num_packed // step
            sums_nbytes = 4 * num_packed * band
            clear(workspace + _SUMS, num_bands * sums_nbytes)
            for first_span in range(0, num_spans, strip_spans):
                stop_span = min(first_span + strip_spans, num_spans)
                next_run = stop_span % num_spans
                # Each phase prefetches a little of what comes next, so that arithmetic never waits for it.
                next_x = packed + next_run * x_stride
                x_lines = x_stride // (LINE_NBYTES * num_bands * num_phases) + 1
                for b in range(first_band, first_band + num_bands):
                    next_band, next_span = matrix + (b + 1) * band_stride, first_span
                    if b + 1 == first_band + num_bands:
                        next_band = matrix + first_band * band_stride if next_run else next_panel
                        next_span = next_run
                    next_strip = next_band + next_span * span_stride
                    width = min(strip_spans, num_spans - next_span)
                    done, total = 0, patch_rows * width  # rows of patches in the next strip
                    quota = total // ((stop_span - first_span) * num_phases) + 1
                    sums = workspace + _SUMS + (b - first_band) * sums_nbytes
                    for span in range(first_span, stop_span):
                        corner = b * band_stride + span * span_stride
                        patch, stride = _patch(
                            matrix, num_rows, row_nbytes, corner, patch_rows, patch_nbytes, workspace + SPARE
                        )
                        if scales is not None:
                            top, left = divmod(corner, row_nbytes)
                            _copy_scales(scales, groups[group, EXPERT], top, left, patch_rows, workspace)
                        for phase in range(num_phases):
                            prefetch_weights(next_strip, row_nbytes, width, done, min(quota, total - done))
                            prefetch_lines(next_x, x_lines)
                            done += quota
                            next_x += x_lines * LINE_NBYTES
                            if phase < num_vectors:
                                unpack(patch, stride, phase, workspace)
                            else:
                                token = (phase - num_vectors) * step
                                x = packed + span * x_stride + token * packed_nbytes
                                multiply(workspace, x, sums + 4 * band * token)
            biases = address_of(bias) + 4 * groups[group, EXPERT] * num_outputs
            for token in range(groups[group, STOP] - groups[group, FIRST]):
                row = mapped_row(out_rows, groups[group, FIRST] + token)
                results = address_of(out) + 4 * (row * out.shape[1] + out_column)
                for b in range(first_band, first_band + num_bands):
                    sums = workspace + _SUMS + (b - first_band) * sums_nbytes + 4 * band * token
                    at, count = 4 * b * band, min(band, num_outputs - b * band)
                    write_sums(sums, count, biases + at if len(bias) else 0, results + at, accumulate)

    return body


@kernel
def transposed_blocks_gemm(format: Format) -> Body:
    """Multiply by the transpose of a matrix in blocks, whose spans then run along the outputs.

    A task is the outputs of one span, for one group. Its rows are decoded into a float32 tile for each band.
    """
    arithmetic = Float32(formats.F32)
    step, num_vectors = arithmetic.tile_shape
    band, depth, packed_nbytes = band_size(arithmetic), arithmetic.span_size, arithmetic.packed_nbytes
    num_bands, tile_nbytes, span_nbytes = (
        QUANTIZED_SPAN // band,
        4 * depth * band,
        format.nbytes(QUANTIZED_SPAN),
    )
    block_size, block_nbytes = format.block_size, format.block_nbytes
    multiply = _multiplier(arithmetic)

    @emitted()
    def unpack(e: Emitter, span: Value, scale: Value, word: Value, workspace: Value) -> None:
        for index, floats in enumerate(dequantize_span(span, format)):
            b, vector = divmod(index, num_vectors)
            scaled = floats * scale.load(F32).splat(len(floats)) if format.scale_block else floats
            _word_address(arithmetic, workspace + b * tile_nbytes, word, vector).store(scaled)

    def body(
        start: int, stop: int, workspace: int,
        base: IntTable, groups: IntTable, offset_column: int, num_rows: int, row_nbytes: int, scratch: Array,
        scales: ScaleGrid | None, bias: Array, out: Array, out_rows: Indices, out_column: int,
        accumulate: bool,
    ) -> None:  # fmt: skip
        num_outputs = row_nbytes // block_nbytes * block_size
        num_down, num_across = (num_rows + depth - 1) // depth, (row_nbytes + span_nbytes - 1) // span_nbytes
        for task in range(start, stop):
            group, across = divmod(task, num_across)
            expert = groups[group, EXPERT]
            left = base[0] + groups[group, offset_column] + across * span_nbytes
            first_packed, num_packed = packed_rows(groups, group, step)
            sums_nbytes = 4 * num_packed * band
            clear(workspace + _SUMS, num_bands * sums_nbytes)
            for down in range(num_down):
                for row in range(down * depth, (down + 1) * depth):
                    nbytes = row_nbytes - across * span_nbytes if row < num_rows else 0
                    span = zero_padded(left + row * row_nbytes, nbytes, span_nbytes, workspace + SPARE)
                    scale = 0
                    if scales is not None:
                        scale = scale_address(scales, expert, row, 0)
                    unpack(span, scale, row % depth, workspace)
                packed = address_of(scratch) + (first_packed * num_down + down * num_packed) * packed_nbytes
                for b in range(num_bands):
                    for token in range(0, num_packed, step):
                        sums = workspace + _SUMS + b * sums_nbytes + 4 * band * token
                        multiply(workspace + b * tile_nbytes, packed + token * packed_nbytes, sums)
            for token in range(groups[group, STOP] - groups[group, FIRST]):
                row = mapped_row(out_rows, groups[group, FIRST] + token)
                results = address_of(out) + 4 * (row * out.shape[1] + out_column)
                for first in range(
                    across * QUANTIZED_SPAN, min((across + 1) * QUANTIZED_SPAN, num_outputs), band
                ):
                    sums = workspace + _SUMS + first // band % num_bands * sums_nbytes + 4 * band * token
                    biases = address_of(bias) + 4 * (expert * num_outputs + first) if len(bias) else 0
                    write_sums(sums, band, biases, results + 4 * first, accumulate)

    return body


@native
def _patch(
    matrix: int, num_rows: int, stride: int, corner: int, height: int, nbytes: int, spare: int
) -> tuple[int, int]:
    """Return a patch's address and stride. If it reaches past the matrix, it is a padded copy in `spare`.

    A patch may run on from the end of a row into the next, since no result uses those weights.
    """
    if corner + (height - 1) * stride + nbytes <= num_rows * stride:
        return matrix + corner, stride
    row, offset = divmod(corner, stride)
    clear(spare, height * nbytes)
    for r in range(min(height, num_rows - row)):
        copy(spare + r * nbytes, matrix + corner + r * stride, min(nbytes, stride - offset))
    return spare, nbytes


@native
def _copy_scales(scales: ScaleGrid, expert: int, top: int, left: int, height: int, workspace: int) -> None:
    """Copy the scale of each row of a patch into the workspace."""
    for row in range(height):
        copy(workspace + SCALES + 4 * row, scale_address(scales, expert, top + row, left), 4)


def _strip_prefetcher(patch_nbytes: int) -> Any:
    """Prefetch a strip along its rows, whose stride defeats the hardware's prefetcher."""

    @emitted()
    def prefetch(e: Emitter, strip: Value, stride: Value, width: Value, first: Value, count: Value) -> None:
        row = (first.to(I32) // width.to(I32)).to(first.element)
        start, column = Variable(strip + row * stride), Variable(first - row * width)
        with e.loop(count):
            for offset in range(0, patch_nbytes, LINE_NBYTES):
                (start.value + column.value * patch_nbytes + offset).prefetch(level=2)
            same_row = (column.value + 1).compare("<", width)
            start.value = start.value.where(same_row, start.value + stride)
            column.value = (column.value + 1).where(same_row, 0)

    return prefetch


def _word_address(arithmetic: Arithmetic, workspace: Value, word: Index, vector: Index) -> Value:
    """Index the tile, which is [words, vectors of the band, lanes]."""
    index = workspace.like(word) * arithmetic.tile_shape[1] + vector
    return workspace + _TILE + index * (4 * target().lanes)


def _row_unpacker(arithmetic: Arithmetic) -> Any:
    """Return the function that decodes a patch into one vector of its tile."""
    lanes = target().lanes

    @emitted()
    def unpack(e: Emitter, first: Value, stride: Value, vector: Value, workspace: Value) -> None:
        top = (first + vector * lanes * stride).opaque()
        scales = workspace + SCALES + vector * (4 * lanes)
        patch = open_patch(
            arithmetic.format, lambda lane: top + stride * lane, workspace, scales, far_apart=True
        )
        for word in arithmetic.decoding_order:
            _word_address(arithmetic, workspace, word, vector).store(arithmetic.word(patch, word))

    return unpack


def _column_unpacker(arithmetic: Arithmetic) -> Any:
    """Do as `_row_unpacker` for a transposed matrix, which already has one output in each lane."""
    lanes = target().lanes
    format = arithmetic.format

    @emitted()
    def unpack(e: Emitter, first: Value, stride: Value, vector: Value, workspace: Value) -> None:
        with e.loop(arithmetic.span_size) as word:
            floats = target().load_floats(
                first + word * stride + vector * format.nbytes(lanes), format, lanes
            )
            if format.is_fp8:
                floats *= (workspace + word * 4 + SCALES).load(F32).splat(lanes)
            _word_address(arithmetic, workspace, word, vector).store(floats)
        if format.is_fp8:  # The scales differ along a span here, so they were applied to the weights.
            _word_address(arithmetic, workspace, arithmetic.span_size, vector).store(
                e.zeros(F32, lanes).like(1.0)
            )

    return unpack


class _StoredTile:
    """The tile in the workspace, with the packed spans of consecutive tokens and those tokens' sums."""

    def __init__(self, arithmetic: Arithmetic, workspace: Value, packed: Value, sums: Value) -> None:
        num_tokens, num_vectors = arithmetic.tile_shape
        self.cells = list(itertools.product(range(num_tokens), range(num_vectors)))
        self._arithmetic = arithmetic
        if target().is_neon:  # Offsets from the tile itself are small enough to fit in a load instruction.
            workspace = (workspace + _TILE).opaque() - _TILE
        self._workspace = workspace
        self._packed = packed
        self._sums = sums

    def steps(self, count: int) -> Iterator[Index]:
        with Emitter(self._sums.builder).loop(count) as index:
            yield index

    def weights(self, word: Index, vector: int) -> Value:
        return _word_address(self._arithmetic, self._workspace, word, vector).load(I32, target().lanes)

    def activations(self, word: Index, token: int) -> Value:
        address = self._packed + word * 4 + token * self._arithmetic.packed_nbytes
        return address.load(I32).splat(target().lanes)

    def nth_activations(self, first: Index, nth: int, token: int) -> Value:
        if not target().is_neon:
            return self.activations(first + nth, token)
        # A multiplication there can take any lane of a register, so four words share one load.
        return self.four_words(first + nth // 4 * 4, token).shuffle([nth % 4] * 4)

    def four_words(self, first: Index, token: int) -> Value:
        return (self._packed + first * 4 + token * self._arithmetic.packed_nbytes).load(I32, 4)

    def add(self, cell: Cell, sums: Value) -> None:
        address = self._sums + 4 * len(sums) * self.cells.index(cell)
        address.store(address.load(F32, len(sums)) + sums)


def _multiplier(arithmetic: Arithmetic) -> Any:
    @emitted()
    def multiply(e: Emitter, workspace: Value, packed: Value, sums: Value) -> None:
        arithmetic.multiply_tile(e, _StoredTile(arithmetic, workspace, packed, sums))

    return multiply
