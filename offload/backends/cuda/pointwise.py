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
    """Apply RMSNorm, or LayerNorm if `CENTRED`. A program takes `ROWS` rows."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    index = rows * width + channels
    mask = (rows < num_rows) & (channels < width)
    values = tl.load(x + index, mask, 0.0)
    if CENTRED:
        values = tl.where(mask, values - tl.sum(values, 1)[:, None] / width, 0.0)
    values *= inverse_rms(values, width, eps)
    if weight is not None:
        values *= tl.load(weight + channels, channels < width)
    if bias is not None:
        values += tl.load(bias + channels, channels < width)
    tl.store(out + index, values, mask)


@triton.jit
def inverse_rms(values: tl.tensor, count: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return 1.0 / tl.sqrt(tl.sum(values * values, -1, keep_dims=True) / count + eps)


@triton.jit(do_not_specialize=["num_rows"])
def activate(
    x: tl.tensor, out: tl.tensor, num_rows: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < num_rows * width
    if ACTIVATION == "CLAMPED_PAIRS":
        gate, up = tl.load(x + 2 * index, mask, 0.0), tl.load(x + 2 * index + 1, mask, 0.0)
    elif GATED:
        inputs = x + index + index // width * width
        gate, up = tl.load(inputs, mask, 0.0), tl.load(inputs + width, mask, 0.0)
    else:
        gate, up = tl.load(x + index, mask, 0.0), 1.0
    # Clamping uses comparisons and not `minimum` or `maximum`, so that NaN survives to be reported.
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
    tl.store(out + index, result * up, mask)


@triton.jit
def combine(
    results: tl.tensor, topk_weights: tl.tensor, out: tl.tensor, width: tl.tensor,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sum a token's expert outputs by their weights. A program takes `BLOCK` channels of one token."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.full((BLOCK,), 0.0, tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        weight = tl.load(topk_weights + pair)
        used = channels < tl.where(weight != 0, width, 0)  # A row with no weight may hold anything.
        sums += weight * tl.load(results + pair * width + channels, used, 0.0)
    tl.store(out + token * width + channels, sums, channels < width)
