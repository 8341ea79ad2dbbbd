"""Bringing data from its home to the site that works on it, ahead of time, and taking the changes back."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from offload.memory.arena import Buffer, Ring, Tiers, ordered_on
from offload.ops.device import Array, Tier

_TRIPS_AHEAD = 3


@dataclass(eq=False)
class Transfer:
    name: str
    home: Buffer
    site: Tier
    inward: Sequence[slice]  # the parts that the work reads
    outward: Sequence[slice]  # and those that it changes
    stops: list[Buffer] = field(default_factory=list)  # reached so far

    @property
    def here(self) -> Buffer:
        return self.stops[-1] if self.stops else self.home

    @property
    def tiers_ahead(self) -> tuple[Tier, ...]:
        if self.here.tier is self.site:
            return ()
        return (Tier.CPU, Tier.GPU) if (self.here.tier, self.site) == (Tier.DISK, Tier.GPU) else (self.site,)


class Prefetcher:
    """Makes trips in the order given. Each is a `visit`."""

    def __init__(self, tiers: Tiers, rings: Mapping[Tier, Ring], trips: Iterable[Transfer]) -> None:
        self._tiers, self._rings, self._trips = tiers, rings, iter(trips)
        self._under_way: deque[Transfer] = deque()
        self._advance(urgent=False)

    @contextlib.contextmanager
    def visit(self) -> Iterator[Array]:
        """The next trip's bytes at its site. The work on them must be queued inside the context."""
        self._advance(urgent=True)
        trip = self._under_way[0]
        assert not trip.tiers_ahead
        with ordered_on(self._tiers.queue(trip.site), trip.here):
            yield trip.here.data
        for source, target in itertools.pairwise([*reversed(trip.stops), trip.home]):
            if trip.outward:
                self._tiers.transfer(target, source, trip.outward, trip.name)
            source.held = False
        self._under_way.popleft()
        self._advance(urgent=False)

    def _advance(self, *, urgent: bool) -> None:
        """Take each trip as far as it goes without blocking or overtaking. If urgent, the first may block."""
        self._under_way.extend(itertools.islice(self._trips, _TRIPS_AHEAD - len(self._under_way)))
        claimed: set[Tier] = set()
        for index, trip in enumerate(self._under_way):
            if any(earlier.home is trip.home for earlier in itertools.islice(self._under_way, index)):
                return  # what it would fetch has yet to be computed
            for tier in trip.tiers_ahead:
                # The GPU cannot wait for the disk by itself: this thread would.
                would_block = trip.stops and not (urgent and index == 0) and not trip.here.idle
                if (
                    tier in claimed
                    or would_block
                    or not (stop := self._rings[tier].take(len(trip.home.data)))
                ):
                    claimed.update(trip.tiers_ahead)
                    break
                if trip.inward:
                    self._tiers.transfer(stop, trip.here, trip.inward, trip.name)
                trip.stops.append(stop)
