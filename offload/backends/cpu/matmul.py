"""Launching matmuls: choosing the kernels, and checking that they stay inside their buffers."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from offload.backends.cpu.arithmetic import Arithmetic, BFloat16, Float32
from offload.backends.cpu.dequantize import QUANTIZED_SPAN
from offload.backends.cpu.gemm import band_size, gemm, transposed_blocks_gemm
from offload.backends.cpu.gemv import MAX_GEMV_ROWS, fits_workspace, gemv
from offload.backends.cpu.groups import FIRST, OFFSETS, STOP, pack_activations
from offload.backends.cpu.int8 import Int8, ScaledInt8, SignedInt8
from offload.backends.cpu.memory import or_empty
from offload.backends.cpu.neon import NeonInt8, SdotInt8
from offload.backends.cpu.patches import ScaleGrid
from offload.backends.cpu.pool import GRAIN_NBYTES, Kernel, ThreadPool
from offload.backends.cpu.target import target
from offload.ops.batch import MAX_CPU_TOKENS, Indices
from offload.ops.device import Array
from offload.ops.linear import Linear, Matrix, PerHeadLinear
from offload.ops.moe import ExpertWeights
from offload.ops.recurrent import IntTable
from offload.quant.blocks import LAYOUTS
from offload.quant.formats import F32
from offload.sizes import ceil_div, round_up

_GEMV_GRAIN_NBYTES = 2 * GRAIN_NBYTES  # A range first transposes the activations, and waits for a prefetch.
_IN_ORDER: Indices = np.empty(0, np.int32)


class GroupTable(NamedTuple):
    """Groups of an `ExpertBatch` that all have few rows or all have many."""

    groups: IntTable
    many_rows: bool
    num_used: IntTable | None = None  # If set, only that many are in use when the kernels run.


class _Packing(NamedTuple):
    """How activations are packed for a matmul. Matmuls with equal packings can share them."""

    arithmetic: Arithmetic
    step: int
    num_spans: int

    def nbytes(self, num_rows: int, num_groups: int) -> int:
        return (num_rows + (self.step - 1) * num_groups) * self.num_spans * self.arithmetic.packed_nbytes


class _Matmul(NamedTuple):
    """The kernels and sizes with which one matrix is multiplied, by few rows or by many."""

    packing: _Packing
    pack: Kernel
    multiply: Kernel
    tasks_per_group: int
    grain: int
    num_inputs: int
    num_outputs: int
    data_shape: tuple[int, int]  # stored rows, and bytes per row


class _Rows(NamedTuple):
    """Groups that all have few rows or all have many, with the maps to their rows in `x` and `out`."""

    groups: IntTable
    many_rows: bool
    total: int  # rows in the whole expert batch
    x_rows: Indices = _IN_ORDER
    top_k: int = 1
    out_rows: Indices = _IN_ORDER
    num_used: IntTable | None = None


# A matrix, its base address, the column of the groups that holds its offset, its scales and its biases.
_Operand = tuple[Linear, IntTable, int, ScaleGrid | None, Array | None]


class Matmuls:
    def __init__(self, pool: ThreadPool, *, exact: bool) -> None:
        self.scratch: Array = np.empty(0, np.uint8)
        self._pool = pool
        self._exact = exact
        self._matmul = functools.cache(self._choose_matmul)
        self._rows_per_head = functools.lru_cache(maxsize=8)(_rows_per_head)

    def close(self) -> None:
        self._matmul.cache_clear()
        self.scratch = np.empty(0, np.uint8)

    def scratch_nbytes(self, linears: Iterable[Linear], num_rows: int) -> int:
        cases = {False, num_rows > MAX_GEMV_ROWS}
        return max(self._packing(linear, many).nbytes(num_rows, 1) for linear in linears for many in cases)

    def dense(self, x: Array, matrices: Sequence[Matrix], out: Array, accumulate: bool) -> None:
        assert len(x) == len(out)
        operands = [(m.spec, _base(m), OFFSETS, _scales(m.spec, m.scales), m.bias) for m in matrices]
        self._multiply(x, _one_group(len(x)), operands, out, accumulate)

    def per_head(self, x: Array, spec: PerHeadLinear, stack: Matrix, out: Array) -> None:
        num_tokens, num_heads, _ = x.shape
        row_nbytes = stack.data.shape[1]
        head_rows = len(stack.data) // num_heads
        assert out.shape[:2] == x.shape[:2] and spec.first_row + spec.shape[0] <= head_rows
        assert out.flags.c_contiguous and row_nbytes == spec.linear.weight.row_nbytes
        rows = self._rows_per_head(num_tokens, num_heads, head_rows * row_nbytes, spec.first_row * row_nbytes)
        scales = _scales(stack.spec, stack.scales, spec.first_row, head_rows)
        operand = spec.linear, _base(stack), OFFSETS, scales, None
        self._multiply(x.reshape(rows.total, -1), rows, [operand], out.reshape(rows.total, -1))

    def experts_up(
        self, x: Array, weights: ExpertWeights, tables: Iterable[GroupTable], pairs: Indices, out: Array
    ) -> None:
        """Apply the gate and up projections. `x` has a row per token, and `out` follows `pairs`."""
        operands = [_expert_operand(weights, linear, i) for i, linear in enumerate(weights.spec.mlp.inputs)]
        for groups, many_rows, num_used in tables:
            rows = _Rows(groups, many_rows, len(out), x_rows=pairs, top_k=weights.top_k, num_used=num_used)
            self._multiply(x, rows, operands, out)

    def experts_down(
        self, x: Array, weights: ExpertWeights, tables: Iterable[GroupTable], pairs: Indices, out: Array
    ) -> None:
        """Apply the down projection. `x` follows `pairs`, and each pair names its row of `out`."""
        mlp = weights.spec.mlp
        operand = _expert_operand(weights, mlp.output, len(mlp.inputs))
        for groups, many_rows, num_used in tables:
            self._multiply(
                x, _Rows(groups, many_rows, len(x), out_rows=pairs, num_used=num_used), [operand], out
            )

    def _multiply(
        self, x: Array, rows: _Rows, operands: Iterable[_Operand], out: Array, accumulate: bool = False
    ) -> None:
        """Multiply `x` by each operand, and write the results side by side in `out`."""
        groups, many_rows, total, x_rows, top_k, out_rows, num_used = rows
        num_groups = len(groups) if num_used is None else 1
        packed_as = None
        column = 0
        for linear, base, offset_column, scales, bias in operands:
            matmul = self._matmul(linear, many_rows)
            packing, pack, multiply, tasks_per_group, grain, num_inputs, num_outputs, shape = matmul
            assert x.shape[1] == num_inputs and column + num_outputs <= out.shape[1]
            if packing != packed_as:
                is_warm_up = self._pool.record is not None and not len(self.scratch)  # It never runs.
                assert is_warm_up or packing.nbytes(total, len(groups)) <= len(self.scratch)
                pack_grain = len(groups) * packing.num_spans * GRAIN_NBYTES // (4 * total * num_inputs) + 1
                self._pool.run(
                    pack, num_groups * packing.num_spans, pack_grain,
                    x, groups, x_rows, top_k, packing.step, self.scratch, repeat=num_used,
                )  # fmt: skip
                packed_as = packing
            self._pool.run(
                multiply, num_groups * tasks_per_group, grain,
                base, groups, offset_column, *shape, self.scratch,
                scales, or_empty(bias), out, out_rows, column, accumulate, repeat=num_used,
            )  # fmt: skip
            column += num_outputs

    def _choose_matmul(self, linear: Linear, many_rows: bool) -> _Matmul:
        packing = self._packing(linear, many_rows)
        weight = linear.weight
        if linear.transposed and weight.format in LAYOUTS:
            multiply = transposed_blocks_gemm(weight.format)
            num_tasks, grain = ceil_div(linear.num_outputs, QUANTIZED_SPAN), 1
        elif self._needs_gemm(linear, many_rows):
            multiply = gemm(packing.arithmetic, linear.transposed)
            num_tasks, grain = ceil_div(linear.num_outputs, band_size(packing.arithmetic)), 1
        else:
            has_whole_spans = linear.num_inputs % packing.arithmetic.span_size == 0
            multiply = gemv(packing.arithmetic, has_whole_spans)
            band = target().lanes
            num_tasks = ceil_div(linear.num_outputs, band)
            grain = ceil_div(_GEMV_GRAIN_NBYTES, band * weight.row_nbytes)
        sizes = linear.num_inputs, linear.num_outputs, (weight.shape[0], weight.row_nbytes)
        return _Matmul(packing, pack_activations(packing.arithmetic), multiply, num_tasks, grain, *sizes)

    def _packing(self, linear: Linear, many_rows: bool) -> _Packing:
        arithmetic = self._arithmetic(linear)
        step = 1
        if self._needs_gemm(linear, many_rows):
            arithmetic = arithmetic.for_gemm
            step = arithmetic.tile_shape[0]
        return _Packing(arithmetic, step, ceil_div(linear.num_inputs, arithmetic.span_size))

    def _needs_gemm(self, linear: Linear, many_rows: bool) -> bool:
        arithmetic = self._arithmetic(linear)
        num_spans = ceil_div(linear.num_inputs, arithmetic.span_size)
        return many_rows or linear.transposed or not fits_workspace(arithmetic, num_spans)

    def _arithmetic(self, linear: Linear) -> Arithmetic:
        """The choice must not depend on the number of rows, or a token's results would."""
        format = linear.weight.format
        if linear.transposed and format in LAYOUTS:
            return Float32(F32)
        if self._exact or linear.transposed:
            return Float32(format)
        if format in LAYOUTS:
            special = SdotInt8(format), NeonInt8(format), SignedInt8(format), ScaledInt8(format)
            return next((each for each in special if each.is_supported), Int8(format))
        return BFloat16(format) if BFloat16(format).is_supported else Float32(format)


def _base(matrix: Matrix) -> IntTable:
    """Return an array that holds the matrix's address."""
    assert matrix.data.nbytes >= matrix.spec.weight.nbytes
    return np.array([matrix.data.ctypes.data]) if matrix.address is None else matrix.address


def _expert_operand(weights: ExpertWeights, linear: Linear, index: int) -> _Operand:
    scales = _scales(linear, weights.scales[index])
    return linear, np.array([weights.memory.ctypes.data]), OFFSETS + index, scales, weights.biases[index]


def _scales(linear: Linear, values: Array | None, first_row: int = 0, head_rows: int = 0) -> ScaleGrid | None:
    """Each head has `head_rows` rows of one matrix, but each expert has whole blocks of scales."""
    block = linear.weight.format.scale_block
    if block is None:
        return None
    _, across = linear.scales_shape
    grid = np.ones((1, across), np.float32) if values is None else values.reshape(-1, across)
    row_shift, column_shift = (size.bit_length() - 1 for size in block)
    expert_rows = head_rows or round_up(linear.weight.shape[0], block[0])
    return ScaleGrid(grid, first_row, expert_rows, row_shift, column_shift)


@functools.cache
def _one_group(num_rows: int) -> _Rows:
    assert num_rows <= MAX_CPU_TOKENS
    return _Rows(np.array([[0, 0, num_rows, 0]], np.int64), num_rows > MAX_GEMV_ROWS, num_rows)


def _rows_per_head(num_tokens: int, num_heads: int, head_nbytes: int, offset: int) -> _Rows:
    """Treat each head as an expert that every token has chosen."""
    assert num_tokens <= MAX_CPU_TOKENS
    heads = np.arange(num_heads, dtype=np.int64)
    groups = np.column_stack(
        [heads, heads * num_tokens, (heads + 1) * num_tokens, offset + heads * head_nbytes]
    )
    rows = np.arange(num_tokens * num_heads, dtype=np.int32).reshape(num_tokens, -1).T.flatten()
    return _Rows(groups, num_tokens > MAX_GEMV_ROWS, len(rows), x_rows=rows, out_rows=rows)


def split_by_size(groups: IntTable, num_pairs: int) -> list[GroupTable]:
    """Separate the groups of few rows from those of many."""
    if 0 < num_pairs < len(groups) + MAX_GEMV_ROWS:  # No group can be large, so decode skips numpy.
        return [GroupTable(groups, many_rows=False)]
    counts = groups[:, STOP] - groups[:, FIRST]
    assert counts.max(initial=0) <= MAX_CPU_TOKENS
    is_large = counts > MAX_GEMV_ROWS
    tables = GroupTable(groups[~is_large], many_rows=False), GroupTable(groups[is_large], many_rows=True)
    return [table for table in tables if len(table.groups)]
