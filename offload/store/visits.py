"""One pass over the cache's layers, each brought to where it is worked on."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence

from offload.device import Array
from offload.kernels.interface import Lookup, PagedBatch, Recurrence
from offload.kernels.site import Site, Sites
from offload.sizes import runs
from offload.spec.batch import Batch
from offload.spec.pages import CacheLayout, LayerLayout, PageLayout
from offload.spec.placement import CachePlacement, Tier
from offload.spec.recurrence import RecurrentLayout, Schedule
from offload.store.buffers import Buffer
from offload.store.pages import PageTables
from offload.store.shuttle import Shuttle, Trip
from offload.store.table import Pool, Window, pool_of
from offload.store.tiers import Tiers

PagesOf = Callable[[Pool], Iterable[int]]


class Visits:
    """In order. Layers that are not on the GPU are worked on at `away_site`, and only some pages travel."""

    def __init__(
        self,
        tiers: Tiers,
        layout: CacheLayout,
        placement: CachePlacement,
        layers: Sequence[Buffer],
        away_site: Tier,
        read: PagesOf,
        written: PagesOf,
        only: range | None = None,
    ) -> None:
        @functools.cache
        def parts(pages: PagesOf, own: LayerLayout) -> list[slice]:
            nbytes = own.page_nbytes
            return [
                slice(run.start * nbytes, run.stop * nbytes) for run in runs(sorted(set(pages(pool_of(own)))))
            ]

        self._tiers, self._layers, self._away_site = tiers, layers, away_site
        self._trips = {
            index: Trip(
                f"KV cache {index}",
                Buffer(layer.tier, layer.data),
                away_site,
                parts(read, own),
                parts(written, own),
            )
            for index, (layer, own) in enumerate(zip(layers, layout.layers, strict=True))
            if layer.tier not in (Tier.GPU, away_site) and (only is None or index in only)
        }
        self._shuttle = Shuttle(tiers, tiers.rings(placement.rings), self._trips.values())

    def site(self, layer: int) -> Tier:
        return self._away_site if layer in self._trips else self._layers[layer].tier

    def visit(self, layer: int) -> contextlib.AbstractContextManager[Array]:
        """The layer's bytes at its site. The work on them must be queued inside the context."""
        return (
            self._shuttle.visit()
            if layer in self._trips
            else contextlib.nullcontext(self._layers[layer].data)
        )

    def finish(self) -> None:
        """Wait until the GPU has done its work, and every change is home."""
        if Tier.GPU in self._tiers.arenas:
            self._tiers.queue(Tier.CPU).wait(self._tiers.queue(Tier.GPU).record())
        self._tiers.finish(*(trip.home for trip in self._trips.values()))


class SweepCache:
    """The visits of a sweep, with its tables. Each is made once, for all the layers that share it."""

    def __init__(
        self, visits: Visits, layout: CacheLayout, tables: PageTables, sites: Sites, batch: Batch
    ) -> None:
        self.site, self.visit, self.finish = visits.site, visits.visit, visits.finish
        self._layouts, self._tables, self._sites, self.batch = layout.layers, tables, sites, batch
        self._lookups: dict[tuple[Tier, Window], Lookup] = {}
        self._schedules: dict[tuple[Tier, RecurrentLayout, range], tuple[Schedule, Schedule]] = {}

    def paged(self, layer: int, data: Array) -> PagedBatch:
        layout, tier = self._layouts[layer], self.site(layer)
        assert isinstance(layout, PageLayout)
        if (key := (tier, layout.window)) not in self._lookups:
            lookup = Lookup.of(self.batch, self._tables.stacked(self.batch, layout.window))
            self._lookups[key] = Lookup(*self._sites[tier].indices.put(*lookup))
        return PagedBatch(self.batch, layout, data.reshape(-1, *layout.shape), self._lookups[key])

    def recurrence(self, layer: int, data: Array, tokens: range) -> Recurrence:
        layout, site = self._layouts[layer], self._sites[self.site(layer)]
        assert isinstance(layout, RecurrentLayout)
        if (key := (site.tier, layout, tokens)) not in self._schedules:
            pages = [self._tables[segment.sequence].states for segment in self.batch.segments]
            self._schedules[key] = staged(site, layout.schedule(self.batch, pages, tokens))
        return Recurrence(site.as_floats(data), *self._schedules[key])

    def recent_ids(self, sequence: Hashable) -> Sequence[int]:
        return self._tables[sequence].recent_ids


def staged(site: Site, schedule: Schedule) -> tuple[Schedule, Schedule]:
    return schedule, Schedule(*site.indices.put(*schedule))
