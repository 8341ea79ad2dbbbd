"""FP8 matmuls with block scales, against torch's FP8 values multiplied by the scales."""

import os

import numpy as np
import pytest

from offload.ops.linear import MLP, Activation, Linear, Matrix, PerHeadLinear, WeightKind
from offload.ops.moe import ExpertBatch, Experts, ExpertWeights
from offload.quant.formats import FP8
from offload.sizes import ceil_div
from tests.backends.operands import random_weights, randoms

pytestmark = [pytest.mark.full] if "EXPECTED_TARGET" in os.environ else []
few_and_many = pytest.mark.parametrize("num_tokens", [2, 21])


def scaled_matrix(height, width, seed=0):
    """Return an FP8 matrix, whose scales are followed by NaNs in memory, and its true weights."""
    data, values = random_weights(FP8, height + seed, width)
    shape = ceil_div(height, 128), ceil_div(width, 128)
    scales = np.random.default_rng(seed).uniform(1e-4, 1e-3, shape).astype(np.float32)
    weights = values[seed:] * np.kron(scales, np.ones((128, 128)))[:height, :width]
    guarded = np.append(scales, np.full(9, np.nan, np.float32))[: scales.size]
    return Matrix(Linear.sample(WeightKind(FP8), height, width), data[seed:], None, guarded), weights


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())


@few_and_many
def test_partial_blocks_and_absent_scales(cpu, num_tokens):
    matrix, weights = scaled_matrix(384 + 5, 700)
    data, values = random_weights(FP8, 140, 700)
    bare = Matrix(Linear.sample(WeightKind(FP8), 140, 700), data, None)
    x, out = randoms(num_tokens, 700), np.empty((num_tokens, 140 + 389), np.float32)
    cpu.linear(x, [bare, matrix], out)
    assert_close(out[:, :140], x @ values.T)
    assert_close(out[:, 140:], x @ weights.T)


@few_and_many
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("head_rows", "first_row", "height"), [(256, 128, 128), (200, 30, 150)])
def test_heads_take_the_scales_of_their_stack(cpu, num_tokens, transposed, head_rows, first_row, height):
    stack, weights = scaled_matrix(3 * head_rows, 300)
    spec = PerHeadLinear(stack.spec, first_row, (height, 300), transposed)
    heads = weights.reshape(3, head_rows, 300)[:, first_row : first_row + height]
    x = randoms(num_tokens, 3, spec.linear.num_inputs)
    out = np.empty((num_tokens, 3, spec.linear.num_outputs), np.float32)
    cpu.linear_per_head(x, spec, stack, out)
    assert_close(out, np.einsum("thi,hio->tho" if transposed else "thi,hoi->tho", x, heads))


@few_and_many
def test_each_expert_has_its_own_scales(cpu, num_tokens):
    ups, downs = ([scaled_matrix(*shape, seed) for seed in range(3)] for shape in ((140, 300), (300, 140)))
    (up, up_weights), (down, down_weights) = ups[2], downs[2]
    weights = ExpertWeights(
        Experts(MLP((up.spec,), down.spec, Activation.RELU), ()),
        1,
        np.append(up.data, down.data),
        [None, None],
        [np.concatenate([matrix.scales for matrix, _ in matrices]) for matrices in (ups, downs)],
    )
    groups = np.array([[2, 0, num_tokens, 0, up.data.size]])
    x = randoms(num_tokens, 300)
    inner, mixed, results = (np.empty((num_tokens, width), np.float32) for width in (140, 140, 300))
    cpu.experts(
        x, weights, ExpertBatch(groups, groups, np.arange(num_tokens, dtype=np.int32)), inner, mixed, results
    )
    assert_close(results, np.maximum(x @ up_weights.T, 0) @ down_weights.T)
