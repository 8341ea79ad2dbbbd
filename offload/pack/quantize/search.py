"""Choosing each group's scale and minimum.

A block's factors are fixed first, by its widest group. Every group then tries the scales and minimums that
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
_UNROLLED = 4


class Trials(NamedTuple):
    """What a group tries, in steps from the scale that spans it and from the minimum that centres it.

    Where a format has scales, a step is its factor. Otherwise each scale that is tried becomes the factor.
    """

    widest: int  # the steps that span a block's widest group
    most: int  # in any scale or minimum
    scales: range
    minimums: range = range(1)


TRIALS = {
    Q8_0: Trials(512, 519, range(8)),
    Q4_0: Trials(64, 73, range(-10, 10)),
    Q5_0: Trials(96, 112, range(-7, 17)),
    Q4_K: Trials(61, 63, range(-4, 3), range(-2, 3)),
    Q5_K: Trials(61, 63, range(-3, 4), range(-2, 3)),
    Q6_K: Trials(116, 127, range(-3, 21)),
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


class Search:
    """Emits the code that fills a tile's fields. `costs` is the address of a float for each column."""

    def __init__(self, e: Emitter, tile: Tile, costs: Value) -> None:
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
