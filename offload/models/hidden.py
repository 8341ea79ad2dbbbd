"""The hidden state of a sweep, as the decoder sees it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from offload.device import Array, Queue
from offload.kernels.site import Sites
from offload.sizes import runs
from offload.spec.placement import Tier


class Hidden(Protocol):
    def visit(self, site: Tier) -> Iterable[tuple[int, Array]]:
        """Each micro-batch in that site's memory, after the index of its first token, to change in place."""


class Roaming:
    """Rows that are few enough to have a buffer at every site. They stay where they were last used."""

    def __init__(self, sites: Sites, name: str, parts: Sequence[range], width: int, site: Tier) -> None:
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


class Keeping:
    """One visit, after which the rows of the batch's outputs are in `final`."""

    def __init__(self, hidden: Hidden, outputs: Sequence[int], queue: Queue, final: Array) -> None:
        self._hidden, self._queue, self._final = hidden, queue, final
        self._rows = {token: row for row, token in enumerate(outputs)}

    def visit(self, site: Tier) -> Iterator[tuple[int, Array]]:
        for first, x in self._hidden.visit(site):
            yield first, x
            for tokens in runs(token for token in self._rows if first <= token < first + len(x)):
                kept = self._final[self._rows[tokens.start] :][: len(tokens)]
                self._queue.copy(kept, x[tokens.start - first : tokens.stop - first])
