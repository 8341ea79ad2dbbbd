"""Decoding a span, the run of a row that kernels take at once, into vector registers."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from offload.backends.cpu.memory import LINE_NBYTES
from offload.backends.cpu.target import target
from offload.backends.cpu.vectors import F32, I1, I8, I16, I32, I64, Value, join
from offload.ops.linear import SCALE_BLOCK
from offload.quant.blocks import LAYOUTS, Bits, BlockLayout, Field, Grid
from offload.quant.formats import FP8, Format

QUANTIZED_SPAN = 256
_DENSE_SPAN = 64


def span_size(format: Format) -> int:
    return QUANTIZED_SPAN if format in LAYOUTS else SCALE_BLOCK if format == FP8 else _DENSE_SPAN


def span_floats(address: Value, format: Format) -> list[Value]:
    """A span's weights, exactly."""
    lanes = target().lanes
    if format not in LAYOUTS:
        step = 2 * lanes if format == FP8 else lanes  # it passes through 16 bits
        firsts = range(0, span_size(format), step)
        loaded = (target().load_floats(address + format.nbytes(first), format, step) for first in firsts)
        return [part for vector in loaded for part in vector.split(lanes)]
    span, layout = QuantizedSpan(address, format), LAYOUTS[format]
    coefficients, num_groups = span.coefficients(), QUANTIZED_SPAN // layout.group_size
    floats: list[Value] = []
    for quants in (part for vector in span.quants() for part in vector.view(I8).split(lanes)):
        group = len(floats) * lanes // layout.group_size
        weights = (quants.to(I32, signed=False) - layout.zero).to(F32) * coefficients.pick([group] * lanes)
        if layout.min_factor:
            weights -= coefficients.pick([num_groups + group] * lanes)
        floats.append(weights)
    return floats


@dataclass(frozen=True)
class QuantizedSpan:
    address: Value
    format: Format

    def quants(self) -> list[Value]:
        """Unsigned bytes, in the order of the weights, as vectors of 32-bit words."""
        layout, step = LAYOUTS[self.format], 4 * target().lanes
        if layout.grid:
            return self._from_grid(layout.grid)
        vectors = []
        for first in range(0, QUANTIZED_SPAN, step):
            located = [
                locate(self.format, layout.quant, first + n, self.format.block_size) for n in range(step)
            ]
            words = union(map(self._bytes, _by_part(located)))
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
        groups, per_block = range(QUANTIZED_SPAN // layout.group_size), format.block_size // layout.group_size
        places = [
            in_block(format, factor, group // per_block)
            for factor in filter(None, (layout.factor, layout.min_factor))
            for group in groups
        ]
        distinct = sorted(set(places))
        factors = factors_of(
            join([self._factor(bits) for bits in distinct]).pick(map(distinct.index, places)), layout
        )
        if not layout.scale:
            return factors * (
                [1.0] * len(groups) + [-1.0] * len(groups)
            ) if layout.min_factor else factors, None
        fields = filter(None, (layout.scale, layout.minimum))
        located = [locate(format, field, group, per_block) for field in fields for group in groups]
        if layout.signed_scales:
            return factors, self._gather([bits for [bits] in located]).to(I32)
        return factors, self._unsigned(located) - layout.scale_zero

    def _factor(self, place: Sequence[Bits]) -> Value:
        layout = LAYOUTS[self.format]
        if layout.scattered_factor:
            return self._number(place).to(I16).splat(1)
        return (self.address + place[0].offset).load(I16 if layout.exponent_bias is None else I8, 1)

    def _from_grid(self, grid: Grid) -> list[Value]:
        """With a load for each run: gathers are far slower than that on many processors."""
        layout, lanes, size = LAYOUTS[self.format], target().lanes, grid.run_size
        table = self.address.table((grid.entries() + layout.zero).tobytes())
        signs = self._signs(grid.signs) if grid.signs else []
        vectors: list[Value] = []
        for first in range(0, QUANTIZED_SPAN, 4 * lanes):
            quants = (
                self._number(layout.quant(run)) for run in range(first // size, (first + 4 * lanes) // size)
            )
            levels = join(
                [(table + quant * size).load(I64 if size == 8 else I32, 1) for quant in quants]
            ).view(I8)
            if signs:
                levels = (levels.like(2 * layout.zero) - levels).where(signs[len(vectors)], levels)
            vectors.append(levels.view(I32))
        return vectors

    def _signs(self, field: Field) -> list[Value]:
        """Whether each weight is negated, a vector at a time."""
        signs = self._unsigned([field(index) for index in range(QUANTIZED_SPAN // 8)]).to(I8).view(I32)
        if sum(bits.width for bits in field(0)) == 7:
            parities = functools.reduce(lambda folded, shift: folded ^ folded << shift, (4, 2, 1), signs)
            signs |= parities & 0x80808080
        if (step := 4 * target().lanes) == 64:
            return signs.view(I1).split(step)
        # With no mask registers, LLVM would load a vector of bits one bit at a time.
        bits = [1 << n % 8 for n in range(step)]
        spread = (part.pick(n // 8 for n in range(step)) for part in signs.view(I8).split(step // 8))
        return [(each & bits).compare("!=", 0) for each in spread]

    def _number(self, parts: Sequence[Bits]) -> Value:
        """One value, as a scalar."""
        stored = ((self.address + bits.offset).load(I8).to(I64, signed=False) for bits in parts)
        return union(
            byte >> bits.shift << bits.to & bits.mask for byte, bits in zip(stored, parts, strict=True)
        )

    def _unsigned(self, located: Sequence[Sequence[Bits]]) -> Value:
        """A value in each 32-bit lane."""
        return union(
            _shift(self._gather(bits).to(I32, signed=False), bits) & [b.mask for b in bits]
            for bits in _by_part(located)
        )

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
        extent = offsets[-1] + 1 - offsets[0]
        if len(offsets) > 4 * run and extent <= LINE_NBYTES:  # one load, in place of many small ones
            run = extent
        length = 1 << (run - 1).bit_length()
        starts: list[int] = []
        for offset in offsets:
            if not starts or offset >= starts[-1] + length:
                starts.append(min(offset, self.format.nbytes(QUANTIZED_SPAN) - length))
        starts += starts[-1:] * ((1 << (len(starts) - 1).bit_length()) - len(starts))
        loaded = [offset for start in starts for offset in range(start, start + length)]
        vector = join([(self.address + start).load(I8, length) for start in starts])
        return vector.pick(loaded.index(b.offset) for b in bits)


def locate(format: Format, field: Field, index: int, per_block: int) -> tuple[Bits, ...]:
    """Where the value with that index lies in a span."""
    block, index = divmod(index, per_block)
    return in_block(format, field(index), block)


def in_block(format: Format, parts: Iterable[Bits], block: int) -> tuple[Bits, ...]:
    return tuple(bits._replace(offset=bits.offset + block * format.block_nbytes) for bits in parts)


def factors_of(stored: Value, layout: BlockLayout) -> Value:
    if layout.exponent_bias is None:
        return target().from_half(stored) * float(layout.unit)
    # The two subnormal powers become zero: padding holds one, and multiplying by it is very slow.
    return ((stored.to(I32, signed=False) + (127 - layout.exponent_bias)).at_least(0) << 23).view(F32)


def _by_part(located: Sequence[Sequence[Bits]]) -> list[list[Bits]]:
    """Each value's first part, each one's second, and so on. A value with fewer parts adds no bits."""
    depth = max(map(len, located))
    return [
        [bits[n] if n < len(bits) else bits[0]._replace(width=0) for bits in located] for n in range(depth)
    ]


def union(parts: Iterable[Value]) -> Value:
    return functools.reduce(lambda a, b: a | b, parts)


def _shift(lanes: Value, bits: Sequence[Bits]) -> Value:
    return lanes >> [max(b.shift - b.to, 0) for b in bits] << [max(b.to - b.shift, 0) for b in bits]
