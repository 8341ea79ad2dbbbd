"""The KV cache and recurrent state, whose layers live on the GPU, in RAM or on disk."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from offload.device import Array
from offload.errors import OffloadError
from offload.kernels.interface import Recurrence
from offload.kernels.site import Site, Sites
from offload.spec.batch import Batch
from offload.spec.mixers import DeltaNet
from offload.spec.pages import CacheLayout, Fill, LayerLayout, PageLayout
from offload.spec.placement import CachePlacement, Home, Tier
from offload.spec.recurrence import RecurrentLayout, Schedule
from offload.store.buffers import Buffer
from offload.store.pages import Moves, PageTables
from offload.store.relocation import copy, pieces, relocate
from offload.store.table import PageTable, Pool, pool_of
from offload.store.tiers import Tiers
from offload.store.visits import PagesOf, SweepCache, Visits, staged


class StateStore:
    """A sweep writes beside a sequence's committed state. Those writes count only once committed."""

    def __init__(
        self, layout: CacheLayout, tables: PageTables, tiers: Tiers, sites: Sites, bounce: Array
    ) -> None:
        self.tables = tables
        self._layout, self._tiers, self._sites = layout, tiers, sites
        self._bounce = bounce
        self._placement = CachePlacement(Fill(0), (), (), {})
        self._layers: list[Buffer] = []
        self._torn = False

    @property
    def intact(self) -> bool:
        """Whether the committed pages still hold their state."""
        return not self._torn

    @functools.cached_property
    def pool_nbytes(self) -> dict[Pool, int]:
        """What `read` gives of a page, in each pool that has layers."""
        sizes = Counter[Pool]()
        for layout in self._layout.layers:
            sizes[pool_of(layout)] += sum(map(len, _state_bytes(layout)))
        return dict(sizes)

    def arrange(self, placement: CachePlacement) -> None:
        """Move the committed pages there. Nothing else may be using that memory."""
        if not self._torn and (placement is self._placement or placement == self._placement):
            return
        for key in list(self.tables.kept) if self._torn else ():
            self.tables.release(key)
        tops = {layout: self.tables.committed_top(pool_of(layout)) for layout in self._layout.distinct}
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

    def sweep(
        self, batch: Batch, away_site: Tier, only: range | None = None, num_done: int = 0
    ) -> SweepCache:
        """After `tables.begin`. Only the batch's own pages travel: the committed there, the written back.

        It visits every layer, or `only` some. An earlier sweep has written the first `num_done` tokens.
        """
        tables = [self.tables[segment.sequence] for segment in batch.segments]

        def written(pool: Pool) -> list[int]:
            return [page for table in tables for page in table.written(pool)]

        def read(pool: Pool) -> list[int]:
            done = [page for table in tables for page in table.written(pool, num_done)] if num_done else []
            return [page for table in tables for page in table.committed(pool)] + done

        return SweepCache(
            self._visits(away_site, read, written, only), self._layout, self.tables, self._sites, batch
        )

    def commit(self, sequence: Hashable, path: Sequence[int]) -> None:
        """Keep these tokens of the sequence's last segment: a root, its child, and so on."""
        table = self.tables[sequence]
        assert table.tentative
        if table.tentative.parents is None:
            assert len(path) == len(table.tentative.token_ids)
        elif path and (path[-1] >= len(path) or "state" in table.pages):
            self._straighten(table, path)
        self.tables.commit(sequence, path)

    def separate(self, sequence: Hashable, moves: Moves) -> None:
        """Carry out a `PageTables.separation`."""
        self._copy(moves)
        self.tables.separate(sequence)

    def compact(self) -> None:
        moves, live = self.tables.compaction(), dict[Pool, dict[int, int]]()
        for pool, own in moves.items():
            live[pool] = {
                page: own[page] for table in self.tables for page in table.committed(pool) if page in own
            }
        self._copy(live)
        self._torn = True
        self.tables.renumber(moves)
        self._torn = False

    def read(self, pool: Pool, page: int) -> Iterator[memoryview]:
        """Its state in each layer of that pool, in pieces. Each lasts until the next is asked for."""
        for piece, bounce, parts in self._pieces(pool, page):
            self._tiers.transfer(bounce, piece, [slice(len(piece.data))], "read a page")
            self._tiers.finish(bounce)
            yield from parts

    def write(self, pool: Pool, page: int) -> Iterator[memoryview]:
        """The same pieces, to be filled. Each is written when the next is asked for, so ask to the end."""
        for piece, bounce, parts in self._pieces(pool, page):
            yield from parts
            self._tiers.transfer(piece, bounce, [slice(len(piece.data))], "write a page")
            self._tiers.finish(bounce)

    def _pieces(self, pool: Pool, page: int) -> Iterator[tuple[Buffer, Buffer, list[memoryview]]]:
        """Whole blocks travel, as a drive needs. With each come the parts of `bounce` that hold state."""
        layouts, most = (each for each in self._layout.layers if pool_of(each) == pool), len(self._bounce)
        for layout, (home, nbytes) in zip(layouts, self._homes(pool, page), strict=True):
            for index, piece in enumerate(pieces(self._tiers, home, nbytes, most)):
                bounce, start = self._bounce[: len(piece.data)], index * most
                spans = (
                    bounce[max(span.start - start, 0) : max(span.stop - start, 0)]
                    for span in _state_bytes(layout)
                )
                if parts := [span.data for span in spans if len(span)]:
                    yield piece, Buffer(Tier.CPU, bounce), parts

    def _homes(self, pool: Pool, page: int) -> Iterator[tuple[Home, int]]:
        for layout, (tier, offset) in zip(self._layout.layers, self._placement.homes, strict=True):
            if pool_of(layout) == pool:
                yield Home(tier, offset + page * layout.page_nbytes), layout.page_nbytes

    def _copy(self, moves: Moves) -> None:
        for pool, own in moves.items():
            for old, new in own.items():
                for (source, nbytes), (target, _) in zip(
                    self._homes(pool, old), self._homes(pool, new), strict=True
                ):
                    copy(self._tiers, source, target, nbytes, Buffer(Tier.CPU, self._bounce))

    def _straighten(self, table: PageTable, path: Sequence[int]) -> None:
        """Leave the state as if the tree had been just that path."""

        assert table.takes_tree

        def pages(pool: Pool) -> Sequence[int]:
            return table.states if pool == "state" else table.written(pool)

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

    def _visits(self, away_site: Tier, read: PagesOf, written: PagesOf, only: range | None = None) -> Visits:
        for site in self._sites.values():
            site.indices.clear()
        return Visits(
            self._tiers, self._layout, self._placement, self._layers, away_site, read, written, only
        )


def _state_bytes(layout: LayerLayout) -> tuple[range, ...]:
    return layout.state_bytes if isinstance(layout, RecurrentLayout) else (range(layout.page_nbytes),)
