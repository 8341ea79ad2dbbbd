"""Products with weights: choosing the kernels, and checking that they stay inside their buffers."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from offload.backends.cpu.arithmetic import Arithmetic, BFloat16, Float32
from offload.backends.cpu.gemm import band_size, gemm
from offload.backends.cpu.gemv import gemv
from offload.backends.cpu.groups import FIRST, OFFSETS, STOP, Scales, pack_activations
from offload.backends.cpu.int8 import Int8, ScaledInt8
from offload.backends.cpu.memory import or_absent
from offload.backends.cpu.pool import GRAIN_NBYTES, Kernel, ThreadPool
from offload.backends.cpu.target import target
from offload.ops.batch import MAX_CPU_TOKENS, Indices
from offload.ops.device import Array
from offload.ops.linear import SCALE_BLOCK, Linear, Matrix, PerHeadLinear
from offload.ops.moe import ExpertBatch, ExpertWeights
from offload.ops.recurrent import IntTable
from offload.quant.blocks import LAYOUTS
from offload.quant.formats import BF16, FP8
from offload.sizes import ceil_div, round_up

_FEW_ROWS = 3  # up to here, decoding the weights again for each costs less than building a tile
_IN_ORDER: Indices = np.empty(0, np.int32)


class _Packing(NamedTuple):
    arithmetic: Arithmetic
    step: int
    num_spans: int

    def nbytes(self, num_rows: int, num_groups: int) -> int:
        return (num_rows + (self.step - 1) * num_groups) * self.num_spans * self.arithmetic.packed_nbytes


class _Matmul(NamedTuple):
    """How a matrix is multiplied by few rows, or by many."""

    packing: _Packing
    pack: Kernel
    multiply: Kernel
    num_tasks: int  # for each group
    grain: int
    num_inputs: int
    num_outputs: int
    data_shape: tuple[int, int]


class _Rows(NamedTuple):
    """Groups that are all of few rows or all of many, and where they find them."""

    groups: IntTable
    many: bool
    total: int  # in the whole wave
    sources: Indices = _IN_ORDER
    sharing: int = 1
    targets: Indices = _IN_ORDER


# With its memory, the groups' column of offsets, its scales and its biases.
_Operand = tuple[Linear, Array, int, Scales | None, Array | None]


class Matmuls:
    def __init__(self, pool: ThreadPool, *, exact: bool) -> None:
        self.scratch: Array = np.empty(0, np.uint8)
        self._pool, self._exact = pool, exact
        self._product = functools.cache(self._choose)
        self._by_head = functools.lru_cache(maxsize=8)(_rows_by_head)

    def close(self) -> None:
        self._product.cache_clear()
        self.scratch = np.empty(0, np.uint8)

    def scratch_nbytes(self, linears: Iterable[Linear], num_rows: int) -> int:
        sizes = {False, num_rows > _FEW_ROWS}
        return max(self._packing(each, many).nbytes(num_rows, 1) for each in linears for many in sizes)

    def dense(self, x: Array, matrices: Sequence[Matrix], out: Array, accumulate: bool) -> None:
        assert len(x) == len(out)
        operands = [
            (each.spec, each.data.ravel(), OFFSETS, _scales(each.spec, each.scales), each.bias)
            for each in matrices
        ]
        self._multiply(x, _one_group(len(x)), operands, out, accumulate)

    def by_head(self, x: Array, spec: PerHeadLinear, stack: Matrix, out: Array) -> None:
        (num_tokens, num_heads, _), row_nbytes = x.shape, stack.data.shape[1]
        share = len(stack.data) // num_heads
        assert out.shape[:2] == x.shape[:2] and spec.first_row + spec.shape[0] <= share
        assert out.flags.c_contiguous and row_nbytes == spec.linear.weight.row_nbytes
        rows = self._by_head(num_tokens, num_heads, share * row_nbytes)
        scales = _scales(stack.spec, stack.scales, spec.first_row, share)
        operand = spec.linear, stack.data[spec.first_row :].ravel(), OFFSETS, scales, None
        self._multiply(x.reshape(rows.total, -1), rows, [operand], out.reshape(rows.total, -1))

    def expand(self, x: Array, weights: ExpertWeights, expert_batch: ExpertBatch, inner: Array) -> None:
        """The experts' first matrices, from the tokens' rows to the wave's."""
        operands = [
            _of_experts(weights, linear, index) for index, linear in enumerate(weights.spec.mlp.inputs)
        ]
        for groups, many in _by_size(expert_batch):
            self._multiply(
                x, _Rows(groups, many, len(inner), expert_batch.pairs, weights.top_k), operands, inner
            )

    def contract(
        self, mixed: Array, weights: ExpertWeights, expert_batch: ExpertBatch, results: Array
    ) -> None:
        """Their last, from the wave's rows to the pairs'."""
        mlp = weights.spec.mlp
        operand = _of_experts(weights, mlp.output, len(mlp.inputs))
        for groups, many in _by_size(expert_batch):
            self._multiply(
                mixed, _Rows(groups, many, len(mixed), targets=expert_batch.pairs), [operand], results
            )

    def _multiply(
        self, x: Array, rows: _Rows, operands: Iterable[_Operand], out: Array, accumulate: bool = False
    ) -> None:
        groups, many, total, sources, sharing, targets = rows
        run, scratch, packed_as, column = self._pool.run, self.scratch, None, 0
        for linear, memory, offsets, scales, bias in operands:
            packing, pack, multiply, each, grain, num_inputs, num_outputs, shape = self._product(linear, many)
            assert x.shape[1] == num_inputs and column + num_outputs <= out.shape[1]
            assert shape[0] * shape[1] <= len(memory)
            if packing != packed_as:
                assert packing.nbytes(total, len(groups)) <= len(scratch)
                num_tasks, packed_as = len(groups) * packing.num_spans, packing
                least = num_tasks * GRAIN_NBYTES // (4 * total * num_inputs) + 1
                run(pack, num_tasks, least, x, groups, sources, sharing, packing.step, scratch)
            run(
                multiply, len(groups) * each, grain,
                memory, groups, offsets, *shape, scratch,
                scales, or_absent(bias), out, targets, column, accumulate,
            )  # fmt: skip
            column += num_outputs

    def _choose(self, linear: Linear, many: bool) -> _Matmul:
        packing, weight = self._packing(linear, many), linear.weight
        if many or linear.transposed:
            multiply = gemm(packing.arithmetic, linear.transposed)
            num_tasks, grain = ceil_div(linear.num_outputs, band_size(packing.arithmetic)), 1
        else:
            multiply = gemv(packing.arithmetic)
            num_tasks, grain = linear.num_outputs, ceil_div(GRAIN_NBYTES, weight.row_nbytes)
        sizes = linear.num_inputs, linear.num_outputs, (weight.shape[0], weight.row_nbytes)
        return _Matmul(packing, pack_activations(packing.arithmetic), multiply, num_tasks, grain, *sizes)

    def _packing(self, linear: Linear, many: bool) -> _Packing:
        arithmetic = self._arithmetic(linear, many)
        step = arithmetic.tile_shape[0] if many or linear.transposed else 1
        return _Packing(arithmetic, step, ceil_div(linear.num_inputs, arithmetic.span_size))

    def _arithmetic(self, linear: Linear, many: bool) -> Arithmetic:
        format = linear.weight.format
        assert not (linear.transposed and format in LAYOUTS)
        if self._exact or linear.transposed:
            return Float32(format)
        if format in LAYOUTS:
            return ScaledInt8(format) if many and ScaledInt8(format).applies else Int8(format)
        has_pairs = target().lanes == 16 and "avx512bf16" in target().features
        return BFloat16(format) if many and format == BF16 and has_pairs else Float32(format)


def _of_experts(weights: ExpertWeights, linear: Linear, index: int) -> _Operand:
    scales = _scales(linear, weights.scales[index])
    return linear, weights.memory, OFFSETS + index, scales, weights.biases[index]


def _scales(linear: Linear, values: Array | None, first_row: int = 0, share: int = 0) -> Scales | None:
    """Heads each have a `share` of one matrix's rows. Experts each have blocks of their own."""
    if linear.weight.format != FP8:
        return None
    height, width = linear.weight.shape
    across = ceil_div(width, SCALE_BLOCK)
    blocks = np.ones((1, across), np.float32) if values is None else values.reshape(-1, across)
    return blocks, first_row, share or round_up(height, SCALE_BLOCK)


@functools.cache
def _one_group(count: int) -> _Rows:
    assert count <= MAX_CPU_TOKENS
    return _Rows(np.array([[0, 0, count, 0]], np.int64), count > _FEW_ROWS, count)


def _rows_by_head(num_tokens: int, num_heads: int, head_nbytes: int) -> _Rows:
    """Each head is an expert that every token has chosen."""
    assert num_tokens <= MAX_CPU_TOKENS
    heads = np.arange(num_heads, dtype=np.int64)
    groups = np.column_stack([heads, heads * num_tokens, (heads + 1) * num_tokens, heads * head_nbytes])
    pairs = np.arange(num_tokens * num_heads, dtype=np.int32).reshape(num_tokens, -1).T.flatten()
    return _Rows(groups, num_tokens > _FEW_ROWS, len(pairs), pairs, 1, pairs)


def _by_size(expert_batch: ExpertBatch) -> list[tuple[IntTable, bool]]:
    """Its groups of few rows and those of many, if it has any."""
    groups = expert_batch.groups
    if 0 < len(expert_batch.pairs) < len(groups) + _FEW_ROWS:  # as in decoding, which has no time to count
        return [(groups, False)]
    counts = groups[:, STOP] - groups[:, FIRST]
    assert counts.max(initial=0) <= MAX_CPU_TOKENS
    parts = (groups[counts <= _FEW_ROWS], False), (groups[counts > _FEW_ROWS], True)
    return [part for part in parts if len(part[0])]
