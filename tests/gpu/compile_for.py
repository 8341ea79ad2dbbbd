"""Compiles what a 32B model's layers would launch, for a card that is not here, and lists it as JSON.

python -m tests.gpu.compile_for CAPABILITY
"""

import dataclasses
import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from offload.kernels.cuda import TritonKernels
from offload.kernels.interface import AttentionWeights, Lookup, Matrix, NormWeights, PagedBatch
from offload.spec.batch import Batch, Segment
from offload.spec.model import Activation, Attention, Kind, Linear
from offload.spec.pages import PageLayout
from offload.spec.rope import Rope
from offload.spec.tensors import BF16, F16, F32, FORMATS, Q4_K


class Compiler(TritonKernels):
    def __init__(self, precision, capability, compiled):
        super().__init__(precision, tensor_cores=capability >= 80)
        self._compiled = compiled
        self.use_scratch(torch.empty(8 << 20, dtype=torch.uint8))

    def _launch(self, kernel, grid, *arguments, **constants):
        binary = kernel.run(*arguments, grid=grid, warmup=True, **constants)
        facts = {
            "name": binary.name,
            "shared": binary.metadata.shared,
            "tensor_cores": "mma.sync" in binary.asm["ptx"],
        }
        self._compiled[binary.hash] = facts | {key: str(value) for key, value in constants.items()}


def product(kernels, kind, num_tokens):
    linear = Linear.sample(kind, 16, 5120)
    matrix = Matrix(
        linear,
        torch.zeros(linear.weight.shape[0], linear.weight.row_nbytes, dtype=torch.uint8),
        torch.empty(16),
    )
    kernels.linear(torch.empty(num_tokens, 5120), [matrix], torch.empty(num_tokens, 16), accumulate=True)


def attention(kernels, format, head_dim, num_tokens):
    mixer = dataclasses.replace(
        Attention.sample(64, 8, head_dim), rope=Rope(np.ones(head_dim // 2, np.float32))
    )
    norm, layout = NormWeights(mixer.norm, torch.empty(head_dim), None), PageLayout(1, 8, head_dim, format)
    batch = Batch.pack([Segment(0, 2000, [0] * num_tokens)])
    lookup = Lookup(*map(torch.from_numpy, Lookup.of(batch, np.zeros((1, 128), np.int32))))
    paged = PagedBatch(batch, layout, torch.empty(1, *layout.shape, dtype=torch.uint8), lookup)
    weights = AttentionWeights(mixer, torch.empty(head_dim // 2), norm, norm)
    kernels.attend(
        torch.empty(num_tokens, 80 * head_dim), weights, paged, 0, torch.empty(num_tokens, 64 * head_dim)
    )


def main(capability):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    compiled = {}
    usual, exact = (
        Compiler(BF16 if capability >= 80 else F16, capability, compiled),
        Compiler(F32, capability, compiled),
    )
    for format in FORMATS.values():
        for num_tokens in (1, 16, 64, 512):
            product(usual, Kind(format), num_tokens)
    product(usual, Kind(F32, transposed=True), 512)
    product(exact, Kind(Q4_K), 16)
    product(exact, Kind(Q4_K), 64)
    for kernels, format, head_dim in (
        (usual, F16, 128),
        (usual, BF16, 128),
        (usual, F16, 256),
        (exact, F32, 128),
    ):
        for num_tokens in (1, 512):
            attention(kernels, format, head_dim, num_tokens)
    x = torch.empty(1, 8192)
    usual.normalize(x, NormWeights(Attention.sample(1, 1, 2).norm, x, x), x)
    for activation in Activation:
        usual.activate(x, activation, x[:, :4096])
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]))
