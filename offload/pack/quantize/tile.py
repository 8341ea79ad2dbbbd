"""One block from each of several rows, a row to a lane, so that the search needs no sums across lanes."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from offload.kernels.blocks import LAYOUTS, Bits
from offload.kernels.cpu.target import target
from offload.kernels.cpu.vectors import F32, I16, I32, Element, Emitter, Value, transpose
from offload.spec.tensors import Format


@dataclass(frozen=True)
class Vectors:
    """An array of them in memory, with lanes of 32 bits."""

    address: Value
    element: Element

    def __getitem__(self, index: Value | int) -> Value:
        return self.at(index).load(self.element, target().lanes)

    def __setitem__(self, index: Value | int, value: Value) -> None:
        self.at(index).store(value)

    def at(self, index: Value | int) -> Value:
        return self.address + index * (4 * target().lanes)


class Tile:
    """`load` fills the weights, a search fills the fields from them, and `store` packs those into blocks."""

    def __init__(self, e: Emitter, format: Format, workspace: Value) -> None:
        self._e, self.format = e, format
        size = format.block_size
        self.num_groups = size // LAYOUTS[format].group_size
        # The fields come first, in the order that `pieces_of` counts them.
        self._fields = Vectors(workspace, I32)
        starts = itertools.accumulate((size, self.num_groups, self.num_groups, 2, size), initial=0)
        kinds = I32, I32, I32, I32, F32, I32
        self.quants, self.scales, self.minimums, self.factors, self.weights, self._words = (
            Vectors(self._fields.at(start), kind) for start, kind in zip(starts, kinds, strict=True)
        )

    def load(self, floats: Value, row_nbytes: Value, num_rows: Value) -> None:
        """Lanes without a row repeat the last."""
        lanes = target().lanes
        rows = [floats + (num_rows - 1).at_most(lane) * row_nbytes for lane in range(lanes)]
        with self._e.loop(self.format.block_size // lanes) as square:
            first = square * lanes
            for index, column in enumerate(transpose([(row + first * 4).load(F32, lanes) for row in rows])):
                self.weights[first + index] = column

    def store(self, out: Value, row_nbytes: Value, num_rows: Value, pieces: Value) -> None:
        """`pieces` is the address of the format's table of them."""
        e, lanes, num_words = self._e, target().lanes, self.format.block_nbytes // 2
        table = pieces_of(self.format)
        with e.loop(num_words) as word:
            self._words[word] = e.zeros(I32, lanes)
        with e.loop(len(table)) as index:
            piece = pieces + index * table.strides[0]
            field, word, low, mask, shift = ((piece + 4 * n).load(I32) for n in range(table.shape[1]))
            bits = self._fields[field.to(index.element)] >> low.splat(lanes) & mask.splat(lanes)
            self._words[word.to(index.element)] |= bits << shift.splat(lanes)
        with e.loop(num_rows) as row, e.loop(num_words) as word:
            (out + row * row_nbytes + word * 2).store((self._words.at(word) + row * 4).load(I32).to(I16))


@functools.cache
def pieces_of(format: Format) -> NDArray[np.int32]:
    """A row says that `field >> low & mask` goes into a block's 16-bit `word`, from bit `shift` up."""
    layout = LAYOUTS[format]
    groups = range(format.block_size // layout.group_size)
    fields = [
        *map(layout.quant, range(format.block_size)),
        *(field(group) if field else () for field in (layout.scale, layout.minimum) for group in groups),
        (Bits(layout.factor_offset, 0, 16),),
        (Bits(layout.min_factor_offset, 0, 16),) if layout.minimum else (),
    ]
    rows = [
        (field, bits.offset // 2, bits.to, (1 << bits.width) - 1, bits.offset % 2 * 8 + bits.shift)
        for field, pieces in enumerate(fields)
        for bits in pieces
    ]
    return np.array(rows, np.int32)
