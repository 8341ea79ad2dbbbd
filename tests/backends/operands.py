"""Random operands, the same each time."""

import gguf
import numpy as np
import torch

from offload.backends.selftest.cases import set_bits
from offload.ops.linear import Norm, NormWeights
from offload.quant.blocks import LAYOUTS
from offload.quant.formats import FP8, MXFP4


def randoms(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def random_norm(size, seed=1):
    return NormWeights(Norm(None, None, 1e-2 * seed), 1 + randoms(seed, size)[0] / 4, None)


def random_weights(format, num_rows, width):
    """Return encoded bytes, at an odd address and between NaNs, and their values from `dequantized`."""
    rng = np.random.default_rng([num_rows, width])
    if format in LAYOUTS:
        blocks = rng.integers(0, 256, (num_rows * width // format.block_size, format.block_nbytes), np.uint8)
        set_factors(blocks, format, rng)
    elif format == FP8:
        blocks = rng.choice(np.setdiff1d(range(256), [0x7F, 0xFF]), (num_rows, width))
    else:
        floats = rng.standard_normal((num_rows, width), np.float32)
        blocks = gguf.quantize(floats, gguf.GGMLQuantizationType[format.name]).view(np.uint8)
    guarded = np.full(blocks.size + 2002, 0xFF, np.uint8)
    data = guarded[1001:-1001].reshape(num_rows, -1)
    data[:] = blocks.reshape(num_rows, -1)
    return data, dequantized(data, format)


def set_factors(blocks, format, rng):
    layout = LAYOUTS[format]
    if format == MXFP4:
        set_bits(blocks, layout.factor, rng.choice([0, *range(122, 130)], len(blocks)))
        return
    for place in (layout.factor, layout.min_factor):
        factors = rng.uniform(-1e-3, 1e-3, len(blocks))  # some are subnormal
        set_bits(blocks, place, factors.astype(np.float16).view(np.uint16))


def dequantized(data, format):
    """Dequantize with an outside reference: the `gguf` package, or torch for FP8."""
    if format == FP8:
        return torch.from_numpy(data.copy()).view(torch.float8_e4m3fn).float().numpy()
    return gguf.dequantize(data.copy(), gguf.GGMLQuantizationType[format.name])
