"""Random operands, the same each time."""

import gguf
import numpy as np

from offload.kernels.interface import NormWeights
from offload.spec.parts import Norm
from offload.spec.tensors import MXFP4

FACTOR_BYTES = {"Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def randoms(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def random_norm(size, seed=1):
    return NormWeights(Norm(None, None, 1e-2 * seed), 1 + randoms(seed, size)[0] / 4, None)


def random_weights(format, num_rows, width):
    """The bytes, at an odd address and between NaNs, and their values according to the `gguf` package."""
    rng, kind = np.random.default_rng([num_rows, width]), gguf.GGMLQuantizationType[format.name]
    if format.block_size == 1:
        blocks = gguf.quantize(rng.standard_normal((num_rows, width), np.float32), kind).view(np.uint8)
    else:
        blocks = rng.integers(0, 256, (num_rows * width // format.block_size, format.block_nbytes), np.uint8)
    for offset in FACTOR_BYTES.get(format.name, ()):
        factors = rng.uniform(-1e-3, 1e-3, (len(blocks), 1))  # some are subnormal
        blocks[:, offset : offset + 2] = factors.astype(np.float16).view(np.uint8)
    if format == MXFP4:
        blocks[:, 0] = rng.choice([0, *range(122, 130)], len(blocks))
    guarded = np.full(blocks.size + 2002, 0xFF, np.uint8)
    data = guarded[1001:-1001].reshape(num_rows, -1)
    data[:] = blocks.reshape(num_rows, -1)
    return data, gguf.dequantize(data.copy(), kind)
