"""The causal convolution and the gated delta rule. `RecurrentTables` describes their tables."""

import triton
import triton.language as tl

from offload.ops.recurrent import LENGTH_EPS, NOWHERE

_NOWHERE, _LENGTH_EPS = tl.constexpr(NOWHERE), tl.constexpr(LENGTH_EPS)


@triton.jit
def convolve(
    x: tl.tensor, floats: tl.tensor, taps: tl.tensor, places: tl.tensor, out: tl.tensor, x_width: tl.tensor,
    width: tl.tensor, TAPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Convolve `width` channels and copy the rest. A program takes `BLOCK` channels of one token."""
    token = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.full((BLOCK,), 0.0, tl.float32)
    convolved = channels < width
    for tap in tl.static_range(TAPS):
        place = tl.load(places + token * TAPS + tap)
        values = tl.load(
            _row_address(x, x_width, floats, place) + channels, convolved & (place != _NOWHERE), 0.0
        )
        sums += values * tl.load(taps + tap * width + channels, convolved, 0.0)
    index = token * x_width + channels
    mask = channels < x_width
    copied = tl.load(x + index, mask & (channels >= width), 0.0)
    tl.store(out + index, tl.where(convolved, sums * tl.sigmoid(sums), copied), mask)


@triton.jit(do_not_specialize=["num_moves"])
def copy_state(
    x: tl.tensor, floats: tl.tensor, moves: tl.tensor, num_moves: tl.tensor, x_width: tl.tensor,
    width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Copy rows. A program takes `BLOCK` channels of every move, since the moves must stay in order."""
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for move in range(num_moves):
        values = tl.load(
            _row_address(x, x_width, floats, tl.load(moves + 2 * move)) + channels, channels < width
        )
        tl.store(floats + tl.load(moves + 2 * move + 1) + channels, values, channels < width)


@triton.jit(do_not_specialize=["num_key_heads", "num_heads", "x_width"])
def delta_rule(
    x: tl.tensor, floats: tl.tensor, decays: tl.tensor, decay_biases: tl.tensor, runs: tl.tensor,
    steps: tl.tensor, out: tl.tensor, num_key_heads: tl.tensor, num_heads: tl.tensor, x_width: tl.tensor,
    TILED: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Step through a run. A program keeps `COLUMNS` value channels of one head's state in registers."""
    head = tl.program_id(1)
    run = runs + 4 * tl.program_id(2)
    key_head = head % num_key_heads if TILED else head // (num_heads // num_key_heads)
    keys = tl.arange(0, KEYS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_key, is_column = keys < KEY_DIM, columns < VALUE_DIM
    key_size = num_key_heads * KEY_DIM
    state_tile = floats + (head * KEY_DIM + keys) * VALUE_DIM + columns
    before, after = tl.load(run), tl.load(run + 1)
    decay, decay_bias = tl.load(decays + head), tl.load(decay_biases + head)

    state = tl.load(state_tile + before, is_key & is_column & (before != _NOWHERE), 0.0)
    for step in range(tl.load(run + 2).to(tl.int32), tl.load(run + 3).to(tl.int32)):
        row = _row_address(x, x_width, floats, tl.load(steps + 2 * step))
        result_row = tl.load(steps + 2 * step + 1)
        query = _l2_normalize(tl.load(row + key_head * KEY_DIM + keys, is_key, 0.0)) * KEY_DIM**-0.5
        key = _l2_normalize(tl.load(row + key_size + key_head * KEY_DIM + keys, is_key, 0.0))
        value = tl.load(row + 2 * key_size + head * VALUE_DIM + columns, is_column, 0.0)
        rates = row + 2 * key_size + num_heads * VALUE_DIM + head
        state *= tl.exp(decay * _softplus(tl.load(rates + num_heads) + decay_bias))
        state += key * (tl.sigmoid(tl.load(rates)) * (value - tl.sum(key * state, 0)[None, :]))
        result = out + (result_row * num_heads + head) * VALUE_DIM + columns
        tl.store(result, tl.sum(query * state, 0)[None, :], is_column & (result_row >= 0))
    tl.store(state_tile + after, state, is_key & is_column & (after != _NOWHERE))


@triton.jit
def _row_address(x: tl.tensor, x_width: tl.tensor, floats: tl.tensor, place: tl.tensor) -> tl.tensor:
    return x + (-1 - place) * x_width if place < 0 else floats + place


@triton.jit
def _l2_normalize(vector: tl.tensor) -> tl.tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector, 0) + _LENGTH_EPS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Return log(1 + exp(x)), by its series where adding 1 would lose the digits of a slow decay."""
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.maximum(x, 0.0) + log1p
