"""TODO."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from offload.layers.deltanet import DeltaNet
from offload.layers.model import Mixer, ModelSpec
from offload.layers.ngram_memory import NgramMemory
from offload.ops.pages import PageLayout, pages_for
from offload.ops.recurrent import RecurrentLayout
from offload.quant.formats import Format

LayerLayout = PageLayout | RecurrentLayout


class KVCapacity(NamedTuple):
    """How full the cache is. Each kind of layer derives its own size from this."""

    num_pages: int  # in a layer that keeps every token
    num_sequences: int = 1  # whose windows and recurrent state there is room for, or their snapshots


def window_pages(window: int, num_sequences: int, sweep_tokens: int) -> int:
    """Each window may begin and end inside a page, and stays until the sweep's tokens are committed."""
    return num_sequences * (pages_for(window) + 2) + pages_for(sweep_tokens)


@dataclass(frozen=True, eq=False)
class KVLayout:
    mixers: tuple[Mixer, ...]
    layers: tuple[LayerLayout, ...]  # one for each

    @classmethod
    def of(cls, spec: ModelSpec, format: Format, tree_tokens: int = 0, bits: int | None = None) -> Self:
        """A recurrent layer has room to remember a tree of `tree_tokens` until a path is committed."""
        return cls(
            spec.mixers,
            tuple(
                RecurrentLayout.of(mixer.convolution, getattr(mixer, "rule", None), tree_tokens)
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
    def num_pages(layer: LayerLayout, fill: KVCapacity, sweep_tokens: int) -> int:
        if isinstance(layer, RecurrentLayout):
            return 2 * fill.num_sequences
        if layer.window:
            return min(fill.num_pages, window_pages(layer.window, fill.num_sequences, sweep_tokens))
        return fill.num_pages

    def sizes(self, fill: KVCapacity, sweep_tokens: int) -> tuple[int, ...]:
        """The bytes of each layer."""
        sizes = [self.num_pages(layer, fill, sweep_tokens) * layer.page_nbytes for layer in self.distinct]
        return tuple([sizes[index] for index in self._kinds])

    @cached_property
    def distinct(self) -> tuple[LayerLayout, ...]:
        return tuple(dict.fromkeys(self.layers))

    @cached_property
    def _kinds(self) -> list[int]:
        return list(map(self.distinct.index, self.layers))
