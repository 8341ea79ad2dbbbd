"""Dequantizes the block formats in registers.

A thread takes a strip of 16 weights, which share a scale in every format. It reads their quants as four words
and works on a word's four bytes at once. In IQ1 to IQ3, a quant picks a run of four or eight weights from a
grid in memory.
"""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from offload.backends.cuda.words import (
    FP8_FACTOR,
    ONES,
    SIGNS,
    SUBNORMAL_SCALE,
    aligned_words,
    as_row,
    bit_to_each_byte,
    byte_field,
    bytes_as_subnormals,
    fp8_halves,
    interleaved_halves,
    join_four,
    load_byte,
    load_fp8_scales,
    load_half,
    load_nibble,
    load_short,
    look_up,
    low_half,
    table_of,
    unaligned_words,
    words_at,
)
from offload.quant.blocks import LAYOUTS, Grid
from offload.quant.formats import FORMATS, IQ4_NL

STRIP = tl.constexpr(16)

_IQ4_LEVELS = table_of(LAYOUTS[IQ4_NL].codebook)
_IQ4_ZERO = tl.constexpr(LAYOUTS[IQ4_NL].zero)
_GRID_ZERO = tl.constexpr(64)  # exceeds any grid entry's magnitude, so negating one flips only the lower bits


@triton.jit
def load_strips(
    data: tl.tensor, table: tl.tensor, top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor,
    FORMAT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return a tile's quants as [rows, strips, 16], with each strip's scale and offset.

    A weight is `quant * scale - offset`. Past the matrix's edges, the last row and strip repeat.
    """
    STRIPS: tl.constexpr = WIDTH // STRIP
    index = tl.arange(0, HEIGHT * STRIPS)  # With one axis, adjacent threads read adjacent strips.
    row = tl.minimum(index // STRIPS + top, height - 1)
    strip = tl.minimum(index % STRIPS + left // STRIP, width // STRIP - 1)
    if FORMAT == "F8_E4M3":
        words = aligned_words(data + row.to(tl.int64) * width + strip * STRIP)
        quants = interleaved_halves(fp8_halves(words << 8), fp8_halves(words))
        scale = load_fp8_scales(table, row, strip * STRIP, width) * FP8_FACTOR
        offset = tl.zeros_like(index)
    else:
        SIZE: tl.constexpr = _block_size(FORMAT)
        NBYTES: tl.constexpr = _block_nbytes(FORMAT)
        block = data + row.to(tl.int64) * (width // SIZE) * NBYTES
        if SIZE == 32:
            words, scale, offset = _from_block_32(block + (strip >> 1) * NBYTES, strip & 1, FORMAT)
        else:
            words, scale, offset = _from_block_256(block + (strip >> 4) * NBYTES, table, strip & 15, FORMAT)
        quants = bytes_as_subnormals(words)
        scale *= SUBNORMAL_SCALE
    return (
        tl.reshape(quants, (HEIGHT, STRIPS, STRIP)),
        tl.reshape(scale, (HEIGHT, STRIPS)),
        tl.reshape(offset, (HEIGHT, STRIPS)),
    )


@triton.jit
def load_input_strips(source: tl.tensor, left: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load inputs as [1, strips, 16]. One wide load would split a strip among threads, via shared memory."""
    start = (tl.arange(0, WIDTH // STRIP) * STRIP + left)[:, None]
    first = source[:, None] + start + tl.arange(0, 4)[None, :]
    mask = start < width
    a, b = tl.load(first, mask, 0.0), tl.load(first + 4, mask, 0.0)
    c, d = tl.load(first + 8, mask, 0.0), tl.load(first + 12, mask, 0.0)
    return tl.reshape(tl.permute(join_four(a, b, c, d), (0, 2, 3, 1)), (1, WIDTH // STRIP, STRIP))


@triton.jit
def _from_block_32(
    block: tl.tensor, half: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    if FORMAT == "Q8_0":
        words = unaligned_words(block + (2 + half * 16)) ^ SIGNS
        scale = load_half(block)
        offset = 128 * scale
    elif FORMAT == "Q4_0":
        words = byte_field(unaligned_words(block + 2), half * 4, 4)
        scale = load_half(block)
        offset = 8 * scale
    elif FORMAT == "Q5_0":
        high = bit_to_each_byte(load_short(block + (2 + half * 2)))
        words = byte_field(unaligned_words(block + 6), half * 4, 4) | high << 4
        scale = load_half(block)
        offset = 16 * scale
    elif FORMAT == "Q4_1" or FORMAT == "Q5_1":
        words = byte_field(words_at(block + (4 if FORMAT == "Q4_1" else 8)), half * 4, 4)
        if FORMAT == "Q5_1":
            words |= bit_to_each_byte(load_short(block + (4 + half * 2))) << 4
        factors = tl.load(block.to(tl.pointer_type(tl.int32)))
        scale, offset = low_half(factors), -low_half(factors >> 16)
    elif FORMAT == "IQ4_NL":
        words = look_up(byte_field(unaligned_words(block + 2), half * 4, 4), _IQ4_LEVELS)
        scale = load_half(block)
        offset = _IQ4_ZERO * scale
    else:
        tl.static_assert(FORMAT == "MXFP4")
        words = _doubled_fp4(byte_field(unaligned_words(block + 1), half * 4, 4))
        scale = (load_byte(block) << 23).to(tl.float32, bitcast=True) * 0.5
        offset = 16 * scale
    return words, scale, offset


@triton.jit
def _from_block_256(
    block: tl.tensor, grid: tl.tensor, strip: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    half, part = strip & 1, strip >> 1  # A block has eight parts of 32 weights, each of two halves.
    if FORMAT == "Q2_K":
        words = byte_field(words_at(block + (16 + (part >> 2) * 32 + half * 16)), (part & 3) * 2, 2)
        factors, nibbles = tl.load((block + 80).to(tl.pointer_type(tl.int32))), load_byte(block + strip)
        scale = low_half(factors) * (nibbles & 15).to(tl.float32)
        offset = low_half(factors >> 16) * (nibbles >> 4).to(tl.float32)
    elif FORMAT == "Q3_K":
        low = byte_field(unaligned_words(block + (32 + (part >> 2) * 32 + half * 16)), (part & 3) * 2, 2)
        words = low | byte_field(unaligned_words(block + half * 16), part, 1) << 2
        nibble = load_byte(block + (96 + (strip & 7))) >> (strip >> 3) * 4 & 15
        high = load_byte(block + (104 + (strip & 3))) >> (strip >> 2) * 2 & 3
        scale = load_half(block + 108) * ((nibble | high << 4) - 32).to(tl.float32)
        offset = 4 * scale
    elif FORMAT == "Q4_K" or FORMAT == "Q5_K":
        low = aligned_words(block + ((part >> 1) * 32 + half * 16 + (16 if FORMAT == "Q4_K" else 48)))
        words = byte_field(low, (part & 1) * 4, 4)
        if FORMAT == "Q5_K":
            words |= byte_field(aligned_words(block + (16 + half * 16)), part, 1) << 4
        scale, offset = _scale_and_minimum(aligned_words(block), part)
    elif FORMAT == "Q6_K":
        low = byte_field(unaligned_words(block + ((part >> 2) * 64 + (strip & 3) * 16)), (part & 2) * 2, 4)
        high = byte_field(unaligned_words(block + (128 + (part >> 2) * 32 + half * 16)), (part & 3) * 2, 2)
        words = low | high << 4
        scale = load_half(block + 208) * tl.load(block + (192 + strip)).to(tl.int8).to(tl.float32)
        offset = 32 * scale
    elif FORMAT == "IQ4_XS":
        words = look_up(byte_field(words_at(block + (8 + part * 16)), half * 4, 4), _IQ4_LEVELS)
        header = tl.load(block.to(tl.pointer_type(tl.int32)))
        stored = load_nibble(block + 4, part) | (header >> 16 + part * 2 & 3) << 4
        scale = low_half(header) * (stored - 32).to(tl.float32)
        offset = _IQ4_ZERO * scale
    else:
        words, scale = _grid_strip(block, grid, strip, FORMAT)
        offset = _GRID_ZERO * scale
    return words, scale, offset


@triton.jit
def _scale_and_minimum(header: tl.tensor, part: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Unpack a Q4_K or Q5_K header: two float16 factors, then eight scales and minimums of six bits each."""
    even, odd = tl.split(tl.reshape(header, (header.shape[0], 2, 2)))
    factors, minimums = tl.split(even)
    scales, nibbles = tl.split(odd)
    shift = (part & 3) * 8
    scale, minimum, nibbles = scales >> shift, minimums >> shift, nibbles >> shift
    scale = tl.where(part < 4, scale & 63, nibbles & 15 | scale >> 2 & 48)
    minimum = tl.where(part < 4, minimum & 63, nibbles >> 4 & 15 | minimum >> 2 & 48)
    return low_half(factors) * scale.to(tl.float32), low_half(factors >> 16) * minimum.to(tl.float32)


@triton.jit
def _doubled_fp4(codes: tl.tensor) -> tl.tensor:
    """Turn each byte, a sign and an index into (0, 1, 2, 3, 4, 6, 8, 12), into that number plus 16."""
    sign = codes >> 3 & ONES
    over_four = codes & (codes >> 2 & ONES) * 3
    magnitude = (codes & 0x07070707) + over_four + (over_four & over_four >> 1 & ONES) * 2
    return ((magnitude | 0x10101010) ^ sign * 31) + sign


def grid_words(grid: Grid) -> NDArray[np.int32 | np.int64]:
    """Return the grid as `_grid_strip` reads it, with one integer for each run."""
    return (grid.entries() + np.int8(_GRID_ZERO.value)).view(f"<i{grid.run_size}")


@triton.jit
def _grid_strip(
    block: tl.tensor, grid: tl.tensor, strip: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the levels, plus `_GRID_ZERO`, and the scale of one of a block's sixteen strips.

    The formats differ in where they keep the quants' low bytes, their high bits, the signs and the scale.
    """
    half, part = strip & 1, strip >> 1
    if FORMAT == "IQ3_S":
        low, high = _load_word(block + (2 + strip * 4)), load_nibble(block + 66, strip)
        words = _negated(_runs_of_four(grid, low, high), load_short(block + (74 + strip * 2)))
        factor, scale = load_half(block), load_nibble(block + 106, part)
    elif FORMAT == "IQ3_XXS":
        low, rest = _load_word(block + (2 + strip * 4)), _load_word(block + (66 + part * 4))
        words = _negated(_runs_of_four(grid, low, 0), _even_signs(rest >> half * 14, rest >> half * 14 + 7))
        factor, scale = load_half(block) * 0.25, rest >> 28 & 15
    elif FORMAT == "IQ2_S":
        low, high = load_short(block + (2 + strip * 2)), load_nibble(block + 66, strip)
        words = _negated(_runs_of_eight(grid, low, high, 2), load_short(block + (34 + strip * 2)))
        factor, scale = load_half(block) * 0.125, load_nibble(block + 74, strip)
    elif FORMAT == "IQ2_XS":
        first, second = load_short(block + (2 + strip * 4)), load_short(block + (4 + strip * 4))
        words = _negated(_two_runs(grid, first & 511, second & 511), _even_signs(first >> 9, second >> 9))
        factor, scale = load_half(block) * 0.125, load_nibble(block + 66, strip)
    elif FORMAT == "IQ2_XXS":
        low, rest = load_short(block + (2 + part * 8 + half * 2)), _load_word(block + (6 + part * 8))
        signs = _even_signs(rest >> half * 14, rest >> half * 14 + 7)
        words = _negated(_runs_of_eight(grid, low, 0, 0), signs)
        factor, scale = load_half(block) * 0.125, rest >> 28 & 15
    elif FORMAT == "IQ1_S":
        low, rest = load_short(block + (2 + strip * 2)), load_short(block + (34 + part * 2))
        high = rest >> half * 6
        words = _runs_of_eight(grid, low, high & 7 | high << 1 & 0x70 | (rest >> 15) * 0x88, 4)
        factor, scale = load_half(block) * 0.125, rest >> 12 & 7
    else:
        tl.static_assert(FORMAT == "IQ1_M")
        words = _runs_of_eight(grid, load_short(block + strip * 2), load_byte(block + (32 + strip)), 4)
        scales = tl.load((block + 48).to(tl.pointer_type(tl.int64)))
        tops = (scales >> 12 & 0x000F000F).to(tl.int32) | (scales >> 36 & 0x0F000F00).to(tl.int32)
        factor = low_half(tops | tops >> 12) * 0.125
        scale = (scales >> (strip >> 2) * 16 + (strip & 3) * 3).to(tl.int32) & 7
    return words, factor * (2 * scale + 1).to(tl.float32)


@triton.jit
def _runs_of_four(grid: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Look up four runs, each indexed by a byte of `low` and a bit of `high`."""
    a, b = low & 255 | high << 8 & 256, low >> 8 & 255 | high << 7 & 256
    c, d = low >> 16 & 255 | high << 6 & 256, low >> 24 & 255 | high << 5 & 256
    return as_row(tl.load(grid + a), tl.load(grid + b), tl.load(grid + c), tl.load(grid + d))


@triton.jit
def _runs_of_eight(grid: tl.tensor, low: tl.tensor, high: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Look up two runs, each indexed by a byte of `low` and `WIDTH` bits of `high`."""
    return _two_runs(grid, low & 255 | (high & (1 << WIDTH) - 1) << 8, low >> 8 | high >> WIDTH << 8)


@triton.jit
def _two_runs(grid: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    a, b = tl.load(grid + first), tl.load(grid + second)
    return as_row(a.to(tl.int32), (a >> 32).to(tl.int32), b.to(tl.int32), (b >> 32).to(tl.int32))


@triton.jit
def _negated(words: tl.tensor, signs: tl.tensor) -> tl.tensor:
    negative = bit_to_each_byte(signs)
    return (words ^ negative * (2 * _GRID_ZERO - 1)) + negative


@triton.jit
def _even_signs(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Return two bytes of signs, each made of seven stored bits and a parity bit."""
    signs = first & 127 | (second & 127) << 8
    parity = signs ^ signs << 4
    parity ^= parity << 2
    return signs | (parity ^ parity << 1) & 0x8080


@triton.jit
def _load_word(address: tl.tensor) -> tl.tensor:
    """Load a word from a multiple of 2."""
    return load_short(address) | load_short(address + 2) << 16


@triton.constexpr_function
def _block_size(name: str) -> int:
    return FORMATS[name].block_size


@triton.constexpr_function
def _block_nbytes(name: str) -> int:
    return FORMATS[name].block_nbytes
