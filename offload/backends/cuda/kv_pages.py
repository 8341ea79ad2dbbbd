"""Writes and reads a quantized KV cache. `kv` points to a head's part of a page, as in `PageLayout`."""

import triton
import triton.language as tl

from offload.backends.cuda.words import (
    SIGNS,
    SUBNORMAL_SCALE,
    aligned_words,
    byte_field,
    bytes_as_subnormals,
    downcast,
    look_up,
    low_half,
    store_floats,
    table_of,
)
from offload.ops.pages import LEVELS, PAGE_TOKENS, REACHES, SCALE_NBYTES

_PAGE = tl.constexpr(PAGE_TOKENS)
_SCALES_NBYTES = tl.constexpr(PAGE_TOKENS * SCALE_NBYTES)
_LEVELS = tl.constexpr(LEVELS)
_LEVEL_TABLE = table_of(128 + level for level in LEVELS)
_BYTE_REACH = tl.constexpr(*REACHES[8])
_REACHES, _NUM_REACHES = tl.constexpr(REACHES[4]), tl.constexpr(len(REACHES[4]))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding this leaves the nearest integer in a float's low bits.


@triton.jit
def hadamard(values: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """Return the Hadamard transform of each run of `2 ** STEPS` numbers."""
    channels = tl.arange(0, values.shape[0])
    for step in tl.static_range(STEPS):
        others = tl.gather(values, channels ^ 1 << step, 0)
        values = tl.where(channels & 1 << step == 0, values + others, others - values)
    return values * 2.0 ** (-STEPS / 2)


@triton.jit(do_not_specialize=["size"])
def hadamard_in_place(x: tl.tensor, size: tl.tensor, STEPS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + index, hadamard(tl.load(x + index, index < size, 0.0), STEPS), index < size)


@triton.jit
def store_quantized(
    kv: tl.tensor, page_slot: tl.tensor, values: tl.tensor,
    IS_VALUE: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize and store one token's key or value, which must be zero beyond `DIM`."""
    GROUPS: tl.constexpr = values.shape[0] // _PAGE
    NBYTES: tl.constexpr = _PAGE * BITS // 8
    groups = tl.reshape(values, (GROUPS, _PAGE))
    index = tl.arange(0, GROUPS)[:, None]
    largest, smallest = tl.max(groups, 1, keep_dims=True), tl.min(groups, 1, keep_dims=True)
    extreme = tl.where(largest >= -smallest, largest, smallest)
    y = tl.div_rn(groups, tl.where(extreme == 0, 1.0, extreme))
    if BITS == 8:
        rounded = y * _BYTE_REACH + _ROUNDER
        levels = rounded - _ROUNDER
        data = rounded.to(tl.int32, bitcast=True)
    else:
        levels = _best_levels(y)
        data = tl.full(y.shape, 0, tl.int32)
        for code in tl.static_range(1, 16):
            data = tl.where(levels == _LEVELS[code], code, data)
        data = tl.sum(tl.reshape(data, (GROUPS, 2, NBYTES)) << tl.arange(0, 2)[None, :, None] * 4, 1)
    overlap = tl.maximum(tl.sum(y * levels, 1, keep_dims=True), 1.0)  # Only a group of zeros has less.
    scale = tl.div_rn(extreme * tl.sum(y * y, 1, keep_dims=True), overlap)
    panel = _panel(kv, index * _PAGE, IS_VALUE, BITS, DIM)
    used = index * _PAGE < DIM
    byte = tl.arange(0, NBYTES)[None, :]
    offset = page_slot * NBYTES + byte if IS_VALUE else byte * _PAGE + page_slot
    store_floats(panel, page_slot, scale, used, "F16")
    tl.store(panel + (_SCALES_NBYTES + offset), data.to(tl.uint8), used)


@triton.jit
def load_quantized_keys(
    kv: tl.tensor, first: tl.tensor,
    BITS: tl.constexpr, DTYPE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return keys as [channels from `first`, tokens]. A thread takes sixteen tokens of one channel."""
    index = tl.arange(0, WIDTH * 2)
    channel, token = first + (index >> 1), (index & 1) * 16
    panel = _panel(kv, channel, IS_VALUE=False, BITS=BITS, DIM=DIM)
    byte = channel & _PAGE * BITS // 8 - 1
    levels = _load_levels(panel + (_SCALES_NBYTES + byte * _PAGE + token), channel >> 4 & 1, BITS)
    return tl.reshape(downcast(levels * _load_scales(panel + token * 2), DTYPE), (WIDTH, _PAGE))


@triton.jit
def load_quantized_values(
    kv: tl.tensor, first: tl.tensor, num_tokens: tl.tensor,
    BITS: tl.constexpr, DTYPE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return values as [tokens, channels from `first`], zero from `num_tokens` on. A thread takes sixteen."""
    index = tl.arange(0, WIDTH * 2)
    token, channel = index // (WIDTH // 16), first + index % (WIDTH // 16) * 16
    panel = _panel(kv, channel, IS_VALUE=True, BITS=BITS, DIM=DIM)
    half = channel >> 4 & 1
    offset = token * _PAGE + half * 16 if BITS == 8 else token * 16
    levels = _load_levels(panel + (_SCALES_NBYTES + offset), half, BITS)
    scale = tl.load(panel.to(tl.pointer_type(tl.float16)) + token, token < num_tokens, 0.0).to(tl.float32)
    return tl.reshape(downcast(levels * scale[:, None], DTYPE), (_PAGE, WIDTH))


@triton.jit
def _panel(
    kv: tl.tensor, channel: tl.tensor, IS_VALUE: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Return the address of the panel that holds `channel`. Channels beyond `DIM` get the last panel."""
    PANELS: tl.constexpr = (DIM + _PAGE - 1) // _PAGE
    index = tl.minimum(channel // _PAGE, PANELS - 1) + (PANELS if IS_VALUE else 0)
    return kv + index * (_SCALES_NBYTES + _PAGE * _PAGE * BITS // 8)


@triton.jit
def _best_levels(y: tl.tensor) -> tl.tensor:
    """Round each group to 4-bit levels at every reach, and return the levels that fit it best."""
    index = tl.arange(0, _NUM_REACHES)[:, None, None]
    reaches = tl.full(index.shape, 0.0, tl.float32)
    for i in tl.static_range(_NUM_REACHES):
        reaches = tl.where(index == i, _REACHES[i], reaches)
    scaled = y[None, :, :] * reaches
    levels = tl.full(scaled.shape, _LEVELS[0], tl.float32)
    for code in tl.static_range(1, 16):
        levels = tl.where(scaled > (_LEVELS[code - 1] + _LEVELS[code]) / 2, _LEVELS[code], levels)
    overlaps = tl.sum(levels * y[None, :, :], 2, keep_dims=True)
    fits = tl.div_rn(overlaps * overlaps, tl.maximum(tl.sum(levels * levels, 2, keep_dims=True), 1.0))
    best = tl.min(tl.where(fits == tl.max(fits, 0, keep_dims=True), index, _NUM_REACHES), 0, keep_dims=True)
    return tl.sum(tl.where(index == best, levels, 0.0), 0)


@triton.jit
def _load_levels(address: tl.tensor, half: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    words = aligned_words(address)
    words = words ^ SIGNS if BITS == 8 else look_up(byte_field(words, half * 4, 4), _LEVEL_TABLE)
    return tl.reshape(bytes_as_subnormals(words), (address.shape[0], 16)) * SUBNORMAL_SCALE - 128


@triton.jit
def _load_scales(address: tl.tensor) -> tl.tensor:
    """Load sixteen float16s a thread, as words, since a wider load would split them between two threads."""
    words = tl.join(aligned_words(address), aligned_words(address + 16))
    halves = tl.join(low_half(words), low_half(words >> 16))
    return tl.reshape(tl.permute(halves, (0, 2, 1, 3)), (address.shape[0], 16))
