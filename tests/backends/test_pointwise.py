"""Norms and activations against the torch reference."""

import numpy as np
import pytest

from offload.backends.reference.kernels import ReferenceKernels
from offload.ops.linear import Activation, Norm, NormWeights
from tests.backends.operands import randoms


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("shape", [(3, 2101), (70, 1)], ids=str)
def test_activations(cpu, activation, shape):
    for parts in (2,) if activation >= Activation.CLAMPED else (1, 2):
        x = 4 * randoms(shape[0], shape[1] * parts)
        x.flat[:7] = [-1e4, -90, 0, 90, 1e4, 1e-9, np.nan]
        out, expected = np.empty((2, *shape), np.float32)
        ReferenceKernels().activate(x, activation, expected)
        if parts == 1:
            out = x
        cpu.activate(x, activation, out)
        np.testing.assert_allclose(out, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("width", [1, 128, 301])
def test_norms(cpu, centred, width):
    weight, bias = randoms(2, width)
    norm = NormWeights(Norm(None, None, 1e-3, centred), weight, bias if centred else None)
    x, expected = randoms(70, width) + 3, np.empty((70, width), np.float32)
    ReferenceKernels().normalize(x, norm, expected)
    cpu.normalize(x, norm, x)
    np.testing.assert_allclose(x, expected, atol=1e-5)
