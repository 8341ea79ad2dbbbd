"""The part of `emulated.py` that runs under QEMU, where there is no torch. It only computes."""

import contextlib
import itertools
import pickle
import sys
from pathlib import Path

import numpy as np

from offload import LLM
from offload.backends.cpu.kernels import CpuKernels
from offload.backends.cpu.target import target
from offload.ops.linear import Linear, Matrix, WeightKind
from offload.quant.formats import FORMATS
from tests import rig


def multiply(format_name, data, x, cuts):
    """Return the products for all the tokens at once, and for the batches between the cuts."""
    matrix = Matrix(Linear.sample(WeightKind(FORMATS[format_name]), len(data), x.shape[1]), data, None)
    whole, parts = np.empty((2, len(x), len(data)), np.float32)
    with contextlib.closing(CpuKernels(2, exact=False)) as kernels:
        kernels.use_scratch(np.full(1 << 20, 0xFF, np.uint8))
        kernels.linear(x, [matrix], whole)
        for first, stop in itertools.pairwise(cuts):
            kernels.linear(x[first:stop], [matrix], parts[first:stop])
    return whole, parts


def run_model(folder, token_ids, num_generated):
    """Return the logits with weights streamed from disk, those of one token at a time, and a reply's ids."""
    streamed = rig.run_logits(folder, token_ids, exact=False, change=rig.streaming(range(3), 2))
    with rig.open_runner(folder, exact=False) as runner:
        decoded = rig.logits_of(runner, token_ids, num_decoded=len(token_ids) - 3)
    with LLM(folder, context=64, threads=2, draft="none") as llm:
        reply = llm.generate(token_ids, max_tokens=num_generated, temperature=0, ignore_eos=True)
    return streamed, decoded, reply.token_ids


if __name__ == "__main__":
    path = Path(sys.argv[1])
    function, arguments = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps((target().name, globals()[function](*arguments))))
