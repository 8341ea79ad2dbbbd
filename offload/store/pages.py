"""Which pages of the cache belong to which sequence."""

import heapq
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from offload.sizes import ceil_div
from offload.spec.batch import Batch, Indices, Segment
from offload.spec.pages import PAGE_TOKENS, CacheLayout, Fill, LayerLayout, pages_for, window_pages
from offload.spec.recurrence import Pages, RecurrentLayout

Window = int | None


class _Pool:
    """Hands out the lowest first, so that the memory of the others stays free for weights."""

    def __init__(self, used: Collection[int] = ()) -> None:
        self.top = max(used, default=-1) + 1  # one past the last in use
        self._freed = [page for page in range(self.top) if page not in used]  # a heap

    def take(self) -> int:
        page = heapq.heappop(self._freed) if self._freed else self.top
        self.top = max(self.top, page + 1)
        return page

    def give(self, pages: Sequence[int]) -> None:
        if pages:
            self._freed = sorted([*self._freed, *pages])
            while self._freed and self._freed[-1] == self.top - 1:
                self.top = self._freed.pop()


@dataclass
class Table:
    max_pages: int
    states: Pages  # in a recurrent layer
    pages: dict[Window, list[int]]  # by position. Those before `first_page` are no longer its own
    num_tokens: int = 0  # committed
    recent_ids: list[int] = field(default_factory=list)
    tentative: Segment | None = None  # its part of the last sweep, until that is committed

    def first_page(self, window: Window) -> int:
        return max(self.num_tokens + 1 - window, 0) // PAGE_TOKENS if window else 0

    def committed(self, layout: LayerLayout) -> Sequence[int]:
        if isinstance(layout, RecurrentLayout):
            return self.states[: self.num_tokens > 0]
        return self.pages[layout.window][self.first_page(layout.window) : pages_for(self.num_tokens)]

    def written(self, layout: LayerLayout) -> Sequence[int]:
        """By the tentative segment."""
        assert self.tentative
        if isinstance(layout, RecurrentLayout):
            return self.states[1:]
        stop = self.num_tokens + len(self.tentative.token_ids)
        return self.pages[layout.window][self.num_tokens // PAGE_TOKENS : pages_for(stop)]

    def slot(self, window: Window, index: int) -> int:
        """Among the slots of all pages."""
        return self.pages[window][index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS


class PageTables:
    """Layers with the same window share a pool of page numbers. A recurrent layer has a pair a sequence."""

    def __init__(self, layout: CacheLayout, most: Fill, sweep_tokens: int) -> None:
        self._layout, self._most, self._sweep_tokens = layout, most, sweep_tokens
        self._windows = [window for window in layout.windows if window]
        self._pools = {window: _Pool() for window in (None, *self._windows)}
        self._pairs = _Pool()
        self._tables: dict[Hashable, Table] = {}

    def __getitem__(self, sequence: Hashable) -> Table:
        return self._tables[sequence]

    @property
    def fill(self) -> Fill:
        """The least that has room for every page in use."""
        counts = [self._pairs.top * self._layout.counts_sequences, 1]
        for window in self._windows:
            shared, own = window_pages(window, 0, self._sweep_tokens), window_pages(window, 1, 0)
            counts.append(ceil_div(self._pools[window].top - shared, own))
        return Fill(max(pool.top for pool in self._pools.values()), max(counts))

    def committed_top(self, layout: LayerLayout) -> int:
        """One past the last page that holds anything committed."""
        return (
            max((max(table.committed(layout), default=-1) for table in self._tables.values()), default=-1) + 1
        )

    def admit(self, sequence: Hashable, max_tokens: int) -> bool:
        """Promise room for `max_tokens`, if there is any beside the earlier promises."""
        max_pages = pages_for(max_tokens)
        promised = sum(table.max_pages for table in self._tables.values())
        if max_pages + promised > self._most.num_pages or len(self._tables) == self._most.num_sequences:
            return False
        self._recount()
        first = 2 * self._pairs.take()
        self._tables[sequence] = Table(max_pages, (first, first + 1), {window: [] for window in self._pools})
        return True

    def grow(self, sequence: Hashable, num_tokens: int) -> None:
        """Take the pages for that many tokens in all. Those of windowed layers wait for their sweep."""
        assert num_tokens <= self._tables[sequence].max_pages * PAGE_TOKENS
        self._extend(self._tables[sequence], None, num_tokens)

    def begin(self, batch: Batch) -> None:
        """A sweep, which ends the chance to commit the one before."""
        for table in self._tables.values():
            table.tentative = None
            for window in self._windows:
                pages, stop = table.pages[window], pages_for(table.num_tokens)
                table.pages[window] = pages[:stop]
                self._pools[window].give(pages[stop:])
        for segment in batch.segments:
            table, stop = self._tables[segment.sequence], segment.num_past + len(segment.token_ids)
            assert segment.num_past == table.num_tokens and pages_for(stop) <= len(table.pages[None])
            table.tentative = segment
            for window in self._windows:
                self._extend(table, window, stop)

    def commit(self, sequence: Hashable, path: Sequence[int]) -> None:
        table, num_recent = self._tables[sequence], self._layout.num_recent
        segment, table.tentative = table.tentative, None
        assert segment
        if segment.parents is None:
            table.states = table.states[1], table.states[0]
        if num_recent:
            table.recent_ids = [*table.recent_ids, *(segment.token_ids[n] for n in path)][-num_recent:]
        firsts = [table.first_page(window) for window in self._windows]
        table.num_tokens += len(path)
        for window, first in zip(self._windows, firsts, strict=True):
            self._pools[window].give(table.pages[window][first : table.first_page(window)])

    def release(self, sequence: Hashable) -> None:
        self._tables.pop(sequence, None)
        self._recount()

    def stacked(self, batch: Batch, window: Window) -> Indices:
        """A row for each segment."""
        lists = [self._tables[segment.sequence].pages[window] for segment in batch.segments]
        rows = np.zeros((len(lists), max(map(len, lists))), np.int32)
        for row, pages in zip(rows, lists, strict=True):
            row[: len(pages)] = pages
        return rows

    def _recount(self) -> None:
        """From the tables, so that no page is lost for good to an interrupt."""
        tables = self._tables.values()
        self._pairs = _Pool({table.states[0] // 2 for table in tables})
        for window in self._pools:
            self._pools[window] = _Pool(
                {page for each in tables for page in each.pages[window][each.first_page(window) :]}
            )

    def _extend(self, table: Table, window: Window, num_tokens: int) -> None:
        pages = table.pages[window]
        pages += (self._pools[window].take() for _ in range(len(pages), pages_for(num_tokens)))
