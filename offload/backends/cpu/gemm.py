"""The matmul for many tokens, where arithmetic is the limit: each weight is decoded once.

The work is blocked for the registers and the caches:

- A band is the outputs whose sums fill the registers.
- A patch is the stored weights of one band by one span. It is decoded into a tile in L1.
- A strip is a band's patches for a run of spans whose activations fit in L2.
- A panel is the bands that take each run of spans in turn, and so share one fetch of its activations.
"""

from typing import Any

from offload.backends.cpu.arithmetic import Arithmetic
from offload.backends.cpu.dequantize import can_decode_by_lane
from offload.backends.cpu.groups import EXPERT, FIRST, STOP, Scales, mapped_row, packed_rows, scale_address
from offload.backends.cpu.int8 import Int8
from offload.backends.cpu.jit import native
from offload.backends.cpu.memory import LINE_NBYTES, address_of, clear, copy, prefetch_lines
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import target, vector_loops
from offload.backends.cpu.vectors import F32, I32, Emitter, Value, Variable, emitted, transpose
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.recurrent import IntTable
from offload.quant.formats import FP8
from offload.sizes import KIB

_PANEL_OUTPUTS = 512
_STRIP_NBYTES = 1600  # one token's packed activations for a strip
_SPARE, _SCALES, _STAGING, _TILE, _SUMS = 0, 31 * KIB, 32 * KIB, 48 * KIB, 112 * KIB  # workspace offsets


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
    unpack = _unpacker(arithmetic, transposed)
    multiply = _multiplier(arithmetic)
    prefetch_weights = _strip_prefetcher(patch_nbytes)

    def body(
        start: int, stop: int, workspace: int,
        base: IntTable, groups: IntTable, offset_column: int, num_rows: int, row_nbytes: int, scratch: Array,
        scales: Scales | None, bias: Array, out: Array, out_rows: Indices, out_column: int, accumulate: bool,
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
                            matrix, num_rows, row_nbytes, corner, patch_rows, patch_nbytes, workspace + _SPARE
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
                                multiply(workspace + _TILE, x, sums + 4 * band * token)
            biases = address_of(bias) + 4 * groups[group, EXPERT] * num_outputs
            for token in range(groups[group, STOP] - groups[group, FIRST]):
                row = mapped_row(out_rows, groups[group, FIRST] + token)
                results = address_of(out) + 4 * (row * out.shape[1] + out_column)
                for b in range(first_band, first_band + num_bands):
                    sums = workspace + _SUMS + (b - first_band) * sums_nbytes + 4 * band * token
                    at, count = 4 * b * band, min(band, num_outputs - b * band)
                    _write(sums, count, biases + at if len(bias) else 0, results + at, accumulate)

    return body


@native
def _patch(
    matrix: int, num_rows: int, stride: int, corner: int, height: int, nbytes: int, spare: int
) -> tuple[int, int]:
    """Return a patch's address and stride. If it overhangs the matrix, it is a padded copy in `spare`."""
    row, offset = divmod(corner, stride)
    if row + height <= num_rows and offset + nbytes <= stride:
        return matrix + corner, stride
    clear(spare, height * nbytes)
    for r in range(min(height, num_rows - row)):
        copy(spare + r * nbytes, matrix + corner + r * stride, min(nbytes, stride - offset))
    return spare, nbytes


@native
def _copy_scales(scales: Scales, expert: int, top: int, left: int, height: int, workspace: int) -> None:
    """Copy the FP8 scale of each row of a patch into the workspace."""
    for row in range(height):
        copy(workspace + _SCALES + 4 * row, scale_address(scales, expert, top + row, left), 4)


def _scaled(arithmetic: Arithmetic, floats: Value, workspace: Value, row: Value) -> Value:
    if arithmetic.format != FP8:
        return floats
    return floats * (workspace + row * 4 + _SCALES).load(F32).splat(len(floats))


@emitted()
def _write(e: Emitter, sums: Value, count: Value, biases: Value, results: Value, add: Value) -> None:
    for offset, lanes in vector_loops(e, count):
        total = Variable((sums + offset).load(F32, lanes))
        for wanted, terms in ((biases, biases), (add, results)):
            with e.when(wanted.compare("!=", 0)):
                total.value += (terms + offset).load(F32, lanes)
        (results + offset).store(total.value)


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


def _word_address(arithmetic: Arithmetic, tile: Value, word: Value | int, vector: Value | int) -> Value:
    """Index a tile, which is [words, vectors of the band, lanes]."""
    return tile + (tile.like(word) * arithmetic.tile_shape[1] + vector) * (4 * target().lanes)


def _unpacker(arithmetic: Arithmetic, transposed: bool) -> Any:
    """Return the function that decodes a patch into one vector of its tile."""
    if isinstance(arithmetic, Int8) and can_decode_by_lane(arithmetic.format):
        return _lane_unpacker(arithmetic)
    return _column_unpacker(arithmetic) if transposed else _row_unpacker(arithmetic)


def _lane_unpacker(arithmetic: Int8) -> Any:
    lanes = target().lanes

    @emitted()
    def unpack(e: Emitter, patch: Value, stride: Value, vector: Value, workspace: Value) -> None:
        spans = [patch + (vector * lanes + lane) * stride for lane in range(lanes)]
        for index, word in arithmetic.words_by_lane(spans):
            _word_address(arithmetic, workspace + _TILE, index, vector).store(word)

    return unpack


def _row_unpacker(arithmetic: Arithmetic) -> Any:
    """Decode each row, and transpose the results."""
    lanes = target().lanes
    row_nbytes = 4 * arithmetic.num_words // arithmetic.widening

    @emitted()
    def unpack(e: Emitter, patch: Value, stride: Value, vector: Value, workspace: Value) -> None:
        staging, tile = workspace + _STAGING, workspace + _TILE
        with e.loop(lanes) as lane:
            row = vector * lanes + lane
            decoded = [_scaled(arithmetic, v, workspace, row) for v in arithmetic.words(patch + row * stride)]
            for index, words in enumerate(decoded):
                (staging + lane * row_nbytes + 4 * lanes * index).store(words)
        with e.loop(row_nbytes // (4 * lanes)) as square:
            corner = staging + square * (4 * lanes)
            rows = [(corner + n * row_nbytes).load(I32, lanes) for n in range(lanes)]
            for index, words in enumerate(transpose(rows)):
                for part, wide in enumerate(arithmetic.widen(words)):
                    word = (square * lanes + index) * arithmetic.widening + part
                    _word_address(arithmetic, tile, word, vector).store(wide)

    return unpack


def _column_unpacker(arithmetic: Arithmetic) -> Any:
    """Decode a transposed matrix, which already has one output in each lane."""
    lanes = target().lanes
    format = arithmetic.format

    @emitted()
    def unpack(e: Emitter, patch: Value, stride: Value, vector: Value, workspace: Value) -> None:
        with e.loop(arithmetic.num_words) as word:
            source = patch + word * stride + vector * format.nbytes(lanes)
            floats = target().load_floats(source, format, lanes)
            address = _word_address(arithmetic, workspace + _TILE, word, vector)
            address.store(_scaled(arithmetic, floats, workspace, word))

    return unpack


def _multiplier(arithmetic: Arithmetic) -> Any:
    lanes = target().lanes
    num_tokens, num_vectors = arithmetic.tile_shape

    @emitted()
    def multiply(e: Emitter, tile: Value, packed: Value, sums: Value) -> None:
        def word_at(word: Value | int, vector: int) -> Value:
            return _word_address(arithmetic, tile, word, vector).load(I32, lanes)

        addresses = {
            (token, vector): sums + 4 * lanes * (token * num_vectors + vector)
            for token in range(num_tokens)
            for vector in range(num_vectors)
        }
        preload = arithmetic.keeps_sums_in_registers  # Otherwise sums that were loaded first would spill.
        zeros = e.zeros(F32, lanes)
        totals = {cell: Variable(at.load(F32, lanes) if preload else zeros) for cell, at in addresses.items()}
        arithmetic.multiply_tile(e, word_at, packed, totals)
        for cell, at in addresses.items():
            at.store(totals[cell].value if preload else totals[cell].value + at.load(F32, lanes))

    return multiply
