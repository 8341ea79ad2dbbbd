"""The pages that hold the state of some tokens: a sequence's, or a cached prefix's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from offload.spec.batch import Segment
from offload.spec.pages import PAGE_TOKENS, LayerLayout, pages_for
from offload.spec.recurrence import RecurrentLayout

Window = int | None
# Layers with the same window share a pool of page numbers, and so do the recurrent ones.
Pool = Window | Literal["state"]


def pool_of(layout: LayerLayout) -> Pool:
    return "state" if isinstance(layout, RecurrentLayout) else layout.window


def first_page(window: Window, num_tokens: int) -> int:
    """The first that the token after so many sees."""
    return max(num_tokens + 1 - window, 0) // PAGE_TOKENS if window else 0


def resumable(pools: Iterable[Pool], num_held: int, num_tokens: int) -> int:
    """The most of the first `num_tokens` that the state after `num_held` also serves."""
    if num_tokens >= num_held:
        return num_held
    lost = (pool == "state" or first_page(pool, num_tokens) < first_page(pool, num_held) for pool in pools)
    return 0 if any(lost) else num_tokens


@dataclass(eq=False)
class PageTable:
    # By position. Those before `first_page` are no longer its own. Of state: the committed, then the other.
    pages: dict[Pool, list[int]]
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

    def held(self, pool: Pool) -> list[int]:
        return self.pages[pool][0 if pool == "state" else first_page(pool, self.num_tokens) :]

    def committed(self, pool: Pool) -> Sequence[int]:
        if pool == "state":
            return self.states[: self.num_tokens > 0]
        return self.pages[pool][first_page(pool, self.num_tokens) : pages_for(self.num_tokens)]

    def written(self, pool: Pool, num_tokens: int | None = None) -> Sequence[int]:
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

    def prefix(self, num_tokens: int) -> "PageTable":
        """One that shares the pages of its first so many tokens."""
        pages = {
            pool: own[: 1 if pool == "state" else pages_for(num_tokens)] for pool, own in self.pages.items()
        }
        partial = num_tokens % PAGE_TOKENS > 0
        return PageTable(pages, num_tokens, self.recent_ids, borrows_page=partial, shares_state=True)
