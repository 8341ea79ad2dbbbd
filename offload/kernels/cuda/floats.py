"""Reading and writing floats of each format. Pointers are to bytes, and a format is given by its name."""

import triton
import triton.language as tl

from offload.kernels.cuda.words import low_half
from offload.spec.parts import SCALE_BLOCK

FP8_FACTOR = tl.constexpr(256.0)  # between its exponent's bias and float16's

_BLOCK = tl.constexpr(SCALE_BLOCK)


@triton.jit
def load_floats(
    data: tl.tensor, index: tl.tensor, mask: tl.tensor,
    FORMAT: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if FORMAT == "F32":
        values = tl.load(data.to(tl.pointer_type(tl.float32)) + index, mask, 0.0)
    elif FORMAT == "F16":
        values = tl.load(data.to(tl.pointer_type(tl.float16)) + index, mask, 0.0)
    elif FORMAT == "F8_E4M3":
        values = low_half(fp8_halves(tl.load(data + index, mask, 0).to(tl.int32) << 8)) * FP8_FACTOR
    elif tl.bfloat16 == DTYPE:
        values = tl.load(data.to(tl.pointer_type(tl.bfloat16)) + index, mask, 0.0)
    else:  # by its bits, since older cards have no instruction for it
        bits = tl.load(data.to(tl.pointer_type(tl.uint16)) + index, mask, 0)
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return narrow(values, DTYPE)


@triton.jit
def store_floats(
    data: tl.tensor, index: tl.tensor, values: tl.tensor, mask: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:  # fmt: skip
    if FORMAT == "F32":
        tl.store(data.to(tl.pointer_type(tl.float32)) + index, values, mask)
    elif FORMAT == "F16":
        tl.store(data.to(tl.pointer_type(tl.float16)) + index, narrow(values, tl.float16), mask)
    else:
        bits = values.to(tl.int32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        tl.store(data.to(tl.pointer_type(tl.int16)) + index, rounded.to(tl.int16), mask)


@triton.jit
def fp8_halves(words: tl.tensor) -> tl.tensor:
    """The high byte of each half of a word, as a float16 that is `FP8_FACTOR` times too small.

    Cards before sm_89 have no instruction for it.
    """
    sizes = words >> 1 & 0x3F803F80
    not_numbers = sizes + 0x00800080 & 0x40004000
    return words & 0x80008000 - (1 << 32) | sizes | not_numbers


@triton.jit
def load_scales(scales: tl.tensor, row: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Those of FP8 weights, which may have none."""
    if scales is None:
        values = tl.full(row.shape, 1.0, tl.float32)
    else:
        values = tl.load(scales + (row // _BLOCK * count_scales(1, width) + column // _BLOCK))
    return values


@triton.jit
def count_scales(height: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (height + _BLOCK - 1) // _BLOCK * ((width + _BLOCK - 1) // _BLOCK)


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float16 saturates, and NaN survives to be reported."""
    if tl.float16 == DTYPE and values.dtype == tl.float32:
        values = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values))
    return values.to(DTYPE)
