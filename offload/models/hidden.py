"""The hidden state of a sweep, as the decoder sees it."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from offload.device import Array
from offload.kernels.site import Sites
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
