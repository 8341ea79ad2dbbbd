"""The KV cache and recurrent state, whose layers live on the GPU, in RAM or on disk."""

import functools
import graphlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from offload.errors import OffloadError
from offload.layers.deltanet import DeltaNet
from offload.memory.arena import Buffer, Tiers
from offload.memory.context import DeviceContext, DeviceContexts
from offload.memory.kv_layout import KVCapacity, KVLayout, LayerLayout
from offload.memory.kv_manager import BlockTable, KVCacheManager, PageMoves, PagePool, pool_of
from offload.memory.kv_sweep import KVLayerAccess, PagesOf, SweepKV, staged
from offload.memory.placement import KVPlacement, Location
from offload.ops.batch import Batch
from offload.ops.device import Array, Tier
from offload.ops.pages import PageLayout
from offload.ops.recurrent import RecurrentLayout, RecurrentState, RecurrentTables

# Moving the layers of the KV cache to new homes, which may overlap the old ones.


_NAME = "move KV cache"


class _Move(NamedTuple):
    source: Location
    target: Location
    nbytes: int

    def blocks(self, other: "_Move") -> bool:
        shift = other.target.offset - self.source.offset
        return self != other and self.source.tier is other.target.tier and -other.nbytes < shift < self.nbytes


def relocate(
    tiers: Tiers, old: Sequence[Location], new: Sequence[Location], sizes: Sequence[int], bounce: Buffer
) -> None:
    """Move so many bytes of each.

    Layers keep their order through the tiers, so there is always one whose new home is vacant.
    """
    moves = [move for move in map(_Move, old, new, sizes) if move.nbytes and move.source != move.target]
    in_the_way = {move: [other for other in moves if other.blocks(move)] for move in moves}
    for move in graphlib.TopologicalSorter(in_the_way).static_order():
        copy(tiers, *move, bounce)


def copy(tiers: Tiers, source: Location, target: Location, nbytes: int, bounce: Buffer) -> None:
    """Between tiers with no link, and from disk to disk, the bytes pass through `bounce`, which is in RAM."""
    origin, destination = tiers.buffer(source, nbytes), tiers.buffer(target, nbytes)
    if (source.tier, target.tier) in tiers.links:
        # Within a tier, in pieces that do not overlap their own copies.
        shift = target.offset - source.offset if source.tier is target.tier else nbytes
        parts = [slice(start, start + abs(shift)) for start in range(0, nbytes, abs(shift))]
        tiers.transfer(destination, origin, parts[::-1] if shift > 0 else parts, _NAME)
        tiers.finish(destination)
        return
    for origin, destination in zip(
        *(pieces(tiers, home, nbytes, len(bounce.data)) for home in (source, target)), strict=True
    ):
        tiers.transfer(bounce, origin, [slice(len(origin.data))], _NAME)
        tiers.transfer(destination, bounce, [slice(len(origin.data))], _NAME)
    tiers.finish(bounce)


def pieces(tiers: Tiers, home: Location, nbytes: int, most: int) -> Iterator[Buffer]:
    for start in range(0, nbytes, most):
        yield tiers.buffer(Location(home.tier, home.offset + start), min(most, nbytes - start))


class KVCache:
    """A sweep writes beside a sequence's committed state. Those writes count only once committed."""

    def __init__(
        self, layout: KVLayout, tables: KVCacheManager, tiers: Tiers, sites: DeviceContexts, bounce: Array
    ) -> None:
        self.tables = tables
        self._layout, self._tiers, self._sites = layout, tiers, sites
        self._bounce = bounce
        self._placement = KVPlacement(KVCapacity(0), (), (), {})
        self._layers: list[Buffer] = []
        self._torn = False

    @property
    def intact(self) -> bool:
        """Whether the committed pages still hold their state."""
        return not self._torn

    @functools.cached_property
    def pool_nbytes(self) -> dict[PagePool, int]:
        """What `read` gives of a page, in each pool that has layers."""
        sizes = Counter[PagePool]()
        for layout in self._layout.layers:
            sizes[pool_of(layout)] += sum(map(len, _state_bytes(layout)))
        return dict(sizes)

    def arrange(self, placement: KVPlacement) -> None:
        """Move the committed pages there. Nothing else may be using that memory."""
        if not self._torn and (placement is self._placement or placement == self._placement):
            return
        for key in list(self.tables.prefixes) if self._torn else ():
            self.tables.release(key)
        tops = {layout: self.tables.committed_end(pool_of(layout)) for layout in self._layout.distinct}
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

    def sweep(self, batch: Batch, away_site: Tier, only: range | None = None, num_done: int = 0) -> SweepKV:
        """Only the batch's own pages travel: the committed there, the written back.

        It visits every layer, or `only` some. An earlier sweep has written the first `num_done` tokens.
        """
        tables = [self.tables[segment.sequence] for segment in batch.segments]

        def written(pool: PagePool) -> list[int]:
            return [page for table in tables for page in table.written_pages(pool)]

        def read(pool: PagePool) -> list[int]:
            done = (
                [page for table in tables for page in table.written_pages(pool, num_done)] if num_done else []
            )
            return [page for table in tables for page in table.committed_pages(pool)] + done

        return SweepKV(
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

    def copy_on_write(self, sequence: Hashable, moves: PageMoves) -> None:
        """Carry out a `KVCacheManager.copy_on_write_moves`."""
        self._copy(moves)
        self.tables.copy_on_write(sequence)

    def compact(self) -> None:
        moves, live = self.tables.compaction_moves(), dict[PagePool, dict[int, int]]()
        for pool, own in moves.items():
            live[pool] = {
                page: own[page]
                for table in self.tables
                for page in table.committed_pages(pool)
                if page in own
            }
        self._copy(live)
        self._torn = True
        self.tables.renumber(moves)
        self._torn = False

    def read(self, pool: PagePool, page: int) -> Iterator[memoryview]:
        """Its state in each layer of that pool, in pieces. Each lasts until the next is asked for."""
        for piece, bounce, parts in self._pieces(pool, page):
            self._tiers.transfer(bounce, piece, [slice(len(piece.data))], "read a page")
            self._tiers.finish(bounce)
            yield from parts

    def write(self, pool: PagePool, page: int) -> Iterator[memoryview]:
        """The same pieces, to be filled. Each is written when the next is asked for, so ask to the end."""
        for piece, bounce, parts in self._pieces(pool, page):
            yield from parts
            self._tiers.transfer(piece, bounce, [slice(len(piece.data))], "write a page")
            self._tiers.finish(bounce)

    def _pieces(self, pool: PagePool, page: int) -> Iterator[tuple[Buffer, Buffer, list[memoryview]]]:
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

    def _homes(self, pool: PagePool, page: int) -> Iterator[tuple[Location, int]]:
        for layout, (tier, offset) in zip(self._layout.layers, self._placement.homes, strict=True):
            if pool_of(layout) == pool:
                yield Location(tier, offset + page * layout.page_nbytes), layout.page_nbytes

    def _copy(self, moves: PageMoves) -> None:
        for pool, own in moves.items():
            for old, new in own.items():
                for (source, nbytes), (target, _) in zip(
                    self._homes(pool, old), self._homes(pool, new), strict=True
                ):
                    copy(self._tiers, source, target, nbytes, Buffer(Tier.CPU, self._bounce))

    def _straighten(self, table: BlockTable, path: Sequence[int]) -> None:
        """Leave the state as if the tree had been just that path."""

        assert table.can_run_tree

        def pages(pool: PagePool) -> Sequence[int]:
            return table.state_pages if pool == "state" else table.written_pages(pool)

        @functools.cache
        def replay(site: DeviceContext, layout: RecurrentLayout) -> tuple[RecurrentTables, RecurrentTables]:
            return staged(site, layout.replay(table.num_tokens, path, table.state_pages))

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
                state = RecurrentState(site.as_floats(data), *replay(site, layout))
                unused = site.buffer("inner", 1, max(layout.width, layout.rule_width))
                site.kernels.copy_state(
                    unused, layout.width, state.floats, state.schedule.shifts, state.placed.shifts
                )
                if isinstance(mixer, DeltaNet):
                    out = site.buffer("mixed", 1, mixer.rule.output_size)
                    site.kernels.delta_rule(unused, site.rule(mixer.rule), state, out)
        visits.finish()

    def _visits(
        self, away_site: Tier, read: PagesOf, written: PagesOf, only: range | None = None
    ) -> KVLayerAccess:
        for site in self._sites.values():
            site.indices.clear()
        return KVLayerAccess(
            self._tiers, self._layout, self._placement, self._layers, away_site, read, written, only
        )


def _state_bytes(layout: LayerLayout) -> tuple[range, ...]:
    return layout.state_bytes if isinstance(layout, RecurrentLayout) else (range(layout.page_nbytes),)
