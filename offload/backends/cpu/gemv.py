"""Kernels that go along rows: decoding weights, and the product for a few tokens."""

from numba import types

from offload.backends.cpu.arithmetic import Arithmetic
from offload.backends.cpu.dequantize import span_floats, span_size
from offload.backends.cpu.groups import EXPERT, FIRST, STOP, Scales, row_of, scales_of, share_of
from offload.backends.cpu.memory import LINE_NBYTES, address_of, copy, padded
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import target
from offload.backends.cpu.vectors import F32, Emitter, Value, Variable, emitted
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.recurrent import IntTable
from offload.quant.formats import FP8, Format
from offload.sizes import KIB

_LOOKAHEAD_NBYTES = 4 * KIB


@kernel
def dequantize_rows(format: Format) -> Body:
    """data: [rows, bytes] to out: [rows, weights]. A task is a row."""
    size, span_nbytes = span_size(format), format.nbytes(span_size(format))

    @emitted()
    def decode(e: Emitter, span: Value, out: Value) -> None:
        for index, vector in enumerate(span_floats(span, format)):
            (out + 4 * len(vector) * index).store(vector)

    def body(start: int, stop: int, workspace: int, data: Array, out: Array) -> None:
        row_nbytes, width = data.shape[1], out.shape[1]
        spare, floats = workspace, workspace + KIB
        for row in range(start, stop):
            for first in range(0, width, size):
                offset = first // size * span_nbytes
                span = address_of(data) + row * row_nbytes + offset
                decode(padded(span, row_nbytes - offset, span_nbytes, spare), floats)
                copy(
                    address_of(out) + 4 * (row * width + first),
                    floats,
                    4 * min(size, width - first),
                )

    return body


@kernel
def gemv(arithmetic: Arithmetic) -> Body:
    """For a few tokens, where memory is the limit: read each row once, in order. A task is a row."""
    span_nbytes, slot_nbytes = arithmetic.format.nbytes(arithmetic.span_size), arithmetic.packed_nbytes
    scaled = arithmetic.format == FP8

    @emitted(types.float32)
    def dot(
        e: Emitter, row: Value, last: Value, num_spans: Value, scales: Value, packed: Value, stride: Value
    ) -> Value:
        sums = [Variable(e.zeros(F32, target().lanes)) for _ in range(2)]
        with e.loop(num_spans) as index:
            span = row + index * span_nbytes
            for offset in range(0, span_nbytes, LINE_NBYTES):
                (span + offset + _LOOKAHEAD_NBYTES).prefetch(level=1)
            span = span.where(index.compare("<", num_spans - 1), last)
            own = [Variable(e.zeros(F32, target().lanes)) for _ in sums] if scaled else sums
            arithmetic.multiply_row(e, span, packed + index * stride, own)
            if scaled:
                scale = (scales + index * 4).load(F32).splat(target().lanes)
                sums[0].value = (own[0].value + own[1].value).fma(scale, sums[0].value)
        return (sums[0].value + sums[1].value).reduce()

    def body(
        start: int, stop: int, workspace: int,
        memory: Array, groups: IntTable, offsets: int, num_rows: int, row_nbytes: int, scratch: Array,
        scales: Scales | None, bias: Array, out: Array, pairs: Indices, column: int, add: bool,
    ) -> None:  # fmt: skip
        num_spans = (row_nbytes + span_nbytes - 1) // span_nbytes
        last_offset = (num_spans - 1) * span_nbytes
        for group in range(start // num_rows, (stop - 1) // num_rows + 1):
            low, high = share_of(group, start, stop, num_rows)
            first, count = groups[group, FIRST], groups[group, STOP] - groups[group, FIRST]
            matrix = address_of(memory) + groups[group, offsets]
            packed = address_of(scratch) + first * num_spans * slot_nbytes
            for index in range(low, high):
                row = matrix + index * row_nbytes
                last = padded(row + last_offset, row_nbytes - last_offset, span_nbytes, workspace)
                own = scales_of(scales, groups[group, EXPERT], index, 0)
                for token in range(count):
                    total = dot(row, last, num_spans, own, packed + token * slot_nbytes, count * slot_nbytes)
                    if len(bias):
                        total += bias[groups[group, EXPERT] * num_rows + index]
                    at = row_of(pairs, first + token), column + index
                    out[at] = out[at] + total if add else total

    return body
