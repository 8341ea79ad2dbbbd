import contextlib
import os

import numpy as np
import pytest

from offload.backends.cpu.kernels import CpuKernels


@pytest.fixture(scope="module")
def kernel_sets():
    with (
        contextlib.closing(CpuKernels(3, exact=True)) as exact,
        contextlib.closing(CpuKernels(2, exact=False)) as fast,
    ):
        assert fast.target.name == os.environ.get("EXPECTED_TARGET", fast.target.name)
        for kernels in (exact, fast):
            kernels.use_scratch(np.full(8 << 20, 0xFF, np.uint8))  # stale bytes read as NaN
        yield {"exact": exact, "fast": fast}


@pytest.fixture
def cpu(kernel_sets):
    return kernel_sets["exact"]
