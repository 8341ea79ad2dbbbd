"""The product for many tokens, where arithmetic is the limit: each weight is decoded once.

A band is the outputs whose sums fill the registers. A patch is the stored weights of one band by one span,
and becomes a tile in L1. A strip is a band's patches for a run of spans whose activations fit in L2.
A panel is the bands that take each run of spans in turn, and so share the fetching of its activations.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from offload.backends.cpu.arithmetic import Arithmetic
from offload.backends.cpu.dequantize import QUANTIZED_SPAN, factors_of, in_block, locate, union
from offload.backends.cpu.groups import EXPERT, FIRST, STOP, Scales, row_of, scales_of, slots_of
from offload.backends.cpu.int8 import Int8
from offload.backends.cpu.jit import native
from offload.backends.cpu.memory import LINE_NBYTES, address_of, clear, copy, fetch_lines
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import along, target
from offload.backends.cpu.vectors import F32, I8, I16, I32, Emitter, Value, Variable, emitted, join, transpose
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.recurrent import IntTable
from offload.quant.blocks import LAYOUTS, Bits
from offload.quant.formats import FP8, Format
from offload.sizes import KIB

# Decoding the spans of many rows at once, one row a lane, as a tile wants them.
#
# The stored bytes are transposed first. They are about half of what they decode to, and each scale is then
# taken apart once for all the rows.


_RUN_NBYTES = 16  # within which shuffles are cheapest


@functools.cache
def can_cross(format: Format) -> bool:
    """Whether each four quants lie alike in four bytes that follow one another."""
    layout = LAYOUTS[format]
    return not layout.grid and all(
        layout.quant(index + n) == tuple(b._replace(offset=b.offset + n) for b in layout.quant(index))
        for index in range(0, format.block_size, 4)
        for n in range(4)
    )


class CrossedSpans:
    def __init__(self, addresses: Sequence[Value], format: Format) -> None:
        self._addresses, self._format, self._layout = addresses, format, LAYOUTS[format]
        self._words: dict[int, Value] = {}  # by their offsets in a span

    def quants(self) -> Iterator[tuple[int, Value]]:
        """Each word of `QuantizedSpan.quants` with its index, in the stored order, so that few are held."""
        layout, format = self._layout, self._format
        located = [locate(format, layout.quant, n, format.block_size) for n in range(0, QUANTIZED_SPAN, 4)]
        for index, parts in sorted(enumerate(located), key=lambda each: each[1]):
            word = union(_moved(self._word(b.offset), b.shift, b.to) & 0x01010101 * b.mask for b in parts)
            if layout.codebook:
                word = target().look_up(layout.codebook, word)
            yield index, word ^ 0x80808080 if layout.signed_quants else word

    def factored(self) -> Iterator[tuple[Value, Value | None]]:
        """`QuantizedSpan.factored`, a coefficient at a time."""
        layout, format = self._layout, self._format
        per_block, kind = format.block_size // layout.group_size, I8 if layout.exponent_bias else I16
        for factor, field, sign in (
            (layout.factor, layout.scale, 1.0),
            (layout.min_factor, layout.minimum, -1.0),
        ):
            for group in range(QUANTIZED_SPAN // layout.group_size if factor else 0):
                factors = factors_of(
                    self._number(in_block(format, factor, group // per_block)).to(kind), layout
                )
                if not field:
                    yield factors * sign, None
                    continue
                multiples = self._number(locate(format, field, group, per_block))
                yield (
                    factors,
                    multiples.to(I8).to(I32) if layout.signed_scales else multiples - layout.scale_zero,
                )

    def _number(self, parts: Sequence[Bits]) -> Value:
        return union(map(self._bits, parts))

    def _bits(self, bits: Bits) -> Value:
        """From a word that is already there, if there is one."""
        near = range(bits.offset, bits.offset - 4, -1)
        last = self._format.nbytes(QUANTIZED_SPAN) - 4
        offset = next((each for each in near if each in self._words), min(bits.offset, last))
        return _moved(self._word(offset), 8 * (bits.offset - offset) + bits.shift, bits.to) & bits.mask

    def _word(self, offset: int) -> Value:
        if offset not in self._words:
            last = self._format.nbytes(QUANTIZED_SPAN) - _RUN_NBYTES  # no load leaves the span
            start = next(each for each in range(offset, -1, -4) if each <= last)
            runs = [(address + start).load(I32, 4) for address in self._addresses]
            words = _transpose_fours([join(runs[first::4]) for first in range(4)])
            self._words |= {start + 4 * index: word for index, word in enumerate(words)}
        return self._words[offset]


def _moved(word: Value, source: int, to: int) -> Value:
    return word >> source - to if source > to else word << to - source


def _transpose_fours(rows: Sequence[Value]) -> list[Value]:
    """Each square of four lanes of the four vectors."""
    size = len(rows[0])

    def mixed(a: Value, b: Value, order: Sequence[int]) -> Value:
        return a.pick((first + each for first in range(0, size, 4) for each in order), b)

    pairs = [
        [mixed(a, b, (n, size + n, n + 1, size + n + 1)) for a, b in (rows[:2], rows[2:])] for n in (0, 2)
    ]
    return [mixed(a, b, (n, n + 1, size + n, size + n + 1)) for a, b in pairs for n in (0, 2)]


_PANEL_OUTPUTS = 512
_STRIP_NBYTES = 1600  # of one token's packed activations
# Offsets in a thread's workspace.
_SPARE, _SCALES, _STAGING, _TILE, _SUMS = 0, 31 * KIB, 32 * KIB, 48 * KIB, 112 * KIB


def band_size(arithmetic: Arithmetic) -> int:
    return arithmetic.tile_shape[1] * target().lanes


@kernel
def gemm(arithmetic: Arithmetic, transposed: bool) -> Body:
    """A task is a band of one group's matrix."""
    size, band, (step, num_vectors) = arithmetic.span_size, band_size(arithmetic), arithmetic.tile_shape
    patch_rows, patch_width = (size, band) if transposed else (band, size)
    patch_nbytes, panel_bands = arithmetic.format.nbytes(patch_width), _PANEL_OUTPUTS // band
    slot_nbytes = arithmetic.packed_nbytes
    strip_spans = 1 if transposed else _STRIP_NBYTES // slot_nbytes
    unpack = _unpacker(arithmetic, transposed)
    multiply, fetch_weights = _multiplier(arithmetic), _fetcher(patch_nbytes)

    def body(
        start: int, stop: int, workspace: int,
        memory: Array, groups: IntTable, offsets: int, num_rows: int, row_nbytes: int, scratch: Array,
        scales: Scales | None, bias: Array, out: Array, pairs: Indices, column: int, add: bool,
    ) -> None:  # fmt: skip
        down, across = patch_rows * row_nbytes, patch_nbytes
        band_stride, span_stride = (across, down) if transposed else (down, across)
        high, wide = (num_rows + patch_rows - 1) // patch_rows, (row_nbytes + across - 1) // across
        all_bands, num_spans = (wide, high) if transposed else (high, wide)
        num_outputs = row_nbytes * band // patch_nbytes if transposed else num_rows
        while start < stop:  # a panel at a time
            group, first_band = divmod(start, all_bands)
            num_bands = min(panel_bands, stop - start, all_bands - first_band)
            start += num_bands
            matrix = address_of(memory) + groups[group, offsets]
            next_panel = address_of(memory) + groups[min(start // all_bands, len(groups) - 1), offsets]
            next_panel += start % all_bands * band_stride
            first_slot, num_slots = slots_of(groups, group, step)
            packed, run_nbytes = (
                address_of(scratch) + first_slot * num_spans * slot_nbytes,
                num_slots * slot_nbytes,
            )
            num_phases, sums_nbytes = num_vectors + num_slots // step, 4 * num_slots * band
            clear(workspace + _SUMS, num_bands * sums_nbytes)
            for first_span in range(0, num_spans, strip_spans):
                stop_span = min(first_span + strip_spans, num_spans)
                next_run = stop_span % num_spans
                # What comes next is fetched a little in each phase, so that arithmetic never waits for it.
                next_x = packed + next_run * run_nbytes
                x_lines = run_nbytes // (LINE_NBYTES * num_bands * num_phases) + 1
                for b in range(first_band, first_band + num_bands):
                    next_band, next_span = matrix + (b + 1) * band_stride, first_span
                    if b + 1 == first_band + num_bands:
                        next_band = matrix + first_band * band_stride if next_run else next_panel
                        next_span = next_run
                    strip, width = (
                        next_band + next_span * span_stride,
                        min(strip_spans, num_spans - next_span),
                    )
                    fetched, total = 0, patch_rows * width
                    quota = total // ((stop_span - first_span) * num_phases) + 1
                    sums = workspace + _SUMS + (b - first_band) * sums_nbytes
                    for span in range(first_span, stop_span):
                        corner = b * band_stride + span * span_stride
                        patch, stride = _patch(
                            matrix, num_rows, row_nbytes, corner, patch_rows, patch_nbytes, workspace + _SPARE
                        )
                        if scales is not None:
                            top, left = divmod(corner, row_nbytes)
                            _list_scales(scales, groups[group, EXPERT], top, left, patch_rows, workspace)
                        for phase in range(num_phases):
                            fetch_weights(strip, row_nbytes, width, fetched, min(quota, total - fetched))
                            fetch_lines(next_x, x_lines)
                            fetched, next_x = fetched + quota, next_x + x_lines * LINE_NBYTES
                            if phase < num_vectors:
                                unpack(patch, stride, phase, workspace)
                            else:
                                token = (phase - num_vectors) * step
                                x = packed + span * run_nbytes + token * slot_nbytes
                                multiply(workspace + _TILE, x, sums + 4 * band * token)
            biases = address_of(bias) + 4 * groups[group, EXPERT] * num_outputs
            for token in range(groups[group, STOP] - groups[group, FIRST]):
                row = row_of(pairs, groups[group, FIRST] + token)
                results = address_of(out) + 4 * (row * out.shape[1] + column)
                for b in range(first_band, first_band + num_bands):
                    sums = workspace + _SUMS + (b - first_band) * sums_nbytes + 4 * band * token
                    at, count = 4 * b * band, min(band, num_outputs - b * band)
                    _write(sums, count, biases + at if len(bias) else 0, results + at, add)

    return body


@native
def _patch(
    matrix: int, num_rows: int, stride: int, corner: int, height: int, nbytes: int, spare: int
) -> tuple[int, int]:
    """Its address and stride. One that overhangs the matrix is copied and padded with zeros."""
    row, offset = divmod(corner, stride)
    if row + height <= num_rows and offset + nbytes <= stride:
        return matrix + corner, stride
    clear(spare, height * nbytes)
    for r in range(min(height, num_rows - row)):
        copy(spare + r * nbytes, matrix + corner + r * stride, min(nbytes, stride - offset))
    return spare, nbytes


@native
def _list_scales(scales: Scales, expert: int, top: int, left: int, height: int, workspace: int) -> None:
    """One for each row of a patch."""
    for row in range(height):
        copy(workspace + _SCALES + 4 * row, scales_of(scales, expert, top + row, left), 4)


def _scaled(arithmetic: Arithmetic, floats: Value, workspace: Value, row: Value) -> Value:
    if arithmetic.format != FP8:
        return floats
    return floats * (workspace + row * 4 + _SCALES).load(F32).splat(len(floats))


@emitted()
def _write(e: Emitter, sums: Value, count: Value, biases: Value, results: Value, add: Value) -> None:
    for offset, lanes in along(e, count):
        total = Variable((sums + offset).load(F32, lanes))
        for wanted, terms in ((biases, biases), (add, results)):
            with e.when(wanted.compare("!=", 0)):
                total.value += (terms + offset).load(F32, lanes)
        (results + offset).store(total.value)


def _fetcher(patch_nbytes: int) -> Any:
    """A band's strided rows defeat the hardware's prefetcher, so a strip is fetched along its rows."""

    @emitted()
    def fetch(e: Emitter, strip: Value, stride: Value, width: Value, first: Value, count: Value) -> None:
        row = (first.to(I32) // width.to(I32)).to(first.element)
        start, column = Variable(strip + row * stride), Variable(first - row * width)
        with e.loop(count):
            for offset in range(0, patch_nbytes, LINE_NBYTES):
                (start.value + column.value * patch_nbytes + offset).prefetch(level=2)
            goes_on = (column.value + 1).compare("<", width)
            start.value = start.value.where(goes_on, start.value + stride)
            column.value = (column.value + 1).where(goes_on, 0)

    return fetch


def _word_address(arithmetic: Arithmetic, tile: Value, word: Value | int, vector: Value | int) -> Value:
    """A tile is [words, vectors of the band, lanes]."""
    return tile + (tile.like(word) * arithmetic.tile_shape[1] + vector) * (4 * target().lanes)


def _unpacker(arithmetic: Arithmetic, transposed: bool) -> Any:
    """From a patch to one vector of its tile."""
    if isinstance(arithmetic, Int8) and can_cross(arithmetic.format):
        return _crossed_unpacker(arithmetic)
    return _column_unpacker(arithmetic) if transposed else _row_unpacker(arithmetic)


def _crossed_unpacker(arithmetic: Int8) -> Any:
    lanes = target().lanes

    @emitted()
    def unpack(e: Emitter, patch: Value, stride: Value, vector: Value, workspace: Value) -> None:
        spans = [patch + (vector * lanes + lane) * stride for lane in range(lanes)]
        for index, word in arithmetic.crossed_words(spans):
            _word_address(arithmetic, workspace + _TILE, index, vector).store(word)

    return unpack


def _row_unpacker(arithmetic: Arithmetic) -> Any:
    """Each row is decoded, and the results are transposed."""
    lanes, widening = target().lanes, arithmetic.widening
    row_nbytes = 4 * arithmetic.num_words // widening

    @emitted()
    def unpack(e: Emitter, patch: Value, stride: Value, vector: Value, workspace: Value) -> None:
        staging, tile = workspace + _STAGING, workspace + _TILE
        with e.loop(lanes) as lane:
            row = vector * lanes + lane
            decoded = [
                _scaled(arithmetic, each, workspace, row) for each in arithmetic.words(patch + row * stride)
            ]
            for index, words in enumerate(decoded):
                (staging + lane * row_nbytes + 4 * lanes * index).store(words)
        with e.loop(row_nbytes // (4 * lanes)) as square:
            corner = staging + square * (4 * lanes)
            rows = [(corner + n * row_nbytes).load(I32, lanes) for n in range(lanes)]
            for index, words in enumerate(transpose(rows)):
                for part, wide in enumerate(arithmetic.widen(words)):
                    word = (square * lanes + index) * widening + part
                    _word_address(arithmetic, tile, word, vector).store(wide)

    return unpack


def _column_unpacker(arithmetic: Arithmetic) -> Any:
    """A transposed matrix already has one output a lane."""
    lanes, format = target().lanes, arithmetic.format

    @emitted()
    def unpack(e: Emitter, patch: Value, stride: Value, vector: Value, workspace: Value) -> None:
        with e.loop(arithmetic.num_words) as word:
            floats = target().load_floats(
                patch + word * stride + vector * format.nbytes(lanes), format, lanes
            )
            home = _word_address(arithmetic, workspace + _TILE, word, vector)
            home.store(_scaled(arithmetic, floats, workspace, word))

    return unpack


def _multiplier(arithmetic: Arithmetic) -> Any:
    lanes, (num_tokens, num_vectors) = target().lanes, arithmetic.tile_shape

    @emitted()
    def multiply(e: Emitter, tile: Value, packed: Value, sums: Value) -> None:
        def word_at(word: Value | int, vector: int) -> Value:
            return _word_address(arithmetic, tile, word, vector).load(I32, lanes)

        homes = {
            (token, vector): sums + 4 * lanes * (token * num_vectors + vector)
            for token in range(num_tokens)
            for vector in range(num_vectors)
        }
        held, zeros = arithmetic.holds_sums, e.zeros(F32, lanes)  # if not, loading them first would spill
        totals = {cell: Variable(home.load(F32, lanes) if held else zeros) for cell, home in homes.items()}
        arithmetic.multiply_tile(e, word_at, packed, totals)
        for cell, home in homes.items():
            home.store(totals[cell].value if held else totals[cell].value + home.load(F32, lanes))

    return multiply
