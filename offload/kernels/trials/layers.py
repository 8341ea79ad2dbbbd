"""Trials of the kernels that take each token by itself. Each returns the arrays to compare."""

import math
from dataclasses import replace

import numpy as np

from offload.device import Array
from offload.kernels.interface import ExpertWeights, Kernels, Matrix, RoutingWeights, Wave
from offload.kernels.trials.operands import Put, random_floats, random_norm, random_weights
from offload.sizes import round_up
from offload.spec.mixers import ByHead
from offload.spec.mixture import Experts, Routing
from offload.spec.parts import SCALE_BLOCK, Activation, Kind, Linear, Norm
from offload.spec.tensors import FP8
from offload.spec.units import Mlp
from offload.system import IO_ALIGNMENT

# One for each shape of tile.
_TOKEN_COUNTS = 1, 5, 40, 100
_GROUP_SIZES = (1, 2), (3, 17), (70, 9)


def products(kind: Kind, kernels: Kernels, put: Put) -> list[Array]:
    linear = Linear.sample(kind, 96 if kind.transposed else 80, 768)
    matrix, outs = _matrix(linear, put), []
    biased = replace(matrix, bias=put(random_floats(linear.num_outputs) * 20))
    for count in _TOKEN_COUNTS:
        x = put(random_floats(count, linear.num_inputs))
        outs.append(put(random_floats(count, 2 * linear.num_outputs) * 20))
        kernels.linear(x, [matrix, biased], outs[-1], accumulate=count in _TOKEN_COUNTS[::2])
    return outs


def products_by_head(spec: ByHead, kernels: Kernels, put: Put) -> list[Array]:
    format, num_heads, outs = spec.stack.weight.format, 2, []
    height, width = min(spec.shape[0], SCALE_BLOCK if format == FP8 else 64), min(spec.shape[1], 256)
    stack = Linear.sample(Kind(format), num_heads * (spec.first_row + height), width)
    spec = replace(spec, stack=stack, shape=(height, width))
    matrix = _matrix(stack, put)
    for count in _TOKEN_COUNTS:
        x = put(random_floats(count, num_heads, spec.linear.num_inputs))
        outs.append(put(random_floats(count, num_heads, spec.linear.num_outputs)))
        kernels.linear_by_head(x, spec, matrix, outs[-1])
    return outs


def norms(norm: Norm, kernels: Kernels, put: Put) -> list[Array]:
    outs = [put(random_floats(3, 1200) + 1), put(random_floats(21, 128) + 1)]
    for x in outs:
        kernels.normalize(x, random_norm(norm, x.shape[1], put), x)
    return outs


def activations(activation: Activation, kernels: Kernels, put: Put) -> list[Array]:
    outs, shapes = [], [(3, 2400, 1200)]
    shapes += [(3, 1200, 1200)] * (activation not in (Activation.CLAMPED, Activation.CLAMPED_PAIRS))
    shapes += [(21, 1, 1)] * (activation is Activation.SIGMOID)  # a shared expert's gate
    for num_rows, num_inputs, num_outputs in shapes:
        outs.append(put(random_floats(num_rows, num_outputs)))
        kernels.activate(put(random_floats(num_rows, num_inputs) * 4), activation, outs[-1])
    return outs


def experts(mlp: Mlp, kernels: Kernels, put: Put) -> list[Array]:
    """Waves of two experts out of three. Some pairs are in none, and their results must not count."""
    num_tokens, num_chosen, rng = 48, 2, np.random.default_rng(0)
    spec = Experts(_narrowed(mlp), ())
    hidden_size = spec.mlp.output.num_outputs
    rooms: list[np.ndarray] = []  # for each matrix, of both experts, and no two alike
    for linear in spec.linears:
        num_rows, width = linear.weight.shape
        both = random_weights(linear.weight.format, 2 * num_rows + len(rooms), width)[len(rooms) :]
        rooms += [np.resize(data, round_up(data.size, IO_ALIGNMENT)) for data in np.split(both, 2)]
    offsets = np.cumsum([0, *map(len, rooms[:-1])]).reshape(-1, 2).T
    biases = [each.bias and put(random_floats(3 * each.num_outputs)) for each in spec.linears]
    scales = [_scales(each, put, 3) for each in spec.linears]
    weights, outs = ExpertWeights(spec, num_chosen, put(np.concatenate(rooms)), biases, scales), []
    x = put(random_floats(num_tokens, hidden_size) / hidden_size**0.5)
    for first, second in _GROUP_SIZES:
        pairs = rng.permutation(num_tokens * num_chosen)[: first + second].astype(np.int32)
        groups = np.array([[2, 0, first, *offsets[1]], [0, first, len(pairs), *offsets[0]]], np.int64)
        inner, mixed = (put(random_floats(len(pairs), width)) for _, width in spec.mlp.widths)
        results = put(np.full((num_tokens * num_chosen, hidden_size), np.nan, np.float32))
        kernels.experts(x, weights, Wave(groups, put(groups), put(pairs)), inner, mixed, results)
        shares = np.zeros((num_tokens, num_chosen), np.float32)
        shares.flat[pairs] = rng.uniform(0.5, 1, len(pairs))
        outs.append(put(random_floats(num_tokens, hidden_size)))
        kernels.combine(results, put(shares), outs[-1])
    return outs


def routing(spec: Routing, kernels: Kernels, put: Put) -> list[Array]:
    """Wrong choices show in the shares."""
    bias, gains = random_floats(2, spec.num_experts) / 8
    weights = RoutingWeights(spec, spec.bias and put(bias), spec.gains and put(1 + gains))
    choices, shares = (put(np.zeros((5, spec.num_chosen), dtype)) for dtype in (np.int32, np.float32))
    kernels.route(put(random_floats(5, spec.num_experts)), weights, choices, shares)
    return [shares]


def _matrix(linear: Linear, put: Put) -> Matrix:
    data = put(random_weights(linear.weight.format, *linear.weight.shape))
    return Matrix(linear, data, None, _scales(linear, put))


def _scales(linear: Linear, put: Put, num_matrices: int = 1) -> Array | None:
    count = num_matrices * math.prod(linear.scales_shape)
    return put(np.exp(random_floats(count) / 2)) if linear.weight.format == FP8 else None


def _narrowed(mlp: Mlp) -> Mlp:
    size = max(64, *(linear.weight.format.block_size for linear in (*mlp.inputs, mlp.output)))

    def resized(linear: Linear, num_outputs: int) -> Linear:
        return replace(Linear.sample(linear.kind, num_outputs, size), bias=linear.bias)

    inputs = (resized(each, each.num_outputs // mlp.output.num_inputs * size) for each in mlp.inputs)
    return Mlp(tuple(inputs), resized(mlp.output, size), mlp.activation)
