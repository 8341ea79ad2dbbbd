"""Which pages of the KV cache belong to which sequence."""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from offload.spec.batch import Batch, Indices
from offload.spec.pages import PAGE_TOKENS, pages_for


@dataclass
class Table:
    max_pages: int
    num_tokens: int = 0  # committed
    pages: list[int] = field(default_factory=list)

    def pages_of(self, start: int, stop: int) -> list[int]:
        """Those that hold these slots."""
        return self.pages[start // PAGE_TOKENS : pages_for(stop)]

    def slot(self, index: int) -> int:
        """Among the slots of all pages."""
        return self.pages[index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS


class PageTables:
    """Pages are handed out lowest first, so that the memory of the others stays free for weights."""

    def __init__(self, max_pages: int) -> None:
        self.top = 0  # one past the last page in use
        self._max_pages = max_pages
        self._tables: dict[Hashable, Table] = {}
        self._freed: list[int] = []  # a heap of the unused pages below `top`

    def __getitem__(self, sequence: Hashable) -> Table:
        return self._tables[sequence]

    @property
    def committed_top(self) -> int:
        """One past the last page that holds a committed token."""
        tables = self._tables.values()
        return max((page for table in tables for page in table.pages_of(0, table.num_tokens)), default=-1) + 1

    def admit(self, sequence: Hashable, max_tokens: int) -> bool:
        """Promise room for `max_tokens`, if there is any beside the earlier promises."""
        max_pages = pages_for(max_tokens)
        if max_pages + sum(table.max_pages for table in self._tables.values()) > self._max_pages:
            return False
        self._tables[sequence] = Table(max_pages)
        return True

    def grow(self, sequence: Hashable, num_tokens: int) -> None:
        """Take the pages for that many tokens in all."""
        table = self._tables[sequence]
        assert num_tokens <= table.max_pages * PAGE_TOKENS
        while len(table.pages) * PAGE_TOKENS < num_tokens:
            page = heapq.heappop(self._freed) if self._freed else self.top
            self.top = max(self.top, page + 1)
            table.pages.append(page)

    def release(self, sequence: Hashable) -> None:
        self._tables.pop(sequence, None)
        used = {page for table in self._tables.values() for page in table.pages}
        self.top = max(used, default=-1) + 1
        self._freed = [page for page in range(self.top) if page not in used]

    def stacked(self, batch: Batch) -> Indices:
        """A row for each segment."""
        tables = [self._tables[segment.sequence] for segment in batch.segments]
        rows = np.zeros((len(tables), max(len(table.pages) for table in tables)), np.int32)
        for row, table, segment in zip(rows, tables, batch.segments, strict=True):
            assert segment.num_past == table.num_tokens
            assert segment.num_past + len(segment.token_ids) <= len(table.pages) * PAGE_TOKENS
            row[: len(table.pages)] = table.pages
        return rows
