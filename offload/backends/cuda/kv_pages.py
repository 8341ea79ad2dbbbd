"""Writing and reading the keys and values of compressed pages. `PageLayout` describes them."""

import triton
import triton.language as tl

from offload.backends.cuda.words import (
    SIGNS,
    SUBNORMALS,
    aligned_words,
    bits,
    look_up,
    low_half,
    narrow,
    store_floats,
    subnormals,
    table_of,
)
from offload.ops.pages import LEVELS, PAGE_TOKENS, REACHES, SCALE_NBYTES

_PAGE, _SCALES_NBYTES = tl.constexpr(PAGE_TOKENS), tl.constexpr(PAGE_TOKENS * SCALE_NBYTES)
_LEVELS, _TABLE = tl.constexpr(LEVELS), table_of(128 + level for level in LEVELS)
_BYTE_REACH = tl.constexpr(*REACHES[8])
_REACHES, _NUM_REACHES = tl.constexpr(REACHES[4]), tl.constexpr(len(REACHES[4]))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with it has the nearest integer in its low bits


@triton.jit
def spread(values: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """The Hadamard transform of each run of `2 ** STEPS` numbers."""
    channels = tl.arange(0, values.shape[0])
    for step in tl.static_range(STEPS):
        others = tl.gather(values, channels ^ 1 << step, 0)
        values = tl.where(channels & 1 << step == 0, values + others, others - values)
    return values * 2.0 ** (-STEPS / 2)


@triton.jit(do_not_specialize=["size"])
def spread_in_place(x: tl.tensor, size: tl.tensor, STEPS: tl.constexpr, RUN: tl.constexpr) -> None:
    """A program is `RUN` numbers."""
    index = tl.program_id(0) * RUN + tl.arange(0, RUN)
    tl.store(x + index, spread(tl.load(x + index, index < size, 0.0), STEPS), index < size)


@triton.jit
def store_groups(
    home: tl.tensor, lane: tl.tensor, values: tl.tensor,
    IS_VALUE: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize one token's key or value, which is zero beyond `DIM`."""
    GROUPS: tl.constexpr = values.shape[0] // _PAGE
    NBYTES: tl.constexpr = _PAGE * BITS // 8
    groups, index = tl.reshape(values, (GROUPS, _PAGE)), tl.arange(0, GROUPS)[:, None]
    most, least = tl.max(groups, 1, keep_dims=True), tl.min(groups, 1, keep_dims=True)
    extreme = tl.where(most >= -least, most, least)
    y = tl.div_rn(groups, tl.where(extreme == 0, 1.0, extreme))
    if BITS == 8:
        rounded = y * _BYTE_REACH + _ROUNDER
        levels, data = rounded - _ROUNDER, rounded.to(tl.int32, bitcast=True)
    else:
        levels, data = _best_levels(y), tl.full(y.shape, 0, tl.int32)
        for code in tl.static_range(1, 16):
            data = tl.where(levels == _LEVELS[code], code, data)
        data = tl.sum(tl.reshape(data, (GROUPS, 2, NBYTES)) << tl.arange(0, 2)[None, :, None] * 4, 1)
    overlap = tl.maximum(tl.sum(y * levels, 1, keep_dims=True), 1.0)  # only zeros have less
    scale = tl.div_rn(extreme * tl.sum(y * y, 1, keep_dims=True), overlap)
    panel, used = _panel(home, index * _PAGE, IS_VALUE, BITS, DIM), index * _PAGE < DIM
    byte = tl.arange(0, NBYTES)[None, :]
    place = lane * NBYTES + byte if IS_VALUE else byte * _PAGE + lane
    store_floats(panel, lane, scale, used, "F16")
    tl.store(panel + (_SCALES_NBYTES + place), data.to(tl.uint8), used)


@triton.jit
def load_keys(
    home: tl.tensor, first: tl.tensor,
    BITS: tl.constexpr, DTYPE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[channels from `first`, tokens]. A thread takes sixteen tokens of one channel."""
    index = tl.arange(0, WIDTH * 2)
    channel, token = first + (index >> 1), (index & 1) * 16
    panel = _panel(home, channel, False, BITS, DIM)
    byte = channel & _PAGE * BITS // 8 - 1
    levels = _levels(panel + (_SCALES_NBYTES + byte * _PAGE + token), channel >> 4 & 1, BITS)
    return tl.reshape(narrow(levels * _sixteen_halves(panel + token * 2), DTYPE), (WIDTH, _PAGE))


@triton.jit
def load_values(
    home: tl.tensor, first: tl.tensor, num_tokens: tl.tensor,
    BITS: tl.constexpr, DTYPE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, channels from `first`], zero from `num_tokens` on. A thread takes sixteen channels of one."""
    index = tl.arange(0, WIDTH * 2)
    token, channel = index // (WIDTH // 16), first + index % (WIDTH // 16) * 16
    panel, half = _panel(home, channel, True, BITS, DIM), channel >> 4 & 1
    place = token * _PAGE + half * 16 if BITS == 8 else token * 16
    levels = _levels(panel + (_SCALES_NBYTES + place), half, BITS)
    scale = tl.load(panel.to(tl.pointer_type(tl.float16)) + token, token < num_tokens, 0.0).to(tl.float32)
    return tl.reshape(narrow(levels * scale[:, None], DTYPE), (_PAGE, WIDTH))


@triton.jit
def _panel(
    home: tl.tensor, channel: tl.tensor, IS_VALUE: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Beyond `DIM`, the last repeats."""
    PANELS: tl.constexpr = (DIM + _PAGE - 1) // _PAGE
    index = tl.minimum(channel // _PAGE, PANELS - 1) + (PANELS if IS_VALUE else 0)
    return home + index * (_SCALES_NBYTES + _PAGE * _PAGE * BITS // 8)


@triton.jit
def _best_levels(y: tl.tensor) -> tl.tensor:
    index = tl.arange(0, _NUM_REACHES)[:, None, None]
    reaches = tl.full(index.shape, 0.0, tl.float32)
    for each in tl.static_range(_NUM_REACHES):
        reaches = tl.where(index == each, _REACHES[each], reaches)
    tries = y[None, :, :] * reaches
    levels = tl.full(tries.shape, _LEVELS[0], tl.float32)
    for code in tl.static_range(1, 16):
        levels = tl.where(tries > (_LEVELS[code - 1] + _LEVELS[code]) / 2, _LEVELS[code], levels)
    overlaps = tl.sum(levels * y[None, :, :], 2, keep_dims=True)
    fits = tl.div_rn(overlaps * overlaps, tl.maximum(tl.sum(levels * levels, 2, keep_dims=True), 1.0))
    best = tl.min(tl.where(fits == tl.max(fits, 0, keep_dims=True), index, _NUM_REACHES), 0, keep_dims=True)
    return tl.sum(tl.where(index == best, levels, 0.0), 0)


@triton.jit
def _levels(address: tl.tensor, half: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    words = aligned_words(address)
    words = words ^ SIGNS if BITS == 8 else look_up(bits(words, half * 4, 4), _TABLE)
    return tl.reshape(subnormals(words), (address.shape[0], 16)) * SUBNORMALS - 128


@triton.jit
def _sixteen_halves(address: tl.tensor) -> tl.tensor:
    """As words, since a wider load would deal them to two threads."""
    words = tl.join(aligned_words(address), aligned_words(address + 16))
    halves = tl.join(low_half(words), low_half(words >> 16))
    return tl.reshape(tl.permute(halves, (0, 2, 1, 3)), (address.shape[0], 16))
