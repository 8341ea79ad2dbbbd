"""Norms and activation functions."""

import math

import numpy as np
from numba import types

from offload.device import Array
from offload.kernels.cpu.jit import native
from offload.kernels.cpu.memory import address_of, float_pointer
from offload.kernels.cpu.pool import Body, kernel
from offload.kernels.cpu.vectors import F32, I32, ROUNDER, Emitter, Value, emitted
from offload.spec.model import Activation

ACTIVATION_RUN = 2048  # values in one task

_LN2_HIGH = 355 / 512  # few enough bits that its multiples are exact


def exp(x: Value) -> Value:
    """To within 2e-7. Zero below -87, saturating above 88, and NaN for NaN."""
    clamped = x.at_least(-87.0).at_most(88.0)
    shifted = clamped.fma(1 / math.log(2), ROUNDER)
    power = shifted.view(I32) - x.like(ROUNDER).view(I32)
    rest = power.to(F32).fma(_LN2_HIGH - math.log(2), power.to(F32).fma(-_LN2_HIGH, clamped))
    series = x.like(1 / math.factorial(6))
    for degree in reversed(range(6)):
        series = series.fma(rest, 1 / math.factorial(degree))
    return x.like(0.0).where(x.compare("<", -87.0), series * ((power + 127) << 23).view(F32))


@emitted(types.float32)
def _sigmoid(e: Emitter, x: Value) -> Value:
    return x.like(1.0) / (exp(x * -1.0) + 1.0)


@native
def _silu(x: float) -> float:
    return x * _sigmoid(x)  # type: ignore[no-any-return]


@native
def _relu(x: np.float32) -> np.float32:
    return np.float32(0) if x < 0 else x


@native
def _gelu(x: np.float32) -> np.float32:
    return np.float32(x * 0.5 * (1 + math.erf(x * 0.5**0.5)))


@native
def _gelu_tanh(x: np.float32) -> np.float32:
    inner = np.float32(2 * (2 / math.pi) ** 0.5) * (x + np.float32(0.044715) * x * x * x)
    return x * _sigmoid(inner)  # type: ignore[no-any-return]


_FUNCTIONS = {
    Activation.SILU: _silu,
    Activation.RELU: _relu,
    Activation.GELU: _gelu,
    Activation.GELU_TANH: _gelu_tanh,
}


@kernel
def activate(activation: Activation) -> Body:
    """A task is `ACTIVATION_RUN` values of one token."""
    function = _FUNCTIONS[activation]

    def body(start: int, stop: int, workspace: int, x: Array, out: Array) -> None:
        width = out.shape[1]
        num_runs = (width + ACTIVATION_RUN - 1) // ACTIVATION_RUN
        for task in range(start, stop):
            token, first = task // num_runs, task % num_runs * ACTIVATION_RUN
            inputs = address_of(x) + 4 * (token * x.shape[1] + first)
            gates, ups = float_pointer(inputs), float_pointer(inputs + 4 * width)
            results = float_pointer(address_of(out) + 4 * (token * width + first))
            for i in range(min(ACTIVATION_RUN, width - first)):
                results[i] = function(gates[i]) * ups[i] if x.shape[1] > width else function(gates[i])

    return body


@native
def normalize_row(
    source: int, target: int, size: int, weight: Array, bias: Array, eps: float, centred: bool
) -> None:
    """An empty weight or bias is an absent one."""
    x, out = float_pointer(source), float_pointer(target)
    mean = squares = np.float32(0)
    if centred:
        for i in range(size):
            mean += x[i]
        mean /= np.float32(size)
    for i in range(size):
        squares += (x[i] - mean) * (x[i] - mean)
    scale = np.float32(1 / math.sqrt(squares / size + eps))
    for i in range(size):
        value = (x[i] - mean) * scale
        if len(weight):
            value *= weight[i]
        out[i] = value + bias[i] if len(bias) else value


@kernel
def normalize() -> Body:
    """A task is a token."""

    def body(
        start: int, stop: int, workspace: int,
        x: Array, weight: Array, bias: Array, eps: float, centred: bool, out: Array,
    ) -> None:  # fmt: skip
        size = x.shape[1]
        for token in range(start, stop):
            offset = 4 * token * size
            normalize_row(address_of(x) + offset, address_of(out) + offset, size, weight, bias, eps, centred)

    return body
