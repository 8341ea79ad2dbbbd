"""The matmul for a few tokens, where memory bandwidth is the limit: the matrix is read once, in order.

Reading several rows side by side, as GEMM does, would lose a fifth of that bandwidth. So the lanes of a patch
here are consecutive spans, which run on from each row into the next, and every lane has its own activations.
The sums of a band's spans are kept, and are then added up in the order that GEMM adds them.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from offload.backends.cpu.arithmetic import Arithmetic, Cell
from offload.backends.cpu.groups import EXPERT, FIRST, STOP, mapped_row, tasks_in_group, write_sums
from offload.backends.cpu.jit import native
from offload.backends.cpu.memory import (
    LINE_NBYTES,
    address_of,
    clear,
    copy,
    float_pointer,
    integer_pointer,
    prefetch_lines,
)
from offload.backends.cpu.patches import (
    PATCH_WORKSPACE_NBYTES,
    SPARE,
    Patch,
    ScaleGrid,
    Words,
    open_patch,
    scale_address,
)
from offload.backends.cpu.pool import WORKSPACE_NBYTES, Body, kernel
from offload.backends.cpu.target import target
from offload.backends.cpu.vectors import F32, I32, I64, Emitter, Index, Value, Variable, emitted
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.recurrent import IntTable
from offload.sizes import KIB, ceil_div

MAX_GEMV_ROWS = 3  # Up to here, decoding the weights again for each two rows costs less than storing a tile.

# Weights are prefetched into L2 and then into L1, this far past the patch in use. The processor's own
# prefetchers do not follow the order in which a patch is read.
_L2_AHEAD_NBYTES, _L1_AHEAD_NBYTES = 12 * KIB, 4 * KIB
_TOTALS, _OFFSETS = PATCH_WORKSPACE_NBYTES, PATCH_WORKSPACE_NBYTES + KIB  # workspace offsets

# A token's activations are transposed into [stripes, words, spans]. A stripe serves the patches that begin in
# this many vectors of spans, and so holds one vector more. That odd size spreads its words over the cache.
_STRIPE_VECTORS = 4


def fits_workspace(arithmetic: Arithmetic, num_spans: int) -> bool:
    lanes = target().lanes
    x_nbytes = ceil_div(num_spans, _STRIPE_VECTORS * lanes) * _stripe_nbytes(arithmetic)
    band_nbytes = 4 * lanes * (num_spans + 2)
    return _OFFSETS + 2 * band_nbytes + MAX_GEMV_ROWS * (x_nbytes + band_nbytes) <= WORKSPACE_NBYTES


def _word_nbytes() -> int:
    return 4 * target().lanes * (_STRIPE_VECTORS + 1)


def _stripe_nbytes(arithmetic: Arithmetic) -> int:
    return arithmetic.packed_nbytes // 4 * _word_nbytes()


@kernel
def gemv(arithmetic: Arithmetic, evenly_spaced: bool) -> Body:
    """A task is a band of one group's matrix, which begins `groups[group, offset_column]` after `base[0]`.

    Spans are evenly spaced unless each row ends with a partial one. Knowing that they are saves registers.
    """
    lanes = target().lanes
    span_nbytes, packed_nbytes = arithmetic.format.nbytes(arithmetic.span_size), arithmetic.packed_nbytes
    stripe_spans, stripe_nbytes = _STRIPE_VECTORS * lanes, _stripe_nbytes(arithmetic)
    prefetch_nbytes = lanes * span_nbytes + _L2_AHEAD_NBYTES
    spread = _spreader(arithmetic)
    multiply = _multiplier(arithmetic, evenly_spaced)

    def body(
        start: int, stop: int, workspace: int,
        base: IntTable, groups: IntTable, offset_column: int, num_rows: int, row_nbytes: int, scratch: Array,
        scales: ScaleGrid | None, bias: Array, out: Array, out_rows: Indices, out_column: int,
        accumulate: bool,
    ) -> None:  # fmt: skip
        num_spans = (row_nbytes + span_nbytes - 1) // span_nbytes
        num_bands = (num_rows + lanes - 1) // lanes
        rows_per_patch, spans_per_patch = divmod(lanes, num_spans)
        offsets = integer_pointer(workspace + _OFFSETS)
        _list_spans(offsets, num_spans + lanes, num_spans, span_nbytes, row_nbytes)
        band_nbytes = 4 * lanes * (num_spans + 2)  # a word for each span of a band, and some to spare
        x_nbytes = (num_spans + stripe_spans - 1) // stripe_spans * stripe_nbytes
        band_scales = workspace + _OFFSETS + band_nbytes
        tokens, token_nbytes = band_scales + band_nbytes, x_nbytes + band_nbytes  # activations, then sums
        for group in range(start // num_bands, (stop - 1) // num_bands + 1):
            low, high = tasks_in_group(group, start, stop, num_bands)
            expert, first = groups[group, EXPERT], groups[group, FIRST]
            count = groups[group, STOP] - first
            matrix = base[0] + groups[group, offset_column]
            end = matrix + num_rows * row_nbytes
            # Later rows belong to another thread, and fetching them twice would waste bandwidth.
            own_start, own_end = (
                matrix + low * lanes * row_nbytes,
                min(matrix + high * lanes * row_nbytes, end),
            )
            prefetch_lines(own_start, min(prefetch_nbytes, own_end - own_start) // LINE_NBYTES)
            for token in range(count):
                packed = address_of(scratch) + (first * num_spans + token) * packed_nbytes
                spread(packed, count * packed_nbytes, num_spans, tokens + token * token_nbytes)
            for top in range(low * lanes, high * lanes, lanes):
                height = min(lanes, num_rows - top)
                if scales is not None:
                    _list_scales(scales, expert, top, height, num_spans, band_scales)
                row, span = top, 0  # in the patch's first lane
                for done in range(0, height * num_spans, lanes):
                    origin, table = matrix + row * row_nbytes, workspace + _OFFSETS + 4 * span
                    if origin + offsets[span + lanes - 1] + span_nbytes > end:
                        origin, table = _padded_patch(origin, table, end, lanes, span_nbytes, workspace)
                    x = tokens + span // stripe_spans * stripe_nbytes + span % stripe_spans * 4
                    sums = tokens + x_nbytes + 4 * done
                    own_scales = band_scales + 4 * done
                    multiply(origin, table, own_scales, own_end, count, x, sums, token_nbytes, workspace)
                    row += rows_per_patch
                    span += spans_per_patch
                    if span >= num_spans:
                        row += 1
                        span -= num_spans
                biases = address_of(bias) + 4 * (expert * num_rows + top) if len(bias) else 0
                for token in range(count):
                    sums = tokens + token * token_nbytes + x_nbytes
                    _add_up(sums, num_spans, workspace + _TOTALS)
                    at = mapped_row(out_rows, first + token) * out.shape[1] + out_column + top
                    write_sums(workspace + _TOTALS, height, biases, address_of(out) + 4 * at, accumulate)

    return body


@native
def _list_spans(offsets: Any, count: int, num_spans: int, span_nbytes: int, row_nbytes: int) -> None:
    """Write the offsets of `count` consecutive spans from the start of a row. A row's last may be partial."""
    for span in range(num_spans):
        offsets[span] = span * span_nbytes
    for span in range(num_spans, count):
        offsets[span] = offsets[span - num_spans] + row_nbytes


@native
def _list_scales(scales: ScaleGrid, expert: int, top: int, height: int, num_spans: int, out: int) -> None:
    """Write the scale of each span of a band. A row has either one scale, or one for each span."""
    for row in range(height):
        source, own = scale_address(scales, expert, top + row, 0), out + 4 * row * num_spans
        if scales.values.shape[1] > 1:
            copy(own, source, 4 * num_spans)
            continue
        scale, spans = float_pointer(source)[0], float_pointer(own)
        for span in range(num_spans):
            spans[span] = scale


@native
def _padded_patch(
    origin: int, table: int, end: int, lanes: int, nbytes: int, workspace: int
) -> tuple[int, int]:
    """Copy the spans of a patch that reaches past the matrix's end. Return the copy's origin and table."""
    offsets = workspace + SPARE + lanes * nbytes
    clear(workspace + SPARE, lanes * nbytes)
    for lane in range(lanes):
        span = origin + integer_pointer(table)[lane]
        copy(workspace + SPARE + lane * nbytes, span, max(min(nbytes, end - span), 0))
        integer_pointer(offsets)[lane] = lane * nbytes
    return workspace + SPARE, offsets


def _spreader(arithmetic: Arithmetic) -> Any:
    """Return a function that transposes a token's packed spans into stripes. The first follows the last."""
    lanes = target().lanes

    @emitted()
    def spread(e: Emitter, packed: Value, stride: Value, num_spans: Value, out: Value) -> None:
        span = Variable(num_spans.like(0))
        last = (num_spans + (lanes - 2)) // lanes  # the last vector that a patch reads
        with e.loop(last + 1) as vector:
            sources = []
            for _ in range(lanes):
                sources.append(packed + span.value * stride)
                span.value = (span.value + 1).where((span.value + 1).compare("<", num_spans), 0)
            # A vector that two stripes share is stored in both.
            stripes = (
                (vector - 1) // _STRIPE_VECTORS,
                vector.at_most((num_spans - 1) // lanes) // _STRIPE_VECTORS,
            )
            places = [
                out + stripe * _stripe_nbytes(arithmetic) + (vector - stripe * _STRIPE_VECTORS) * (4 * lanes)
                for stripe in stripes
            ]
            with e.loop(arithmetic.packed_nbytes // 16) as step:
                words = Words([source + step * 16 for source in sources], 16)
                for index, place in itertools.product(range(4), places):
                    (place + (step * 4 + index) * _word_nbytes()).store(words.at(4 * index))

    return spread


class _RegisterTile:
    """Decodes each word when it is first needed. Prefetches are spread among those, so that none waits."""

    def __init__(
        self,
        arithmetic: Arithmetic,
        patch: Patch,
        ahead: Sequence[Value],
        xs: Sequence[Value],
        sums: Sequence[Value],
    ) -> None:
        """`ahead` has an address for each level of cache, and `xs` and `sums` one for each token."""
        self.cells = [(token, 0) for token in range(len(xs))]
        self._arithmetic = arithmetic
        self._patch = patch
        self._ahead = ahead
        self._xs = xs
        self._sums = sums
        self._words: dict[Index, Value] = {}

    def steps(self, count: int) -> Iterator[Index]:
        return iter(range(count))

    def weights(self, word: Index, vector: int) -> Value:
        assert isinstance(word, int)
        if word not in self._words:
            self._prefetch(len(self._words))
            decoded = self._arithmetic.word(self._patch, word)
            # Otherwise LLVM gathers the prefetches into one burst, which loses a tenth of the bandwidth.
            # With four lanes, a patch has too few lines for that to matter.
            self._words[word] = decoded if target().lanes == 4 else decoded.materialized()
        return self._words[word]

    def activations(self, word: Index, token: int) -> Value:
        return (self._xs[token] + word * _word_nbytes()).load(I32, target().lanes)

    def nth_activations(self, first: Index, nth: int, token: int) -> Value:
        return self.activations(first + nth, token)

    def add(self, cell: Cell, sums: Value) -> None:
        self._sums[cell[0]].store(sums)

    def _prefetch(self, step: int) -> None:
        arithmetic = self._arithmetic
        num_lines = ceil_div(target().lanes * arithmetic.format.nbytes(arithmetic.span_size), LINE_NBYTES)
        for line in range(*(n * num_lines // arithmetic.num_words for n in (step, step + 1))):
            for level, ahead in enumerate(self._ahead, 1):
                (ahead + line * LINE_NBYTES).prefetch(level)


def _multiplier(arithmetic: Arithmetic, evenly_spaced: bool) -> Any:
    """Return a function that multiplies a patch by `count` tokens, whose data lie `stride` bytes apart."""
    span_nbytes = arithmetic.format.nbytes(arithmetic.span_size)
    patch_nbytes = target().lanes * span_nbytes

    @emitted()
    def multiply(
        e: Emitter, origin: Value, table: Value, scales: Value, end: Value,
        count: Value, x: Value, sums: Value, stride: Value, workspace: Value,
    ) -> None:  # fmt: skip
        def multiply_tokens(tokens: Sequence[Value]) -> None:
            first = (origin + table.load(I32).to(I64)).opaque()

            def span_at(lane: Index) -> Value:
                if evenly_spaced:
                    return first + lane * span_nbytes
                return origin + (table + lane * 4).load(I32).to(I64)

            patch = open_patch(arithmetic.format, span_at, workspace, scales, far_apart=False)
            xs, outs = ([(at + stride * token).opaque() for token in tokens] for at in (x, sums))
            ahead = [
                (first + patch_nbytes + distance).at_most(end - patch_nbytes).opaque()
                for distance in (_L1_AHEAD_NBYTES, _L2_AHEAD_NBYTES)
            ]
            arithmetic.multiply_tile(e, _RegisterTile(arithmetic, patch, ahead, xs, outs))

        with e.loop(count >> 1) as pair:
            multiply_tokens([pair * 2, pair * 2 + 1])
        with e.when((count & 1).compare("!=", 0)):
            multiply_tokens([count - 1])

    return multiply


@emitted()
def _add_up(e: Emitter, sums: Value, num_spans: Value, totals: Value) -> None:
    """Add up each row of a band's sums, which are [rows, spans]."""
    lanes = target().lanes
    total = Variable(e.zeros(F32, lanes))
    with e.loop((num_spans + 3) // 4) as step:
        words = Words([sums + num_spans * (4 * row) + step * 16 for row in range(lanes)], 16)
        for index in range(4):
            is_in_row = (step * 4 + index).compare("<", num_spans)
            total.value += words.at(4 * index).view(F32).where(is_in_row, 0.0)
    totals.store(total.value)
