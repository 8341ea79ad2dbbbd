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

PAGE_TOKENS = 32

_BLOCK_ROWS = 64  # make whole blocks of a drive, so that a page can be read or written by itself


def pages_for(num_tokens: int) -> int:
    return ceil_div(num_tokens, PAGE_TOKENS)


@dataclass(frozen=True)
class PageLayout:
    """A page holds `PAGE_TOKENS` tokens of one sequence. Layers with the same window give it the same index.

    A head's part of a page is rows of `PAGE_TOKENS` values: first its keys, as [channel, token], then its
    values, as panels of [token, channel]. Both of attention's products then read such rows in order. Last
    comes its share of the channels of an indexer's keys.
    """

    num_kv_heads: int
    head_dim: int
    format: Format
    window: int | None = None
    has_values: bool = True
    index_dim: int = 0

    @classmethod
    def of(cls, heads: Heads, format: Format) -> Self:
        index_dim = heads.indexer.head_dim if heads.indexer else 0
        return cls(
            heads.num_kv_heads, heads.head_dim, format, heads.window, not heads.keys_are_values, index_dim
        )

    @cached_property
    def value_rows(self) -> slice:
        return slice(self.head_dim, self.head_dim + round_up(self.head_dim, PAGE_TOKENS) * self.has_values)

    @cached_property
    def index_rows(self) -> slice:
        return slice(self.value_rows.stop, self.value_rows.stop + ceil_div(self.index_dim, self.num_kv_heads))

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """Of a page, in bytes: [heads, rows, bytes of a row]."""
        return self.num_kv_heads, round_up(self.index_rows.stop, _BLOCK_ROWS), self.format.nbytes(PAGE_TOKENS)

    @cached_property
    def page_nbytes(self) -> int:
        return math.prod(self.shape)


LayerLayout = PageLayout | RecurrentLayout


class Fill(NamedTuple):
    """How full the cache is. Each kind of layer derives its own size from this."""

    num_pages: int  # in a layer that keeps every token
    num_sequences: int = 1


def window_pages(window: int, num_sequences: int, sweep_tokens: int) -> int:
    """Each window may begin and end inside a page, and stays until the sweep's tokens are committed."""
    return num_sequences * (pages_for(window) + 2) + pages_for(sweep_tokens)


@dataclass(frozen=True, eq=False)
class CacheLayout:
    mixers: tuple[Mixer, ...]
    layers: tuple[LayerLayout, ...]  # one for each

    @classmethod
    def of(cls, spec: ModelSpec, format: Format, tree_tokens: int = 0) -> Self:
        """A recurrent layer has room to remember a tree of `tree_tokens` until a path is committed."""
        return cls(
            spec.mixers,
            tuple(
                RecurrentLayout.of(mixer, tree_tokens)
                if isinstance(mixer, DeltaNet | NgramMemory)
                else PageLayout.of(mixer.heads, format)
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

    @cached_property
    def num_recent(self) -> int:
        """Of a sequence's tokens, whose ids are part of its state."""
        return max(
            (each.table.ngram_size - 1 for each in self.mixers if isinstance(each, NgramMemory)), default=0
        )

    def sizes(self, fill: Fill, sweep_tokens: int) -> tuple[int, ...]:
        """The bytes of each layer."""

        def num_pages(layer: LayerLayout) -> int:
            if isinstance(layer, RecurrentLayout):
                return 2 * fill.num_sequences
            if layer.window:
                return min(fill.num_pages, window_pages(layer.window, fill.num_sequences, sweep_tokens))
            return fill.num_pages

        sizes = [num_pages(layer) * layer.page_nbytes for layer in self.distinct]
        return tuple([sizes[index] for index in self._kinds])

    @cached_property
    def distinct(self) -> tuple[LayerLayout, ...]:
        return tuple(dict.fromkeys(self.layers))

    @cached_property
    def _kinds(self) -> list[int]:
        return list(map(self.distinct.index, self.layers))
