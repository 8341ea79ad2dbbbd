"""The hidden state of a sweep that is longer than a micro-batch."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from offload.layers.model import ModelSpec
from offload.memory.arena import Tiers
from offload.memory.kv_manager import BlockTable, KVCacheManager
from offload.memory.placement import Location, Split, activation_slot_nbytes
from offload.memory.prefetch import Prefetcher, Transfer
from offload.ops.batch import Batch
from offload.ops.device import Array, Tier


class ActivationStore:
    """Each micro-batch rests in its own tier, and is brought to each site of `itinerary` in turn.

    The first visit only writes, and the last only reads.
    """

    def __init__(
        self,
        tiers: Tiers,
        starts: Mapping[Tier, int],
        rings: Mapping[Tier, range],
        floats: Mapping[Tier, Callable[[Array], Array]],
        split: Split,
        micro_batches: Sequence[range],
        width: int,
        itinerary: Sequence[Tier],
    ) -> None:
        self._floats, self._micro_batches, self._width = floats, micro_batches, width
        nbytes = activation_slot_nbytes(max(map(len, micro_batches)), width)
        homes = [
            tiers.buffer(Location(tier, starts[tier] + index * nbytes), nbytes)
            for tier, count in split.counts(len(micro_batches)).items()
            for index in range(count)
        ]
        whole, last = [slice(nbytes)], len(itinerary) - 1
        trips = (
            Transfer("activations", home, site, whole if stop > 0 else [], whole if stop < last else [])
            for stop, site in enumerate(itinerary)
            for home in homes
        )
        self._shuttle = Prefetcher(tiers, tiers.rings(rings), trips)

    def visit(self, site: Tier) -> Iterator[tuple[int, Array]]:
        for tokens in self._micro_batches:
            with self._shuttle.visit() as data:
                x = self._floats[site](data)[: len(tokens) * self._width]
                yield tokens.start, x.reshape(len(tokens), self._width)


# The hidden states that a sidecar reads.


class AuxHiddenStates:
    """They last until the next pass, except that each sequence carries its last committed token's.

    That goes with its page table, so it is unknown after a cached prefix or a take-back.
    """

    def __init__(self, spec: ModelSpec, tables: KVCacheManager, floats: np.ndarray, num_tokens: int) -> None:
        count, self._tables = len(spec.aux_units), tables
        self.rows = floats[: count * num_tokens * spec.residual_size].reshape(
            count, num_tokens, spec.residual_size
        )
        self._carried = WeakKeyDictionary[BlockTable, np.ndarray]()
        self._firsts = WeakKeyDictionary[BlockTable, int]()

    def begin(self, batch: Batch) -> None:
        """A sweep."""
        first = 0
        for segment in batch.segments if len(self.rows) else ():
            self._firsts[self._tables[segment.sequence]] = first
            first += len(segment.token_ids)

    def preceding(self, batch: Batch, first: int, out: np.ndarray) -> None:
        parents = batch.parents[first : first + len(out)]
        np.take(self.rows[-1], parents, axis=0, out=out, mode="clip")
        for row in np.flatnonzero(parents < 0).tolist():
            sequence = batch.segments[batch.seq_ids[first + row]].sequence
            out[row] = self._carried.get(self._tables[sequence], 0)

    def commit(self, sequence: Hashable, path: Sequence[int]) -> None:
        """`path` is in the sequence's segment of the last sweep."""
        if len(self.rows) and path:
            table = self._tables[sequence]
            self._carried[table] = self.rows[-1, self._firsts[table] + path[-1]].copy()
