"""The layout of a KV cache page, and the metadata that tells the attention kernels which pages to use."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from offload.ops.attention import Heads
from offload.ops.batch import Batch, Indices
from offload.ops.device import Array
from offload.quant.formats import Format
from offload.sizes import ceil_div, round_up
from offload.system import IO_ALIGNMENT

PAGE_TOKENS = 32
SCALE_NBYTES = 2

_BLOCK_ROWS = 64  # that many rows are whole blocks of a drive in any format
_MAX_HADAMARD = 128
_MIN_TABLE_WIDTH = 16

# What a 4-bit code stands for: Lloyd's algorithm on groups of normal numbers, quantized as `PageLayout` says.
LEVELS = (-103, -83, -65, -50, -36, -23, -11, 0, 11, 23, 35, 48, 63, 80, 102, 127)
# By bits, the levels that the quantizer tries to give to the extreme value of a group.
REACHES = {8: (127,), 4: (100, 107, 114, 120, 125, 130, 135, 141)}


def pages_for(num_tokens: int) -> int:
    return ceil_div(num_tokens, PAGE_TOKENS)


def table_width(num_pages: int) -> int:
    """Round the width of block tables up, so that a growing sequence needs few programs."""
    return max(1 << (num_pages - 1).bit_length(), _MIN_TABLE_WIDTH)


def row_nbytes_of(format: Format, bits: int | None) -> int:
    """Return the size of `PAGE_TOKENS` numbers in a page, with their scale if they are compressed."""
    return SCALE_NBYTES + PAGE_TOKENS * bits // 8 if bits else format.nbytes(PAGE_TOKENS)


@dataclass(frozen=True)
class PageLayout:
    """A page holds `PAGE_TOKENS` tokens of one sequence. Layers with the same window give it the same index.

    A head's part of a page is rows of `PAGE_TOKENS` values: first its keys, as [channel, token], then its
    values, as panels of [token, channel]. Both of attention's matmuls then read such rows in order. Last
    comes its share of the channels of an indexer's keys.

    With `bits`, keys and values are compressed, each token by itself:

    1. After norms and RoPE, each run of `hadamard_size` channels is multiplied by the matrix
       (-1)^popcount(i & j) / sqrt(size), which spreads outliers. It is its own inverse, so queries and
       results go through it too.
    2. The channels are padded with zeros to groups of `PAGE_TOKENS`. A group is a float16 scale times levels.
       With 8 bits, a level is an int8. With 4, byte i has the index in `LEVELS` of channel i in its low half,
       and that of channel i + 16 in its high half.
    3. To find them, y is the group over its extreme: its maximum, or its minimum if that is larger in size.
       Each of `REACHES` gives the levels l nearest to reach * y, and the first with the largest (y.l)^2 / l.l
       is kept. The scale is extreme * y.y / y.l, which leaves no error along the group itself.

    A head's part is then a panel for each group of its keys, one for each group of its values, and the
    indexer's rows, which stay in `format`. A panel is every token's scale, then their bytes: as [byte, token]
    for keys, and as [token, byte] for values. Heads follow each other without gaps, and the page is padded.
    """

    num_kv_heads: int
    head_dim: int
    format: Format
    window: int | None = None
    has_values: bool = True
    index_dim: int = 0
    bits: int | None = None  # 8 or 4

    @classmethod
    def of(cls, heads: Heads, format: Format, bits: int | None = None) -> Self:
        has_values = not heads.keys_are_values
        index_dim = heads.indexer.head_dim if heads.indexer else 0
        return cls(heads.num_kv_heads, heads.head_dim, format, heads.window, has_values, index_dim, bits)

    @cached_property
    def hadamard_size(self) -> int:
        return math.gcd(self.head_dim, _MAX_HADAMARD)

    @cached_property
    def hadamard_order(self) -> int:
        """The steps of the Hadamard transform, each of which doubles its size."""
        return self.hadamard_size.bit_length() - 1

    @cached_property
    def num_panels(self) -> int:
        """The panels in a head's values, and also in its keys if they are compressed."""
        return ceil_div(self.head_dim, PAGE_TOKENS)

    @cached_property
    def panel_nbytes(self) -> int:
        return PAGE_TOKENS * row_nbytes_of(self.format, self.bits)

    @cached_property
    def value_bytes(self) -> slice:
        """Where the values lie in a head's part of a page. The keys come before them."""
        panels = self.num_panels * self.panel_nbytes
        start = panels if self.bits else self.head_dim * self.format.nbytes(PAGE_TOKENS)
        return slice(start, start + panels if self.has_values else start)

    @cached_property
    def index_share(self) -> int:
        """How many of the indexer's channels each head's part holds."""
        return ceil_div(self.index_dim, self.num_kv_heads)

    @cached_property
    def index_bytes(self) -> slice:
        start = self.value_bytes.stop
        return slice(start, start + self.index_share * self.format.nbytes(PAGE_TOKENS))

    @cached_property
    def head_nbytes(self) -> int:
        alignment = 1 if self.bits else _BLOCK_ROWS * self.format.nbytes(PAGE_TOKENS)
        return round_up(self.index_bytes.stop, alignment)

    @cached_property
    def page_nbytes(self) -> int:
        """A page is whole blocks of a drive, so that it can be read or written by itself."""
        return round_up(self.num_kv_heads * self.head_nbytes, IO_ALIGNMENT)

    @property
    def shape(self) -> tuple[int]:
        return (self.page_nbytes,)


class AttentionMetadata(NamedTuple):
    """A batch's indices in a device's memory, as int32. `Batch` describes those that go by token."""

    tables: Array  # [segments, pages]: each sequence's block table
    seq_ids: Array
    parents: Array
    positions: Array
    slots: Array
    context_lens: Array
    entries: Array
    exits: Array

    @classmethod
    def of(cls, batch: Batch, tables: Indices) -> Self:
        by_token = batch.seq_ids, batch.parents, batch.positions, batch.slots, batch.context_lens
        return cls(tables, *by_token, *batch.tour)

    @classmethod
    def unmasked(cls, batch: Batch, tables: Indices) -> Self:
        """Describe chains in which each token sees all the others. A window must be no shorter than they are.

        To the kernels, a token then lies in its chain's last slot, with every slot in its past and the last
        token for a parent. It keeps its position, and so its window.
        """
        lasts = (batch.seq_ids.searchsorted(batch.seq_ids, "right") - 1).astype(np.int32)
        slots = batch.slots[lasts]
        return cls.of(batch, tables)._replace(parents=lasts, slots=slots, context_lens=slots + 1)


class PagedBatch(NamedTuple):
    """A batch with the pages that it reads and writes in one layer."""

    batch: Batch
    layout: PageLayout
    pages: Array  # bytes: [pages, *layout.shape]
    metadata: AttentionMetadata
    unmasked: AttentionMetadata | None = None  # if set, queries attend by this instead


class PageViews(NamedTuple):
    """A layer's pages, viewed as [page, token, head, ..., bytes that lie together].

    The scales are empty unless the pages are compressed.
    """

    keys: Array
    values: Array
    index: Array
    key_scales: Array
    value_scales: Array

    @classmethod
    def of(cls, layout: PageLayout, pages: Array) -> "PageViews":
        def panels(span: slice, nbytes: int) -> Array:
            return _split(heads[..., span], nbytes)

        def by_token(panels: Array) -> Array:
            """Rearrange [page, head, ..., bytes], in whose last axis the tokens follow each other."""
            tokens = _split(panels, panels.shape[-1] // PAGE_TOKENS, PAGE_TOKENS)
            for axis in range(panels.ndim - 1, 1, -1):
                tokens = tokens.swapaxes(axis, axis - 1)
            return tokens

        used = pages[:, : layout.num_kv_heads * layout.head_nbytes]
        heads = _split(used, layout.head_nbytes)
        row_nbytes = layout.format.nbytes(PAGE_TOKENS)
        start = PAGE_TOKENS * SCALE_NBYTES if layout.bits else 0
        keys = panels(slice(layout.value_bytes.start), layout.panel_nbytes if layout.bits else row_nbytes)
        values = panels(layout.value_bytes, layout.panel_nbytes)
        return cls(
            by_token(_split(keys[..., start:], PAGE_TOKENS) if layout.bits else keys),
            by_token(values[..., start:]),
            by_token(panels(layout.index_bytes, row_nbytes)),
            by_token(keys[..., :start]),
            by_token(values[..., :start]),
        )


def _split(array: Array, size: int, count: int | None = None) -> Array:
    """View the last axis as `count` runs of `size`."""
    return array.reshape(*array.shape[:-1], count or array.shape[-1] // size, size)
