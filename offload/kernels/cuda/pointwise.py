"""Norms and activation functions."""

import triton
import triton.language as tl


@triton.jit
def normalize(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, width: tl.tensor, eps: tl.tensor,
    CENTRED: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program is a token."""
    channels = tl.arange(0, WIDTH)
    index, inside = tl.program_id(0) * width + channels, channels < width
    values = tl.load(x + index, inside, 0.0)
    if CENTRED:
        values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values *= inverse_root_mean_square(values, width, eps)
    if weight is not None:
        values *= tl.load(weight + channels, inside)
    if bias is not None:
        values += tl.load(bias + channels, inside)
    tl.store(out + index, values, inside)


@triton.jit
def inverse_root_mean_square(values: tl.tensor, count: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return 1.0 / tl.sqrt(tl.sum(values * values) / count + eps)


@triton.jit
def activate(
    x: tl.tensor, out: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """A program is `RUN` values of one token."""
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    inputs, inside = x + token * width * (2 if GATED else 1) + channels, channels < width
    gate = tl.load(inputs, inside, 0.0)
    if ACTIVATION == "SILU":
        result = gate * tl.sigmoid(gate)
    elif ACTIVATION == "RELU":
        result = tl.where(gate < 0, 0.0, gate)
    elif ACTIVATION == "GELU":
        result = gate * 0.5 * (1 + tl.erf(gate * 0.7071067811865476))
    else:
        tl.static_assert(ACTIVATION == "GELU_TANH")
        result = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    if GATED:
        result *= tl.load(inputs + width, inside, 0.0)
    tl.store(out + token * width + channels, result, inside)
