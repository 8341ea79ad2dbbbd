"""Compiles matmul kernels for ARM on any machine, without running them, and counts their instructions.

    python -m tests.arm.cross dotprod,i8mm Q4_K:1 Q4_K:8    # the features, then each FORMAT:TOKENS

It prints JSON, with the counts for the block that multiplies most in each kernel.
As on macOS, LLVM itself detects no feature.
"""

import collections
import json
import re
import sys

import numpy as np
from llvmlite import binding

MULTIPLICATIONS = "smmla", "sdot", "smlal", "smull", "fmla"


def pretend_to_be_arm(features):
    """This must come before numba is imported."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
    binding.get_host_cpu_name = lambda: "generic"
    binding.get_host_cpu_features = binding.FeatureMap
    from offload import system
    from offload.backends.cpu import jit

    system.arm_features = lambda: features
    jit._cache_folder = lambda: None  # Cached code has no assembly.


def assembly(format_name, num_tokens):
    import numba

    from offload.backends.cpu.kernels import CpuKernels
    from offload.ops.linear import Linear, Matrix, WeightKind
    from offload.quant.formats import FORMATS

    launches = []
    kernels = CpuKernels(1, exact=False)
    kernels.pool.record = lambda kernel, tasks, grain, arguments, repeat: launches.append((kernel, arguments))
    linear = Linear.sample(WeightKind(FORMATS[format_name]), 256, 256)
    x = np.empty((num_tokens, 256), np.float32)
    kernels.linear(x, [Matrix(linear, np.empty((256, linear.weight.row_nbytes), np.uint8), None)], x)
    kernel, arguments = launches[-1]
    signature = tuple(map(numba.typeof, (kernels.pool.control, 0, 0, arguments, 0)))
    kernel.compile(signature)
    return kernel.inspect_asm(signature)


def busiest_block(text):
    """Return the instructions of the straight run of code that has the most multiplications."""
    runs = re.split(r"\n\.LBB|\n\t(?:b\.\w+|cbn?z|tbn?z)\t.*", text)
    blocks = [re.findall(r"^\t([a-z].*)", block, re.MULTILINE) for block in runs]
    return max(blocks, key=lambda lines: sum(line.startswith(MULTIPLICATIONS) for line in lines))


def main(features, *cases):
    pretend_to_be_arm(set(features.split(",")) - {""})
    counts = {}
    for case in cases:
        name, num_tokens = case.split(":")
        lines = busiest_block(assembly(name, int(num_tokens)))
        counts[case] = dict(collections.Counter(re.match(r"\w+", line)[0] for line in lines).most_common())
        counts[case]["spills"] = sum(bool(re.search(r"\bq\d+, \[(sp|x29)", line)) for line in lines)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
