"""The paged KV cache."""

import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from offload.device import Array
from offload.kernels.interface import Kernels, PagedBatch
from offload.sizes import ceil_div
from offload.spec.batch import Batch
from offload.spec.pages import PAGE_TOKENS, PageLayout


@dataclass
class _State:
    max_pages: int
    num_tokens: int = 0  # committed
    pages: list[int] = field(default_factory=list)


class StateStore:
    """A sweep writes after a sequence's committed tokens. Those writes count only once committed.

    Pages are handed out lowest first, so that the memory above `nbytes` stays free for weights.
    """

    def __init__(self, layout: PageLayout, memory: Array, num_pages: int, kernels: Kernels) -> None:
        self._layout, self._kernels = layout, kernels
        self._pages = memory[: num_pages * layout.page_nbytes].reshape(num_pages, *layout.shape)
        self._states: dict[Hashable, _State] = {}
        self._freed: list[int] = []  # a heap of the unused pages below `_top`
        self._top = 0

    @property
    def nbytes(self) -> int:
        """From the start of the memory to the end of the last page in use."""
        return self._top * self._layout.page_nbytes

    def admit(self, sequence: Hashable, max_tokens: int) -> bool:
        """Promise room for `max_tokens`, if there is any beside the earlier promises."""
        max_pages = ceil_div(max_tokens, PAGE_TOKENS)
        if max_pages + sum(state.max_pages for state in self._states.values()) > len(self._pages):
            return False
        self._states[sequence] = _State(max_pages)
        return True

    def num_tokens(self, sequence: Hashable) -> int:
        return self._states[sequence].num_tokens

    def grow(self, sequence: Hashable, num_tokens: int) -> None:
        """Take the pages for that many tokens in all."""
        state = self._states[sequence]
        assert num_tokens <= state.max_pages * PAGE_TOKENS
        while len(state.pages) * PAGE_TOKENS < num_tokens:
            page = heapq.heappop(self._freed) if self._freed else self._top
            self._top = max(self._top, page + 1)
            state.pages.append(page)

    def page(self, batch: Batch) -> PagedBatch:
        states = [self._states[segment.sequence] for segment in batch.segments]
        tables = np.zeros((len(states), max(len(state.pages) for state in states)), np.int32)
        for table, state, segment in zip(tables, states, batch.segments, strict=True):
            assert segment.num_past == state.num_tokens
            assert segment.num_past + len(segment.token_ids) <= len(state.pages) * PAGE_TOKENS
            table[: len(state.pages)] = state.pages
        return PagedBatch(batch, self._layout, self._pages, tables)

    def commit(self, sequence: Hashable, path: Sequence[int]) -> None:
        """Keep these tokens of the sequence's last segment: a root, its child, and so on."""
        state = self._states[sequence]

        def slot(index: int) -> int:
            page, offset = divmod(state.num_tokens + index, PAGE_TOKENS)
            return state.pages[page] * PAGE_TOKENS + offset

        for depth, index in enumerate(path):
            if index != depth:
                self._kernels.move_slot(self._layout, self._pages, slot(index), slot(depth))
        state.num_tokens += len(path)

    def release(self, sequence: Hashable) -> None:
        self._states.pop(sequence, None)
        used = {page for state in self._states.values() for page in state.pages}
        self._top = max(used, default=-1) + 1
        self._freed = [page for page in range(self._top) if page not in used]
