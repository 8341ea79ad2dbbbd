"""Random operands for the self-test, which are the same on every run."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from offload.ops.device import Array
from offload.ops.linear import Norm, NormWeights, Vector
from offload.quant.blocks import LAYOUTS, Bits
from offload.quant.formats import BF16, F16, F32, FP8, Format, TensorInfo

Put = Callable[[np.ndarray], Array]  # copies an operand to where the kernels run

PRESENT = Vector(TensorInfo("sample", Path(), 0, (1,), F32))  # for where only its presence matters


def random_floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def random_weights(format: Format, num_rows: int, width: int) -> np.ndarray:
    """Return encoded rows in which every bit varies, and the largest weights are near 1."""
    if format == BF16:
        return (random_floats(num_rows, width).view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    if format in (F32, F16):
        return (
            random_floats(num_rows, width).astype(np.float16 if format == F16 else np.float32).view(np.uint8)
        )
    rng = np.random.default_rng(width)
    blocks = rng.integers(0, 256, (num_rows * width // format.block_size, format.block_nbytes), np.uint8)
    if format == FP8:
        blocks &= 0xBF  # This keeps them under 2, and so never NaN.
        return blocks.reshape(num_rows, -1)
    layout = LAYOUTS[format]
    if layout.exponent_bias is not None:
        set_bits(blocks, layout.factor, layout.exponent_bias - rng.integers(2, 5, len(blocks)))
        return blocks.reshape(num_rows, -1)
    num_scales = 2 ** max(bits.to + bits.width for bits in layout.scale(0)) if layout.scale else 1
    largest = 2**layout.quant_width * min(num_scales, 64) * layout.multiplier
    for field in (layout.factor, layout.min_factor):
        set_bits(blocks, field, (rng.uniform(1, 2, len(blocks)) / largest).astype(np.float16).view(np.uint16))
    return blocks.reshape(num_rows, -1)


def set_bits(blocks: np.ndarray, field: Iterable[Bits], values: np.ndarray) -> None:
    """Write one of `values` into `field` of each block."""
    for bits in field:
        others = blocks[:, bits.offset] & (0xFF ^ bits.mask >> bits.to << bits.shift)
        blocks[:, bits.offset] = others | (values & bits.mask) >> bits.to << bits.shift


def random_norm(norm: Norm, size: int, put: Put, seed: int = 0) -> NormWeights:
    weight, bias = 1 + random_floats(2 + seed, size)[:2] / 4
    return NormWeights(norm, norm.weight and put(weight), norm.bias and put(bias))
