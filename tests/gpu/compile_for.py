"""Compiles what the self-test launches, for a GPU that need not be present, and lists it as JSON.

python -m tests.gpu.compile_for CAPABILITY [all]

Without `all`, it takes each kernel's body once, and the variants that need the most shared memory.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from offload.backends.cuda.kernels import TritonKernels
from offload.backends.selftest.cases import PRESENT
from offload.backends.selftest.run import KernelNeeds
from offload.ops.attention import Heads
from offload.ops.linear import WeightKind
from offload.quant.formats import BF16, F16, F32, FORMATS, FP8, IQ2_XS, IQ4_XS, Q6_K


class Compiler(TritonKernels):
    def __init__(self, precision, capability, wanted):
        super().__init__(precision, tensor_cores=capability >= 80)
        self.compiled = {}
        self._wanted = wanted
        self.use_scratch(torch.empty(8 << 20, dtype=torch.uint8))

    def _launch(self, kernel, grid, *arguments, **constants):
        key = self._wanted(kernel.__name__, SimpleNamespace(**constants))
        if key and key not in self.compiled:
            binary = kernel.run(*arguments, grid=grid, warmup=True, **constants)
            self.compiled[key] = {
                "name": binary.name,
                "shared": binary.metadata.shared,
                "tensor_cores": "mma.sync" in binary.asm["ptx"],
                **{name: str(value) for name, value in constants.items()},
            }


def every_variant(name, constants):
    return name, str(constants)


def representative_variant(name, constants):
    if name == "dense_matmul":
        format, tokens = constants.FORMAT, constants.TOKENS
        return (tokens == 1 or format in ("F32", "Q6_K")) and (name, format, tokens)
    if name == "attend":
        return name, constants.DIM, constants.QUERIES, constants.BITS
    if name == "write_kv":
        return name, constants.BITS
    return name, getattr(constants, "ACTIVATION", None)


def main(capability, everything):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    precision = BF16 if capability >= 80 else F16
    samples = KernelNeeds.all(precision).operands
    _, latent, sparse = (sample for sample in samples if isinstance(sample, Heads))
    heads = [sparse, latent, replace(Heads.sample(4, 1, 256), sinks=PRESENT)]
    others = [sample for sample in samples if not isinstance(sample, Heads)]
    if everything:
        operands = dict.fromkeys([*map(WeightKind, FORMATS.values()), *others, *heads])
        runs = [KernelNeeds(precision, operands), KernelNeeds.all(F32)]
        runs += [KernelNeeds(precision, heads, bits) for bits in (8, 4)]
    elif capability < 80:
        runs = [KernelNeeds(precision, [WeightKind(Q6_K), WeightKind(FP8), WeightKind(IQ4_XS), latent])]
    else:
        runs = [
            KernelNeeds(precision, [*others, *heads]),
            KernelNeeds(precision, [WeightKind(IQ2_XS), Heads.sample(1, 1, 64)], bits=4),
        ]
    compiled = []
    for needs in runs:
        kernels = Compiler(
            needs.cache_format, capability, every_variant if everything else representative_variant
        )
        for _, case in needs.cases(on_cpu=False):
            case(kernels, torch.tensor)
        compiled += kernels.compiled.values()
    print(json.dumps(compiled))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] == ["all"])
