"""Matrix products. Weights are decoded a tile at a time, in registers.

A program multiplies `TOKENS` tokens by `ROWS` rows, `STEP` inputs at a time. Neighbouring programs take the
same rows, and share them through L2.

A `table` is what a format keeps apart from its rows, if anything: FP8's scales, or the grid of IQ1 to IQ3.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from offload.backends.cuda.dequantize import STRIP, load_beside_strips, load_strips
from offload.backends.cuda.words import count_scales, load_floats, load_scales, narrow
from offload.ops.linear import Linear
from offload.quant.formats import BF16, F16, F32, FP8, Format
from offload.sizes import ceil_div


@triton.jit(do_not_specialize=["table", "biased", "accumulate", "num_tokens"])
def multiply(
    x: tl.tensor, data: tl.tensor, table: tl.tensor, bias: tl.tensor, out: tl.tensor, biased: tl.tensor,
    accumulate: tl.tensor, num_tokens: tl.tensor, num_inputs: tl.tensor, num_outputs: tl.tensor,
    out_width: tl.tensor, column: tl.tensor, head_nbytes: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, TRANSPOSED: tl.constexpr, DTYPE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's second axis is of heads, each with its own matrix. A linear layer has one."""
    num_tiles, head = (num_tokens + TOKENS - 1) // TOKENS, tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) % num_tiles * TOKENS + tl.arange(0, TOKENS)
    index = tl.minimum(tokens, num_tokens - 1) * tl.num_programs(1) + head
    if FORMAT == "F8_E4M3" and table is not None:
        width = num_outputs if TRANSPOSED else num_inputs
        table += head * count_scales(head_nbytes // width, width)
    _product(
        x + index * num_inputs, data + head * head_nbytes, table, bias, out + index * out_width + column,
        biased, accumulate, tokens < num_tokens, tl.program_id(0) // num_tiles * ROWS, num_inputs,
        num_outputs, FORMAT, QUANTIZED, TRANSPOSED, DTYPE, ROWS, STEP,
    )  # fmt: skip


@triton.jit(do_not_specialize=["biased", "group_width", "matrix", "is_output", "num_chosen", "num_tiles"])
def multiply_experts(
    x: tl.tensor, memory: tl.tensor, table: tl.tensor, biases: tl.tensor, out: tl.tensor, biased: tl.tensor,
    groups: tl.tensor, pairs: tl.tensor, group_width: tl.tensor, matrix: tl.tensor, is_output: tl.tensor,
    top_k: tl.tensor, num_tiles: tl.tensor, num_inputs: tl.tensor, num_outputs: tl.tensor,
    out_width: tl.tensor, column: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, TRANSPOSED: tl.constexpr, DTYPE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One matrix of each group of a wave, with the groups on the grid's second axis.

    An input matrix gathers tokens into the wave's order, and the output matrix scatters to the pairs' rows.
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
            table += tl.load(group) * count_scales(num_outputs, num_inputs)
        _product(
            x + source * num_inputs, data, table, biases + tl.load(group) * num_outputs,
            out + target * out_width + column, biased, 0, members < stop,
            tl.program_id(0) // num_tiles * ROWS, num_inputs, num_outputs,
            FORMAT, QUANTIZED, TRANSPOSED, DTYPE, ROWS, STEP,
        )  # fmt: skip


@triton.jit
def dequantize(
    data: tl.tensor, table: tl.tensor, out: tl.tensor, size: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """A band of rows, as if it were one, for a product that is not Triton's."""
    start = tl.program_id(0) * RUN
    index = start + tl.arange(0, RUN)[None, :]
    weights = _tile(data, table, 0, start, 1, size, FORMAT, QUANTIZED, tl.float32, 1, RUN)
    tl.store(out + index, weights, index < size)


@triton.jit
def _product(
    sources: tl.tensor, data: tl.tensor, table: tl.tensor, bias: tl.tensor, targets: tl.tensor,
    biased: tl.tensor, accumulate: tl.tensor, used: tl.tensor, first_row: tl.tensor, num_inputs: tl.tensor,
    num_outputs: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, TRANSPOSED: tl.constexpr, DTYPE: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """From the tokens at `sources` to those of `targets` that are `used`.

    One token goes along the rows in float32, at the speed of memory. More go to the tensor cores.
    """
    TOKENS: tl.constexpr = sources.shape[0]
    rows = first_row + tl.arange(0, ROWS)
    if TOKENS == 1 and QUANTIZED and not TRANSPOSED:
        sums = _strip_sums(sources, data, table, first_row, num_outputs, num_inputs, FORMAT, ROWS, STEP)
    else:
        sums = tl.full((ROWS, STEP) if TOKENS == 1 else (TOKENS, ROWS), 0.0, tl.float32)
        for start in range(0, num_inputs, STEP):
            inputs = start + tl.arange(0, STEP)[None, :]
            values = narrow(tl.load(sources[:, None] + inputs, inputs < num_inputs, 0.0), DTYPE)
            if TRANSPOSED:
                weights = tl.trans(_tile(
                    data, table, start, first_row, num_inputs, num_outputs,
                    FORMAT, QUANTIZED, DTYPE, STEP, ROWS,
                ))  # fmt: skip
            else:
                weights = _tile(
                    data, table, first_row, start, num_outputs, num_inputs,
                    FORMAT, QUANTIZED, DTYPE, ROWS, STEP,
                )  # fmt: skip
            if TOKENS == 1:
                sums += weights * values
            else:
                sums = tl.dot(values, tl.trans(weights), sums, input_precision="ieee")
        if TOKENS == 1:
            sums = tl.sum(sums, 1)[None, :]
    places, inside = targets[:, None] + rows[None, :], used[:, None] & (rows < num_outputs)[None, :]
    if biased != 0:
        sums += tl.load(bias + rows, rows < num_outputs)[None, :]
    if accumulate != 0:
        tl.store(places, tl.load(places, inside) + sums, inside)
    else:
        tl.store(places, sums, inside)


@triton.jit
def _strip_sums(
    source: tl.tensor, data: tl.tensor, table: tl.tensor, top: tl.tensor, height: tl.tensor, width: tl.tensor,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A strip's scale and offset act on its sum, which is cheaper than on each weight."""
    sums = tl.full((ROWS, STEP // STRIP), 0.0, tl.float32)
    for start in range(0, width, STEP):
        quants, scale, offset = load_strips(data, table, top, start, height, width, FORMAT, ROWS, STEP)
        values = load_beside_strips(source, start, width, STEP)
        sums += scale * tl.sum(quants * values, 2) - offset * tl.sum(values, 2)
    return tl.sum(sums, 1)[None, :]


@triton.jit
def _tile(
    data: tl.tensor, table: tl.tensor, top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor,
    FORMAT: tl.constexpr, QUANTIZED: tl.constexpr, DTYPE: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A part of a matrix as it is stored. Past the edges, it has any finite numbers."""
    if QUANTIZED:
        quants, scale, offset = load_strips(data, table, top, left, height, width, FORMAT, HEIGHT, WIDTH)
        weights = tl.reshape((quants * scale[:, :, None] - offset[:, :, None]).to(DTYPE), (HEIGHT, WIDTH))
    else:
        rows = tl.minimum(top + tl.arange(0, HEIGHT), height - 1).to(tl.int64)[:, None]
        columns = left + tl.arange(0, WIDTH)[None, :]
        weights = load_floats(data, rows * width + columns, columns < width, FORMAT, DTYPE)
        if FORMAT == "F8_E4M3":
            weights = (weights * load_scales(table, rows, tl.minimum(columns, width - 1), width)).to(DTYPE)
    return weights


# How a product is cut into programs.


_FEW_TOKENS = 4  # up to here, decoding a row again for each token costs less than building a tile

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


# By the most tokens. A small tile waits for memory at every step, so its steps are long.
_QUANTIZED_TILES = (
    Tile(1, 4, 1024, 2, 1),
    Tile(16, 16, 256, 2, 1),
    Tile(64, 64, 64, 4, 3),
    Tile(128, 64, 32, 4, 3),
)
_FLOAT_TILES = (
    Tile(1, 8, 512, 4, 1),
    Tile(16, 32, 256, 4, 2),
    Tile(64, 32, 128, 4, 2),
    Tile(128, 128, 32, 4, 3),
)
_COLUMNS = Tile(1, 64, 64, 4, 1)
PLAIN_TILE = Tile(32, 32, 32, 4, 2)


def tile_for(num_tokens: int, linear: Linear, *, tensor_cores: bool) -> Tile:
    quantized = is_quantized(linear.weight.format, linear.weight.shape[1])
    single, *tiles = _QUANTIZED_TILES if quantized else _FLOAT_TILES
    if num_tokens <= _FEW_TOKENS:
        return _COLUMNS if linear.transposed else single
    if not tensor_cores:
        return PLAIN_TILE
    return next((tile for tile in tiles if num_tokens <= tile.tokens), tiles[-1])


def is_quantized(format: Format, width: int) -> bool:
    """Whether rows are read as strips. FP8 is read as floats only where they are not whole strips."""
    return format.block_size > 1 or (format == FP8 and width % STRIP.value == 0)


def operand_dtype(stored: Format, precision: Format) -> Any:
    """What is stored in float16 stays so: bfloat16 would only lose bits."""
    return _DTYPES[F16 if stored == F16 and precision != F32 else precision]
