"""Decoding a span, the run of a row that kernels take at once, into vector registers."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from offload.kernels.blocks import LAYOUTS, Bits, Field
from offload.kernels.cpu.target import target
from offload.kernels.cpu.vectors import F32, I8, I16, I32, Value, join
from offload.spec.tensors import Format

QUANTIZED_SPAN = 256
_DENSE_SPAN = 64


def span_size(format: Format) -> int:
    return QUANTIZED_SPAN if format in LAYOUTS else _DENSE_SPAN


def span_floats(address: Value, format: Format) -> list[Value]:
    """A span's weights, exactly."""
    lanes = target().lanes
    if format not in LAYOUTS:
        firsts = range(0, _DENSE_SPAN, lanes)
        return [target().load_floats(address + format.nbytes(first), format, lanes) for first in firsts]
    span, layout = QuantizedSpan(address, format), LAYOUTS[format]
    coefficients = span.coefficients()
    floats: list[Value] = []
    for quants in (part for vector in span.quants() for part in vector.view(I8).split(lanes)):
        group = len(floats) * lanes // layout.group_size
        weights = (quants.to(I32, signed=False) - layout.zero).to(F32) * coefficients.pick([group] * lanes)
        floats.append(weights - coefficients.pick([8 + group] * lanes) if layout.minimum else weights)
    return floats


@dataclass(frozen=True)
class QuantizedSpan:
    address: Value
    format: Format

    def quants(self) -> list[Value]:
        """Unsigned bytes, in the order of the weights, as vectors of 32-bit words."""
        layout, step = LAYOUTS[self.format], 4 * target().lanes
        vectors = []
        for first in range(0, QUANTIZED_SPAN, step):
            located = [self._locate(layout.quant, first + n, self.format.block_size) for n in range(step)]
            words = _union(map(self._bytes, _by_part(located)))
            if layout.codebook:
                words = target().look_up(layout.codebook, words)
            vectors.append(words ^ 0x80808080 if layout.signed_quants else words)
        return vectors

    def coefficients(self) -> Value:
        """float32: each group's scale, and then, if the format has them, each group's minimum."""
        factors, multiples = self.factored()
        return factors if multiples is None else multiples.to(F32) * factors

    def factored(self) -> tuple[Value, Value | None]:
        """The coefficients as their blocks' factors and, if the format has them, whole multiples of those."""
        layout, format = LAYOUTS[self.format], self.format
        kinds = [(layout.scale, layout.factor_offset)]
        if layout.minimum:
            kinds.append((layout.minimum, layout.min_factor_offset))
        groups, per_block = range(QUANTIZED_SPAN // layout.group_size), format.block_size // layout.group_size
        offsets = [
            offset + group // per_block * format.block_nbytes for _, offset in kinds for group in groups
        ]
        distinct = sorted(set(offsets))
        element = I16 if layout.exponent_bias is None else I8
        stored = join([(self.address + offset).load(element, 1) for offset in distinct])
        factors = self._factors(stored.pick(map(distinct.index, offsets)))
        located = [self._locate(field, group, per_block) for field, _ in kinds if field for group in groups]
        if not located:
            return factors, None
        parts = []
        for bits in _by_part(located):
            lanes = self._gather(bits).to(I32, signed=layout.signed_scales)
            masks = [b.mask for b in bits]
            parts.append(lanes if layout.signed_scales else _shift(lanes, bits) & masks)
        return factors, _union(parts)

    def _factors(self, stored: Value) -> Value:
        bias = LAYOUTS[self.format].exponent_bias
        if bias is None:
            return target().from_half(stored)
        # The two subnormal powers become zero: padding holds one, and multiplying by it is very slow.
        return ((stored.to(I32, signed=False) + (127 - bias)).at_least(0) << 23).view(F32)

    def _locate(self, field: Field, index: int, per_block: int) -> list[Bits]:
        """Where the value with that index lies in the span."""
        block, index = divmod(index, per_block)
        return [bits._replace(offset=bits.offset + block * self.format.block_nbytes) for bits in field(index)]

    def _bytes(self, bits: Sequence[Bits]) -> Value:
        gathered, first = self._gather(bits), bits[0]
        if all(b.shift == bits[index // 4 * 4].shift for index, b in enumerate(bits)):
            return _shift(gathered.view(I32), bits[::4]) & 0x01010101 * first.mask
        # No instruction shifts each byte by its own count, but a single bit can be tested.
        assert first.width == 1
        is_set = (gathered & [1 << b.shift for b in bits]).compare("!=", 0)
        return gathered.like(1 << first.to).where(is_set, 0).view(I32)

    def _gather(self, bits: Sequence[Bits]) -> Value:
        """Each one's byte, from equal loads that never leave the span."""
        offsets = sorted({b.offset for b in bits})
        run = next((n for n, offset in enumerate(offsets) if offset != offsets[0] + n), len(offsets))
        length = 1 << (run - 1).bit_length()
        starts: list[int] = []
        for offset in offsets:
            if not starts or offset >= starts[-1] + length:
                starts.append(min(offset, self.format.nbytes(QUANTIZED_SPAN) - length))
        starts += starts[-1:] * ((1 << (len(starts) - 1).bit_length()) - len(starts))
        loaded = [offset for start in starts for offset in range(start, start + length)]
        vector = join([(self.address + start).load(I8, length) for start in starts])
        return vector.pick(loaded.index(b.offset) for b in bits)


def _by_part(located: Sequence[Sequence[Bits]]) -> list[list[Bits]]:
    """Each value's first part, each one's second, and so on. A value with fewer parts adds no bits."""
    depth = max(map(len, located))
    return [
        [bits[n] if n < len(bits) else bits[0]._replace(width=0) for bits in located] for n in range(depth)
    ]


def _union(parts: Iterable[Value]) -> Value:
    return functools.reduce(lambda a, b: a | b, parts)


def _shift(lanes: Value, bits: Sequence[Bits]) -> Value:
    return lanes >> [max(b.shift - b.to, 0) for b in bits] << [max(b.to - b.shift, 0) for b in bits]
