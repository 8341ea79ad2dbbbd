"""Reading and writing floats of each format. Pointers are to bytes, and a format is given by its name."""

import triton
import triton.language as tl


@triton.jit
def load_floats(
    data: tl.tensor, index: tl.tensor, mask: tl.tensor,
    FORMAT: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if FORMAT == "F32":
        values = tl.load(data.to(tl.pointer_type(tl.float32)) + index, mask, 0.0)
    elif FORMAT == "F16":
        values = tl.load(data.to(tl.pointer_type(tl.float16)) + index, mask, 0.0)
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
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float16 saturates, and NaN survives to be reported."""
    if tl.float16 == DTYPE and values.dtype == tl.float32:
        values = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values))
    return values.to(DTYPE)
