"""The KV cache and recurrent state, whose layers live on the GPU, in RAM or on disk."""

import functools
from collections.abc import Hashable, Sequence

from offload.device import Array
from offload.errors import OffloadError
from offload.kernels.interface import Recurrence
from offload.kernels.site import Site, Sites
from offload.spec.batch import Batch
from offload.spec.mixers import DeltaNet
from offload.spec.pages import CacheLayout, Fill, LayerLayout, PageLayout
from offload.spec.placement import CachePlacement, Tier
from offload.spec.recurrence import RecurrentLayout, Schedule
from offload.store.buffers import Buffer
from offload.store.pages import PageTables, Table
from offload.store.relocation import relocate
from offload.store.tiers import Tiers
from offload.store.visits import PagesOf, SweepCache, Visits, staged


class StateStore:
    """A sweep writes beside a sequence's committed state. Those writes count only once committed."""

    def __init__(
        self, layout: CacheLayout, tables: PageTables, tiers: Tiers, sites: Sites, bounce: Array
    ) -> None:
        self.tables = tables
        self._layout, self._tiers, self._sites, self._bounce = layout, tiers, sites, bounce
        self._placement = CachePlacement(Fill(0), (), (), {})
        self._layers: list[Buffer] = []
        self._torn = False

    def arrange(self, placement: CachePlacement) -> None:
        """Move the committed pages there. Nothing else may be using that memory."""
        if not self._torn and (placement is self._placement or placement == self._placement):
            return
        tops = {layout: self.tables.committed_top(layout) for layout in self._layout.distinct}
        if any(tops.values()):
            if self._torn:
                raise OffloadError("The KV cache was lost when moving it was interrupted. Ask again.")
            self._torn = True
            sizes = [tops[layout] * layout.page_nbytes for layout in self._layout.layers]
            relocate(
                self._tiers, self._placement.homes, placement.homes, sizes, Buffer(Tier.CPU, self._bounce)
            )
        self._layers = list(map(self._tiers.buffer, placement.homes, placement.sizes))
        self._placement, self._torn = placement, False

    def sweep(self, batch: Batch, away_site: Tier) -> SweepCache:
        """After `tables.begin`. Only the batch's own pages travel: the committed there, the written back."""
        tables = [self.tables[segment.sequence] for segment in batch.segments]
        visits = self._visits(
            away_site,
            lambda layout: (page for table in tables for page in table.committed(layout)),
            lambda layout: (page for table in tables for page in table.written(layout)),
        )
        return SweepCache(visits, self._layout, self.tables, self._sites, batch)

    def commit(self, sequence: Hashable, path: Sequence[int]) -> None:
        """Keep these tokens of the sequence's last segment: a root, its child, and so on."""
        table = self.tables[sequence]
        assert table.tentative
        if table.tentative.parents is None:
            assert len(path) == len(table.tentative.token_ids)
        elif path:
            self._straighten(table, path)
        self.tables.commit(sequence, path)

    def _straighten(self, table: Table, path: Sequence[int]) -> None:
        """Leave the state as if the tree had been just that path."""

        def pages(layout: LayerLayout) -> Sequence[int]:
            return table.written(layout) if isinstance(layout, PageLayout) else table.states

        @functools.cache
        def replay(site: Site, layout: RecurrentLayout) -> tuple[Schedule, Schedule]:
            return staged(site, layout.replay(table.num_tokens, path, table.states))

        past, visits = table.num_tokens, self._visits(Tier.CPU, pages, pages)
        moves = [(past + node, past + depth) for depth, node in enumerate(path) if node != depth]
        for layer, (layout, mixer) in enumerate(zip(self._layout.layers, self._layout.mixers, strict=True)):
            site = self._sites[visits.site(layer)]
            with visits.visit(layer) as data:
                if isinstance(layout, PageLayout):
                    for move in moves:
                        slots = (table.slot(layout.window, index) for index in move)
                        site.kernels.move_slot(layout, data.reshape(-1, *layout.shape), *slots)
                    continue
                state = Recurrence(site.as_floats(data), *replay(site, layout))
                unused = site.buffer("inner", 1, max(layout.width, layout.rule_width))
                site.kernels.keep(
                    unused, layout.width, state.floats, state.schedule.shifts, state.placed.shifts
                )
                if isinstance(mixer, DeltaNet):
                    out = site.buffer("mixed", 1, mixer.rule.output_size)
                    site.kernels.delta_rule(unused, site.rule(mixer.rule), state, out)
        visits.finish()

    def _visits(self, away_site: Tier, read: PagesOf, written: PagesOf) -> Visits:
        for site in self._sites.values():
            site.indices.clear()
        return Visits(self._tiers, self._layout, self._placement, self._layers, away_site, read, written)
