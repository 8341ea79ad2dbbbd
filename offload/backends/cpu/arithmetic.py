"""The ways to multiply a span of weights by a span of activations. The integer ways are in `int8`.

Each has two forms. For GEMV, the lanes of a vector run along one row of weights. For GEMM, a band of rows is
first decoded and transposed into a tile, with one row in each lane, and every token then runs over the tile.
A word is the 32 bits of one lane.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from llvmlite import ir

from offload.backends.cpu.dequantize import dequantize_span, span_size
from offload.backends.cpu.target import target
from offload.backends.cpu.vectors import F32, I32, Emitter, Value, Variable
from offload.quant.formats import BF16, Format

Cell = tuple[int, int]  # a token, and a vector of the band
WordAt = Callable[[Value | int, int], Value]  # loads a word of the tile, for one vector of the band


@dataclass(frozen=True)
class Arithmetic(ABC):
    format: Format
    keeps_sums_in_registers: ClassVar[bool] = True  # throughout `multiply_tile`

    def __str__(self) -> str:
        return f"{type(self).__name__}_{self.format.name}"

    @property
    def span_size(self) -> int:
        return span_size(self.format)

    @property
    def tile_shape(self) -> tuple[int, int]:
        """How many tokens, and how many vectors of rows, have their sums in registers at once."""
        return (8, 2) if target().num_registers == 32 else (6, 2)

    @property
    @abstractmethod
    def packed_nbytes(self) -> int:
        """The size of one token's span of activations after `pack`."""

    @property
    @abstractmethod
    def num_words(self) -> int:
        """The number of words that one row has in a tile."""

    @property
    def widening(self) -> int:
        """How many of a tile's words `widen` makes from each word that `words` returns."""
        return 1

    def widen(self, words: Value) -> list[Value]:
        return [words]

    @abstractmethod
    def pack(self, e: Emitter, floats: Value, packed: Value) -> None:
        """Convert a span of float32 activations to the form in which they are multiplied."""

    @abstractmethod
    def words(self, span: Value) -> list[Value]:
        """Decode a span of weights into the 32-bit words of its row in a tile."""

    @abstractmethod
    def multiply_tile(self, e: Emitter, word_at: WordAt, packed: Value, sums: dict[Cell, Variable]) -> None:
        """Multiply a tile by the packed spans of consecutive tokens, and add the results to `sums`."""

    @abstractmethod
    def multiply_row(self, e: Emitter, span: Value, packed: Value, sums: list[Variable]) -> None:
        """Add the dot product of a span of weights and a packed span to `sums`, spread over any lanes."""


class Float32(Arithmetic):
    """Multiplies any format in float32, without rounding the activations."""

    @property
    def packed_nbytes(self) -> int:
        return 4 * self.span_size

    @property
    def num_words(self) -> int:
        return self.span_size

    @property
    def widening(self) -> int:
        return 2 if self.format == BF16 else 1  # Transposing bfloat16 in pairs halves the shuffles.

    def widen(self, words: Value) -> list[Value]:
        return [words << 16, words & 0xFFFF0000] if self.widening == 2 else [words]

    def pack(self, e: Emitter, floats: Value, packed: Value) -> None:
        packed.store(floats.load(F32, self.span_size))

    def words(self, span: Value) -> list[Value]:
        if self.format == BF16:
            return span.load(I32, self.span_size // 2).split(target().lanes)
        return dequantize_span(span, self.format)

    def multiply_row(self, e: Emitter, span: Value, packed: Value, sums: list[Variable]) -> None:
        vectors = dequantize_span(span, self.format)
        for index, (weights, total) in enumerate(zip(vectors, itertools.cycle(sums))):
            x = (packed + 4 * len(weights) * index).load(F32, len(weights))
            total.value = weights.fma(x, total.value)

    def multiply_tile(self, e: Emitter, word_at: WordAt, packed: Value, sums: dict[Cell, Variable]) -> None:
        unroll = 2
        with e.loop(self.num_words // unroll) as step:
            for word in (step * unroll + n for n in range(unroll)):
                for (token, vector), total in sums.items():
                    x = (packed + word * 4 + token * self.packed_nbytes).load(F32).splat(target().lanes)
                    total.value = self._step(word_at(word, vector).view(F32), x, total.value)

    def _step(self, weights: Value, x: Value, total: Value) -> Value:
        return weights.fma(x, total)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT_VECTOR = ir.VectorType(_BFloat(), 32)  # llvmlite compares `_BFloat`s by identity, so there is one.


class BFloat16(Float32):
    """Multiplies bfloat16 weights at twice float32's rate on AVX-512 BF16. A word holds two weights."""

    @property
    def packed_nbytes(self) -> int:
        return 2 * self.span_size

    @property
    def num_words(self) -> int:
        return self.span_size // 2

    @property
    def widening(self) -> int:
        return 1

    def pack(self, e: Emitter, floats: Value, packed: Value) -> None:
        packed.store(target().narrow(floats.load(F32, self.span_size), BF16))

    def _step(self, weights: Value, x: Value, total: Value) -> Value:
        pairs = (v.wrap(v.builder.bitcast(v.raw, _BFLOAT_VECTOR)) for v in (weights, x))
        return total.call("llvm.x86.avx512bf16.dpbf16ps.512", *pairs)
