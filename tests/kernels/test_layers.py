"""Attention, norms and activations against the torch reference. `test_targets` reruns this file."""

import contextlib

import numpy as np
import pytest

from offload.kernels.cpu import CpuKernels
from offload.kernels.interface import AttentionWeights, Lookup, NormWeights, PagedBatch
from offload.kernels.reference import ReferenceKernels
from offload.spec.batch import Batch, Segment
from offload.spec.model import Activation, Attention, Norm
from offload.spec.pages import PageLayout
from offload.spec.rope import Rope
from offload.spec.tensors import BF16, F16, F32


@pytest.fixture(scope="module")
def cpu():
    with contextlib.closing(CpuKernels(3, exact=True)) as kernels:
        yield kernels


def randoms(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("gated", [False, True])
def test_activations(cpu, activation, gated):
    x = 4 * randoms(3, 2100 * (1 + gated))
    x[0, :5] = [-1e4, -90, 0, 90, 1e4]
    out, expected = np.empty((2, 3, 2100), np.float32)
    cpu.activate(x, activation, out)
    ReferenceKernels().activate(x, activation, expected)
    np.testing.assert_allclose(out, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("centred", [False, True])
def test_norms(cpu, centred):
    norm = NormWeights(Norm(None, None, 1e-3, centred), randoms(1, 301)[0], randoms(301) if centred else None)
    x, expected = randoms(70, 301) + 3, np.empty((70, 301), np.float32)
    ReferenceKernels().normalize(x, norm, expected)
    cpu.normalize(x, norm, x)
    np.testing.assert_allclose(x, expected, atol=1e-5)


@pytest.mark.parametrize(("format", "tolerance"), [(F32, 2e-5), (F16, 2e-3), (BF16, 2e-2)], ids=str)
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "window", "interleaved"),
    [(2, 2, 64, None, False), (14, 2, 20, 270, True), (50, 1, 8, 5, False), (1, 1, 1024, None, False)],
)
def test_attention_over_scattered_pages(
    cpu, format, tolerance, num_heads, num_kv_heads, head_dim, window, interleaved
):
    rope = Rope(np.geomspace(1, 1e-3, head_dim // 2, dtype=np.float32), 1.1, interleaved)
    shape = (num_heads, num_kv_heads, head_dim, head_dim**-0.5, window, rope)
    spec = Attention("attention", None, False, (), None, 1, *shape, None, None)
    norm = (
        NormWeights(Norm(None, None, 1e-6, False), 1 + randoms(head_dim) / 4, None) if interleaved else None
    )
    weights, layout = (
        AttentionWeights(spec, rope.frequencies, norm, norm),
        PageLayout(1, num_kv_heads, head_dim, format),
    )
    tables = np.random.default_rng(0).permutation(24).astype(np.int32).reshape(2, 12)
    tree = [-1, 0, 0, 1, -1, 3, 2, 5, 4, 7, 9, 10]
    batches = [
        [Segment("a", 0, [0] * 290), Segment("b", 0, [0] * 3)],
        [Segment("a", 290, [0]), Segment("b", 3, [0] * 40)],
        [Segment("a", 291, [0] * len(tree), parents=tree), Segment("b", 43, [0])],
    ]
    results = []
    for kernels in (cpu, ReferenceKernels()):
        pages = np.full((25, *layout.shape), 0xFF, np.uint8)  # unwritten slots hold NaN
        outs = []
        for batch in map(Batch.pack, batches):
            qkv = randoms(len(batch), (num_heads + 2 * num_kv_heads) * head_dim)
            outs.append(np.empty((len(batch), num_heads * head_dim), np.float32))
            for first in range(0, len(batch), 100):
                part = slice(first, first + 100)
                kernels.attend(
                    qkv[part],
                    weights,
                    PagedBatch(batch, layout, pages, Lookup.of(batch, tables)),
                    first,
                    outs[-1][part],
                )
        assert (pages[24] == 0xFF).all()  # nobody's
        results.append(np.concatenate(outs))
    assert np.isfinite(results[0]).all()
    np.testing.assert_allclose(*results, atol=tolerance)
