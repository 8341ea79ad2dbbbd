"""Cutting a tensor into chunks, which are checked as one, and slices, which are packed as one."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from offload.checkpoint.pack_file import MAX_CHUNK_NBYTES
from offload.pack.contents import Item
from offload.sizes import KIB
from offload.system import IO_ALIGNMENT

_CHUNK_NBYTES = MAX_CHUNK_NBYTES - IO_ALIGNMENT  # a tensor's last chunk also holds its padding
_ROW_CHUNK_NBYTES = 64 * KIB  # a row cannot be read without its whole chunk
_ROW_MULTIPLE = 32  # fills the quantizer's vectors


class Slice(NamedTuple):
    """Whole chunks, so that a pack's bytes do not depend on the size of the slices."""

    item: Item
    weights: range  # of the flattened tensor
    chunk_nbytes: int

    @property
    def source(self) -> range:
        """Its bytes in the source's file."""
        tensor = self.item.source
        return range(
            *(tensor.offset + tensor.format.nbytes(n) for n in (self.weights.start, self.weights.stop))
        )

    @property
    def is_last(self) -> bool:
        return self.weights.stop == math.prod(self.item.source.shape)


def least_slice_nbytes(item: Item) -> int:
    return _working_nbytes(item, _chunk_weights(item))


def slices_of(item: Item, most_nbytes: int) -> Iterator[Slice]:
    """In any of the forms that it takes, a slice is no larger than `most_nbytes`."""
    shape, chunk_weights = item.source.shape, _chunk_weights(item)
    total = each = math.prod(shape)
    if len(shape) > 2 and item.nbytes // shape[0] >= _ROW_CHUNK_NBYTES:
        each = total // shape[0]  # an expert is read by itself, so it shares no chunk
    step = most_nbytes // _working_nbytes(item, chunk_weights) * chunk_weights
    for first in range(0, total, each):
        for start in range(first, first + each, step):
            yield Slice(
                item, range(start, min(start + step, first + each)), item.format.nbytes(chunk_weights)
            )


def _chunk_weights(item: Item) -> int:
    format, nbytes = item.format, _ROW_CHUNK_NBYTES if item.by_row else _CHUNK_NBYTES
    count = nbytes // format.block_nbytes * format.block_size
    if not item.is_quantized:
        return count
    width = item.source.shape[-1]  # the quantizer takes whole rows
    return width * (count // width // _ROW_MULTIPLE * _ROW_MULTIPLE or max(count // width, 1))


def _working_nbytes(item: Item, num_weights: int) -> int:
    return 4 * num_weights if item.is_quantized else item.format.nbytes(num_weights)
