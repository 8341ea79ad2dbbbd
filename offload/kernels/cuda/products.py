"""Matrix products. Weights are decoded a tile at a time, in registers."""

import triton
import triton.language as tl

from offload.kernels.cuda.formats import load_floats, load_groups, narrow


@triton.jit(do_not_specialize=["num_tokens"])
def multiply_rows(
    x: tl.tensor, data: tl.tensor, bias: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    num_inputs: tl.tensor, num_outputs: tl.tensor, out_width: tl.tensor, column: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, TRANSPOSED: tl.constexpr, ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """For a few tokens, in float32 at the speed of memory. Neighbouring programs share rows, through L2."""
    token = tl.program_id(0) % num_tokens
    rows = tl.program_id(0) // num_tokens * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((ROWS, STEP), tl.float32)
    for start in range(0, num_inputs, STEP):
        inputs = start + tl.arange(0, STEP)
        weights = _tile(
            data, rows, start, num_inputs, num_outputs, FORMAT, QUANTIZED, TRANSPOSED, tl.float32, STEP
        )
        sums += weights * tl.load(x + token * num_inputs + inputs, inputs < num_inputs, 0.0)[None, :]
    _write(out + token * out_width + column, rows, tl.sum(sums, 1), bias, rows < num_outputs, ACCUMULATE)


@triton.jit(do_not_specialize=["num_tokens"])
def multiply_tiles(
    x: tl.tensor, data: tl.tensor, bias: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    num_inputs: tl.tensor, num_outputs: tl.tensor, out_width: tl.tensor, column: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, TRANSPOSED: tl.constexpr, ACCUMULATE: tl.constexpr,
    DTYPE: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """For more, on the tensor cores."""
    num_tiles = tl.cdiv(num_tokens, TOKENS)
    tokens = (tl.program_id(0) % num_tiles * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    rows = tl.program_id(0) // num_tiles * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((TOKENS, ROWS), tl.float32)
    for start in range(0, num_inputs, STEP):
        inputs = start + tl.arange(0, STEP)[None, :]
        values = tl.load(x + tokens * num_inputs + inputs, (tokens < num_tokens) & (inputs < num_inputs), 0.0)
        weights = _tile(
            data, rows, start, num_inputs, num_outputs, FORMAT, QUANTIZED, TRANSPOSED, DTYPE, STEP
        )
        sums = tl.dot(narrow(values, DTYPE), tl.trans(weights), sums, input_precision="ieee")
    inside = (tokens < num_tokens) & (rows[None, :] < num_outputs)
    _write(out + tokens * out_width + column, rows[None, :] + 0 * tokens, sums, bias, inside, ACCUMULATE)


@triton.jit
def dequantize(
    data: tl.tensor, out: tl.tensor, num_groups: tl.tensor, FORMAT: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """A band of rows, for a product that is not Triton's."""
    group = (tl.program_id(0) * GROUPS + tl.arange(0, GROUPS))[None, :, None]
    weights = load_groups(data, tl.zeros((1, 1, 1), tl.int32), tl.minimum(group, num_groups - 1), 0, FORMAT)
    tl.store(out + group * 32 + tl.arange(0, 32), weights, group < num_groups)


@triton.jit
def _tile(
    data: tl.tensor, rows: tl.tensor, start: tl.tensor, num_inputs: tl.tensor, num_outputs: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, TRANSPOSED: tl.constexpr, DTYPE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Weights as [rows, STEP]. Past the matrix's edges they are any finite numbers."""
    if QUANTIZED:
        row_groups = num_inputs // 32
        group = tl.minimum(start // 32 + tl.arange(0, STEP // 32), row_groups - 1)[None, :, None]
        groups = load_groups(
            data, tl.minimum(rows, num_outputs - 1)[:, None, None], group, row_groups, FORMAT
        )
        weights = tl.reshape(groups.to(DTYPE), (rows.shape[0], STEP))
    else:
        row, inputs = rows.to(tl.int64)[:, None], (start + tl.arange(0, STEP)).to(tl.int64)[None, :]
        index = inputs * num_outputs + row if TRANSPOSED else row * num_inputs + inputs
        weights = load_floats(data, index, (row < num_outputs) & (inputs < num_inputs), FORMAT, DTYPE)
    return weights


@triton.jit
def _write(
    out: tl.tensor, rows: tl.tensor, sums: tl.tensor, bias: tl.tensor, inside: tl.tensor,
    ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    if bias is not None:
        sums += tl.load(bias + rows, inside)
    if ACCUMULATE:
        sums += tl.load(out + rows, inside)
    tl.store(out + rows, sums, inside)
