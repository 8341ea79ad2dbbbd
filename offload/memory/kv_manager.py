"""The pages that hold the state of some tokens: a sequence's, or a cached prefix's."""

import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from offload.memory.kv_layout import KVCapacity, KVLayout, LayerLayout, window_pages
from offload.ops.batch import Batch, Indices, Segment
from offload.ops.pages import PAGE_TOKENS, pages_for
from offload.ops.recurrent import RecurrentLayout
from offload.sizes import ceil_div

Window = int | None
# Layers with the same window share a pool of page numbers, and so do the recurrent ones.
PagePool = Window | Literal["state"]


def pool_of(layout: LayerLayout) -> PagePool:
    return "state" if isinstance(layout, RecurrentLayout) else layout.window


def first_page(window: Window, num_tokens: int) -> int:
    """The first that the token after so many sees."""
    return max(num_tokens + 1 - window, 0) // PAGE_TOKENS if window else 0


def resumable(pools: Iterable[PagePool], num_held: int, num_tokens: int) -> int:
    """The most of the first `num_tokens` that the state after `num_held` also serves."""
    if num_tokens >= num_held:
        return num_held
    lost = (pool == "state" or first_page(pool, num_tokens) < first_page(pool, num_held) for pool in pools)
    return 0 if any(lost) else num_tokens


@dataclass(eq=False)
class BlockTable:
    # By position. Those before `first_page` are no longer its own. Of state: the committed, then the other.
    pages: dict[PagePool, list[int]]
    num_tokens: int = 0  # committed
    recent_ids: list[int] = field(default_factory=list)
    max_pages: int = 0  # promised to it
    tentative: Segment | None = None  # its part of the last sweep, until that is committed
    borrows_page: bool = False  # another table may have tokens in the rest of its last page
    shares_state: bool = False  # another may hold its committed state

    @property
    def states(self) -> list[int]:
        return self.pages["state"]

    @property
    def max_tokens(self) -> int:
        return self.max_pages * PAGE_TOKENS

    @property
    def takes_tree(self) -> bool:
        """A tree's path is replayed onto the committed state itself."""
        return not (self.shares_state and "state" in self.pages)

    def held(self, pool: PagePool) -> list[int]:
        return self.pages[pool][0 if pool == "state" else first_page(pool, self.num_tokens) :]

    def committed(self, pool: PagePool) -> Sequence[int]:
        if pool == "state":
            return self.states[: self.num_tokens > 0]
        return self.pages[pool][first_page(pool, self.num_tokens) : pages_for(self.num_tokens)]

    def written(self, pool: PagePool, num_tokens: int | None = None) -> Sequence[int]:
        """By the tentative segment, or by its first so many tokens."""
        assert self.tentative
        if pool == "state":
            return self.states[1:]
        stop = self.num_tokens + (num_tokens or len(self.tentative.token_ids))
        return self.pages[pool][self.num_tokens // PAGE_TOKENS : pages_for(stop)]

    def slot(self, window: Window, index: int) -> int:
        """Among the slots of all pages."""
        return self.pages[window][index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS

    def resumable(self, num_tokens: int) -> int:
        """The most of its first so many tokens that it still has the state after."""
        return resumable(self.pages, self.num_tokens, num_tokens)

    def prefix(self, num_tokens: int) -> "BlockTable":
        """One that shares the pages of its first so many tokens."""
        pages = {
            pool: own[: 1 if pool == "state" else pages_for(num_tokens)] for pool, own in self.pages.items()
        }
        partial = num_tokens % PAGE_TOKENS > 0
        return BlockTable(pages, num_tokens, self.recent_ids, borrows_page=partial, shares_state=True)


# Which pages of the cache belong to which sequences and cached prefixes.


Moves = Mapping[PagePool, Mapping[int, int]]


class _FreePages:
    """Hands out the lowest first, so that the memory of the others stays free for weights."""

    def __init__(self, used: Collection[int]) -> None:
        self.top = max(used, default=-1) + 1  # one past the last in use
        self.holes = [page for page in range(self.top) if page not in used]  # a heap

    @property
    def num_used(self) -> int:
        return self.top - len(self.holes)

    def take(self) -> int:
        page = heapq.heappop(self.holes) if self.holes else self.top
        self.top = max(self.top, page + 1)
        return page


class KVCacheManager:
    """A page is in use while any table holds it. Counts follow from the tables, so an interrupt loses none.

    Sequences are promised room. Tables that are only kept give theirs up when it is needed.
    """

    def __init__(self, layout: KVLayout, most: KVCapacity, sweep_tokens: int) -> None:
        self._layout, self._most, self._sweep_tokens = layout, most, sweep_tokens
        self._windows = [window for window in layout.windows if window]
        self._capacities: dict[PagePool, int] = {None: most.num_pages}
        for each in layout.distinct:
            self._capacities[pool_of(each)] = layout.num_pages(each, most, sweep_tokens)
        self._tables: dict[Hashable, BlockTable] = {}
        self.kept: dict[Any, BlockTable] = {}  # in the order in which they give way
        self._vacancies: dict[PagePool, _FreePages] = {}

    def __getitem__(self, sequence: Hashable) -> BlockTable:
        return self._tables[sequence]

    def __iter__(self) -> Iterator[BlockTable]:
        return iter((*self._tables.values(), *self.kept.values()))

    @property
    def fill(self) -> KVCapacity:
        """The least that has room for every page in use."""
        return self._fill({pool: self._vacant(pool).top for pool in self._capacities})

    @property
    def num_used(self) -> dict[PagePool, int]:
        return {pool: self._vacant(pool).num_used for pool in self._capacities}

    def packed_fill(self, only: Iterable[Hashable] | None = None) -> KVCapacity:
        """The fill if there were no holes, and `only` those tables were kept."""
        if only is None:
            return self._fill(self.num_used)
        tables = [*self._tables.values(), *(self.kept[key] for key in only)]
        return self._fill({pool: len(_held(tables, pool)) for pool in self._capacities})

    def committed_top(self, pool: PagePool) -> int:
        """One past the last page that holds anything committed."""
        return max((max(table.committed(pool), default=-1) for table in self), default=-1) + 1

    def admit(self, sequence: Hashable, max_tokens: int, start: BlockTable | None = None) -> bool:
        """Promise room for `max_tokens`, if there is any. `start` is a `BlockTable.prefix` to go on from."""
        table = start or BlockTable({pool: [] for pool in self._capacities})
        self._tables.pop(sequence, None)  # left by a start that was interrupted
        if len(self._tables) == self._most.num_sequences or not self._reserve(table, max_tokens):
            return False
        self._tables[sequence] = table
        self._vacancies.clear()
        return True

    def reserve(self, sequence: Hashable, max_tokens: int) -> bool:
        return self._reserve(self._tables[sequence], max_tokens)

    def grow(self, sequence: Hashable, num_tokens: int) -> None:
        """Take the pages for that many tokens in all. Those of windowed layers wait for their sweep."""
        table = self._tables[sequence]
        assert num_tokens <= table.max_tokens and not table.borrows_page
        self._extend(table, None, pages_for(num_tokens))
        if "state" in table.pages:
            self._extend(table, "state", 2)

    def prepare(self, sequence: Hashable, num_tokens: int) -> None:
        """Take the pages for a state of that many tokens, which will be read rather than computed."""
        table = self._tables[sequence]
        self.grow(sequence, num_tokens)
        for window in self._windows:
            first = first_page(window, num_tokens)
            self._extend(table, window, pages_for(num_tokens) - first)
            table.pages[window][:0] = table.pages[window][:1] * first

    def restore(self, sequence: Hashable, token_ids: list[int]) -> None:
        """The state after those tokens has been read into the pages of `prepare`."""
        table = self._tables[sequence]
        table.recent_ids = token_ids[max(len(token_ids) - self._layout.num_recent, 0) :]
        table.num_tokens = len(token_ids)

    def begin(self, batch: Batch) -> None:
        """A sweep, which ends the chance to commit the one before."""
        counts = {segment.sequence: len(segment.token_ids) for segment in batch.segments}
        for sequence, table in self._tables.items():
            table.tentative, num_pages = None, pages_for(table.num_tokens + counts.get(sequence, 0))
            for window in self._windows:
                if len(table.pages[window]) > num_pages:
                    self._vacancies.pop(window, None)
                    del table.pages[window][num_pages:]
        for segment in batch.segments:
            table, stop = self._tables[segment.sequence], segment.num_past + len(segment.token_ids)
            assert segment.num_past == table.num_tokens and pages_for(stop) <= len(table.pages[None])
            table.tentative = segment
            for window in self._windows:
                self._extend(table, window, pages_for(stop))

    def commit(self, sequence: Hashable, path: Sequence[int]) -> None:
        table, num_recent = self._tables[sequence], self._layout.num_recent
        segment, table.tentative = table.tentative, None
        assert segment
        if segment.parents is None and "state" in table.pages:
            table.states.reverse()
            if table.shares_state:
                self._vacancies.pop("state", None)
                del table.states[1]
                table.shares_state = False
        if num_recent:
            table.recent_ids = [*table.recent_ids, *(segment.token_ids[n] for n in path)][-num_recent:]
        for window in self._windows:
            if first_page(window, table.num_tokens + len(path)) > first_page(window, table.num_tokens):
                self._vacancies.pop(window, None)
        table.num_tokens += len(path)

    def rewind(self, sequence: Hashable, num_tokens: int) -> bool:
        """To a `BlockTable.resumable` length. Returns whether its promise holds, as it may now share less."""
        old = self._tables[sequence]
        self._vacancies.clear()
        self._tables[sequence] = old.prefix(num_tokens)
        return self.reserve(sequence, old.max_tokens)

    def keep(self, key: Hashable, sequence: Hashable, num_tokens: int) -> None:
        """Takes a `BlockTable.resumable` number or, with no recurrent layer, some tentative ones."""
        self._tables[sequence].shares_state = True
        self.kept[key] = self._tables[sequence].prefix(num_tokens)

    def reorder(self, rank: Callable[[Any], tuple[int, ...]]) -> None:
        """The kept tables, by their keys. The lowest gives way first."""
        self.kept = {key: self.kept[key] for key in sorted(self.kept, key=rank)}

    def release(self, key: Hashable) -> None:
        """A sequence's table, or a kept one."""
        self._vacancies.clear()
        self._tables.pop(key, None)
        self.kept.pop(key, None)

    def stacked(self, batch: Batch, window: Window) -> Indices:
        """A row for each segment."""
        lists = [self._tables[segment.sequence].pages[window] for segment in batch.segments]
        rows = np.zeros((len(lists), max(map(len, lists))), np.int32)
        for row, pages in zip(rows, lists, strict=True):
            row[: len(pages)] = pages
        return rows

    def copy_on_write_moves(self, sequence: Hashable) -> Moves:
        """The copies that give a sequence a last page of its own. Then call `copy_on_write`."""
        table, moves = self._tables[sequence], dict[PagePool, dict[int, int]]()
        last = table.num_tokens // PAGE_TOKENS
        for window in (None, *self._windows):
            while (rivals := self._rivals(table, window)) and len(table.pages[window]) == last + 1:
                if self._vacant(window).num_used < self._capacities[window]:
                    self._extend(table, window, last + 2)
                elif not self._shed(window, 1):
                    self.release(next(key for key in rivals if key in self.kept))
            if len(pages := table.pages[window]) > last + 1:
                moves[window] = {pages[last]: pages[last + 1]}
        return moves

    def copy_on_write(self, sequence: Hashable) -> None:
        table = self._tables[sequence]
        self._vacancies.clear()
        for window in (None, *self._windows):
            del table.pages[window][table.num_tokens // PAGE_TOKENS : -1]
        table.borrows_page = False

    def compaction(self) -> Moves:
        """From the highest pages to the holes. Once those that are committed are copied, call `renumber`."""
        return {
            pool: {
                page: hole
                for page, hole in zip(
                    sorted(_held(self, pool), reverse=True), sorted(self._vacant(pool).holes), strict=False
                )
                if hole < page
            }
            for pool in self._capacities
        }

    def renumber(self, moves: Moves) -> None:
        self._vacancies.clear()
        renumbered = [
            {pool: [moves[pool].get(page, page) for page in own] for pool, own in table.pages.items()}
            for table in self
        ]
        for table, pages in zip(self, renumbered, strict=True):
            table.pages = pages

    def _reserve(self, table: BlockTable, max_tokens: int) -> bool:
        promises = {each: each.max_pages for each in self._tables.values()} | {table: pages_for(max_tokens)}
        if (needed := sum(promises.values())) > self._most.num_pages:
            whole = [page for each in promises for page in each.pages[None][: each.num_tokens // PAGE_TOKENS]]
            if needed - len(whole) + len(set(whole)) > self._most.num_pages:
                return False
        table.max_pages = promises[table]
        return True

    def _rivals(self, table: BlockTable, window: Window) -> list[Hashable]:
        """Those that have tokens, or may write some, in the rest of a sequence's last page."""
        last = table.num_tokens // PAGE_TOKENS
        return [
            key
            for key, other in (*self._tables.items(), *self.kept.items())
            if other is not table
            and (key in self._tables or other.num_tokens > table.num_tokens)
            and table.pages[window][last] in other.held(window)
        ]

    def _extend(self, table: BlockTable, pool: PagePool, num_pages: int) -> None:
        if (count := num_pages - len(table.pages[pool])) > 0:
            while (lack := self._vacant(pool).num_used + count - self._capacities[pool]) > 0:
                shed = self._shed(pool, lack)
                assert shed, "there is room for every promise"
            table.pages[pool] += (self._vacant(pool).take() for _ in range(count))

    def _shed(self, pool: PagePool, num_pages: int) -> bool:
        """Shorten, or drop, the first kept table with a page that no sequence or later table holds."""
        busy, victim = _held(self._tables.values(), pool), None
        for key, table in reversed(self.kept.items()):
            if not busy.issuperset(pages := table.held(pool)):
                busy.update(pages)
                victim = key
        if victim is None:
            return False
        self._vacancies.clear()
        table = self.kept[victim]
        if table.resumable(count := max(pages_for(table.num_tokens) - num_pages, 0) * PAGE_TOKENS):
            self.kept[victim] = table.prefix(count)
        else:
            del self.kept[victim]
        return True

    def _vacant(self, pool: PagePool) -> _FreePages:
        if pool not in self._vacancies:
            self._vacancies[pool] = _FreePages(_held(self, pool))
        return self._vacancies[pool]

    def _fill(self, counts: Mapping[PagePool, int]) -> KVCapacity:
        sequences = [ceil_div(counts.get("state", 0), 2), 1]
        for window in self._windows:
            shared, own = window_pages(window, 0, self._sweep_tokens), window_pages(window, 1, 0)
            sequences.append(ceil_div(counts[window] - shared, own))
        return KVCapacity(max(counts[window] for window in (None, *self._windows)), max(sequences))


def _held(tables: Iterable[BlockTable], pool: PagePool) -> set[int]:
    return set[int]().union(*(table.held(pool) for table in tables))
