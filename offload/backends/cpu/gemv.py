"""The matmul for a few tokens, where memory bandwidth is the limit: each row is read once, in order."""

from numba import types

from offload.backends.cpu.arithmetic import Arithmetic
from offload.backends.cpu.groups import EXPERT, FIRST, STOP, Scales, mapped_row, scale_address, tasks_in_group
from offload.backends.cpu.memory import LINE_NBYTES, address_of, zero_padded
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import target
from offload.backends.cpu.vectors import F32, Emitter, Value, Variable, emitted
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.recurrent import IntTable
from offload.quant.formats import FP8
from offload.sizes import KIB

_PREFETCH_NBYTES = 4 * KIB  # how far ahead to prefetch


@kernel
def gemv(arithmetic: Arithmetic) -> Body:
    """A task is a row of one group's matrix, which begins `groups[group, offset_column]` after `base[0]`."""
    span_nbytes, packed_nbytes = arithmetic.format.nbytes(arithmetic.span_size), arithmetic.packed_nbytes
    has_scales = arithmetic.format == FP8

    @emitted(types.float32)
    def dot(
        e: Emitter, row: Value, last_span: Value, num_spans: Value, scales: Value, x: Value, stride: Value
    ) -> Value:
        sums = [Variable(e.zeros(F32, target().lanes)) for _ in range(2)]
        with e.loop(num_spans) as index:
            span = row + index * span_nbytes
            for offset in range(0, span_nbytes, LINE_NBYTES):
                (span + offset + _PREFETCH_NBYTES).prefetch(level=1)
            span = span.where(index.compare("<", num_spans - 1), last_span)
            span_sums = [Variable(e.zeros(F32, target().lanes)) for _ in sums] if has_scales else sums
            arithmetic.multiply_row(e, span, x + index * stride, span_sums)
            if has_scales:
                scale = (scales + index * 4).load(F32).splat(target().lanes)
                sums[0].value = (span_sums[0].value + span_sums[1].value).fma(scale, sums[0].value)
        return (sums[0].value + sums[1].value).reduce()

    def body(
        start: int, stop: int, workspace: int,
        base: IntTable, groups: IntTable, offset_column: int, num_rows: int, row_nbytes: int, scratch: Array,
        scales: Scales | None, bias: Array, out: Array, out_rows: Indices, out_column: int, accumulate: bool,
    ) -> None:  # fmt: skip
        num_spans = (row_nbytes + span_nbytes - 1) // span_nbytes
        last_offset = (num_spans - 1) * span_nbytes
        for group in range(start // num_rows, (stop - 1) // num_rows + 1):
            low, high = tasks_in_group(group, start, stop, num_rows)
            first, count = groups[group, FIRST], groups[group, STOP] - groups[group, FIRST]
            matrix = base[0] + groups[group, offset_column]
            packed = address_of(scratch) + first * num_spans * packed_nbytes
            for index in range(low, high):
                row = matrix + index * row_nbytes
                last_span = zero_padded(row + last_offset, row_nbytes - last_offset, span_nbytes, workspace)
                row_scales = scale_address(scales, groups[group, EXPERT], index, 0)
                for token in range(count):
                    x = packed + token * packed_nbytes
                    total = dot(row, last_span, num_spans, row_scales, x, count * packed_nbytes)
                    if len(bias):
                        total += bias[groups[group, EXPERT] * num_rows + index]
                    at = mapped_row(out_rows, first + token), out_column + index
                    out[at] = out[at] + total if accumulate else total

    return body
