"""Integer arithmetic for quantized weights, with the activations quantized to int8."""

from collections.abc import Iterable

from offload.backends.cpu.arithmetic import Arithmetic, Cell, Tile, by_parity, end_step, operands
from offload.backends.cpu.dequantize import QUANTIZED_SPAN
from offload.backends.cpu.memory import LINE_NBYTES
from offload.backends.cpu.patches import BlockPatch, Patch, stored_order, word_order
from offload.backends.cpu.target import ByteDot, Int16Dot, SignedDot, madd_bytes, madd_int16, target
from offload.backends.cpu.vectors import F32, I8, I16, I32, ROUNDER, Emitter, Index, Value, Variable
from offload.quant.blocks import LAYOUTS, BlockLayout
from offload.sizes import round_up


class Int8(Arithmetic):
    """Multiplies quantized weights by activations that are rounded to int8, with a scale for every 32."""

    # A packed span is 256 values, their 8 scales, and an offset for each of the weights' groups, made from
    # the group's sum: a float for a minimum to multiply, or else the integer that cancels the quants' zero.
    _SCALES, _OFFSETS = 64, 72  # in words
    _COEFFICIENTS = 64  # A row of a tile is 64 words of quants, then the groups' scales, then any minimums.

    @property
    def tile_shape(self) -> tuple[int, int]:
        if target().name == "portable":
            return 2, 2  # A larger shape spills registers.
        return 4, 3 if target().name == "avx512-vnni" else 2  # A cell takes two registers.

    @property
    def packed_nbytes(self) -> int:
        return round_up(4 * (self._OFFSETS + self._num_groups), LINE_NBYTES)

    @property
    def num_words(self) -> int:
        return self._COEFFICIENTS + self._num_coefficients

    @property
    def decoding_order(self) -> Iterable[int]:
        return [*stored_order(self.format), *range(self._COEFFICIENTS, self.num_words)]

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
            (packed + group * (self._SCALES // 2)).store(self._stored(quants))
            (packed + (group + self._SCALES) * 4).store(scale)
            parts = quants.split(layout.group_size)
            for index, part in enumerate(parts):
                (packed + (group * len(parts) + index + self._OFFSETS) * 4).store(self._offset(part, scale))

    def _stored(self, quants: Value) -> Value:
        return quants.to(I8).shuffle(word_order(self.format)[: len(quants)])

    def _offset(self, quants: Value, scale: Value) -> Value:
        total = quants.reduce()
        return (total * -1).to(F32) * scale if self._layout.min_factor else total * -self._layout.zero

    def word(self, patch: Patch, index: int) -> Value:
        assert isinstance(patch, BlockPatch)
        if index < self._COEFFICIENTS:
            return patch.quants(index)
        return self._coefficient(patch, index - self._COEFFICIENTS)

    def _coefficient(self, patch: BlockPatch, index: int) -> Value:
        return patch.coefficient(index)

    def _begin_dot(self, e: Emitter, tile: Tile, group: Index, token: int) -> ByteDot:
        layout = self._layout
        start = (
            tile.activations(group + self._OFFSETS, token) if layout.zero else e.zeros(I32, target().lanes)
        )
        return target().dot(start, layout.quant_width)

    def _minimums(self, tile: Tile, group: Index, cell: Cell, total: Value) -> Value:
        """Return `total` with the part that a group's minimums contribute."""
        token, vector = cell
        minimums = tile.weights(group + self._COEFFICIENTS + self._num_groups, vector).view(F32)
        return minimums.fma(tile.activations(group + self._OFFSETS, token).view(F32), total)

    def multiply_tile(self, e: Emitter, tile: Tile) -> None:
        layout = self._layout
        lanes, steps = target().lanes, self._COEFFICIENTS // self._num_groups
        sums = {cell: Variable(e.zeros(F32, lanes)) for cell in tile.cells}
        for group in tile.steps(self._num_groups):
            dots = {cell: self._begin_dot(e, tile, group, cell[0]) for cell in tile.cells}
            for step in range(steps):
                for cell, weights, activations in operands(tile, group * steps, step):
                    dots[cell].add(weights, activations)
            for (token, vector), total in sums.items():
                scales = tile.weights(group + self._COEFFICIENTS, vector).view(F32)
                x_scales = tile.activations(group * layout.group_size // 32 + self._SCALES, token).view(F32)
                total.value = (dots[token, vector].total().to(F32) * scales).fma(x_scales, total.value)
                if layout.min_factor:
                    total.value = self._minimums(tile, group, (token, vector), total.value)
            end_step(sums.values())
        for cell, total in sums.items():
            tile.add(cell, total.value)


class SignedInt8(Int8):
    """Multiplies 8-bit weights on AVX2, where two products fit in 16 bits only if the weights are signed."""

    @property
    def is_supported(self) -> bool:
        return target().name == "avx2" and self._layout.quant_width == 8

    @property
    def for_gemm(self) -> Arithmetic:
        return WidenedInt8(self.format)

    def word(self, patch: Patch, index: int) -> Value:
        assert isinstance(patch, BlockPatch)
        return patch.quants(index, signed=True) if index < self._COEFFICIENTS else super().word(patch, index)

    def _begin_dot(self, e: Emitter, tile: Tile, group: Index, token: int) -> ByteDot:
        return SignedDot(e.zeros(I32, target().lanes))


class WidenedInt8(Int8):
    """Gives `SignedInt8`'s results from a tile of 16-bit weights.

    Both take four instructions for 32 products. Only two of these need a multiplier's port, against three.
    """

    _SCALES, _OFFSETS = 128, 136
    _COEFFICIENTS = 128

    @property
    def decoding_order(self) -> Iterable[int]:
        halves = (2 * index + odd for index in stored_order(self.format) for odd in (0, 1))
        return [*halves, *range(self._COEFFICIENTS, self.num_words)]

    def _stored(self, quants: Value) -> Value:
        return by_parity(quants.to(I16))

    def word(self, patch: Patch, index: int) -> Value:
        assert isinstance(patch, BlockPatch)
        if index >= self._COEFFICIENTS:
            return super().word(patch, index)
        pairs = patch.quants(index // 2, signed=True).view(I16)
        return (pairs if index % 2 else pairs << 8).signed_shift(8).view(I32)

    def _begin_dot(self, e: Emitter, tile: Tile, group: Index, token: int) -> ByteDot:
        return Int16Dot(e.zeros(I32, target().lanes))


class ScaledInt8(Int8):
    """Multiplies tiles without VNNI, for formats whose group scales are whole multiples of one factor.

    The instruction that widens sums from 16 bits applies the multiples for free. The factor and the minimums
    are then applied once for the span.
    """

    @property
    def num_words(self) -> int:
        return self._COEFFICIENTS + self._num_coefficients + 1  # The last word holds the factor.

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

    def _coefficient(self, patch: BlockPatch, index: int) -> Value:
        if index == self._num_coefficients:
            return patch.factored(0)[0]
        if index >= self._num_groups:
            return patch.coefficient(index)
        _, multiples = patch.factored(index)
        assert multiples is not None
        return multiples & 0xFFFF | multiples << 16

    def multiply_tile(self, e: Emitter, tile: Tile) -> None:
        lanes = target().lanes
        sums = {cell: Variable(e.zeros(F32, lanes)) for cell in tile.cells}
        for x_group in tile.steps(QUANTIZED_SPAN // 32):
            for cell, dots in self._scaled_dots(e, tile, x_group).items():
                x_scales = tile.activations(x_group + self._SCALES, cell[0]).view(F32)
                sums[cell].value = dots.to(F32).fma(x_scales, sums[cell].value)
        for cell, total in sums.items():
            total.value *= tile.weights(self.num_words - 1, cell[1]).view(F32)
        for group in tile.steps(self._num_groups if self._layout.min_factor else 0):
            for cell, total in sums.items():
                total.value = self._minimums(tile, group, cell, total.value)
        for cell, total in sums.items():
            tile.add(cell, total.value)

    def _scaled_dots(self, e: Emitter, tile: Tile, x_group: Index) -> dict[Cell, Value]:
        """Return the integer dot products with 32 activations, times the weights' multiples."""
        layout = self._layout
        lanes = target().lanes
        wide = dict.fromkeys(tile.cells, e.zeros(I32, lanes))
        for first in range(0, 8, self._steps):
            group = x_group * (32 // layout.group_size) + 4 * first // layout.group_size
            narrow = dict.fromkeys(wide, e.zeros(I16, 2 * lanes))
            if layout.zero:
                narrow = {cell: tile.activations(group + self._OFFSETS, cell[0]).view(I16) for cell in wide}
            for step in range(first, first + self._steps):
                for cell, weights, activations in operands(tile, x_group * 8, step):
                    narrow[cell] = (narrow[cell] + madd_bytes(weights, activations)).materialized()
            for cell in wide:
                wide[cell] += madd_int16(narrow[cell], tile.weights(group + self._COEFFICIENTS, cell[1]))
        return wide
