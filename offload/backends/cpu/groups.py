"""The rows that a product multiplies, and their packing.

Every product is a wave's: groups of rows, each with a matrix of its own. A dense one has a single group.
A group's packed activations are [spans, slots, bytes], where its rows fill whole steps of slots.
"""

from offload.backends.cpu.arithmetic import Arithmetic
from offload.backends.cpu.jit import native
from offload.backends.cpu.memory import address_of, clear, padded
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.vectors import emitted
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.linear import SCALE_BLOCK
from offload.ops.recurrent import IntTable

EXPERT, FIRST, STOP, OFFSETS = range(4)  # the columns of `Wave.groups`

# FP8's scales as [blocks down, blocks across]; which of the rows that they cover is the first matrix's first;
# and how many rows later the next expert's begins.
Scales = tuple[Array, int, int]


@native
def share_of(group: int, start: int, stop: int, each: int) -> tuple[int, int]:
    """Which of a group's `each` tasks lie in that range of them all."""
    return max(start - group * each, 0), min(stop - group * each, each)


@native
def slots_of(groups: IntTable, group: int, step: int) -> tuple[int, int]:
    """Its first, and how many."""
    count = groups[group, STOP] - groups[group, FIRST]
    return groups[group, FIRST] + group * (step - 1), (count + step - 1) // step * step


@native
def row_of(pairs: Indices, index: int) -> int:
    """Without pairs, rows are in order."""
    return pairs[index] if len(pairs) else index


@native
def scales_of(scales: Scales | None, expert: int, row: int, column: int) -> int:
    """The address of a stored weight's scale. Rows past the end share the last ones."""
    if scales is None:
        return 0
    values, first_row, expert_rows = scales
    down = min((first_row + expert * expert_rows + row) // SCALE_BLOCK, len(values) - 1)
    return int(address_of(values) + 4 * (down * values.shape[1] + column // SCALE_BLOCK))


@kernel
def pack_activations(arithmetic: Arithmetic) -> Body:
    """A task is a span of a group. `sharing` pairs in a row have the same row of `x`."""
    span_nbytes, slot_nbytes = 4 * arithmetic.span_size, arithmetic.packed_nbytes
    pack = emitted()(arithmetic.pack)

    def body(
        start: int, stop: int, workspace: int,
        x: Array, groups: IntTable, pairs: Indices, sharing: int, step: int, scratch: Array,
    ) -> None:  # fmt: skip
        row_nbytes = 4 * x.shape[1]
        num_spans = (row_nbytes + span_nbytes - 1) // span_nbytes
        for group in range(start // num_spans, (stop - 1) // num_spans + 1):
            low, high = share_of(group, start, stop, num_spans)
            first_slot, num_slots = slots_of(groups, group, step)
            packed = address_of(scratch) + first_slot * num_spans * slot_nbytes
            for index in range(groups[group, FIRST], groups[group, STOP]):
                row = address_of(x) + row_of(pairs, index) // sharing * row_nbytes
                for span in range(low, high):
                    offset = span * span_nbytes
                    floats = padded(row + offset, row_nbytes - offset, span_nbytes, workspace)
                    pack(floats, packed + span * num_slots * slot_nbytes)
                packed += slot_nbytes
            # Stale bytes in the spare slots could be subnormal floats, which are very slow to multiply.
            num_spare = num_slots - (groups[group, STOP] - groups[group, FIRST])
            for span in range(low, high):
                clear(packed + span * num_slots * slot_nbytes, num_spare * slot_nbytes)

    return body
