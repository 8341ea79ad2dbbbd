"""The hidden state of a sweep, as the decoder sees it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from offload.memory.context import DeviceContexts
from offload.ops.device import Array, Queue, Tier
from offload.sizes import consecutive_ranges


class Hidden(Protocol):
    def visit(self, site: Tier) -> Iterable[tuple[int, Array]]:
        """Each micro-batch in that site's memory, after the index of its first token, to change in place."""


class HiddenBuffer:
    """Rows that are few enough to have a buffer at every site. They stay where they were last used."""

    def __init__(
        self, sites: DeviceContexts, name: str, parts: Sequence[range], width: int, site: Tier
    ) -> None:
        self._sites, self._site = sites, site
        num_rows = sum(map(len, parts))
        self.rows = {tier: each.buffer(name, num_rows, width) for tier, each in sites.items()}
        self._parts = {
            tier: [(part.start, rows[part.start : part.stop]) for part in parts]
            for tier, rows in self.rows.items()
        }

    def visit(self, site: Tier) -> Iterable[tuple[int, Array]]:
        if site is not self._site and self._parts[site]:
            self._sites.cross(self.rows[site], self.rows[self._site])
            self._site = site
        return self._parts[site]


class Watched:
    """Shows each micro-batch to `watcher` as the last of a unit's visits leaves it."""

    def __init__(self, hidden: Hidden, num_visits: int, watcher: Callable[[int, Array], None]) -> None:
        self._hidden, self._num_visits, self._watcher = hidden, num_visits, watcher

    def visit(self, site: Tier) -> Iterator[tuple[int, Array]]:
        self._num_visits -= 1
        for first, x in self._hidden.visit(site):
            yield first, x
            if not self._num_visits:
                self._watcher(first, x)


def keeper(outputs: Sequence[int], queue: Queue, final: Array) -> Callable[[int, Array], None]:
    """A watcher that copies the rows of the batch's outputs to `final`."""
    rows = {token: row for row, token in enumerate(outputs)}

    def keep(first: int, x: Array) -> None:
        for tokens in consecutive_ranges(token for token in rows if first <= token < first + len(x)):
            kept = final[rows[tokens.start] :][: len(tokens)]
            queue.copy(kept, x[tokens.start - first : tokens.stop - first])

    return keep
