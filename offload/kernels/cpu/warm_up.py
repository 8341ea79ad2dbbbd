"""Compiling, or loading from the cache, every kernel that a model will use, so that its memory is known."""

from dataclasses import replace

import numpy as np

from offload.kernels.cpu.kernels import CpuKernels
from offload.kernels.interface import AttentionWeights, Lookup, Matrix, NormWeights, PagedBatch
from offload.spec.batch import Batch, Segment
from offload.spec.model import Attention, Linear, ModelSpec
from offload.spec.pages import PageLayout

_SIZE = 256  # whole blocks in every format
_MANY_TOKENS = 16


def warm_up(kernels: CpuKernels, spec: ModelSpec, layout: PageLayout) -> None:
    """Runs each on zeros."""
    x, out = np.zeros((2, _MANY_TOKENS, _SIZE), np.float32)
    for kind in spec.kinds:
        linear = Linear.sample(kind, _SIZE, _SIZE)
        matrix = Matrix(linear, np.zeros((_SIZE, linear.weight.row_nbytes), np.uint8), None)
        kernels.use_scratch(np.zeros(kernels.scratch_nbytes([linear], _MANY_TOKENS), np.uint8))
        for num_tokens in (1, _MANY_TOKENS):
            kernels.linear(x[:num_tokens], [matrix], out[:num_tokens])

    for format in {tensor.format for tensor in spec.row_tensors}:
        kernels.decode(np.zeros((1, format.nbytes(_SIZE)), np.uint8), format, out[:1])

    mixer, feed_forward = spec.layers[0]
    kernels.normalize(x, NormWeights(mixer.norm, None, None), out)
    kernels.activate(x, feed_forward.activation, out)

    mixer, layout = Attention.sample(1, 1, mixer.head_dim), replace(layout, num_kv_heads=1)
    batch, pages = Batch.pack([Segment(None, 0, [0])]), np.zeros((1, *layout.shape), np.uint8)
    qkv, mixed = (np.zeros((1, count * mixer.head_dim), np.float32) for count in (3, 1))
    paged = PagedBatch(batch, layout, pages, Lookup.of(batch, np.zeros((1, 1), np.int32)))
    kernels.attend(qkv, AttentionWeights(mixer, None, None, None), paged, 0, mixed)
