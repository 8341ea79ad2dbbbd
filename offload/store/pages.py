"""Which pages of the cache belong to which sequences and cached prefixes."""

import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from offload.sizes import ceil_div
from offload.spec.batch import Batch, Indices
from offload.spec.pages import PAGE_TOKENS, CacheLayout, Fill, pages_for, window_pages
from offload.store.table import PageTable, Pool, Window, first_page, pool_of

Moves = Mapping[Pool, Mapping[int, int]]


class _Vacancies:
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


class PageTables:
    """A page is in use while any table holds it. Counts follow from the tables, so an interrupt loses none.

    Sequences are promised room. Tables that are only kept give theirs up when it is needed.
    """

    def __init__(self, layout: CacheLayout, most: Fill, sweep_tokens: int) -> None:
        self._layout, self._most, self._sweep_tokens = layout, most, sweep_tokens
        self._windows = [window for window in layout.windows if window]
        self._capacities: dict[Pool, int] = {None: most.num_pages}
        for each in layout.distinct:
            self._capacities[pool_of(each)] = layout.num_pages(each, most, sweep_tokens)
        self._tables: dict[Hashable, PageTable] = {}
        self.kept: dict[Any, PageTable] = {}  # in the order in which they give way
        self._vacancies: dict[Pool, _Vacancies] = {}

    def __getitem__(self, sequence: Hashable) -> PageTable:
        return self._tables[sequence]

    def __iter__(self) -> Iterator[PageTable]:
        return iter((*self._tables.values(), *self.kept.values()))

    @property
    def fill(self) -> Fill:
        """The least that has room for every page in use."""
        return self._fill({pool: self._vacant(pool).top for pool in self._capacities})

    @property
    def num_used(self) -> dict[Pool, int]:
        return {pool: self._vacant(pool).num_used for pool in self._capacities}

    def packed_fill(self, only: Iterable[Hashable] | None = None) -> Fill:
        """The fill if there were no holes, and `only` those tables were kept."""
        if only is None:
            return self._fill(self.num_used)
        tables = [*self._tables.values(), *(self.kept[key] for key in only)]
        return self._fill({pool: len(_held(tables, pool)) for pool in self._capacities})

    def committed_top(self, pool: Pool) -> int:
        """One past the last page that holds anything committed."""
        return max((max(table.committed(pool), default=-1) for table in self), default=-1) + 1

    def admit(self, sequence: Hashable, max_tokens: int, start: PageTable | None = None) -> bool:
        """Promise room for `max_tokens`, if there is any. `start` is a `PageTable.prefix` to go on from."""
        table = start or PageTable({pool: [] for pool in self._capacities})
        self._tables.pop(sequence, None)  # left by a start that was interrupted
        if len(self._tables) == self._most.num_sequences or not self._promise(table, max_tokens):
            return False
        self._tables[sequence] = table
        self._vacancies.clear()
        return True

    def promise(self, sequence: Hashable, max_tokens: int) -> bool:
        return self._promise(self._tables[sequence], max_tokens)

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
        """To a `PageTable.resumable` length. Returns whether its promise holds, as it may now share less."""
        old = self._tables[sequence]
        self._vacancies.clear()
        self._tables[sequence] = old.prefix(num_tokens)
        return self.promise(sequence, old.max_tokens)

    def keep(self, key: Hashable, sequence: Hashable, num_tokens: int) -> None:
        """So many tokens: a `PageTable.resumable` number or, with no recurrent layer, some tentative ones."""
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

    def separation(self, sequence: Hashable) -> Moves:
        """The copies that give a sequence a last page of its own. Once they are made, call `separate`."""
        table, moves = self._tables[sequence], dict[Pool, dict[int, int]]()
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

    def separate(self, sequence: Hashable) -> None:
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

    def _promise(self, table: PageTable, max_tokens: int) -> bool:
        promises = {each: each.max_pages for each in self._tables.values()} | {table: pages_for(max_tokens)}
        if (needed := sum(promises.values())) > self._most.num_pages:
            whole = [page for each in promises for page in each.pages[None][: each.num_tokens // PAGE_TOKENS]]
            if needed - len(whole) + len(set(whole)) > self._most.num_pages:
                return False
        table.max_pages = promises[table]
        return True

    def _rivals(self, table: PageTable, window: Window) -> list[Hashable]:
        """Those that have tokens, or may write some, in the rest of a sequence's last page."""
        last = table.num_tokens // PAGE_TOKENS
        return [
            key
            for key, other in (*self._tables.items(), *self.kept.items())
            if other is not table
            and (key in self._tables or other.num_tokens > table.num_tokens)
            and table.pages[window][last] in other.held(window)
        ]

    def _extend(self, table: PageTable, pool: Pool, num_pages: int) -> None:
        if (count := num_pages - len(table.pages[pool])) > 0:
            while (lack := self._vacant(pool).num_used + count - self._capacities[pool]) > 0:
                shed = self._shed(pool, lack)
                assert shed, "there is room for every promise"
            table.pages[pool] += (self._vacant(pool).take() for _ in range(count))

    def _shed(self, pool: Pool, num_pages: int) -> bool:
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

    def _vacant(self, pool: Pool) -> _Vacancies:
        if pool not in self._vacancies:
            self._vacancies[pool] = _Vacancies(_held(self, pool))
        return self._vacancies[pool]

    def _fill(self, counts: Mapping[Pool, int]) -> Fill:
        sequences = [ceil_div(counts.get("state", 0), 2), 1]
        for window in self._windows:
            shared, own = window_pages(window, 0, self._sweep_tokens), window_pages(window, 1, 0)
            sequences.append(ceil_div(counts[window] - shared, own))
        return Fill(max(counts[window] for window in (None, *self._windows)), max(sequences))


def _held(tables: Iterable[PageTable], pool: Pool) -> set[int]:
    return set[int]().union(*(table.held(pool) for table in tables))
