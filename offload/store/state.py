"""The paged KV cache, whose layers live on the GPU, in RAM or on disk."""

import contextlib
from collections.abc import Hashable, Iterable, Sequence

from offload.device import Array
from offload.errors import OffloadError
from offload.kernels.site import Sites
from offload.sizes import runs
from offload.spec.batch import Batch
from offload.spec.pages import PAGE_TOKENS, PageLayout
from offload.spec.placement import CachePlacement, Tier
from offload.store.buffers import Buffer
from offload.store.pages import PageTables
from offload.store.relocation import relocate
from offload.store.shuttle import Shuttle, Trip
from offload.store.tiers import Tiers


class CacheVisits:
    """One pass over the layers, in order. Those that are not on the GPU are worked on at `away_site`."""

    def __init__(
        self,
        tiers: Tiers,
        placement: CachePlacement,
        layers: Sequence[Buffer],
        away_site: Tier,
        inward: Sequence[slice],
        outward: Sequence[slice],
    ) -> None:
        self._layers, self._away_site = layers, away_site
        self._trips = {
            index: Trip(f"KV cache {index}", Buffer(layer.tier, layer.data), away_site, inward, outward)
            for index, layer in enumerate(layers)
            if layer.tier not in (Tier.GPU, away_site)
        }
        self._tiers = tiers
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


class StateStore:
    """A sweep writes after a sequence's committed tokens. Those writes count only once committed."""

    def __init__(self, layout: PageLayout, max_pages: int, tiers: Tiers, sites: Sites, bounce: Array) -> None:
        self.tables = PageTables(max_pages)
        self._layout, self._tiers, self._sites, self._bounce = layout, tiers, sites, bounce
        self._placement = CachePlacement(0, (), {})
        self._layers: list[Buffer] = []
        self._torn = False

    def arrange(self, placement: CachePlacement) -> None:
        """Move the committed pages there. Nothing else may be using that memory."""
        if placement == self._placement and not self._torn:
            return
        page_nbytes = self._layout.page_nbytes
        if nbytes := self.tables.committed_top * page_nbytes:
            if self._torn:
                raise OffloadError("The KV cache was lost when moving it was interrupted. Ask again.")
            self._torn = True
            bounce = Buffer(Tier.CPU, self._bounce)
            relocate(self._tiers, self._placement.homes, placement.homes, nbytes, bounce)
        self._layers = [
            self._tiers.buffer(home, placement.num_pages * page_nbytes) for home in placement.homes
        ]
        self._placement, self._torn = placement, False

    def sweep(self, batch: Batch, away_site: Tier) -> CacheVisits:
        """Only the batch's own pages travel: those with committed tokens there, those that it writes back."""
        spans = [(self.tables[s.sequence], s.num_past, len(s.token_ids)) for s in batch.segments]
        read = (page for table, past, _ in spans for page in table.pages_of(0, past))
        written = (page for table, past, count in spans for page in table.pages_of(past, past + count))
        return self._visits(away_site, read, written)

    def commit(self, sequence: Hashable, path: Sequence[int]) -> None:
        """Keep these tokens of the sequence's last segment: a root, its child, and so on."""
        table = self.tables[sequence]
        moves = [
            (table.slot(table.num_tokens + index), table.slot(table.num_tokens + depth))
            for depth, index in enumerate(path)
            if index != depth
        ]
        if moves:
            self._move_slots(moves)
        table.num_tokens += len(path)

    def _move_slots(self, moves: Sequence[tuple[int, int]]) -> None:
        pages = {slot // PAGE_TOKENS for move in moves for slot in move}
        visits = self._visits(Tier.CPU, pages, pages)
        for layer in range(self._layout.num_layers):
            kernels = self._sites[visits.site(layer)].kernels
            with visits.visit(layer) as data:
                for source, target in moves:
                    kernels.move_slot(self._layout, data.reshape(-1, *self._layout.shape), source, target)
        visits.finish()

    def _visits(self, away_site: Tier, read: Iterable[int], written: Iterable[int]) -> CacheVisits:
        travel = any(layer.tier not in (Tier.GPU, away_site) for layer in self._layers)
        inward, outward = (self._parts(pages) if travel else [] for pages in (read, written))
        return CacheVisits(self._tiers, self._placement, self._layers, away_site, inward, outward)

    def _parts(self, pages: Iterable[int]) -> list[slice]:
        nbytes = self._layout.page_nbytes
        return [slice(run.start * nbytes, run.stop * nbytes) for run in runs(sorted(set(pages)))]
