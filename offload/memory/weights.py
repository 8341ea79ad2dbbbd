"""The weights in sweep order: some at home on the GPU or in RAM, the rest streamed through rings."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator

from offload.checkpoint.reader import Reader
from offload.layers.base import Unit, UnitWeights
from offload.layers.model import ModelSpec
from offload.memory.arena import Buffer, Ring, Tiers, ordered_on
from offload.memory.context import DeviceContexts
from offload.memory.placement import WeightPlacement, extent, footprint
from offload.ops.device import Array, FileSpan, Queue, Tier
from offload.ops.linear import Matrix


class WeightStore:
    """Reads and uploads run as far ahead as their rings allow, and reads on into the next sweep."""

    def __init__(
        self, spec: ModelSpec, tiers: Tiers, sites: DeviceContexts, reader: Reader, drive: Queue
    ) -> None:
        self._spec, self._tiers, self._sites = spec, tiers, sites
        self._reader, self._drive = reader, drive
        self._nbytes = {unit: footprint(unit) for unit in spec.all_units}
        self._placement = WeightPlacement({}, {})
        self.resident: dict[Unit, UnitWeights] = {}
        self._arriving: dict[Unit, Buffer] = {}  # homes that have yet to be filled
        self._rings: dict[Tier, Ring] = {}
        self._unread: deque[Unit] = deque()  # in the order of their use
        self._read: deque[Buffer] = deque()  # the same
        self._running = False  # the rings are in step with the start of a sweep

    @property
    def progress(self) -> tuple[int, int]:
        """Of bringing units home: bytes so far, and in all."""
        return footprint(*self.resident), footprint(*self._placement.homes)

    def arrange(self, placement: WeightPlacement) -> None:
        """On return, memory outside `placement` is free for other use, and `start` has filled none of it."""
        if self._running and (placement is self._placement or placement == self._placement):
            self._placement = placement
            return
        self._running = False
        self._drive.drain()
        for unit, home in self._arriving.items():
            if home.pending:
                with contextlib.suppress(Exception):  # a read that was dropped, or failed, is tried again
                    self._arrive(unit, home)
        old, self._arriving = self._placement.homes, {}
        self.resident = {u: lease for u, lease in self.resident.items() if placement.homes.get(u) == old[u]}
        self._placement = placement

    def start(self) -> None:
        """Begin reading what the placement lacks, unless that is under way."""
        if self._running:
            return
        homes, units = self._placement.homes, self._spec.units
        missing = [unit for unit in self._spec.all_units if unit in homes and unit not in self.resident]
        missing.sort(key=lambda unit: homes[unit].tier is Tier.GPU)
        self._arriving = {unit: self._tiers.buffer(homes[unit], self._nbytes[unit]) for unit in missing}
        for unit, home in self._arriving.items():
            if home.tier is Tier.CPU:
                self._read_into(home, unit)
        self._unread = deque(unit for unit in missing if homes[unit].tier is Tier.GPU)
        self._unread += (unit for unit in units if unit not in homes)
        self._rings, self._read = self._tiers.rings(self._placement.rings), deque()
        self._read_ahead()
        self._running = True

    def settle(self, deadline: float) -> bool:
        """Bring units home. Returns whether that is done, which it is unless the time is up."""
        for unit, home in list(self._arriving.items()):
            self._running = False  # until the reads are known to have worked
            if home.tier is Tier.GPU:
                self._upload(home, unit)
            self._arrive(unit, home)
            del self._arriving[unit]
            self._running = True
            if time.monotonic() > deadline:
                break
        return not self._arriving

    def sweep(self, away_site: Tier) -> Iterator[UnitWeights]:
        """Every unit in order, once settled. Those that are not on the GPU are multiplied at `away_site`.

        A lease ends when the next is asked for. A sweep may be left at any point: once the tiers are
        drained, `arrange` recovers.
        """
        assert self._running and not self._arriving
        self._running = False
        homes, queue = self.resident, self._tiers.queue(away_site)
        away = [unit for unit in self._spec.units if unit not in homes or homes[unit].site is Tier.CPU]
        waiting, uploaded = deque(away if away_site is Tier.GPU else ()), deque[Buffer]()
        for unit in self._spec.units:
            while waiting and (waiting[0] is unit or self._in_ram(waiting[0])):
                if not (buffer := self._rings[Tier.GPU].take(self._nbytes[waiting[0]])):
                    break
                self._upload(buffer, waiting.popleft())
                uploaded.append(buffer)
            if unit in homes and homes[unit].site in (Tier.GPU, away_site):
                yield homes[unit]
                continue
            buffer = (uploaded if away_site is Tier.GPU else self._read).popleft()
            with ordered_on(queue, buffer):
                yield self._lease(unit, buffer)
            buffer.held = False
            self._read_ahead()
        self._running = True

    def _in_ram(self, unit: Unit) -> bool:
        return unit in self.resident or self._read[0].idle

    def _arrive(self, unit: Unit, home: Buffer) -> None:
        self._tiers.finish(home)
        self.resident[unit] = self._lease(unit, home)

    def _read_ahead(self) -> None:
        while self._unread and (buffer := self._rings[Tier.CPU].take(self._nbytes[self._unread[0]])):
            unit = self._unread.popleft()
            if unit not in self._placement.homes:
                self._unread.append(unit)
            self._read_into(buffer, unit)
            self._read.append(buffer)

    def _read_into(self, buffer: Buffer, unit: Unit) -> None:
        with ordered_on(self._drive, buffer):
            for linear, start in zip(unit.linears, _starts(unit), strict=False):
                tensor, blocks = linear.weight, extent(linear.weight)
                nbytes = tensor.offset + tensor.nbytes - blocks.start
                source = FileSpan(self._reader.file(tensor.path), blocks.start, nbytes, tensor.name)
                self._drive.copy(buffer.data[start : start + len(blocks)], source)

    def _upload(self, target: Buffer, unit: Unit) -> None:
        """From its home in RAM, or else from the front of the ring there."""
        if unit in self.resident:
            source = self._tiers.buffer(self._placement.homes[unit], self._nbytes[unit])
        else:
            source = self._read.popleft()
        queue = self._tiers.links[Tier.CPU, Tier.GPU]
        with ordered_on(queue, source, target), queue.traced("copy", unit.name):
            for there, here in zip(_tensors(unit, target), _tensors(unit, source), strict=True):
                queue.copy(there, here)
        source.held = False
        self._read_ahead()

    def _lease(self, unit: Unit, buffer: Buffer) -> UnitWeights:
        vector = self._sites[buffer.tier].vector
        matrices = {
            linear: Matrix(
                linear, data.reshape(linear.weight.shape[0], -1), vector(linear.bias), vector(linear.scales)
            )
            for linear, data in zip(unit.linears, _tensors(unit, buffer), strict=True)
        }
        return UnitWeights(unit, buffer.tier, matrices)


def _starts(unit: Unit) -> Iterator[int]:
    return itertools.accumulate((len(extent(linear.weight)) for linear in unit.linears), initial=0)


def _tensors(unit: Unit, buffer: Buffer) -> Iterator[Array]:
    """In RAM a tensor lies within whole blocks as it does in its file. On the GPU it is aligned."""
    for linear, start in zip(unit.linears, _starts(unit), strict=False):
        if buffer.tier is Tier.CPU:
            start += linear.weight.offset - extent(linear.weight).start
        yield buffer.data[start : start + linear.weight.nbytes]
