"""IQ1 to IQ3, in which a quant picks a run of four or eight weights from a grid in memory."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from offload.kernels.blocks import Grid
from offload.kernels.cuda.words import (
    as_row,
    bit_to_each_byte,
    load_byte,
    load_half,
    load_nibble,
    load_short,
    low_half,
)

GRID_ZERO = tl.constexpr(64)  # above every entry's size, so that negating one flips the bits below it


def grid_words(grid: Grid) -> NDArray[np.int32 | np.int64]:
    """What `grid_strips` reads: an integer for each run."""
    return (grid.entries() + np.int8(GRID_ZERO.value)).view(f"<i{grid.run_size}")


@triton.jit
def grid_strips(
    block: tl.tensor, grid: tl.tensor, strip: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One of a block's sixteen strips: its levels plus `GRID_ZERO`, and its scale.

    The formats differ in where they keep the quants' low bytes, their high bits, the signs and the scale.
    """
    half, part = strip & 1, strip >> 1
    if FORMAT == "IQ3_S":
        low, high = _two_shorts(block + (2 + strip * 4)), load_nibble(block + 66, strip)
        words = _negated(_runs_of_four(grid, low, high), load_short(block + (74 + strip * 2)))
        factor, scale = load_half(block), load_nibble(block + 106, part)
    elif FORMAT == "IQ3_XXS":
        low, rest = _two_shorts(block + (2 + strip * 4)), _two_shorts(block + (66 + part * 4))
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
        low, rest = load_short(block + (2 + part * 8 + half * 2)), _two_shorts(block + (6 + part * 8))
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
    """Each has a byte of `low` and a bit of `high`."""
    a, b = low & 255 | high << 8 & 256, low >> 8 & 255 | high << 7 & 256
    c, d = low >> 16 & 255 | high << 6 & 256, low >> 24 & 255 | high << 5 & 256
    return as_row(tl.load(grid + a), tl.load(grid + b), tl.load(grid + c), tl.load(grid + d))


@triton.jit
def _runs_of_eight(grid: tl.tensor, low: tl.tensor, high: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Each has a byte of `low` and `WIDTH` bits of `high`."""
    return _two_runs(grid, low & 255 | (high & (1 << WIDTH) - 1) << 8, low >> 8 | high >> WIDTH << 8)


@triton.jit
def _two_runs(grid: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    a, b = tl.load(grid + first), tl.load(grid + second)
    return as_row(a.to(tl.int32), (a >> 32).to(tl.int32), b.to(tl.int32), (b >> 32).to(tl.int32))


@triton.jit
def _negated(words: tl.tensor, signs: tl.tensor) -> tl.tensor:
    negative = bit_to_each_byte(signs)
    return (words ^ negative * (2 * GRID_ZERO - 1)) + negative


@triton.jit
def _even_signs(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Seven bits of each, and the eighth that makes their number even."""
    signs = first & 127 | (second & 127) << 8
    parity = signs ^ signs << 4
    parity ^= parity << 2
    return signs | (parity ^ parity << 1) & 0x8080


@triton.jit
def _two_shorts(address: tl.tensor) -> tl.tensor:
    """A word that may lie across two."""
    return load_short(address) | load_short(address + 2) << 16
