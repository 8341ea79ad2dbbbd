"""The three tiers' memory, and the queues between them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from offload.device import Array, Queue
from offload.spec.placement import Home, Tier
from offload.store.buffers import Buffer, Ring, Turn


@dataclass(frozen=True)
class Tiers:
    arenas: Mapping[Tier, Array]
    links: Mapping[tuple[Tier, Tier], Queue]  # by source and target. From a site to itself is its own queue

    def queue(self, site: Tier) -> Queue:
        return self.links[site, site]

    def buffer(self, home: Home, nbytes: int) -> Buffer:
        return Buffer(home.tier, self.arenas[home.tier][home.offset : home.offset + nbytes])

    def rings(self, spans: Mapping[Tier, range]) -> dict[Tier, Ring]:
        return {tier: Ring(tier, self.arenas[tier][span.start : span.stop]) for tier, span in spans.items()}

    def transfer(self, target: Buffer, source: Buffer, parts: Iterable[slice], name: str) -> None:
        """Start copying those parts of one buffer to the same places in another."""
        queue = self.links[source.tier, target.tier]
        with Turn(queue, source, target), queue.traced("copy", name):
            for part in parts:
                queue.copy(target.data[part], source.data[part])

    def finish(self, *buffers: Buffer) -> None:
        """Wait for the work on them, and raise what it met."""
        with Turn(self.queue(Tier.CPU), *buffers):
            pass

    def drain(self) -> None:
        for queue in dict.fromkeys(self.links.values()):
            queue.drain()
