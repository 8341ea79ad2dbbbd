"""Loads, stores and bit tricks that the kernels share. Pointers are to bytes, and formats go by name.

Quants are read as 32-bit words, so that one operation works on four bytes. A thread holds sixteen bytes,
as one row of a [threads, 4] tensor of words.
"""

from collections.abc import Iterable

import triton
import triton.language as tl

from offload.ops.linear import SCALE_BLOCK

ONES, SIGNS = tl.constexpr(0x01010101), tl.constexpr(0x80808080 - (1 << 32))  # each byte's low and high bit
# Converting an integer is slow, so a byte is read as a subnormal float16, which is this many times too small.
SUBNORMAL_SCALE = tl.constexpr(2.0**24)
FP8_FACTOR = tl.constexpr(256.0)  # makes up for the different exponent biases of FP8 and float16
_BLOCK = tl.constexpr(SCALE_BLOCK)


@triton.jit
def aligned_words(address: tl.tensor) -> tl.tensor:
    """Load sixteen bytes from a multiple of 16, in one instruction."""
    return tl.load(address.to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, 4)[None, :])


@triton.jit
def words_at(address: tl.tensor) -> tl.tensor:
    """Load sixteen bytes from a multiple of 4."""
    start = address.to(tl.pointer_type(tl.int32))
    return as_row(tl.load(start), tl.load(start + 1), tl.load(start + 2), tl.load(start + 3))


@triton.jit
def unaligned_words(address: tl.tensor) -> tl.tensor:
    """Load sixteen bytes from any address, by shifting the aligned words that hold them."""
    excess = address.to(tl.int64).to(tl.int32) & 3
    start = (address + -excess).to(tl.pointer_type(tl.uint32))
    shift = (excess * 8).to(tl.uint64)
    a, b, c, d = tl.load(start), tl.load(start + 1), tl.load(start + 2), tl.load(start + 3)
    e = tl.load(start + 4, excess > 0, 0)
    return as_row(
        _funnel_shift(a, b, shift),
        _funnel_shift(b, c, shift),
        _funnel_shift(c, d, shift),
        _funnel_shift(d, e, shift),
    )


@triton.jit
def load_byte(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.int32)


@triton.jit
def load_nibble(address: tl.tensor, index: tl.tensor) -> tl.tensor:
    return load_byte(address + (index >> 1)) >> (index & 1) * 4 & 15


@triton.jit
def load_short(address: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def load_half(address: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def byte_field(words: tl.tensor, shift: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Extract `WIDTH` bits, from bit `shift` up, of every byte."""
    return words >> shift[:, None] & ONES * ((1 << WIDTH) - 1)


@triton.jit
def bit_to_each_byte(sixteen_bits: tl.tensor) -> tl.tensor:
    return (sixteen_bits[:, None] >> tl.arange(0, 4)[None, :] * 4 & 15) * 0x204081 & ONES


@triton.jit
def look_up(codes: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """Replace each byte, a number under 16, with that entry of a table made by `table_of`."""
    nibbles = _permute(codes | codes >> 4, 0, 0x20)
    low = _permute(TABLE[0], TABLE[1], nibbles & 0x7777)
    high = _permute(TABLE[2], TABLE[3], nibbles & 0x7777)
    return _permute(low, high, nibbles >> 1 & 0x4444 | 0x3210)


def table_of(values: Iterable[int]) -> tl.constexpr:
    """Pack sixteen bytes into four constant words."""
    return tl.constexpr(tuple(memoryview(bytes(values)).cast("i")))


@triton.jit
def bytes_as_subnormals(words: tl.tensor) -> tl.tensor:
    """Return each byte divided by `SUBNORMAL_SCALE`, in order once the last three axes are flattened."""
    return interleaved_halves(words & 0x00FF00FF, words >> 8 & 0x00FF00FF)


@triton.jit
def interleaved_halves(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return join_four(low_half(even), low_half(odd), low_half(even >> 16), low_half(odd >> 16))


@triton.jit
def low_half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def join_four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Stack the tensors within each thread. They are in order once the two new axes are flattened."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def as_row(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.reshape(join_four(a, b, c, d), (a.shape[0], 4))


@triton.jit
def _funnel_shift(low: tl.tensor, high: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return ((high.to(tl.uint64) << 32 | low.to(tl.uint64)) >> shift).to(tl.int32)


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """Pick one of eight bytes for each of four nibbles. The compiler never emits `prmt` for this itself."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, nibbles], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def load_floats(
    data: tl.tensor, index: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if FORMAT == "F32":
        values = tl.load(data.to(tl.pointer_type(tl.float32)) + index, mask, 0.0)
    elif FORMAT == "F16":
        values = tl.load(data.to(tl.pointer_type(tl.float16)) + index, mask, 0.0)
    elif FORMAT == "F8_E4M3":
        values = low_half(fp8_halves(tl.load(data + index, mask, 0).to(tl.int32) << 8)) * FP8_FACTOR
    elif tl.bfloat16 == DTYPE:
        values = tl.load(data.to(tl.pointer_type(tl.bfloat16)) + index, mask, 0.0)
    else:  # Older GPUs have no instruction that converts bfloat16.
        bits = tl.load(data.to(tl.pointer_type(tl.uint16)) + index, mask, 0)
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return downcast(values, DTYPE)


@triton.jit
def store_floats(
    data: tl.tensor, index: tl.tensor, values: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr
) -> None:
    if FORMAT == "F32":
        tl.store(data.to(tl.pointer_type(tl.float32)) + index, values, mask)
    elif FORMAT == "F16":
        tl.store(data.to(tl.pointer_type(tl.float16)) + index, downcast(values, tl.float16), mask)
    else:  # Round to the nearest even bfloat16, and keep NaN.
        bits = values.to(tl.int32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        tl.store(data.to(tl.pointer_type(tl.int16)) + index, rounded.to(tl.int16), mask)


@triton.jit
def fp8_halves(words: tl.tensor) -> tl.tensor:
    """Convert the FP8 in the high byte of each half word to a float16 that is `FP8_FACTOR` times too small.

    GPUs before sm_89 have no instruction for this.
    """
    magnitudes = words >> 1 & 0x3F803F80
    nans = magnitudes + 0x00800080 & 0x40004000
    return words & 0x80008000 - (1 << 32) | magnitudes | nans


@triton.jit
def load_fp8_scales(scales: tl.tensor, row: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Return the block scales of FP8 weights, or ones if they have none."""
    if scales is None:
        values = tl.full(row.shape, 1.0, tl.float32)
    else:
        values = tl.load(scales + (row // _BLOCK * count_fp8_scales(1, width) + column // _BLOCK))
    return values


@triton.jit
def count_fp8_scales(height: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (height + _BLOCK - 1) // _BLOCK * ((width + _BLOCK - 1) // _BLOCK)


@triton.jit
def downcast(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert to `DTYPE`. float16 saturates, and NaN survives to be reported."""
    if tl.float16 == DTYPE and values.dtype == tl.float32:
        values = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values))
    return values.to(DTYPE)
