"""The geometry of the cache: a layer for each mixer, made of pages."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from offload.sizes import ceil_div, round_up
from offload.spec.mixers import DeltaNet, Heads, Mixer, NgramMemory
from offload.spec.model import ModelSpec
from offload.spec.recurrence import RecurrentLayout
from offload.spec.tensors import Format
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


LayerLayout = PageLayout | RecurrentLayout


class Fill(NamedTuple):
    """How full the cache is. Each kind of layer derives its own size from this."""

    num_pages: int  # in a layer that keeps every token
    num_sequences: int = 1  # whose windows and recurrent state there is room for, or their snapshots


def window_pages(window: int, num_sequences: int, sweep_tokens: int) -> int:
    """Each window may begin and end inside a page, and stays until the sweep's tokens are committed."""
    return num_sequences * (pages_for(window) + 2) + pages_for(sweep_tokens)


@dataclass(frozen=True, eq=False)
class CacheLayout:
    mixers: tuple[Mixer, ...]
    layers: tuple[LayerLayout, ...]  # one for each

    @classmethod
    def of(cls, spec: ModelSpec, format: Format, tree_tokens: int = 0, bits: int | None = None) -> Self:
        """A recurrent layer has room to remember a tree of `tree_tokens` until a path is committed."""
        return cls(
            spec.mixers,
            tuple(
                RecurrentLayout.of(mixer, tree_tokens)
                if isinstance(mixer, DeltaNet | NgramMemory)
                else PageLayout.of(mixer.heads, format, bits)
                for mixer in spec.mixers
            ),
        )

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        """Of the layers that keep keys, with None for those that keep all."""
        return tuple(dict.fromkeys(each.window for each in self.layers if isinstance(each, PageLayout)))

    @cached_property
    def counts_sequences(self) -> bool:
        """Whether a sequence costs more than its tokens do."""
        return any(isinstance(each, RecurrentLayout) or each.window for each in self.layers)

    def max_tree_tokens(self, default: int) -> int:
        """In one sequence's tree. Only recurrent layers set a limit."""
        return min(
            (each.tree_tokens for each in self.distinct if isinstance(each, RecurrentLayout)), default=default
        )

    @cached_property
    def num_recent(self) -> int:
        """Of a sequence's tokens, whose ids are part of its state."""
        return max(
            (each.table.ngram_size - 1 for each in self.mixers if isinstance(each, NgramMemory)), default=0
        )

    @staticmethod
    def num_pages(layer: LayerLayout, fill: Fill, sweep_tokens: int) -> int:
        if isinstance(layer, RecurrentLayout):
            return 2 * fill.num_sequences
        if layer.window:
            return min(fill.num_pages, window_pages(layer.window, fill.num_sequences, sweep_tokens))
        return fill.num_pages

    def sizes(self, fill: Fill, sweep_tokens: int) -> tuple[int, ...]:
        """The bytes of each layer."""
        sizes = [self.num_pages(layer, fill, sweep_tokens) * layer.page_nbytes for layer in self.distinct]
        return tuple([sizes[index] for index in self._kinds])

    @cached_property
    def distinct(self) -> tuple[LayerLayout, ...]:
        return tuple(dict.fromkeys(self.layers))

    @cached_property
    def _kinds(self) -> list[int]:
        return list(map(self.distinct.index, self.layers))
