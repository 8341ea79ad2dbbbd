"""Matmuls that dequantize their weights in registers, a tile at a time.

A program multiplies `TOKENS` tokens by `ROWS` rows, `STEP` inputs at a time. Neighbouring programs take the
same rows, and share them through L2.

A `table` is what a format keeps outside its rows, if anything: FP8's scales, or the grid of IQ1 to IQ3.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from offload.backends.cuda.formats import (
    STRIP,
    count_fp8_scales,
    downcast,
    load_floats,
    load_fp8_scales,
    load_input_strips,
    load_strips,
)
from offload.ops.linear import Linear
from offload.quant.formats import BF16, F16, F32, FP8, Format
from offload.sizes import ceil_div

_FEW_TOKENS = 4  # Up to here, dequantizing a row again for each token costs less than building a tile.

_DTYPES = {F32: tl.float32, F16: tl.float16, BF16: tl.bfloat16}


class Tile(NamedTuple):
    tokens: int
    rows: int
    step: int
    num_warps: int
    num_stages: int

    def num_programs(self, num_tokens: int, linear: Linear) -> int:
        return ceil_div(num_tokens, self.tokens) * ceil_div(linear.num_outputs, self.rows)

    def constants(self, linear: Linear, precision: Format) -> dict[str, Any]:
        format = linear.weight.format
        return {
            "FORMAT": format.name,
            "QUANTIZED": is_quantized(format, linear.weight.shape[1]),
            "TRANSPOSED": linear.transposed,
            "DTYPE": tl.float32 if self.tokens == 1 else operand_dtype(format, precision),
            "TOKENS": self.tokens,
            "ROWS": self.rows,
            "STEP": self.step,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }


# The first tile that holds all the tokens is used. A small one waits for memory, so it takes long steps.
_QUANTIZED_TILES = (
    Tile(tokens=1, rows=4, step=1024, num_warps=2, num_stages=1),
    Tile(tokens=16, rows=16, step=256, num_warps=2, num_stages=1),
    Tile(tokens=64, rows=64, step=64, num_warps=4, num_stages=3),
    Tile(tokens=128, rows=64, step=32, num_warps=4, num_stages=3),
)
_FLOAT_TILES = (
    Tile(tokens=1, rows=8, step=512, num_warps=4, num_stages=1),
    Tile(tokens=16, rows=32, step=256, num_warps=4, num_stages=2),
    Tile(tokens=64, rows=32, step=128, num_warps=4, num_stages=2),
    Tile(tokens=128, rows=128, step=32, num_warps=4, num_stages=3),
)
_TRANSPOSED_GEMV_TILE = Tile(tokens=1, rows=64, step=64, num_warps=4, num_stages=1)
NO_TENSOR_CORE_TILE = Tile(tokens=32, rows=32, step=32, num_warps=4, num_stages=2)


def tile_for(num_tokens: int, linear: Linear, *, tensor_cores: bool) -> Tile:
    quantized = is_quantized(linear.weight.format, linear.weight.shape[1])
    gemv_tile, *tiles = _QUANTIZED_TILES if quantized else _FLOAT_TILES
    if num_tokens <= _FEW_TOKENS:
        return _TRANSPOSED_GEMV_TILE if linear.transposed else gemv_tile
    if not tensor_cores:
        return NO_TENSOR_CORE_TILE
    return next((tile for tile in tiles if num_tokens <= tile.tokens), tiles[-1])


def is_quantized(format: Format, width: int) -> bool:
    """Return whether rows are read as strips. FP8 rows are, if they consist of whole strips."""
    return format.block_size > 1 or (format == FP8 and width % STRIP.value == 0)


def operand_dtype(stored: Format, precision: Format) -> Any:
    """Return the type to multiply in. Stored float16 stays float16, since bfloat16 would only lose bits."""
    return _DTYPES[F16 if stored == F16 and precision != F32 else precision]


@triton.jit(do_not_specialize=["table", "has_bias", "accumulate", "num_tokens"])
def dense_matmul(
    x: tl.tensor, data: tl.tensor, table: tl.tensor, bias: tl.tensor, out: tl.tensor, has_bias: tl.tensor,
    accumulate: tl.tensor, num_tokens: tl.tensor, num_inputs: tl.tensor, num_outputs: tl.tensor,
    out_width: tl.tensor, column: tl.tensor, head_nbytes: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, TRANSPOSED: tl.constexpr, DTYPE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply each head by its own matrix. Heads are the grid's second axis, and a linear layer has one."""
    num_tiles = (num_tokens + TOKENS - 1) // TOKENS
    head = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) % num_tiles * TOKENS + tl.arange(0, TOKENS)
    index = tl.minimum(tokens, num_tokens - 1) * tl.num_programs(1) + head
    if FORMAT == "F8_E4M3" and table is not None:
        width = num_outputs if TRANSPOSED else num_inputs
        table += head * count_fp8_scales(head_nbytes // width, width)
    _matmul_tile(
        x + index * num_inputs, data + head * head_nbytes, table, bias, out + index * out_width + column,
        has_bias, accumulate, tokens < num_tokens, tl.program_id(0) // num_tiles * ROWS, num_inputs,
        num_outputs, FORMAT, QUANTIZED, TRANSPOSED, DTYPE, ROWS, STEP,
    )  # fmt: skip


@triton.jit(do_not_specialize=["has_bias", "group_width", "matrix", "is_output", "top_k", "num_tiles"])
def expert_matmul(
    x: tl.tensor, memory: tl.tensor, table: tl.tensor, biases: tl.tensor, out: tl.tensor, has_bias: tl.tensor,
    groups: tl.tensor, pairs: tl.tensor, group_width: tl.tensor, matrix: tl.tensor, is_output: tl.tensor,
    top_k: tl.tensor, num_tiles: tl.tensor, num_inputs: tl.tensor, num_outputs: tl.tensor,
    out_width: tl.tensor, column: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, TRANSPOSED: tl.constexpr, DTYPE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply each group of an `ExpertBatch`, on the grid's second axis, by one of its expert's matrices.

    An input matrix gathers tokens into the batch's order, and the output matrix scatters to the pairs' rows.
    """
    group = groups + tl.program_id(1) * group_width
    first, stop = tl.load(group + 1) + tl.program_id(0) % num_tiles * TOKENS, tl.load(group + 2)
    if first < stop:
        members = first + tl.arange(0, TOKENS)
        index = tl.minimum(members, stop - 1)
        pair = tl.load(pairs + index)
        source = tl.where(is_output != 0, index, pair // top_k)
        target = tl.where(is_output != 0, pair, index)
        data = memory + tl.multiple_of(tl.load(group + 3 + matrix), 16)
        if FORMAT == "F8_E4M3" and table is not None:
            table += tl.load(group) * count_fp8_scales(num_outputs, num_inputs)
        _matmul_tile(
            x + source * num_inputs, data, table, biases + tl.load(group) * num_outputs,
            out + target * out_width + column, has_bias, 0, members < stop,
            tl.program_id(0) // num_tiles * ROWS, num_inputs, num_outputs,
            FORMAT, QUANTIZED, TRANSPOSED, DTYPE, ROWS, STEP,
        )  # fmt: skip


@triton.jit
def dequantize(
    data: tl.tensor, table: tl.tensor, out: tl.tensor, size: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantize whole rows, as if they were one long row, for a matmul in cuBLAS."""
    start = tl.program_id(0) * BLOCK
    index = start + tl.arange(0, BLOCK)[None, :]
    weights = _load_tile(data, table, 0, start, 1, size, FORMAT, QUANTIZED, tl.float32, 1, BLOCK)
    tl.store(out + index, weights, index < size)


@triton.jit
def _matmul_tile(
    sources: tl.tensor, data: tl.tensor, table: tl.tensor, bias: tl.tensor, targets: tl.tensor,
    has_bias: tl.tensor, accumulate: tl.tensor, used: tl.tensor, first_row: tl.tensor, num_inputs: tl.tensor,
    num_outputs: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, TRANSPOSED: tl.constexpr, DTYPE: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply the tokens at `sources` by `ROWS` rows, and write those that are `used` to `targets`.

    One token takes a float32 GEMV, at the speed of memory. More go to the tensor cores.
    """
    TOKENS: tl.constexpr = sources.shape[0]
    rows = first_row + tl.arange(0, ROWS)
    if TOKENS == 1 and QUANTIZED and not TRANSPOSED:
        sums = _quantized_gemv(sources, data, table, first_row, num_outputs, num_inputs, FORMAT, ROWS, STEP)
    else:
        sums = tl.full((ROWS, STEP) if TOKENS == 1 else (TOKENS, ROWS), 0.0, tl.float32)
        for start in range(0, num_inputs, STEP):
            inputs = start + tl.arange(0, STEP)[None, :]
            values = downcast(tl.load(sources[:, None] + inputs, inputs < num_inputs, 0.0), DTYPE)
            if TRANSPOSED:
                weights = tl.trans(_load_tile(
                    data, table, start, first_row, num_inputs, num_outputs,
                    FORMAT, QUANTIZED, DTYPE, STEP, ROWS,
                ))  # fmt: skip
            else:
                weights = _load_tile(
                    data, table, first_row, start, num_outputs, num_inputs,
                    FORMAT, QUANTIZED, DTYPE, ROWS, STEP,
                )  # fmt: skip
            if TOKENS == 1:
                sums += weights * values
            else:
                sums = tl.dot(values, tl.trans(weights), sums, input_precision="ieee")
        if TOKENS == 1:
            sums = tl.sum(sums, 1)[None, :]
    outputs = targets[:, None] + rows[None, :]
    mask = used[:, None] & (rows < num_outputs)[None, :]
    if has_bias != 0:
        sums += tl.load(bias + rows, rows < num_outputs)[None, :]
    if accumulate != 0:
        tl.store(outputs, tl.load(outputs, mask) + sums, mask)
    else:
        tl.store(outputs, sums, mask)


@triton.jit
def _quantized_gemv(
    source: tl.tensor, data: tl.tensor, table: tl.tensor, top: tl.tensor, height: tl.tensor, width: tl.tensor,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply one token, applying a strip's scale and offset to its sum and not to each weight."""
    sums = tl.full((ROWS, STEP // STRIP), 0.0, tl.float32)
    for start in range(0, width, STEP):
        quants, scale, offset = load_strips(data, table, top, start, height, width, FORMAT, ROWS, STEP)
        values = load_input_strips(source, start, width, STEP)
        sums += scale * tl.sum(quants * values, 2) - offset * tl.sum(values, 2)
    return tl.sum(sums, 1)[None, :]


@triton.jit
def _load_tile(
    data: tl.tensor, table: tl.tensor, top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, DTYPE: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a tile of the stored matrix, dequantized. Past the edges, it holds arbitrary finite numbers."""
    if QUANTIZED:
        quants, scale, offset = load_strips(data, table, top, left, height, width, FORMAT, HEIGHT, WIDTH)
        weights = tl.reshape((quants * scale[:, :, None] - offset[:, :, None]).to(DTYPE), (HEIGHT, WIDTH))
    else:
        rows = tl.minimum(top + tl.arange(0, HEIGHT), height - 1).to(tl.int64)[:, None]
        columns = left + tl.arange(0, WIDTH)[None, :]
        weights = load_floats(data, rows * width + columns, columns < width, FORMAT, DTYPE)
        if FORMAT == "F8_E4M3":
            scales = load_fp8_scales(table, rows, tl.minimum(columns, width - 1), width)
            weights = (weights * scales).to(DTYPE)
    return weights
