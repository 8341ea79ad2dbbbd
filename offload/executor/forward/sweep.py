"""What the decoder is given for one sweep."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from offload.executor.forward.hidden import Hidden
from offload.layers.base import Unit, UnitWeights
from offload.layers.moe import MoE
from offload.layers.ngram_memory import NgramTable
from offload.ops.batch import Batch
from offload.ops.device import Array, Tier
from offload.ops.pages import PagedBatch
from offload.ops.recurrent import RecurrentState
from offload.quant.formats import TensorInfo


class Cache(Protocol):
    @property
    def batch(self) -> Batch:
        """With the tokens that earlier sweeps have written."""

    def site(self, layer: int) -> Tier:
        """Where the work on that layer's state runs."""

    def visit(self, layer: int) -> AbstractContextManager[Array]:
        """Its bytes at that site."""

    def paged(self, layer: int, data: Array) -> PagedBatch: ...

    def recurrence(self, layer: int, data: Array, tokens: range) -> RecurrentState: ...

    def recent_ids(self, sequence: Hashable) -> Sequence[int]:
        """Its last committed tokens, as many as an n-gram reaches back."""


class ExpertSource(Protocol):
    def request(self, unit: MoE, num_tokens: Mapping[int, int]) -> Mapping[int, Tier]:
        """Start fetching the experts that so many tokens chose. Returns the site that will compute each."""

    def lacks(self, unit: MoE) -> bool:
        """Whether a guess could be of use."""

    def guess(self, unit: MoE, experts: Sequence[int]) -> None:
        """After what was requested, fetch as many of these as there is room for."""

    def arrivals(self) -> Iterator[tuple[Tier, Mapping[int, Sequence[int]]]]:
        """The requested experts as they become ready, with where their matrices lie in that site's arena.

        The work on them must be queued before the next are asked for.
        """


class Rows(Protocol):
    def fetch(self, tensor: TensorInfo, rows: Sequence[int], out: Array) -> None: ...

    def fetch_ngrams(self, table: NgramTable, ngrams: np.ndarray, out: Array) -> None: ...


class Taps(Protocol):
    @property
    def rows(self) -> np.ndarray:
        """In RAM: [taps, tokens of the cache's batch and more, channels]."""

    def preceding(self, batch: Batch, first: int, out: np.ndarray) -> None:
        """The last tap's row for the parent of each token from `first` on, or zeros if that is unknown."""


class Sweep(NamedTuple):
    batch: Batch
    micro_batch_tokens: int
    hidden: Hidden  # visited on the CPU, then by each unit before the tail: a mixture twice, the others once
    cache: Cache
    leases: Iterable[UnitWeights]
    resident: Mapping[Unit, UnitWeights]  # those that may be used out of turn
    experts: ExpertSource
    rows: Rows
    taps: Taps

    @property
    def num_done(self) -> int:
        """A token's index in the cache's batch is so much higher than in this one."""
        return len(self.cache.batch) - len(self.batch)
