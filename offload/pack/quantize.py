"""Encoding floats in the block formats."""

import functools
import hashlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from offload.backends.cpu.jit import explained
from offload.backends.cpu.memory import address_of
from offload.backends.cpu.pool import Body, ThreadPool, kernel
from offload.backends.cpu.target import target
from offload.backends.cpu.vectors import F32, I16, I32, Element, Emitter, Value, Variable, emitted, transpose
from offload.quant.blocks import LAYOUTS, Bits
from offload.quant.formats import F16, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format
from offload.sizes import ceil_div

# One block from each of several rows, a row to a lane, so that the search needs no sums across lanes.


@dataclass(frozen=True)
class Vectors:
    """An array of them in memory, with lanes of 32 bits."""

    address: Value
    element: Element

    def __getitem__(self, index: Value | int) -> Value:
        return self.at(index).load(self.element, target().lanes)

    def __setitem__(self, index: Value | int, value: Value) -> None:
        self.at(index).store(value)

    def at(self, index: Value | int) -> Value:
        return self.address + index * (4 * target().lanes)


class BlockTile:
    """`load` fills the weights, a search fills the fields from them, and `store` packs those into blocks."""

    def __init__(self, e: Emitter, format: Format, workspace: Value) -> None:
        self._e, self.format = e, format
        size = format.block_size
        self.num_groups = size // LAYOUTS[format].group_size
        # The fields come first, in the order that `pieces_of` counts them.
        self._fields = Vectors(workspace, I32)
        starts = itertools.accumulate((size, self.num_groups, self.num_groups, 2, size), initial=0)
        kinds = I32, I32, I32, I32, F32, I32
        self.quants, self.scales, self.minimums, self.factors, self.weights, self._words = (
            Vectors(self._fields.at(start), kind) for start, kind in zip(starts, kinds, strict=True)
        )

    def load(self, floats: Value, row_nbytes: Value, num_rows: Value) -> None:
        """Lanes without a row repeat the last."""
        lanes = target().lanes
        rows = [floats + (num_rows - 1).at_most(lane) * row_nbytes for lane in range(lanes)]
        with self._e.loop(self.format.block_size // lanes) as square:
            first = square * lanes
            for index, column in enumerate(transpose([(row + first * 4).load(F32, lanes) for row in rows])):
                self.weights[first + index] = column

    def store(self, out: Value, row_nbytes: Value, num_rows: Value, pieces: Value) -> None:
        """`pieces` is the address of the format's table of them."""
        e, lanes, num_words = self._e, target().lanes, self.format.block_nbytes // 2
        table = pieces_of(self.format)
        with e.loop(num_words) as word:
            self._words[word] = e.zeros(I32, lanes)
        with e.loop(len(table)) as index:
            piece = pieces + index * table.strides[0]
            field, word, low, mask, shift = ((piece + 4 * n).load(I32) for n in range(table.shape[1]))
            bits = self._fields[field.to(index.element)] >> low.splat(lanes) & mask.splat(lanes)
            self._words[word.to(index.element)] |= bits << shift.splat(lanes)
        with e.loop(num_rows) as row, e.loop(num_words) as word:
            (out + row * row_nbytes + word * 2).store((self._words.at(word) + row * 4).load(I32).to(I16))


@functools.cache
def pieces_of(format: Format) -> NDArray[np.int32]:
    """A row says that `field >> low & mask` goes into a block's 16-bit `word`, from bit `shift` up."""
    layout = LAYOUTS[format]
    groups = range(format.block_size // layout.group_size)
    fields = [
        *map(layout.quant, range(format.block_size)),
        *(field(group) if field else () for field in (layout.scale, layout.minimum) for group in groups),
        (Bits(layout.factor_offset, 0, 16),),
        (Bits(layout.min_factor_offset, 0, 16),) if layout.minimum else (),
    ]
    rows = [
        (field, bits.offset // 2, bits.to, (1 << bits.width) - 1, bits.offset % 2 * 8 + bits.shift)
        for field, pieces in enumerate(fields)
        for bits in pieces
    ]
    return np.array(rows, np.int32)


# Choosing each group's scale and minimum.
#
# A block's factors are fixed first, by its widest group. Every group then tries the scales and minimums that
# can be stored near those that just span its weights, and keeps the pair with the least squared error.
# Nothing is rounded afterwards, so the error that was compared is the error that the model gets.


_LARGEST_HALF, _LEAST_HALF = 65504.0, 2.0**-24
_UNROLLED = 4


class ScaleCandidates(NamedTuple):
    """What a group tries, in steps from the scale that spans it and from the minimum that centres it.

    Where a format has scales, a step is its factor. Otherwise each scale that is tried becomes the factor.
    """

    widest: int  # the steps that span a block's widest group
    most: int  # in any scale or minimum
    scales: range
    minimums: range = range(1)


TRIALS = {
    Q8_0: ScaleCandidates(512, 519, range(8)),
    Q4_0: ScaleCandidates(64, 73, range(-10, 10)),
    Q5_0: ScaleCandidates(96, 112, range(-7, 17)),
    Q4_K: ScaleCandidates(61, 63, range(-4, 3), range(-2, 3)),
    Q5_K: ScaleCandidates(61, 63, range(-3, 4), range(-2, 3)),
    Q6_K: ScaleCandidates(116, 127, range(-3, 21)),
}


def largest_weight(format: Format) -> float:
    """That can be stored whatever its sign and its neighbours."""
    layout = LAYOUTS[format]
    return _LARGEST_HALF * (layout.zero or 1) * (TRIALS[format].widest if layout.scale else 1)


class _Levels:
    """The weights that a group can store: `top` steps of `spacing` from `first`."""

    def __init__(self, first: Value, spacing: Value, top: int) -> None:
        self._first, self._spacing, self._top = first, spacing, top
        self._slope = _inverse(spacing)
        self._intercept = first.like(0.5) - first * self._slope

    def quant(self, weight: Value) -> Value:
        return _whole(weight.fma(self._slope, self._intercept), self._top)

    def miss(self, weight: Value) -> Value:
        return self.quant(weight).to(F32).fma(self._spacing, self._first - weight)


class ScaleSearch:
    """Emits the code that fills a tile's fields. `costs` is the address of a float for each column."""

    def __init__(self, e: Emitter, tile: BlockTile, costs: Value) -> None:
        self._e, self._tile, self._costs = e, tile, costs
        self._layout, self._trials = LAYOUTS[tile.format], TRIALS[tile.format]
        self._top = (1 << self._layout.quant_width) - 1
        self._zeros = e.zeros(F32, target().lanes)

    def run(self) -> None:
        step, min_step = self._steps()
        with self._e.loop(self._tile.num_groups) as group:
            scale, minimum = self._best(group, step, min_step)
            if not self._layout.scale:
                self._store_factor(0, scale * step)
            self._store_group(group, scale, minimum, self._levels(scale * step, minimum * min_step))

    def _steps(self) -> list[Value]:
        """Of the scales, and of the minimums."""
        widest, deepest = Variable(self._zeros), Variable(self._zeros)
        with self._e.loop(self._tile.num_groups) as group:
            low, high = self._ends(group)
            widest.value = widest.value.at_least(abs(self._spanning_scale(low, high)))
            deepest.value = deepest.value.at_least(abs(low))
        steps = [each.value / self._trials.widest for each in (widest, deepest)]
        if not self._layout.scale:
            return steps
        # The addition rounds a tiny factor up, since its scales could not grow to make up for rounding down.
        return [self._store_factor(index, step + _LEAST_HALF / 2) for index, step in enumerate(steps)]

    def _best(self, group: Value, step: Value, min_step: Value) -> tuple[Value, Value]:
        """The group's scale and minimum, in steps."""
        e, trials = self._e, self._trials
        low, high = self._ends(group)
        spanning = self._spanning_scale(low, high)
        sign = spanning.like(-1.0).where(spanning.compare("<", 0.0), 1.0)
        start, per_min_step = abs(spanning) * _inverse(step), _inverse(min_step)
        least, best_scale, best_minimum = (Variable(self._zeros.like(each)) for each in (3e38, 0.0, 0.0))
        with e.loop(len(trials.scales)) as index:
            scale = sign * self._near(start, index + trials.scales.start)
            centring = (scale * step * self._top - low - high) * 0.5 * per_min_step
            with e.loop(len(trials.minimums)) as index:
                minimum = self._near(centring, index + trials.minimums.start)
                error = self._error(group, self._levels(scale * step, minimum * min_step))
                is_better = error.compare("<", least.value)
                for best, tried in (least, error), (best_scale, scale), (best_minimum, minimum):
                    best.value = tried.where(is_better, best.value)
        return best_scale.value, best_minimum.value

    def _ends(self, group: Value) -> tuple[Value, Value]:
        """Of the group's weights and zero, which every format's range includes."""
        low, high, size = Variable(self._zeros), Variable(self._zeros), self._layout.group_size
        with self._e.loop(size) as index:
            weight = self._tile.weights[group * size + index]
            low.value, high.value = low.value.at_most(weight), high.value.at_least(weight)
        return low.value, high.value

    def _spanning_scale(self, low: Value, high: Value) -> Value:
        if self._layout.minimum:
            return (high - low) / self._top
        # Quants reach one further below zero than above, so the sign turns that side to the largest weight.
        return high.where(high.compare(">", abs(low)), low) / -self._layout.zero

    def _near(self, steps: Value, distance: Value) -> Value:
        """A number of steps that can be stored."""
        return _whole(steps + 0.5 + distance.to(F32).splat(len(steps)), self._trials.most).to(F32)

    def _levels(self, spacing: Value, depth: Value) -> _Levels:
        layout = self._layout
        if not layout.scale:
            spacing = _storable(spacing)
        return _Levels(self._zeros - (depth if layout.minimum else spacing * layout.zero), spacing, self._top)

    def _error(self, group: Value, levels: _Levels) -> Value:
        total, size = Variable(self._zeros), self._layout.group_size
        with self._e.loop(size // _UNROLLED) as index:
            for column in (group * size + index * _UNROLLED + n for n in range(_UNROLLED)):
                miss = levels.miss(self._tile.weights[column])
                cost = (self._costs + column * 4).load(F32).splat(len(miss))
                total.value = (miss * cost).fma(miss, total.value)
        return total.value

    def _store_group(self, group: Value, scale: Value, minimum: Value, levels: _Levels) -> None:
        tile, layout = self._tile, self._layout
        tile.scales[group], tile.minimums[group] = _truncated(scale), _truncated(minimum)
        with self._e.loop(layout.group_size) as index:
            column = group * layout.group_size + index
            tile.quants[column] = levels.quant(tile.weights[column]) ^ layout.zero * layout.signed_quants

    def _store_factor(self, index: int, factor: Value) -> Value:
        self._tile.factors[index] = target().narrow(factor, F16).to(I32)
        return _storable(factor)


def _storable(factor: Value) -> Value:
    return target().from_half(target().narrow(factor, F16))


def _inverse(value: Value) -> Value:
    """Zero for what is far too small to store."""
    return (value.like(1.0) / value).where(abs(value).compare(">", 1e-20), 0.0)


def _truncated(value: Value) -> Value:
    return value.wrap(value.builder.fptosi(value.raw, ir.VectorType(I32, len(value))))


def _whole(value: Value, most: int) -> Value:
    """Rounded down, to an integer from 0 to `most`."""
    return _truncated(value.at_least(0.0).at_most(most))


Floats = NDArray[np.float32]

_LEAST_COST = 0.1  # of a column, beside a mean of 1: a small gain may be there to tame a large input


class Quantizer:
    """One thread at a time may call `encode`."""

    def __init__(self, num_threads: int) -> None:
        self._pool = ThreadPool(num_threads)

    def encode(
        self, floats: Floats, format: Format, out: NDArray[np.uint8], importance: Floats | None = None
    ) -> None:
        """From [rows, width] to [rows, format.nbytes(width)]. A row's bytes depend on no other row.

        `importance` is what each column's input was multiplied by, such as the weights of a norm.
        Raises `ValueError` for weights that the format cannot hold.
        """
        num_rows, width = floats.shape
        if format not in TRIALS or width % format.block_size:
            raise ValueError(f"rows of {width} weights cannot be quantized to {format}")
        _check_array(floats, np.float32, (num_rows, width))
        _check_array(out, np.uint8, (num_rows, format.nbytes(width)))
        _check_range(floats, format)
        arrays = floats.ctypes.data, out.ctypes.data, _costs(importance, width), pieces_of(format)
        with explained():
            encoder = _encoder(format, _source_digest())
            self._pool.run(encoder, ceil_div(num_rows, target().lanes), 1, *arrays, num_rows, width)

    def close(self) -> None:
        self._pool.close()


def _check_array(array: np.ndarray, dtype: type[np.generic], shape: tuple[int, ...]) -> None:
    if array.dtype != dtype or array.shape != shape or not array.flags.c_contiguous:
        raise TypeError(f"Expected contiguous {dtype.__name__} {shape}, not {array.dtype} {array.shape}.")


def _check_range(floats: Floats, format: Format) -> None:
    size = np.maximum(floats.max(initial=0), -floats.min(initial=0))
    if not np.isfinite(size):
        raise ValueError("some weights are NaN or infinite")
    if size > largest_weight(format):
        raise ValueError(f"a weight of size {size:.3g} is too large for {format}")


def _costs(importance: Floats | None, width: int) -> Floats:
    """Of a squared error in each column.

    An input's power goes with the square of its gain. The cube does better, because the channels with the
    largest gains tend to be large before the norm too.
    """
    if importance is None:
        return np.ones(width, np.float32)
    cubes = np.abs(importance.reshape(width), dtype=np.float64) ** 3
    if not np.isfinite(cubes).all():
        raise ValueError("some weights of the norm before it are NaN or infinite")
    return np.asarray(cubes / (cubes.mean() or 1) + _LEAST_COST, np.float32)


@functools.cache
def _source_digest() -> str:
    """Part of a kernel's name, since the key of their cache covers only the back ends."""
    sources = Path(__file__).read_bytes()
    return hashlib.sha256(sources).hexdigest()[:8]


@kernel
def _encoder(format: Format, _digest: str) -> Body:
    """A task is as many rows as a vector has lanes."""
    lanes = target().lanes

    @emitted()
    def encode_blocks(
        e: Emitter,
        workspace: Value,
        floats: Value,
        out: Value,
        costs: Value,
        pieces: Value,
        num_rows: Value,
        width: Value,
    ) -> None:
        tile, num_blocks = BlockTile(e, format, workspace), width // format.block_size
        with e.loop(num_blocks) as block:
            offset = block * (4 * format.block_size)
            tile.load(floats + offset, width * 4, num_rows)
            ScaleSearch(e, tile, costs + offset).run()
            tile.store(out + block * format.block_nbytes, num_blocks * format.block_nbytes, num_rows, pieces)

    block_size, block_nbytes = format.block_size, format.block_nbytes

    def body(
        start: int,
        stop: int,
        workspace: int,
        floats: int,
        out: int,
        costs: Floats,
        pieces: NDArray[np.int32],
        num_rows: int,
        width: int,
    ) -> None:
        for row in range(start * lanes, stop * lanes, lanes):
            rows = floats + row * width * 4, out + row * (width // block_size) * block_nbytes
            count = min(num_rows - row, lanes)
            encode_blocks(workspace, *rows, address_of(costs), address_of(pieces), count, width)

    return body
