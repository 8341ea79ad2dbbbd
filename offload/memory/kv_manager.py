"""Block tables, and the manager that assigns KV pages to sequences and cached prefixes.

This is only bookkeeping: `KVCache` moves the bytes. A page is in use while any block table holds it. Free
lists are derived from the tables rather than from reference counts, so an interrupt cannot leak a page.
"""

import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from offload.layers.base import LayerLayout
from offload.memory.kv_layout import KVCapacity, KVLayout, window_pages
from offload.ops.batch import Batch, Indices, Segment
from offload.ops.pages import PAGE_TOKENS, pages_for
from offload.ops.recurrent import RecurrentLayout
from offload.sizes import ceil_div

Window = int | None
# Layers with the same window share a pool of page numbers, and so do the recurrent ones.
PagePool = Window | Literal["state"]
PageMoves = Mapping[PagePool, Mapping[int, int]]  # source page to destination page, in each pool


@dataclass(eq=False)
class BlockTable:
    """The pages that hold the state of one sequence or cached prefix.

    An attention pool lists pages by position; entries before `first_visible_page` have left the window and
    are stale. The "state" pool lists the committed recurrent state, then the page for the next one.
    """

    pages: dict[PagePool, list[int]]
    num_tokens: int = 0  # committed tokens
    recent_ids: list[int] = field(default_factory=list)  # the last token ids, for n-gram layers
    reserved_pages: int = 0
    tentative: Segment | None = None  # its part of the last sweep, until that is committed
    shares_last_page: bool = False  # Another table may have tokens in the rest of its last page.
    shares_state: bool = False  # Another table may hold its committed recurrent state.

    @property
    def state_pages(self) -> list[int]:
        return self.pages["state"]

    @property
    def reserved_tokens(self) -> int:
        return self.reserved_pages * PAGE_TOKENS

    @property
    def can_run_tree(self) -> bool:
        """Whether it may run a draft tree, whose accepted path overwrites the recurrent state in place."""
        return not (self.shares_state and "state" in self.pages)

    def held_pages(self, pool: PagePool) -> list[int]:
        first = 0 if pool == "state" else first_visible_page(pool, self.num_tokens)
        return self.pages[pool][first:]

    def committed_pages(self, pool: PagePool) -> Sequence[int]:
        if pool == "state":
            return self.state_pages[:1] if self.num_tokens else []
        return self.pages[pool][first_visible_page(pool, self.num_tokens) : pages_for(self.num_tokens)]

    def written_pages(self, pool: PagePool, num_tokens: int | None = None) -> Sequence[int]:
        """Return the pages that the tentative segment writes, or that its first `num_tokens` do."""
        assert self.tentative
        if pool == "state":
            return self.state_pages[1:]
        stop = self.num_tokens + (num_tokens or len(self.tentative.token_ids))
        return self.pages[pool][self.num_tokens // PAGE_TOKENS : pages_for(stop)]

    def slot(self, window: Window, index: int) -> int:
        """Return the position of token `index` among the token slots of the whole pool."""
        return self.pages[window][index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS

    def resumable_length(self, num_tokens: int) -> int:
        """Return the longest length, up to `num_tokens`, from which a sequence can resume."""
        return resumable_length(self.pages, self.num_tokens, num_tokens)

    def fork(self, num_tokens: int) -> "BlockTable":
        """Return a new table that shares the pages of the first `num_tokens`."""
        pages = {
            pool: own[: 1 if pool == "state" else pages_for(num_tokens)] for pool, own in self.pages.items()
        }
        ends_mid_page = num_tokens % PAGE_TOKENS > 0
        return BlockTable(
            pages, num_tokens, self.recent_ids, shares_last_page=ends_mid_page, shares_state=True
        )


class _FreeList:
    """Hands out the lowest free page first, so that the memory above stays free for weights."""

    def __init__(self, used: Collection[int]) -> None:
        self.end = max(used, default=-1) + 1  # one past the last page in use
        self.holes = [page for page in range(self.end) if page not in used]  # a heap

    @property
    def num_used(self) -> int:
        return self.end - len(self.holes)

    def take(self) -> int:
        page = heapq.heappop(self.holes) if self.holes else self.end
        self.end = max(self.end, page + 1)
        return page


class KVCacheManager:
    """Sequences reserve room before they allocate it. Cached prefixes reserve none, and are evicted."""

    def __init__(self, layout: KVLayout, max_capacity: KVCapacity, sweep_tokens: int) -> None:
        self._layout = layout
        self._max_capacity = max_capacity
        self._sweep_tokens = sweep_tokens
        self._windows = [window for window in layout.windows if window]
        self._pool_sizes: dict[PagePool, int] = {None: max_capacity.num_pages}
        for layer in layout.distinct:
            self._pool_sizes[pool_of(layer)] = layout.num_pages(layer, max_capacity, sweep_tokens)
        self._tables: dict[Hashable, BlockTable] = {}  # by sequence
        self.prefixes: dict[Any, BlockTable] = {}  # in eviction order
        self._free_lists: dict[PagePool, _FreeList] = {}  # Drop a pool's entry whenever its pages change.

    def __getitem__(self, sequence: Hashable) -> BlockTable:
        return self._tables[sequence]

    def __iter__(self) -> Iterator[BlockTable]:
        return iter((*self._tables.values(), *self.prefixes.values()))

    @property
    def used_capacity(self) -> KVCapacity:
        """The smallest capacity that holds every page in use where it now lies."""
        return self._capacity_for({pool: self._free_list(pool).end for pool in self._pool_sizes})

    @property
    def num_used_pages(self) -> dict[PagePool, int]:
        return {pool: self._free_list(pool).num_used for pool in self._pool_sizes}

    def compacted_capacity(self, only: Iterable[Hashable] | None = None) -> KVCapacity:
        """Return the capacity needed after compaction, counting all cached prefixes or `only` some."""
        if only is None:
            return self._capacity_for(self.num_used_pages)
        tables = [*self._tables.values(), *(self.prefixes[key] for key in only)]
        return self._capacity_for({pool: len(_pages_held_by(tables, pool)) for pool in self._pool_sizes})

    def committed_end(self, pool: PagePool) -> int:
        """Return one past the highest page that holds committed state."""
        return max((max(table.committed_pages(pool), default=-1) for table in self), default=-1) + 1

    def admit(self, sequence: Hashable, max_tokens: int, start: BlockTable | None = None) -> bool:
        """Give a sequence a block table, empty or forked as `start`, if `max_tokens` can be reserved."""
        table = start or BlockTable({pool: [] for pool in self._pool_sizes})
        self._tables.pop(sequence, None)  # An interrupted start may have left a table.
        if len(self._tables) == self._max_capacity.num_sequences or not self._reserve(table, max_tokens):
            return False
        self._tables[sequence] = table
        self._free_lists.clear()
        return True

    def reserve(self, sequence: Hashable, max_tokens: int) -> bool:
        return self._reserve(self._tables[sequence], max_tokens)

    def allocate(self, sequence: Hashable, num_tokens: int) -> None:
        """Allocate pages for `num_tokens` in total. Sliding-window layers get theirs in `begin_sweep`."""
        table = self._tables[sequence]
        assert num_tokens <= table.reserved_tokens and not table.shares_last_page
        self._extend(table, None, pages_for(num_tokens))
        if "state" in table.pages:
            self._extend(table, "state", 2)

    def begin_load(self, sequence: Hashable, num_tokens: int) -> None:
        """Allocate pages for the state after `num_tokens`, which will be read from disk."""
        table = self._tables[sequence]
        self.allocate(sequence, num_tokens)
        for window in self._windows:
            first = first_visible_page(window, num_tokens)
            self._extend(table, window, pages_for(num_tokens) - first)
            table.pages[window][:0] = table.pages[window][:1] * first  # placeholders before the window

    def finish_load(self, sequence: Hashable, token_ids: list[int]) -> None:
        """Record that the pages from `begin_load` now hold the state after these tokens."""
        table = self._tables[sequence]
        table.recent_ids = token_ids[max(len(token_ids) - self._layout.num_recent, 0) :]
        table.num_tokens = len(token_ids)

    def begin_sweep(self, batch: Batch) -> None:
        """Discard what the last sweep left uncommitted, and allocate this batch's sliding-window pages."""
        counts = {segment.sequence: len(segment.token_ids) for segment in batch.segments}
        for sequence, table in self._tables.items():
            table.tentative = None
            num_pages = pages_for(table.num_tokens + counts.get(sequence, 0))
            for window in self._windows:
                if len(table.pages[window]) > num_pages:
                    self._free_lists.pop(window, None)
                    del table.pages[window][num_pages:]
        for segment in batch.segments:
            table = self._tables[segment.sequence]
            stop = segment.num_past + len(segment.token_ids)
            assert segment.num_past == table.num_tokens and pages_for(stop) <= len(table.pages[None])
            table.tentative = segment
            for window in self._windows:
                self._extend(table, window, pages_for(stop))

    def commit(self, sequence: Hashable, path: Sequence[int]) -> None:
        table = self._tables[sequence]
        segment, table.tentative = table.tentative, None
        assert segment
        if segment.parents is None and "state" in table.pages:
            table.state_pages.reverse()  # A chain wrote its state to the second page.
            if table.shares_state:
                self._free_lists.pop("state", None)
                del table.state_pages[1]
                table.shares_state = False
        if num_recent := self._layout.num_recent:
            table.recent_ids = [*table.recent_ids, *(segment.token_ids[n] for n in path)][-num_recent:]
        for window in self._windows:
            if first_visible_page(window, table.num_tokens + len(path)) > first_visible_page(
                window, table.num_tokens
            ):
                self._free_lists.pop(window, None)
        table.num_tokens += len(path)

    def rewind(self, sequence: Hashable, num_tokens: int) -> bool:
        """Rewind to a resumable length. Return whether the reservation still fits, as less may be shared."""
        old = self._tables[sequence]
        self._free_lists.clear()
        self._tables[sequence] = old.fork(num_tokens)
        return self.reserve(sequence, old.reserved_tokens)

    def cache_prefix(self, key: Hashable, sequence: Hashable, num_tokens: int) -> None:
        """Cache a resumable length under `key`. Without recurrent layers, tentative tokens may count too."""
        self._tables[sequence].shares_state = True
        self.prefixes[key] = self._tables[sequence].fork(num_tokens)

    def sort_prefixes(self, priority: Callable[[Any], tuple[int, ...]]) -> None:
        """Order the cached prefixes by the priority of their keys. The lowest is evicted first."""
        self.prefixes = {key: self.prefixes[key] for key in sorted(self.prefixes, key=priority)}

    def release(self, key: Hashable) -> None:
        """Free the block table of a sequence or of a cached prefix."""
        self._free_lists.clear()
        self._tables.pop(key, None)
        self.prefixes.pop(key, None)

    def block_tables(self, batch: Batch, window: Window) -> Indices:
        """Return the block tables for the attention kernels: a row for each segment, padded with zeros."""
        lists = [self._tables[segment.sequence].pages[window] for segment in batch.segments]
        rows = np.zeros((len(lists), max(map(len, lists))), np.int32)
        for row, pages in zip(rows, lists, strict=True):
            row[: len(pages)] = pages
        return rows

    def copy_on_write_moves(self, sequence: Hashable) -> PageMoves:
        """Allocate a private last page where it is shared. Make these copies, then call `copy_on_write`."""
        table = self._tables[sequence]
        moves: dict[PagePool, dict[int, int]] = {}
        last = table.num_tokens // PAGE_TOKENS
        for window in (None, *self._windows):
            pages = table.pages[window]
            while (sharers := self._last_page_sharers(table, window)) and len(pages) == last + 1:
                if self._free_list(window).num_used < self._pool_sizes[window]:
                    self._extend(table, window, last + 2)
                elif not self._evict(window, 1):
                    self.release(next(key for key in sharers if key in self.prefixes))
            if len(pages) > last + 1:
                moves[window] = {pages[last]: pages[last + 1]}
        return moves

    def copy_on_write(self, sequence: Hashable) -> None:
        table = self._tables[sequence]
        self._free_lists.clear()
        for window in (None, *self._windows):
            del table.pages[window][table.num_tokens // PAGE_TOKENS : -1]
        table.shares_last_page = False

    def compaction_moves(self) -> PageMoves:
        """Return moves from the highest pages into holes. Copy the committed ones, then call `renumber`."""
        moves = {}
        for pool in self._pool_sizes:
            pages = sorted(_pages_held_by(self, pool), reverse=True)
            holes = sorted(self._free_list(pool).holes)
            moves[pool] = {page: hole for page, hole in zip(pages, holes, strict=False) if hole < page}
        return moves

    def renumber(self, moves: PageMoves) -> None:
        self._free_lists.clear()
        renumbered = [
            {pool: [moves[pool].get(page, page) for page in own] for pool, own in table.pages.items()}
            for table in self
        ]
        for table, pages in zip(self, renumbered, strict=True):
            table.pages = pages

    def _reserve(self, table: BlockTable, max_tokens: int) -> bool:
        reservations = {other: other.reserved_pages for other in self._tables.values()}
        reservations[table] = pages_for(max_tokens)
        needed = sum(reservations.values())
        if needed > self._max_capacity.num_pages:
            # A full page is never copied, so it counts once however many tables share it.
            full = [page for t in reservations for page in t.pages[None][: t.num_tokens // PAGE_TOKENS]]
            if needed - len(full) + len(set(full)) > self._max_capacity.num_pages:
                return False
        table.reserved_pages = reservations[table]
        return True

    def _last_page_sharers(self, table: BlockTable, window: Window) -> list[Hashable]:
        """Return the keys of the tables that have tokens, or may write some, in the rest of the last page."""
        last = table.num_tokens // PAGE_TOKENS
        return [
            key
            for key, other in (*self._tables.items(), *self.prefixes.items())
            if other is not table
            and (key in self._tables or other.num_tokens > table.num_tokens)
            and table.pages[window][last] in other.held_pages(window)
        ]

    def _extend(self, table: BlockTable, pool: PagePool, num_pages: int) -> None:
        count = num_pages - len(table.pages[pool])
        if count > 0:
            while (shortfall := self._free_list(pool).num_used + count - self._pool_sizes[pool]) > 0:
                evicted = self._evict(pool, shortfall)
                assert evicted, "there is room for every reservation"
            table.pages[pool] += (self._free_list(pool).take() for _ in range(count))

    def _evict(self, pool: PagePool, num_pages: int) -> bool:
        """Shorten or drop the lowest-ranked prefix with a page that no sequence or better prefix holds."""
        busy = _pages_held_by(self._tables.values(), pool)
        victim = None
        for key, table in reversed(self.prefixes.items()):
            pages = table.held_pages(pool)
            if not busy.issuperset(pages):
                busy.update(pages)
                victim = key
        if victim is None:
            return False
        self._free_lists.clear()
        table = self.prefixes[victim]
        num_tokens = max(pages_for(table.num_tokens) - num_pages, 0) * PAGE_TOKENS
        if table.resumable_length(num_tokens):
            self.prefixes[victim] = table.fork(num_tokens)
        else:
            del self.prefixes[victim]
        return True

    def _free_list(self, pool: PagePool) -> _FreeList:
        if pool not in self._free_lists:
            self._free_lists[pool] = _FreeList(_pages_held_by(self, pool))
        return self._free_lists[pool]

    def _capacity_for(self, counts: Mapping[PagePool, int]) -> KVCapacity:
        num_sequences = max(ceil_div(counts.get("state", 0), 2), 1)
        for window in self._windows:
            per_sweep = window_pages(window, 0, self._sweep_tokens)
            per_sequence = window_pages(window, 1, 0)
            num_sequences = max(num_sequences, ceil_div(counts[window] - per_sweep, per_sequence))
        return KVCapacity(max(counts[window] for window in (None, *self._windows)), num_sequences)


def pool_of(layout: LayerLayout) -> PagePool:
    return "state" if isinstance(layout, RecurrentLayout) else layout.window


def first_visible_page(window: Window, num_tokens: int) -> int:
    """Return the first page that the token at position `num_tokens` attends to."""
    return max(num_tokens + 1 - window, 0) // PAGE_TOKENS if window else 0


def resumable_length(pools: Iterable[PagePool], num_held: int, num_tokens: int) -> int:
    """Return the longest length, up to `num_tokens`, that can resume from the state after `num_held`."""
    if num_tokens >= num_held:
        return num_held
    lost = (
        pool == "state" or first_visible_page(pool, num_tokens) < first_visible_page(pool, num_held)
        for pool in pools
    )
    return 0 if any(lost) else num_tokens


def _pages_held_by(tables: Iterable[BlockTable], pool: PagePool) -> set[int]:
    return set[int]().union(*(table.held_pages(pool) for table in tables))
