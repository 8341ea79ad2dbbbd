"""Memory that several queues take turns with. Each turn waits for the one before."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from offload.memory.placement import Location
from offload.ops.device import Array, Queue, QueueEvent, Tier


@dataclass(eq=False, slots=True)
class Buffer:
    tier: Tier
    data: Array  # bytes
    pending: Sequence[QueueEvent] = ()  # the end of the last work on them
    held: bool = True  # until this is cleared, a ring does not hand the bytes out again

    @property
    def idle(self) -> bool:
        return all(event.query() for event in self.pending)


class ordered_on:
    """The work that is put on `queue` inside this context has the buffers to itself."""

    __slots__ = ("_buffers", "_queue")

    def __init__(self, queue: Queue, *buffers: Buffer) -> None:
        self._queue, self._buffers = queue, buffers

    def __enter__(self) -> None:
        for buffer in self._buffers:
            for event in buffer.pending:
                self._queue.wait(event)

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:  # after an error, every queue is drained
            pending = (self._queue.record(),)
            for buffer in self._buffers:
                buffer.pending = pending


class Ring:
    """Hands out consecutive spans of some memory, round and round."""

    def __init__(self, tier: Tier, memory: Array) -> None:
        self._tier, self._memory = tier, memory
        self._next = 0
        self._spans: list[tuple[int, int, Buffer]] = []  # who last had each part

    def take(self, nbytes: int) -> Buffer | None:
        """None while any of the next span is held. The buffer's first turn follows its predecessors' last."""
        assert nbytes <= len(self._memory), "the plan leaves room for one"
        start = self._next if self._next + nbytes <= len(self._memory) else 0
        stop = start + nbytes
        before = [buffer for first, last, buffer in self._spans if first < stop and last > start]
        if any(buffer.held for buffer in before):
            return None
        taken = Buffer(self._tier, self._memory[start:stop], [e for each in before for e in each.pending])
        self._spans = [
            *(span for span in self._spans if span[1] <= start),
            (start, stop, taken),
            *((max(first, stop), last, buffer) for first, last, buffer in self._spans if last > stop),
        ]
        self._next = stop
        return taken


# The three tiers' memory, and the queues between them.


@dataclass(frozen=True)
class Tiers:
    arenas: Mapping[Tier, Array]
    links: Mapping[tuple[Tier, Tier], Queue]  # by source and target. From a site to itself is its own queue

    def queue(self, site: Tier) -> Queue:
        return self.links[site, site]

    def buffer(self, home: Location, nbytes: int) -> Buffer:
        return Buffer(home.tier, self.arenas[home.tier][home.offset : home.offset + nbytes])

    def rings(self, spans: Mapping[Tier, range]) -> dict[Tier, Ring]:
        return {tier: Ring(tier, self.arenas[tier][span.start : span.stop]) for tier, span in spans.items()}

    def transfer(self, target: Buffer, source: Buffer, parts: Iterable[slice], name: str) -> None:
        """Start copying those parts of one buffer to the same places in another."""
        queue = self.links[source.tier, target.tier]
        with ordered_on(queue, source, target), queue.traced("copy", name):
            for part in parts:
                queue.copy(target.data[part], source.data[part])

    def finish(self, *buffers: Buffer) -> None:
        """Wait for the work on them, and raise what it met."""
        with ordered_on(self.queue(Tier.CPU), *buffers):
            pass

    def drain(self) -> None:
        for queue in dict.fromkeys(self.links.values()):
            queue.drain()
