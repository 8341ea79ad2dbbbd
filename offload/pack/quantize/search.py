"""Choosing each group's scale and minimum.

The block's factors are fixed first, by its widest group. Every group then tries the scales and minimums that
can be stored near those that just span its weights, and keeps the pair with the least squared error. Nothing
is rounded afterwards, so the error that was compared is the error that the model gets.
"""

from typing import NamedTuple

from llvmlite import ir

from offload.kernels.blocks import LAYOUTS
from offload.kernels.cpu.target import target
from offload.kernels.cpu.vectors import F32, I32, Emitter, Value, Variable
from offload.pack.quantize.tile import Tile
from offload.spec.tensors import F16, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format

_LARGEST_HALF, _LEAST_HALF = 65504.0, 2.0**-24
TUNE = {"alpha": 0.0}


class Grid(NamedTuple):
    """What a group tries, in steps from the scale that spans it and from the minimum that centres it."""

    widest: int  # the steps in the scale of a block's widest group
    scales: range
    minimums: range = range(1)


GRIDS = {
    Q8_0: Grid(512, range(8)),
    Q4_0: Grid(64, range(-10, 10)),
    Q5_0: Grid(96, range(-7, 13)),
    Q4_K: Grid(63, range(-5, 2), range(-2, 3)),
    Q5_K: Grid(63, range(-3, 3), range(-2, 3)),
    Q6_K: Grid(120, range(-3, 13)),
}


def largest_weight(format: Format) -> float:
    """That can be stored whatever its sign and its neighbours."""
    layout = LAYOUTS[format]
    return _LARGEST_HALF * (layout.zero or 1) * (GRIDS[format].widest if layout.scale else 1)


class Search:
    """Emits the code that fills a tile's fields. `costs` is the address of a float for each column."""

    def __init__(self, e: Emitter, tile: Tile, costs: Value) -> None:
        self._e, self._tile, self._costs = e, tile, costs
        self._layout, self._grid = LAYOUTS[tile.format], GRIDS[tile.format]
        self._top = 2**self._layout.quant_width - 1  # of the quants
        self._zeros = e.zeros(F32, target().lanes)

    def run(self) -> None:
        widest, deepest = Variable(self._zeros), Variable(self._zeros)
        with self._e.loop(self._tile.num_groups) as group:
            low, high = self._ends(group)
            widest.value = widest.value.at_least(abs(self._spanning_scale(low, high)))
            deepest.value = deepest.value.at_least(abs(low))
            self._price(group)
        steps = widest.value / self._grid.widest, deepest.value / self._grid.widest
        if self._layout.scale:
            # The addition rounds a tiny factor up, since its scales could not grow to make up for it.
            steps = (
                self._store_factor(0, steps[0] + _LEAST_HALF / 2),
                self._store_factor(1, steps[1] + _LEAST_HALF / 2),
            )
        with self._e.loop(self._tile.num_groups) as group:
            self._store_group(group, *self._best(group, *steps), *steps)

    def _price(self, group: Value) -> None:
        size, tile = self._layout.group_size, self._tile
        total = Variable(self._zeros)
        with self._e.loop(size) as index:
            x = tile.weights[group * size + index]
            total.value = x.fma(x, total.value)
        unit = _inverse((total.value / size).sqrt())
        with self._e.loop(size) as index:
            column = group * size + index
            x = abs(tile.weights[column]) * unit
            tile.costs[column] = (self._costs + column * 4).load(F32).splat(len(x)) * x.fma(
                TUNE["alpha"], 1.0
            )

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

    def _best(self, group: Value, step: Value, min_step: Value) -> tuple[Value, Value]:
        """The group's scale and minimum, in steps."""
        e, layout, grid = self._e, self._layout, self._grid
        low, high = self._ends(group)
        spanning = self._spanning_scale(low, high)
        sign = spanning.like(-1.0).where(spanning.compare("<", 0.0), 1.0)
        start, per_min_step = _nearest(abs(spanning) * _inverse(step), 1024), _inverse(min_step)
        least, best_scale, best_minimum = (Variable(self._zeros.like(each)) for each in (3e38, 0.0, 0.0))
        with e.loop(len(grid.scales)) as index:
            scale = (start + self._nth(grid.scales, index)).at_least(0.0)
            scale = sign * (scale.at_most(self._largest_scale) if layout.scale else scale)
            size = scale * step if layout.scale else _storable(scale * step)
            centred = _nearest((size * self._top - low - high) * 0.5 * per_min_step, self._largest_scale)
            with e.loop(len(grid.minimums)) as index:
                minimum = (
                    (centred + self._nth(grid.minimums, index)).at_least(0.0).at_most(self._largest_scale)
                )
                error = self._error(group, size, minimum * min_step)
                is_better = error.compare("<", least.value)
                for best, tried in (least, error), (best_scale, scale), (best_minimum, minimum):
                    best.value = tried.where(is_better, best.value)
        return best_scale.value, best_minimum.value

    def _error(self, group: Value, size: Value, depth: Value) -> Value:
        total, line, count = Variable(self._zeros), self._line(size, depth), self._layout.group_size
        with self._e.loop(count // 4) as index:
            for column in (group * count + index * 4 + n for n in range(4)):
                weight = self._tile.weights[column]
                miss = self._quant(weight, *line).to(F32).fma(size, line[2] - weight)
                total.value = (miss * self._tile.costs[column]).fma(miss, total.value)
        return total.value

    def _store_group(self, group: Value, scale: Value, minimum: Value, step: Value, min_step: Value) -> None:
        tile, layout = self._tile, self._layout
        size = scale * step if layout.scale else self._store_factor(0, scale * step)
        tile.scales[group], tile.minimums[group] = _truncated(scale), _truncated(minimum)
        line = self._line(size, minimum * min_step)
        with self._e.loop(layout.group_size) as index:
            column = group * layout.group_size + index
            tile.quants[column] = (
                self._quant(tile.weights[column], *line) ^ layout.zero * layout.signed_quants
            )

    def _line(self, size: Value, depth: Value) -> tuple[Value, Value, Value]:
        """The slope and intercept from a weight to its quant, and the weight that quant 0 stands for."""
        base = self._zeros - (depth if self._layout.minimum else size * self._layout.zero)
        slope = _inverse(size)
        return slope, base.like(0.5) - base * slope, base

    def _quant(self, weight: Value, slope: Value, intercept: Value, _: Value) -> Value:
        return _truncated(weight.fma(slope, intercept).at_least(0.0).at_most(self._top))

    def _store_factor(self, index: int, factor: Value) -> Value:
        self._tile.factors[index] = target().narrow(factor, F16).to(I32)
        return _storable(factor)

    def _nth(self, steps: range, index: Value) -> Value:
        return (index + steps.start).to(F32).splat(len(self._zeros))

    @property
    def _largest_scale(self) -> int:
        return 127 if self._layout.signed_scales else 63


def _storable(factor: Value) -> Value:
    return target().from_half(target().narrow(factor, F16))


def _inverse(value: Value) -> Value:
    """Zero for what is too small to store."""
    return (value.like(1.0) / value).where(abs(value).compare(">", 1e-20), 0.0)


def _truncated(value: Value) -> Value:
    return value.wrap(value.builder.fptosi(value.raw, ir.VectorType(I32, len(value))))


def _nearest(value: Value, most: int) -> Value:
    """The whole number from 0 to `most`."""
    return _truncated((value + 0.5).at_least(0.0).at_most(most)).to(F32)
