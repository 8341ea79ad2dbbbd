"""Decoding the spans of many rows at once, one row a lane, as a tile wants them.

The stored bytes are transposed first. They are about half of what they decode to, and each scale is then
taken apart once for all the rows.
"""

import functools
from collections.abc import Iterator, Sequence

from offload.kernels.blocks import LAYOUTS, Bits
from offload.kernels.cpu.spans import QUANTIZED_SPAN, factors_of, in_block, locate, union
from offload.kernels.cpu.target import target
from offload.kernels.cpu.vectors import I8, I16, I32, Value, join
from offload.spec.tensors import Format

_RUN_NBYTES = 16  # within which shuffles are cheapest


@functools.cache
def can_cross(format: Format) -> bool:
    """Whether each four quants lie alike in four bytes that follow one another."""
    layout = LAYOUTS[format]
    return not layout.grid and all(
        layout.quant(index + n) == tuple(b._replace(offset=b.offset + n) for b in layout.quant(index))
        for index in range(0, format.block_size, 4)
        for n in range(4)
    )


class CrossedSpans:
    def __init__(self, addresses: Sequence[Value], format: Format) -> None:
        self._addresses, self._format, self._layout = addresses, format, LAYOUTS[format]
        self._words: dict[int, Value] = {}  # by their offsets in a span

    def quants(self) -> Iterator[tuple[int, Value]]:
        """Each word of `QuantizedSpan.quants` with its index, in the stored order, so that few are held."""
        layout, format = self._layout, self._format
        located = [locate(format, layout.quant, n, format.block_size) for n in range(0, QUANTIZED_SPAN, 4)]
        for index, parts in sorted(enumerate(located), key=lambda each: each[1]):
            word = union(_moved(self._word(b.offset), b.shift, b.to) & 0x01010101 * b.mask for b in parts)
            if layout.codebook:
                word = target().look_up(layout.codebook, word)
            yield index, word ^ 0x80808080 if layout.signed_quants else word

    def factored(self) -> Iterator[tuple[Value, Value | None]]:
        """`QuantizedSpan.factored`, a coefficient at a time."""
        layout, format = self._layout, self._format
        per_block, kind = format.block_size // layout.group_size, I8 if layout.exponent_bias else I16
        for factor, field, sign in (
            (layout.factor, layout.scale, 1.0),
            (layout.min_factor, layout.minimum, -1.0),
        ):
            for group in range(QUANTIZED_SPAN // layout.group_size if factor else 0):
                factors = factors_of(
                    self._number(in_block(format, factor, group // per_block)).to(kind), layout
                )
                if not field:
                    yield factors * sign, None
                    continue
                multiples = self._number(locate(format, field, group, per_block))
                yield (
                    factors,
                    multiples.to(I8).to(I32) if layout.signed_scales else multiples - layout.scale_zero,
                )

    def _number(self, parts: Sequence[Bits]) -> Value:
        return union(map(self._bits, parts))

    def _bits(self, bits: Bits) -> Value:
        """From a word that is already there, if there is one."""
        near = range(bits.offset, bits.offset - 4, -1)
        last = self._format.nbytes(QUANTIZED_SPAN) - 4
        offset = next((each for each in near if each in self._words), min(bits.offset, last))
        return _moved(self._word(offset), 8 * (bits.offset - offset) + bits.shift, bits.to) & bits.mask

    def _word(self, offset: int) -> Value:
        if offset not in self._words:
            last = self._format.nbytes(QUANTIZED_SPAN) - _RUN_NBYTES  # no load leaves the span
            start = next(each for each in range(offset, -1, -4) if each <= last)
            runs = [(address + start).load(I32, 4) for address in self._addresses]
            words = _transpose_fours([join(runs[first::4]) for first in range(4)])
            self._words |= {start + 4 * index: word for index, word in enumerate(words)}
        return self._words[offset]


def _moved(word: Value, source: int, to: int) -> Value:
    return word >> source - to if source > to else word << to - source


def _transpose_fours(rows: Sequence[Value]) -> list[Value]:
    """Each square of four lanes of the four vectors."""
    size = len(rows[0])

    def mixed(a: Value, b: Value, order: Sequence[int]) -> Value:
        return a.pick((first + each for first in range(0, size, 4) for each in order), b)

    pairs = [
        [mixed(a, b, (n, size + n, n + 1, size + n + 1)) for a, b in (rows[:2], rows[2:])] for n in (0, 2)
    ]
    return [mixed(a, b, (n, n + 1, size + n, size + n + 1)) for a, b in pairs for n in (0, 2)]
