"""One pass over the cache's layers, each brought to where it is worked on."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence

from offload.memory.arena import Buffer, Tiers
from offload.memory.context import DeviceContext, DeviceContexts
from offload.memory.kv_layout import KVLayout, LayerLayout
from offload.memory.kv_manager import KVCacheManager, PagePool, Window, pool_of
from offload.memory.placement import KVPlacement
from offload.memory.prefetch import Prefetcher, Transfer
from offload.ops.batch import Batch
from offload.ops.device import Array, Tier
from offload.ops.pages import AttentionMetadata, PagedBatch, PageLayout
from offload.ops.recurrent import RecurrentLayout, RecurrentState, RecurrentTables
from offload.sizes import consecutive_ranges

PagesOf = Callable[[PagePool], Iterable[int]]


class KVLayerAccess:
    """In order. Layers that are not on the GPU are worked on at `away_site`, and only some pages travel."""

    def __init__(
        self,
        tiers: Tiers,
        layout: KVLayout,
        placement: KVPlacement,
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
                slice(run.start * nbytes, run.stop * nbytes)
                for run in consecutive_ranges(sorted(set(pages(pool_of(own)))))
            ]

        self._tiers, self._layers, self._away_site = tiers, layers, away_site
        self._trips = {
            index: Transfer(
                f"KV cache {index}",
                Buffer(layer.tier, layer.data),
                away_site,
                parts(read, own),
                parts(written, own),
            )
            for index, (layer, own) in enumerate(zip(layers, layout.layers, strict=True))
            if layer.tier not in (Tier.GPU, away_site) and (only is None or index in only)
        }
        self._shuttle = Prefetcher(tiers, tiers.rings(placement.rings), self._trips.values())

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


class SweepKV:
    """The visits of a sweep, with its tables. Each is made once, for all the layers that share it."""

    def __init__(
        self,
        visits: KVLayerAccess,
        layout: KVLayout,
        tables: KVCacheManager,
        sites: DeviceContexts,
        batch: Batch,
    ) -> None:
        self.site, self.visit, self.finish = visits.site, visits.visit, visits.finish
        self._layouts, self._tables, self._sites, self.batch = layout.layers, tables, sites, batch
        self._lookups: dict[tuple[Tier, Window], AttentionMetadata] = {}
        self._schedules: dict[
            tuple[Tier, RecurrentLayout, range], tuple[RecurrentTables, RecurrentTables]
        ] = {}

    def paged(self, layer: int, data: Array) -> PagedBatch:
        layout, tier = self._layouts[layer], self.site(layer)
        assert isinstance(layout, PageLayout)
        if (key := (tier, layout.window)) not in self._lookups:
            metadata = AttentionMetadata.of(self.batch, self._tables.block_tables(self.batch, layout.window))
            self._lookups[key] = AttentionMetadata(*self._sites[tier].indices.put(*metadata))
        return PagedBatch(self.batch, layout, data.reshape(-1, *layout.shape), self._lookups[key])

    def recurrence(self, layer: int, data: Array, tokens: range) -> RecurrentState:
        layout, site = self._layouts[layer], self._sites[self.site(layer)]
        assert isinstance(layout, RecurrentLayout)
        if (key := (site.tier, layout, tokens)) not in self._schedules:
            pages = [self._tables[segment.sequence].state_pages for segment in self.batch.segments]
            self._schedules[key] = staged(site, layout.schedule(self.batch, pages, tokens))
        return RecurrentState(site.as_floats(data), *self._schedules[key])

    def recent_ids(self, sequence: Hashable) -> Sequence[int]:
        return self._tables[sequence].recent_ids


def staged(site: DeviceContext, schedule: RecurrentTables) -> tuple[RecurrentTables, RecurrentTables]:
    return schedule, RecurrentTables(*site.indices.put(*schedule))
