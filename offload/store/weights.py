"""The weights in sweep order: some resident, the rest streamed through a ring of buffers."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping

from offload.device import Array, Device
from offload.kernels.interface import Lease, Matrix
from offload.spec.model import ModelSpec, Unit
from offload.spec.placement import Placement, footprint
from offload.spec.tensors import TensorInfo
from offload.store.loader import Load, Loader
from offload.trace import Trace


class WeightStore:
    """A buffer is used only after its reads are complete, and read into only after its last lease ends."""

    def __init__(
        self,
        spec: ModelSpec,
        arena: Array,
        vectors: Mapping[TensorInfo, Array],
        loader: Loader,
        device: Device,
        trace: Trace,
    ) -> None:
        self.streamed_nbytes = 0  # in each sweep
        self._spec, self._arena, self._vectors = spec, arena, vectors
        self._loader, self._device, self._trace = loader, device, trace
        self._placement = Placement({}, ())
        self._arriving: dict[Unit, Load] = {}
        self._resident: dict[Unit, Lease] = {}
        self._ring: deque[tuple[int, dict[Unit, Load]]] = deque()  # buffers in the order of their use
        self._upcoming: Iterator[list[Unit]] = iter(())
        self._in_step = False  # the ring's first buffer is the one that a new sweep needs first

    def arrange(self, placement: Placement) -> None:
        """Call before each sweep. On return, memory outside `placement` is free for other use."""
        if self._in_step and (placement is self._placement or placement == self._placement):
            self._placement = placement
            return
        self._in_step = False
        self._loader.drain()
        staying = {unit for unit, home in self._placement.homes.items() if placement.homes.get(unit) == home}
        self._resident = {unit: lease for unit, lease in self._resident.items() if unit in staying}
        self._arriving = {
            unit: load for unit, load in self._arriving.items() if unit in staying and load.complete
        }
        self._placement = placement
        after = self._device.record()
        for unit in self._spec.units:
            if unit in placement.homes and unit not in self._resident and unit not in self._arriving:
                self._arriving[unit] = self._loader.load(unit, self._arena[placement.homes[unit] :], after)
        streamed = [[unit for unit in stage if unit not in placement.homes] for stage in self._spec.stages]
        self.streamed_nbytes = footprint(*itertools.chain(*streamed))
        self._upcoming = itertools.cycle(filter(None, streamed))  # on into the next sweep
        self._ring.clear()
        for buffer in placement.buffers:
            self._refill(buffer)
        self._in_step = True

    def settle(self, timeout_s: float) -> tuple[int, int] | None:
        """Wait for the resident units. If they are still on their way, return their bytes read and in all."""
        deadline = time.monotonic() + timeout_s
        for unit, load in list(self._arriving.items()):
            if not load.ready(deadline - time.monotonic()):
                return footprint(*self._resident), footprint(*self._placement.homes)
            self._in_step = False  # until the reads are known to have worked
            self._resident[unit] = self._lease(unit, load)
            del self._arriving[unit]
            self._in_step = True
        return None

    def sweep(self) -> Iterator[Lease]:
        """Every unit in order, once settled. A lease ends when the next is asked for.

        A sweep may be left at any point, and the next `arrange` starts the ring again.
        """
        assert self._in_step and not self._arriving
        self._in_step = False
        for unit in self._spec.units:
            if unit in self._resident:
                yield self._resident[unit]
                continue
            buffer, loads = self._ring[0]
            start = time.perf_counter()
            lease = self._lease(unit, loads.pop(unit))
            self._trace.add("wait", "wait for the disk", start)
            yield lease
            if not loads:
                self._ring.popleft()
                self._refill(buffer)
        self._in_step = True

    def _refill(self, buffer: int) -> None:
        after, offset, loads = self._device.record(), buffer, {}
        for unit in next(self._upcoming, []):
            loads[unit] = self._loader.load(unit, self._arena[offset:], after)
            offset += footprint(unit)
        self._ring.append((buffer, loads))

    def _lease(self, unit: Unit, load: Load) -> Lease:
        load.wait()
        biases = (linear.bias and self._vectors[linear.bias] for linear in unit.linears)
        return Lease(unit, tuple(map(Matrix, unit.linears, load.data, biases)))
