"""The ways to multiply a span of weights by a span of activations. The integer ways are in `int8`.

Weights are multiplied as a tile, which has one span in each lane of a vector. A word is the 32 bits of one
lane. GEMM stores a tile for many tokens to run over, while GEMV decodes each word as it is needed. Both run
the same `multiply_tile`, and add its sums in the same order. So a token's results are the same, bit for bit,
in a batch of any size.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from llvmlite import ir

from offload.backends.cpu.dequantize import span_size
from offload.backends.cpu.patches import FloatPatch, Patch
from offload.backends.cpu.target import fp8_as_bfloat16, target
from offload.backends.cpu.vectors import F32, Emitter, Index, Value, Variable
from offload.quant.formats import BF16, Format

Cell = tuple[int, int]  # a token, and a vector of the band

_CHAIN_WORDS = 32  # Runs of this many are summed separately, so that one token's additions can overlap.


class Tile(Protocol):
    """The operands of `multiply_tile`, and the place for its results."""

    @property
    def cells(self) -> Sequence[Cell]: ...

    def steps(self, count: int) -> Iterator[Index]:
        """Count to `count`, in a loop if the other methods can take an index that changes at run time."""

    def weights(self, word: Index, vector: int) -> Value: ...

    def activations(self, word: Index, token: int) -> Value: ...

    def nth_activations(self, first: Index, nth: int, token: int) -> Value:
        """Return word `first + nth`, whose neighbours come next. On ARM, `first` is a multiple of four."""

    def add(self, cell: Cell, sums: Value) -> None:
        """Take the spans' sums. A row's result is the sum of those of its spans, from first to last."""


class StoredTile(Tile, Protocol):
    """GEMM's tile, in which every lane has the same activations."""

    def four_words(self, first: Index, token: int) -> Value:
        """Return consecutive words of a token's packed span, one in each lane."""


def operands(tile: Tile, first: Index, nth: int) -> Iterator[tuple[Cell, Value, Value]]:
    """Yield each cell's weights and activations for word `first + nth` of a tile, loading each only once."""
    num_tokens, num_vectors = (last + 1 for last in tile.cells[-1])
    vectors = [tile.weights(first + nth, vector) for vector in range(num_vectors)]
    for token in range(num_tokens):
        activations = tile.nth_activations(first, nth, token)
        yield from (((token, vector), weights, activations) for vector, weights in enumerate(vectors))


def end_step(sums: Iterable[Variable]) -> None:
    """Keep LLVM from mixing the steps of a tile, which on ARM it would do until their operands spill."""
    if target().is_neon:
        for total in sums:
            total.value = total.value.materialized()


def by_parity(activations: Value) -> Value:
    """Order each four as 0, 2, 1, 3, to match weights that were widened from a word's even and odd bytes."""
    return activations.shuffle(first + n for first in range(0, len(activations), 4) for n in (0, 2, 1, 3))


@dataclass(frozen=True)
class Arithmetic(ABC):
    format: Format

    def __str__(self) -> str:
        return f"{type(self).__name__}_{self.format.name}"

    @property
    def span_size(self) -> int:
        return span_size(self.format)

    @property
    def for_gemm(self) -> "Arithmetic":
        """An arithmetic with the same results, bit for bit, that is quicker if many tokens share a tile."""
        return self

    @property
    def tile_shape(self) -> tuple[int, int]:
        """How many tokens, and how many vectors of rows, have their sums in registers at once in GEMM."""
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
    def decoding_order(self) -> Iterable[int]:
        """The indices of the words, in the order in which they are cheapest to decode."""
        return range(self.num_words)

    @abstractmethod
    def pack(self, e: Emitter, floats: Value, packed: Value) -> None:
        """Convert a span of float32 activations to the form in which they are multiplied."""

    def arrange(self, e: Emitter, packed: Value, num_tokens: Value) -> None:  # noqa: B027
        """Rearrange the packed spans of consecutive tokens in place, if they are multiplied together."""

    @abstractmethod
    def word(self, patch: Patch, index: int) -> Value:
        """Decode one word of a tile."""

    @abstractmethod
    def multiply_tile(self, e: Emitter, tile: Tile) -> None: ...


class Float32(Arithmetic):
    """Multiplies any format in float32, without rounding the activations."""

    @property
    def packed_nbytes(self) -> int:
        return 4 * self.span_size

    @property
    def num_words(self) -> int:
        """FP8 has one more than its weights take, for its scale."""
        return self._weight_words + 1 if self.format.is_fp8 else self._weight_words

    @property
    def _weight_words(self) -> int:
        return self.packed_nbytes // 4

    def pack(self, e: Emitter, floats: Value, packed: Value) -> None:
        packed.store(floats.load(F32, self.span_size))

    def word(self, patch: Patch, index: int) -> Value:
        if index == self._weight_words:
            assert isinstance(patch, FloatPatch)
            return patch.scale()
        return self._weights(patch, index)

    def _weights(self, patch: Patch, index: int) -> Value:
        return patch.weight(index)

    def multiply_tile(self, e: Emitter, tile: Tile) -> None:
        chains = range(self.num_words // _CHAIN_WORDS)
        # A lone cell would wait for each addition, so it takes two chains in turn. That changes no sum.
        step = 2 if len(tile.cells) == 1 else 1
        sums: dict[Cell, Value] = {}
        for first in chains[::step]:
            for (_, cell), part in self._sum_chains(e, tile, chains[first : first + step]).items():
                sums[cell] = sums[cell] + part.value if cell in sums else part.value
        for cell, total in sums.items():
            if self.format.is_fp8:
                tile.add(cell, total * tile.weights(self._weight_words, cell[1]).view(F32))
            else:
                tile.add(cell, total)

    def _sum_chains(self, e: Emitter, tile: Tile, chains: range) -> dict[tuple[int, Cell], Variable]:
        unroll = 4 if target().is_neon else 2
        sums = {key: Variable(e.zeros(F32, target().lanes)) for key in itertools.product(chains, tile.cells)}
        for step in tile.steps(_CHAIN_WORDS // unroll):
            for n, chain in itertools.product(range(unroll), chains):
                for cell, weights, x in operands(tile, step * unroll + chain * _CHAIN_WORDS, n):
                    total = sums[chain, cell]
                    total.value = self._step(weights.view(F32), x.view(F32), total.value)
            end_step(sums.values())
        return sums

    def _step(self, weights: Value, x: Value, total: Value) -> Value:
        return weights.fma(x, total)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT_VECTOR = ir.VectorType(_BFloat(), 32)  # llvmlite compares `_BFloat`s by identity, so there is one.


class BFloat16(Float32):
    """Multiplies bfloat16 or FP8 at twice float32's rate on AVX-512 BF16. A word holds two weights."""

    @property
    def is_supported(self) -> bool:
        needed = {"avx512bf16", "avx512vbmi"} if self.format.is_fp8 else {"avx512bf16"}
        is_narrow = self.format == BF16 or self.format.is_fp8
        return is_narrow and target().lanes == 16 and needed <= target().features

    @property
    def packed_nbytes(self) -> int:
        return 2 * self.span_size

    def pack(self, e: Emitter, floats: Value, packed: Value) -> None:
        halves = target().narrow(floats.load(F32, self.span_size), BF16)
        packed.store(by_parity(halves) if self.format.is_fp8 else halves)

    def _weights(self, patch: Patch, index: int) -> Value:
        assert isinstance(patch, FloatPatch)
        if self.format == BF16:
            return patch.stored_word(index)
        return fp8_as_bfloat16(patch.stored_word(index // 2), odd=index % 2 == 1)

    def _step(self, weights: Value, x: Value, total: Value) -> Value:
        pairs = (v.wrap(v.builder.bitcast(v.raw, _BFLOAT_VECTOR)) for v in (weights, x))
        return total.call("llvm.x86.avx512bf16.dpbf16ps.512", *pairs)
