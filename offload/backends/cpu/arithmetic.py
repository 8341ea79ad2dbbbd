"""The ways to multiply a span of weights by a span of activations: in float32, bfloat16 or int8.

Each has two forms. For a few tokens, lanes run along one row. For many, a band of rows is first decoded
and transposed into a tile, one row a lane, and every token then runs over the tile.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from llvmlite import ir

from offload.backends.cpu.dequantize import span_floats, span_size
from offload.backends.cpu.target import target
from offload.backends.cpu.vectors import F32, I32, Emitter, Value, Variable
from offload.quant.formats import BF16, Format

Cell = tuple[int, int]  # a token, and a vector of the band
WordAt = Callable[[Value | int, int], Value]  # a tile's word, for a vector of the band


@dataclass(frozen=True)
class Arithmetic(ABC):
    format: Format
    holds_sums: ClassVar[bool] = True  # a tile's, in registers for the whole span

    def __str__(self) -> str:
        return f"{type(self).__name__}_{self.format.name}"

    @property
    def span_size(self) -> int:
        return span_size(self.format)

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The tokens and the vectors of rows whose sums are held in registers."""
        return (8, 2) if target().num_registers == 32 else (6, 2)

    @property
    @abstractmethod
    def packed_nbytes(self) -> int:
        """Of one token's span of activations."""

    @property
    @abstractmethod
    def num_words(self) -> int:
        """Of a row in a tile."""

    @property
    def widening(self) -> int:
        """How many of a tile's words come from each of `words`."""
        return 1

    def widen(self, words: Value) -> list[Value]:
        return [words]

    @abstractmethod
    def pack(self, e: Emitter, floats: Value, packed: Value) -> None:
        """Convert a span of activations."""

    @abstractmethod
    def words(self, span: Value) -> list[Value]:
        """Decode a span of weights into the 32-bit words of its row in a tile."""

    @abstractmethod
    def multiply_tile(self, e: Emitter, word_at: WordAt, packed: Value, sums: dict[Cell, Variable]) -> None:
        """Add the products of a tile and consecutive tokens' spans."""

    @abstractmethod
    def multiply_row(self, e: Emitter, span: Value, packed: Value, sums: list[Variable]) -> None:
        """Add the products of two spans to any lanes of `sums`."""


class Float32(Arithmetic):
    """Exact, on any format."""

    @property
    def packed_nbytes(self) -> int:
        return 4 * self.span_size

    @property
    def num_words(self) -> int:
        return self.span_size

    @property
    def widening(self) -> int:
        """bfloat16 is transposed in pairs, which halves the shuffles."""
        return 2 if self.format == BF16 else 1

    def widen(self, words: Value) -> list[Value]:
        return [words << 16, words & 0xFFFF0000] if self.widening == 2 else [words]

    def pack(self, e: Emitter, floats: Value, packed: Value) -> None:
        packed.store(floats.load(F32, self.span_size))

    def words(self, span: Value) -> list[Value]:
        if self.format == BF16:
            return span.load(I32, self.span_size // 2).split(target().lanes)
        return span_floats(span, self.format)

    def multiply_row(self, e: Emitter, span: Value, packed: Value, sums: list[Variable]) -> None:
        vectors = span_floats(span, self.format)
        for index, (weights, total) in enumerate(zip(vectors, itertools.cycle(sums))):
            total.value = weights.fma(
                (packed + 4 * len(weights) * index).load(F32, len(weights)), total.value
            )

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
    """llvmlite has no name for LLVM's type."""

    def _to_string(self) -> str:
        return "bfloat"


class BFloat16(Float32):
    """Twice float32's rate on AVX-512 BF16, for weights already in bfloat16. A word is a pair of them."""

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


_BFLOAT_VECTOR: Any = ir.VectorType(_BFloat(), 32)
