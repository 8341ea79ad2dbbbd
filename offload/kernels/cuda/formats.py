"""Decoding each format in registers. Pointers are to bytes, and a format is given by its name."""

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


@triton.jit
def load_groups(
    data: tl.tensor, row: tl.tensor, group: tl.tensor, row_groups: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Groups of 32 quantized weights as float32: [rows, groups, 32], from [rows, 1, 1] and [1, groups, 1]."""
    lane = tl.arange(0, 32)[None, None, :]
    index = row.to(tl.int64) * row_groups + group
    part = group % 8  # of a block of 256
    if FORMAT == "Q8_0":
        block = data + index * 34
        weights = _half(block) * _number(_byte(block + 2 + lane) ^ 128, 128)
    elif FORMAT == "Q4_0":
        block = data + index * 18
        weights = _half(block) * _number(_byte(block + 2 + lane % 16) >> lane // 16 * 4 & 15, 8)
    elif FORMAT == "Q5_0":
        block = data + index * 22
        low = _byte(block + 6 + lane % 16) >> lane // 16 * 4 & 15
        weights = _half(block) * _number(low | (_byte(block + 2 + lane // 8) >> lane % 8 & 1) << 4, 16)
    elif FORMAT == "Q4_K":
        block = data + index // 8 * 144
        weights = _with_minimum(block, part, _byte(block + 16 + part // 2 * 32 + lane) >> part % 2 * 4 & 15)
    elif FORMAT == "Q5_K":
        block = data + index // 8 * 176
        low = _byte(block + 48 + part // 2 * 32 + lane) >> part % 2 * 4 & 15
        weights = _with_minimum(block, part, low | (_byte(block + 16 + lane) >> part & 1) << 4)
    else:
        tl.static_assert(FORMAT == "Q6_K")
        block = data + index // 8 * 210
        low = _byte(block + part // 4 * 64 + part % 2 * 32 + lane) >> part // 2 % 2 * 4 & 15
        high = _byte(block + 128 + part // 4 * 32 + lane) >> part % 4 * 2 & 3
        first = _number(_byte(block + 192 + 2 * part) ^ 128, 128)
        second = _number(_byte(block + 193 + 2 * part) ^ 128, 128)
        weights = _half(block + 208) * tl.where(lane < 16, first, second) * _number(low | high << 4, 32)
    return weights


@triton.jit
def _with_minimum(block: tl.tensor, part: tl.tensor, quants: tl.tensor) -> tl.tensor:
    """Twelve bytes hold eight scales and eight minimums, of six bits each."""
    scale, minimum = _byte(block + 4 + part % 4), _byte(block + 8 + part % 4)
    nibbles = _byte(block + 12 + part % 4)
    scale = tl.where(part < 4, scale & 63, nibbles & 15 | scale >> 6 << 4)
    minimum = tl.where(part < 4, minimum & 63, nibbles >> 4 | minimum >> 6 << 4)
    return _half(block) * _number(scale, 0) * _number(quants, 0) - _half(block + 2) * _number(minimum, 0)


@triton.jit
def _byte(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.int32)


@triton.jit
def _half(address: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _number(bits: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """`bits - ZERO` as float32, through the mantissa of 2**23: the conversion instruction is a slow one."""
    return (bits | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
