"""Integer arithmetic for quantized weights on 64-bit ARM, whose instructions multiply signed bytes.

Dot products are exact integers, and are scaled in one order. So all three targets give the same bits.
"""

import itertools
from collections.abc import Iterable
from typing import cast

from llvmlite import ir

from offload.backends.cpu.arithmetic import Arithmetic, Cell, StoredTile, Tile
from offload.backends.cpu.int8 import Int8
from offload.backends.cpu.memory import LINE_NBYTES
from offload.backends.cpu.patches import BlockPatch, Patch
from offload.backends.cpu.target import ByteDot, enable_feature, target
from offload.backends.cpu.vectors import F32, I8, I16, I32, I64, Emitter, Index, Value, Variable
from offload.sizes import round_up

_INT32X4 = ir.VectorType(I32, 4)


class NeonInt8(Int8):
    """Multiplies on any such processor, through 16-bit sums."""

    @property
    def is_supported(self) -> bool:
        return target().is_neon

    @property
    def tile_shape(self) -> tuple[int, int]:
        return 2, 2  # A cell takes five registers.

    @property
    def _is_signed(self) -> bool:
        """Whether the zero is subtracted in decoding. Other quants are below 128, and so pass for signed."""
        return bool(self._layout.codebook) or self._layout.signed_quants

    @property
    def _has_integer_offsets(self) -> bool:
        return bool(self._layout.zero) and not self._is_signed

    def word(self, patch: Patch, index: int) -> Value:
        assert isinstance(patch, BlockPatch)
        if index < self._COEFFICIENTS:
            return patch.quants(index, signed=self._is_signed)
        return super().word(patch, index)

    def _begin_dot(self, e: Emitter, tile: Tile, group: Index, token: int) -> ByteDot:
        start = e.zeros(I32, 4)
        if self._has_integer_offsets:
            start = tile.activations(group + self._OFFSETS, token)
        return self._dot(start)

    def _dot(self, start: Value) -> ByteDot:
        return _WideningDot(start, largest=min(2**self._layout.quant_width - 1, 128))


class SdotInt8(NeonInt8):
    @property
    def is_supported(self) -> bool:
        return target().name in ("neon-dotprod", "neon-i8mm")

    @property
    def for_gemm(self) -> Arithmetic:
        return SmmlaInt8(self.format) if target().name == "neon-i8mm" else self

    @property
    def tile_shape(self) -> tuple[int, int]:
        return 4, 2  # A cell takes two registers.

    def _dot(self, start: Value) -> ByteDot:
        return _Sdot(start)


class SmmlaInt8(SdotInt8):
    """Multiplies tiles with `smmla`, which takes eight bytes each of two tokens and of two rows.

    A vector of sums is then a square: the first token by both rows, and the second token by both. Every
    operand is stored in that shape. Two neighbouring tokens' packed spans become one run of vectors: 32 of
    quants, 8 of scales, and one for each offset. Words `2n` and `2n + 1` of the tile are for the upper and
    the lower two rows of a vector, and hold either eight quants of each or one coefficient of each, twice.
    """

    _PAIR_SCALES, _PAIR_OFFSETS = 32, 40  # in vectors

    @property
    def packed_nbytes(self) -> int:
        return round_up(8 * (self._PAIR_OFFSETS + self._num_groups), LINE_NBYTES)

    @property
    def num_words(self) -> int:
        return self._COEFFICIENTS + 2 * self._num_coefficients

    @property
    def decoding_order(self) -> Iterable[int]:
        return dict.fromkeys(index // 2 * 2 + half for index in super().decoding_order for half in (0, 1))

    def arrange(self, e: Emitter, packed: Value, num_tokens: Value) -> None:
        with e.loop(num_tokens >> 1) as pair:
            first = packed + pair * (2 * self.packed_nbytes)
            second = first + self.packed_nbytes
            vectors = []
            for at in range(0, 4 * self._SCALES, 16):
                a, b = ((token + at).load(I64, 2) for token in (first, second))
                vectors += [a.shuffle((n, 2 + n), b) for n in range(2)]
            for at in range(4 * self._SCALES, 4 * (self._OFFSETS + self._num_groups), 16):
                a, b = ((token + at).load(I32, 4) for token in (first, second))
                vectors += [a.shuffle((n, n, 4 + n, 4 + n), b) for n in range(4)]
            for index, vector in enumerate(vectors):  # These overwrite their sources, so they come last.
                (first + 16 * index).store(vector)

    def word(self, patch: Patch, index: int) -> Value:
        upper = 2 * (index % 2)  # the first of two rows
        if index < self._COEFFICIENTS:
            first = super().word(patch, index // 2 * 2)
            second = super().word(patch, index // 2 * 2 + 1)
            return first.shuffle((upper, 4 + upper, upper + 1, 5 + upper), second)
        coefficient = super().word(patch, (self._COEFFICIENTS + index) // 2)
        return coefficient.shuffle((upper, upper + 1) * 2)

    def multiply_tile(self, e: Emitter, tile: Tile) -> None:
        layout = self._layout
        steps = layout.group_size // 8
        stored = cast(StoredTile, tile)
        # The square for cell (token, vector) has that token's pair, and the half of the rows at its parity.
        sums = {cell: Variable(e.zeros(F32, 4)) for cell in tile.cells}

        def of_pair(index: Index, token: int) -> Value:
            return stored.four_words(index * 4, token // 2 * 2)

        def operands(word: Index, index: Index, cell: Cell) -> tuple[Value, Value]:
            token, vector = cell
            return tile.weights(word + token % 2, vector), of_pair(index, token)

        for group in tile.steps(self._num_groups):
            dots = dict.fromkeys(tile.cells, e.zeros(I32, 4))
            if self._has_integer_offsets:
                dots = {cell: of_pair(group + self._PAIR_OFFSETS, cell[0]) for cell in dots}
            for step, cell in itertools.product((group * steps + n for n in range(steps)), tile.cells):
                weights, x = operands(step * 2, step, cell)
                dots[cell] = _accumulate("smmla", "i8mm", dots[cell], x, weights)
            scales_word = group * 2 + self._COEFFICIENTS
            for cell, total in sums.items():
                scales, x_scales = operands(
                    scales_word, group * layout.group_size // 32 + self._PAIR_SCALES, cell
                )
                total.value = (dots[cell].to(F32) * scales.view(F32)).fma(x_scales.view(F32), total.value)
                if layout.min_factor:
                    minimums, offsets = operands(
                        scales_word + 2 * self._num_groups, group + self._PAIR_OFFSETS, cell
                    )
                    total.value = minimums.view(F32).fma(offsets.view(F32), total.value)
        for token, vector in tile.cells:
            upper, lower = (sums[token // 2 * 2 + half, vector].value for half in (0, 1))
            at = 2 * (token % 2)
            tile.add((token, vector), upper.shuffle((at, at + 1, at + 4, at + 5), lower))


def _accumulate(instruction: str, feature: str, total: Value, first: Value, second: Value) -> Value:
    enable_feature(total.builder.function, feature)
    return total.call(f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", first.view(I8), second.view(I8))


class _Sdot:
    def __init__(self, start: Value) -> None:
        self._total = start

    def add(self, weights: Value, activations: Value) -> None:
        self._total = _accumulate("sdot", "dotprod", self._total, weights, activations)

    def total(self) -> Value:
        return self._total


class _WideningDot:
    """Stands in for `sdot`. Each byte has its own 16-bit sum, for as long as that cannot overflow."""

    def __init__(self, start: Value, largest: int) -> None:
        self._start = start
        self._max_pending = 32767 // (127 * largest)
        self._num_pending = 0
        self._narrow: list[Value] = []  # for the first two lanes, and the last two
        self._wide: list[Value] = []

    def add(self, weights: Value, activations: Value) -> None:
        halves = zip(weights.view(I8).split(8), activations.view(I8).split(8), strict=True)
        self._narrow = _added(self._narrow, [a.to(I16) * b.to(I16) for a, b in halves])
        self._num_pending += 1
        if self._num_pending == self._max_pending:
            self._widen()

    def total(self) -> Value:
        self._widen()
        first, last = self._wide
        return self._start + first.call("llvm.aarch64.neon.addp.v4i32", last)

    def _widen(self) -> None:
        pairs = [sums.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", result=_INT32X4) for sums in self._narrow]
        self._wide = _added(self._wide, pairs)
        self._narrow = []
        self._num_pending = 0


def _added(first: list[Value], second: list[Value]) -> list[Value]:
    """Add two lists of vectors, either of which may be empty."""
    return [a + b for a, b in zip(first, second, strict=False)] or first or second
