"""Norms, activation functions and weighted sums."""

import triton
import triton.language as tl

from offload.ops.linear import CLAMP_LIMIT, CLAMP_SLOPE, ROOT_FLOOR

_LIMIT, _SLOPE, _FLOOR = tl.constexpr(CLAMP_LIMIT), tl.constexpr(CLAMP_SLOPE), tl.constexpr(ROOT_FLOOR)


@triton.jit(do_not_specialize=["num_rows"])
def normalize(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, num_rows: tl.tensor, width: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program is `ROWS` rows."""
    rows, channels = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    index, inside = rows * width + channels, (rows < num_rows) & (channels < width)
    values = tl.load(x + index, inside, 0.0)
    if CENTRED:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / width, 0.0)
    values *= inverse_root_mean_square(values, width, eps)
    if weight is not None:
        values *= tl.load(weight + channels, channels < width)
    if bias is not None:
        values += tl.load(bias + channels, channels < width)
    tl.store(out + index, values, inside)


@triton.jit
def inverse_root_mean_square(values: tl.tensor, count: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return 1.0 / tl.sqrt(tl.sum(values * values, -1, keep_dims=True) / count + eps)


@triton.jit(do_not_specialize=["num_rows"])
def activate(
    x: tl.tensor, out: tl.tensor, num_rows: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """A program is `RUN` results, of however many rows."""
    index = tl.program_id(0) * RUN + tl.arange(0, RUN)
    inside = index < num_rows * width
    if ACTIVATION == "CLAMPED_PAIRS":
        gate, up = tl.load(x + 2 * index, inside, 0.0), tl.load(x + 2 * index + 1, inside, 0.0)
    elif GATED:
        inputs = x + index + index // width * width
        gate, up = tl.load(inputs, inside, 0.0), tl.load(inputs + width, inside, 0.0)
    else:
        gate, up = tl.load(x + index, inside, 0.0), 1.0
    # Comparisons rather than `minimum` and `maximum`, so that NaN survives to be reported.
    if ACTIVATION == "SILU":
        result = gate * tl.sigmoid(gate)
    elif ACTIVATION == "RELU":
        result = tl.where(gate < 0, 0.0, gate)
    elif ACTIVATION == "GELU":
        result = gate * 0.5 * (1 + tl.erf(gate * 0.7071067811865476))
    elif ACTIVATION == "GELU_TANH":
        result = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif ACTIVATION == "SIGMOID":
        result = tl.sigmoid(gate)
    elif ACTIVATION == "ROOT_SIGMOID":
        root = tl.sqrt(tl.where(tl.abs(gate) < _FLOOR, _FLOOR, tl.abs(gate)))
        result = tl.sigmoid(tl.where(gate == 0, 0.0, tl.where(gate < 0, -root, root)))
    else:
        tl.static_assert(ACTIVATION == "CLAMPED" or ACTIVATION == "CLAMPED_PAIRS")
        gate = tl.where(gate > _LIMIT, _LIMIT, gate)
        result = gate * tl.sigmoid(gate * _SLOPE)
        up = tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up)) + 1
    tl.store(out + index, result * up, inside)


@triton.jit
def combine(
    results: tl.tensor, shares: tl.tensor, out: tl.tensor, width: tl.tensor,
    CHOSEN: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """A program is `RUN` channels of one token."""
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    sums = tl.full((RUN,), 0.0, tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        share = tl.load(shares + pair)
        sums += share * tl.load(
            results + pair * width + channels, channels < tl.where(share != 0, width, 0), 0.0
        )
    tl.store(out + token * width + channels, sums, channels < width)
