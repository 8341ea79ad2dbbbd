"""Which units stay in memory."""

from offload.spec.model import ModelSpec, Unit
from offload.spec.placement import Placement, footprint

# Two buffers overlap reading with computing. More absorb jitter, but only if they displace few weights.
_MIN_BUFFERS, _MAX_BUFFERS, _RING_SHARE = 2, 6, 0.06


class Residency:
    """Ranks the units once, so that giving up memory moves only the few that fill the last gap."""

    def __init__(self, spec: ModelSpec) -> None:
        # In bit-reversed order every prefix, and what it leaves, is spread evenly through the sweep:
        # there is always something to read while resident units compute.
        width = len(spec.stages).bit_length()
        order = sorted(range(len(spec.stages)), key=lambda index: f"{index:0{width}b}"[::-1])
        self._ranked = {unit: footprint(unit) for index in order for unit in spec.stages[index]}
        self.total_nbytes = sum(self._ranked.values())
        self.buffer_nbytes = max(footprint(*stage) for stage in spec.stages)

    def place(self, start: int, stop: int) -> Placement:
        """Fill that part of the arena from its end: resident units, then the ring."""
        room, num_buffers = stop - start, 0
        if self.total_nbytes > room:
            wanted = min(max(int(room * _RING_SHARE / self.buffer_nbytes), _MIN_BUFFERS), _MAX_BUFFERS)
            num_buffers = min(wanted, room // self.buffer_nbytes)
            assert num_buffers, "the plan leaves room for one buffer"
        floor = start + num_buffers * self.buffer_nbytes
        homes: dict[Unit, int] = {}
        for unit, nbytes in self._ranked.items():
            if stop - nbytes >= floor:
                homes[unit] = stop = stop - nbytes
        return Placement(homes, tuple(stop - (n + 1) * self.buffer_nbytes for n in range(num_buffers)))
