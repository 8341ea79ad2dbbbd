"""The geometry of the cache: a layer for each mixer, made of pages."""

import math
from collections.abc import Callable, Iterable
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

_BLOCK_ROWS = 64  # make whole blocks in any format
_MAX_HADAMARD = 128

# What a 4-bit code stands for: Lloyd's algorithm on groups of normal numbers, quantized as `PageLayout` says.
LEVELS = (-103, -83, -65, -50, -36, -23, -11, 0, 11, 23, 35, 48, 63, 80, 102, 127)
REACHES = {8: (127,), 4: (100, 107, 114, 120, 125, 130, 135, 141)}  # by bits


def pages_for(num_tokens: int) -> int:
    return ceil_div(num_tokens, PAGE_TOKENS)


def row_nbytes_of(format: Format, bits: int | None) -> int:
    """Of `PAGE_TOKENS` numbers in a page, with their scale if they are compressed."""
    return SCALE_NBYTES + PAGE_TOKENS * bits // 8 if bits else format.nbytes(PAGE_TOKENS)


@dataclass(frozen=True)
class PageLayout:
    """A page holds `PAGE_TOKENS` tokens of one sequence. Layers with the same window give it the same index.

    A head's part of a page is rows of `PAGE_TOKENS` values: first its keys, as [channel, token], then its
    values, as panels of [token, channel]. Both of attention's products then read such rows in order. Last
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
        has_values, index_dim = not heads.keys_are_values, heads.indexer.head_dim if heads.indexer else 0
        return cls(heads.num_kv_heads, heads.head_dim, format, heads.window, has_values, index_dim, bits)

    @cached_property
    def hadamard_size(self) -> int:
        return math.gcd(self.head_dim, _MAX_HADAMARD)

    @cached_property
    def hadamard_order(self) -> int:
        """Its steps, each of which doubles the size."""
        return self.hadamard_size.bit_length() - 1

    @cached_property
    def num_panels(self) -> int:
        """Of a head's values, and of its keys if they are compressed."""
        return ceil_div(self.head_dim, PAGE_TOKENS)

    @cached_property
    def panel_nbytes(self) -> int:
        return PAGE_TOKENS * row_nbytes_of(self.format, self.bits)

    @cached_property
    def value_bytes(self) -> slice:
        """Of a head's part, like `index_bytes`. The keys come before."""
        panels = self.num_panels * self.panel_nbytes
        start = panels if self.bits else self.head_dim * self.format.nbytes(PAGE_TOKENS)
        return slice(start, start + panels * self.has_values)

    @cached_property
    def index_share(self) -> int:
        """The indexer's channels in each head."""
        return ceil_div(self.index_dim, self.num_kv_heads)

    @cached_property
    def index_bytes(self) -> slice:
        start = self.value_bytes.stop
        return slice(start, start + self.index_share * self.format.nbytes(PAGE_TOKENS))

    @cached_property
    def head_nbytes(self) -> int:
        return round_up(
            self.index_bytes.stop, 1 if self.bits else _BLOCK_ROWS * self.format.nbytes(PAGE_TOKENS)
        )

    @cached_property
    def page_nbytes(self) -> int:
        """Whole blocks of a drive, so that a page can be read or written by itself."""
        return round_up(self.num_kv_heads * self.head_nbytes, IO_ALIGNMENT)

    @property
    def shape(self) -> tuple[int]:
        return (self.page_nbytes,)


class AttentionMetadata(NamedTuple):
    """A batch's indices in a site's memory, as int32. `Batch` describes those that go by token."""

    tables: Array  # [segments, pages of the longest]: each sequence's pages in order
    seq_ids: Array
    parents: Array
    positions: Array
    slots: Array
    context_lens: Array
    entries: Array
    exits: Array

    @classmethod
    def of(cls, batch: Batch, tables: Indices) -> "AttentionMetadata":
        return cls(
            tables,
            batch.seq_ids,
            batch.parents,
            batch.positions,
            batch.slots,
            batch.context_lens,
            *batch.tour,
        )


class PagedBatch(NamedTuple):
    """A batch with the pages that it reads and writes in one layer."""

    batch: Batch
    layout: PageLayout
    pages: Array  # bytes: [pages, *layout.shape]
    metadata: AttentionMetadata
    unmasked: AttentionMetadata | None = None  # to attend by, where tokens see those after them too

    def without_mask(self, put: Callable[..., Iterable[Array]]) -> "PagedBatch":
        """For chains in which each token sees all the others. A window must be no shorter than they are.

        To the kernels, a token then lies in its chain's last slot, with every slot in its past and the last
        token for a parent. It keeps its position, and so its window. `put` takes arrays to the site.
        """
        seq_ids, slots = self.batch.seq_ids, self.batch.slots
        lasts = (seq_ids.searchsorted(seq_ids, "right") - 1).astype(np.int32)
        parents, slots, context_lens = put(lasts, slots[lasts], slots[lasts] + 1)
        return self._replace(
            unmasked=self.metadata._replace(parents=parents, slots=slots, context_lens=context_lens)
        )


# A layer's pages, taken apart by token. `PageLayout` describes them.


class PageViews(NamedTuple):
    """Bytes, as [page, token, head, ..., bytes that lie together]. Scales are empty unless compressed."""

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
            """From [page, head, ..., bytes], in the last of which tokens follow each other."""
            tokens = _split(panels, panels.shape[-1] // PAGE_TOKENS, PAGE_TOKENS)
            for axis in range(panels.ndim - 1, 1, -1):
                tokens = tokens.swapaxes(axis, axis - 1)
            return tokens

        used = pages[:, : layout.num_kv_heads * layout.head_nbytes]
        heads, row_nbytes = _split(used, layout.head_nbytes), layout.format.nbytes(PAGE_TOKENS)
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
    """The last axis, as `count` runs of `size`."""
    return array.reshape(*array.shape[:-1], count or array.shape[-1] // size, size)
