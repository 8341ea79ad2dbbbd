"""The groups of rows that a matmul multiplies, and the packing of their activations.

Every matmul is a grouped one, as in an MoE layer: each group of rows has its own matrix. A dense matmul has a
single group. A group's packed activations are [spans, rows, bytes], with its rows padded to a multiple of
`step`, the number of tokens that the kernel takes at once.
"""

from offload.backends.cpu.arithmetic import Arithmetic
from offload.backends.cpu.jit import native
from offload.backends.cpu.memory import address_of, clear, zero_padded
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import vector_loops
from offload.backends.cpu.vectors import F32, Emitter, Value, Variable, emitted
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.recurrent import IntTable

EXPERT, FIRST, STOP, OFFSETS = range(4)  # the columns of `ExpertBatch.groups`


@native
def tasks_in_group(group: int, start: int, stop: int, tasks_per_group: int) -> tuple[int, int]:
    """Return the part of tasks `start` to `stop` that belongs to a group, counted from the group's first."""
    return max(start - group * tasks_per_group, 0), min(stop - group * tasks_per_group, tasks_per_group)


@native
def packed_rows(groups: IntTable, group: int, step: int) -> tuple[int, int]:
    """Return a group's first row among the packed activations, and its number of rows with padding."""
    count = groups[group, STOP] - groups[group, FIRST]
    return groups[group, FIRST] + group * (step - 1), (count + step - 1) // step * step


@native
def mapped_row(row_map: Indices, index: int) -> int:
    """Look up a row. An empty map leaves the rows in order."""
    return row_map[index] if len(row_map) else index


@emitted()
def write_sums(e: Emitter, sums: Value, count: Value, biases: Value, results: Value, add: Value) -> None:
    """Write `count` sums to `results`, or add them there. `biases` is 0 if there are none."""
    for offset, lanes in vector_loops(e, count):
        total = Variable((sums + offset).load(F32, lanes))
        for wanted, terms in ((biases, biases), (add, results)):
            with e.when(wanted.compare("!=", 0)):
                total.value += (terms + offset).load(F32, lanes)
        (results + offset).store(total.value)


@kernel
def pack_activations(arithmetic: Arithmetic) -> Body:
    """Pack row `x_rows[i] // top_k` of `x` for each row `i` of the groups. A task is a span of a group."""
    span_nbytes, packed_nbytes = 4 * arithmetic.span_size, arithmetic.packed_nbytes
    pack = emitted()(arithmetic.pack)
    arrange = emitted()(arithmetic.arrange)

    def body(
        start: int, stop: int, workspace: int,
        x: Array, groups: IntTable, x_rows: Indices, top_k: int, step: int, scratch: Array,
    ) -> None:  # fmt: skip
        row_nbytes = 4 * x.shape[1]
        num_spans = (row_nbytes + span_nbytes - 1) // span_nbytes
        for group in range(start // num_spans, (stop - 1) // num_spans + 1):
            low, high = tasks_in_group(group, start, stop, num_spans)
            first_packed, num_packed = packed_rows(groups, group, step)
            packed = address_of(scratch) + first_packed * num_spans * packed_nbytes
            for index in range(groups[group, FIRST], groups[group, STOP]):
                row = address_of(x) + mapped_row(x_rows, index) // top_k * row_nbytes
                for span in range(low, high):
                    offset = span * span_nbytes
                    floats = zero_padded(row + offset, row_nbytes - offset, span_nbytes, workspace)
                    pack(floats, packed + span * num_packed * packed_nbytes)
                packed += packed_nbytes
            # Stale bytes in the padding could be subnormal floats, which are very slow to multiply.
            num_padding = num_packed - (groups[group, STOP] - groups[group, FIRST])
            for span in range(low, high):
                clear(packed + span * num_packed * packed_nbytes, num_padding * packed_nbytes)
            for span in range(low, high):
                first = first_packed * num_spans + span * num_packed
                arrange(address_of(scratch) + first * packed_nbytes, num_packed)

    return body
