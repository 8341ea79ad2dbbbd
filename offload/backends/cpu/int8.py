"""Integer arithmetic for quantized weights, with the activations quantized to int8."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from offload.backends.cpu.arithmetic import Arithmetic, Cell, WordAt
from offload.backends.cpu.dequantize import QUANTIZED_SPAN, QuantizedSpan, SpansByLane
from offload.backends.cpu.memory import LINE_NBYTES
from offload.backends.cpu.target import madd_bytes, madd_int16, target
from offload.backends.cpu.vectors import F32, I8, I16, I32, ROUNDER, Emitter, Value, Variable, concat
from offload.quant.blocks import LAYOUTS, BlockLayout
from offload.sizes import round_up


class Int8(Arithmetic):
    """Multiplies quantized weights by activations that are rounded to int8, with a scale for every 32."""

    # A packed span is 256 values, their 8 scales, and an offset for each of the weights' groups, made from
    # the group's sum: a float for a minimum to multiply, or else the integer that cancels the quants' zero.
    _SCALES, _OFFSETS = 256, 288
    _COEFFICIENTS = 64  # A row of a tile is 64 words of quants, then the groups' scales, then any minimums.

    @property
    def tile_shape(self) -> tuple[int, int]:
        if target().name == "portable" or (target().name == "avx2" and self._layout.quant_width == 8):
            return 2, 2  # A larger shape spills registers.
        return 4, 3 if target().name == "avx512-vnni" else 2  # A cell takes two registers.

    @property
    def packed_nbytes(self) -> int:
        return round_up(self._OFFSETS + 4 * self._num_groups, LINE_NBYTES)

    @property
    def num_words(self) -> int:
        return self._COEFFICIENTS + round_up(self._num_coefficients, 16)

    @property
    def _layout(self) -> BlockLayout:
        return LAYOUTS[self.format]

    @property
    def _num_groups(self) -> int:
        return QUANTIZED_SPAN // self._layout.group_size

    @property
    def _num_coefficients(self) -> int:
        return self._num_groups * (2 if self._layout.min_factor else 1)

    def pack(self, e: Emitter, floats: Value, packed: Value) -> None:
        layout = self._layout
        with e.loop(QUANTIZED_SPAN // 32) as group:
            x = (floats + group * 128).load(F32, 32)
            # Compared as integers a NaN is the largest, so it reaches the scale and then the logits.
            largest = (x.view(I32) & 0x7FFFFFFF).reduce(Value.at_least).view(F32).at_least(1e-30)
            scale = largest * (1 / 127)
            rounder = x.like(ROUNDER)
            quants = x.fma((scale.like(1.0) / scale).splat(32), rounder).view(I32) - rounder.view(I32)
            (packed + group * 32).store(quants.to(I8))
            (packed + group * 4 + self._SCALES).store(scale)
            parts = quants.split(layout.group_size)
            for index, part in enumerate(parts):
                (packed + (group * len(parts) + index) * 4 + self._OFFSETS).store(self._offset(part, scale))

    def _offset(self, quants: Value, scale: Value) -> Value:
        total = quants.reduce()
        return (total * -1).to(F32) * scale if self._layout.min_factor else total * -self._layout.zero

    def _splat(self, packed: Value, token: int, offset: Value) -> Value:
        return (packed + offset + token * self.packed_nbytes).load(I32).splat(target().lanes)

    def _operands(self, word_at: WordAt, packed: Value, word: Value) -> Iterator[tuple[Cell, Value, Value]]:
        """Yield each cell's weights and activations for one word of a tile, loading each only once."""
        num_tokens, num_vectors = self.tile_shape
        vectors = [word_at(word, vector) for vector in range(num_vectors)]
        for token in range(num_tokens):
            activations = self._splat(packed, token, word * 4)
            yield from (((token, vector), weights, activations) for vector, weights in enumerate(vectors))

    def words(self, span: Value) -> list[Value]:
        decoded = QuantizedSpan(span, self.format)
        coefficients = decoded.coefficients()
        tail = coefficients.shuffle(
            word % len(coefficients) for word in range(self.num_words - self._COEFFICIENTS)
        )
        return [*decoded.quants(), *tail.split(target().lanes)]

    def words_by_lane(self, spans: Sequence[Value]) -> Iterator[tuple[int, Value]]:
        """Yield the index and value of each word that a tile reads, with one of `spans` in each lane."""
        decoded = SpansByLane(spans, self.format)
        yield from decoded.quants()
        yield from self._coefficients_by_lane(decoded)

    def _coefficients_by_lane(self, decoded: SpansByLane) -> Iterator[tuple[int, Value]]:
        for word, (factors, multiples) in enumerate(decoded.factored(), self._COEFFICIENTS):
            yield word, factors if multiples is None else multiples.to(F32) * factors

    def multiply_row(self, e: Emitter, span: Value, packed: Value, sums: list[Variable]) -> None:
        layout = self._layout
        lanes = target().lanes
        decoded = QuantizedSpan(span, self.format)
        x_groups = [first // 32 for first in range(0, QUANTIZED_SPAN, layout.group_size)]
        if layout.min_factor:  # The offsets follow the scales, so one multiplication also serves minimums.
            floats = (packed + self._SCALES).load(F32, 2 * len(x_groups))
            scales = decoded.coefficients() * floats.shuffle([*x_groups, *range(8, 8 + len(x_groups))])
            offsets = scales.split(len(x_groups))[1]
        else:
            scales = decoded.coefficients() * (packed + self._SCALES).load(F32, 8).shuffle(x_groups)
            offsets = scales * (packed + self._OFFSETS).load(I32, len(scales)).to(F32)
        for index, (quants, total) in enumerate(zip(decoded.quants(), itertools.cycle(sums))):
            dot = target().dot(e.zeros(I32, lanes), layout.quant_width)
            dot.add(quants, (packed + 4 * lanes * index).load(I32, lanes))
            groups = (4 * (lanes * index + lane) // layout.group_size for lane in range(lanes))
            total.value = dot.total().to(F32).fma(scales.shuffle(groups), total.value)
        if len(offsets) < lanes:
            offsets = concat([offsets, offsets.like(0.0)])
        sums[-1].value += functools.reduce(Value.__add__, offsets.split(lanes))

    def multiply_tile(self, e: Emitter, word_at: WordAt, packed: Value, sums: dict[Cell, Variable]) -> None:
        layout = self._layout
        zeros = e.zeros(I32, target().lanes)
        steps = layout.group_size // 4
        with e.loop(self._num_groups) as group:
            offsets = {token: self._splat(packed, token, group * 4 + self._OFFSETS) for token, _ in sums}
            starts = dict.fromkeys(offsets, zeros) if layout.min_factor else offsets
            dots = {cell: target().dot(starts[cell[0]], layout.quant_width) for cell in sums}
            for word in (group * steps + step for step in range(steps)):
                for cell, weights, activations in self._operands(word_at, packed, word):
                    dots[cell].add(weights, activations)
            scale_offset = group * layout.group_size // 32 * 4  # among the activations' scales
            for (token, vector), total in sums.items():
                scales = word_at(group + self._COEFFICIENTS, vector).view(F32)
                products = dots[token, vector].total().to(F32) * scales
                x_scale = self._splat(packed, token, scale_offset + self._SCALES).view(F32)
                total.value = products.fma(x_scale, total.value)
                if layout.min_factor:
                    minimums = word_at(group + self._COEFFICIENTS + self._num_groups, vector).view(F32)
                    total.value = minimums.fma(offsets[token].view(F32), total.value)


class ScaledInt8(Int8):
    """Multiplies tiles without VNNI, for formats whose group scales are whole multiples of one factor.

    The instruction that widens sums from 16 bits applies the multiples for free. The factor and the minimums
    are then applied once for the span.
    """

    keeps_sums_in_registers = False

    @property
    def num_words(self) -> int:
        # The last word holds the factor.
        return self._COEFFICIENTS + round_up(self._num_coefficients + 1, target().lanes)

    @property
    def is_supported(self) -> bool:
        # The offset that cancels a zero covers a whole group, so a group's sum must then fit in 16 bits.
        fits = not self._layout.zero or self._steps == self._layout.group_size // 4
        return target().lacks_vnni and self._layout.scale is not None and fits

    @property
    def _steps(self) -> int:
        """How many words can be summed before 16 bits could overflow."""
        largest = self._layout.zero or 2**self._layout.quant_width - 1
        return min(32767 // (2 * 127 * largest), self._layout.group_size // 4)

    def _offset(self, quants: Value, scale: Value) -> Value:
        """Give each half of a word its own offset. Partial sums may then wrap, since the final ones fit."""
        if self._layout.min_factor:
            return super()._offset(quants, scale)
        halves = (
            quants.shuffle(n for n in range(len(quants)) if n // 2 % 2 == half).reduce() for half in (0, 1)
        )
        low, high = (half * -self._layout.zero for half in halves)
        return low & 0xFFFF | high << 16

    def words(self, span: Value) -> list[Value]:
        decoded = QuantizedSpan(span, self.format)
        factors, multiples = decoded.factored()
        assert multiples is not None
        count = self._num_coefficients
        tail = multiples & 0xFFFF | multiples << 16
        if self._layout.min_factor:
            minimums = (multiples.to(F32) * factors).view(I32)
            tail = tail.shuffle([*range(count // 2), *range(count + count // 2, 2 * count)], minimums)
        picked = (min(word, count) for word in range(self.num_words - self._COEFFICIENTS))
        return [*decoded.quants(), *tail.shuffle(picked, factors.view(I32)).split(target().lanes)]

    def _coefficients_by_lane(self, decoded: SpansByLane) -> Iterator[tuple[int, Value]]:
        for index, (factors, multiples) in enumerate(decoded.factored()):
            assert multiples is not None
            if index == 0:
                yield self.num_words - 1, factors
            is_scale = index < self._num_groups
            word = multiples & 0xFFFF | multiples << 16 if is_scale else multiples.to(F32) * factors
            yield self._COEFFICIENTS + index, word

    def multiply_tile(self, e: Emitter, word_at: WordAt, packed: Value, sums: dict[Cell, Variable]) -> None:
        layout = self._layout
        lanes = target().lanes
        splat = functools.partial(self._splat, packed)
        scaled = {cell: Variable(e.zeros(F32, lanes)) for cell in sums}
        with e.loop(QUANTIZED_SPAN // 32) as x_group:
            wide = dict.fromkeys(sums, e.zeros(I32, lanes))
            for first in range(0, 8, self._steps):
                group = x_group * (32 // layout.group_size) + 4 * first // layout.group_size
                if layout.zero:
                    narrow = {cell: splat(cell[0], group * 4 + self._OFFSETS).view(I16) for cell in sums}
                else:
                    narrow = dict.fromkeys(sums, e.zeros(I16, 2 * lanes))
                for word in (x_group * 8 + step for step in range(first, first + self._steps)):
                    for cell, weights, activations in self._operands(word_at, packed, word):
                        narrow[cell] = (narrow[cell] + madd_bytes(weights, activations)).materialized()
                for cell in sums:
                    wide[cell] += madd_int16(narrow[cell], word_at(group + self._COEFFICIENTS, cell[1]))
            for cell, total in scaled.items():
                dots = wide[cell].to(F32)
                total.value = dots.fma(splat(cell[0], x_group * 4 + self._SCALES).view(F32), total.value)
        for cell, total in sums.items():
            total.value = scaled[cell].value.fma(word_at(self.num_words - 1, cell[1]).view(F32), total.value)
        with e.loop(self._num_groups if layout.min_factor else 0) as group:
            for (token, vector), total in sums.items():
                minimums = word_at(group + self._COEFFICIENTS + self._num_groups, vector).view(F32)
                total.value = minimums.fma(splat(token, group * 4 + self._OFFSETS).view(F32), total.value)
