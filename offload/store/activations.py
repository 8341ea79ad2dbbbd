"""The hidden state of a sweep that is longer than a micro-batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from offload.device import Array
from offload.spec.placement import Home, Split, Tier, activation_slot_nbytes
from offload.store.shuttle import Shuttle, Trip
from offload.store.tiers import Tiers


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
            tiers.buffer(Home(tier, starts[tier] + index * nbytes), nbytes)
            for tier, count in split.counts(len(micro_batches)).items()
            for index in range(count)
        ]
        whole, last = [slice(nbytes)], len(itinerary) - 1
        trips = (
            Trip("activations", home, site, whole if stop > 0 else [], whole if stop < last else [])
            for stop, site in enumerate(itinerary)
            for home in homes
        )
        self._shuttle = Shuttle(tiers, tiers.rings(rings), trips)

    def visit(self, site: Tier) -> Iterator[tuple[int, Array]]:
        for tokens in self._micro_batches:
            with self._shuttle.visit() as data:
                x = self._floats[site](data)[: len(tokens) * self._width]
                yield tokens.start, x.reshape(len(tokens), self._width)
