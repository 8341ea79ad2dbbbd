"""Moving experts from their files into slots in RAM, and from there into slots on the GPU."""

import itertools
from collections.abc import Sequence

import numpy as np

from offload.checkpoint import Reader
from offload.device import FileSpan
from offload.device.drive import Drive
from offload.kernels.interface import Kernels
from offload.sizes import round_up
from offload.spec.mixture import Mixture, Stored
from offload.spec.placement import Tier
from offload.store.buffers import Turn
from offload.store.slots import SlotCache
from offload.store.tiers import Tiers
from offload.system import IO_ALIGNMENT


class Layer:
    """A mixture's experts: their keys, and how each lies in a slot."""

    def __init__(self, unit: Mixture, first_key: int, size: int) -> None:
        self.unit, self.size = unit, size
        self.keys = range(first_key, first_key + unit.routing.num_experts)
        stored, self._starts = unit.experts.stored, unit.experts.starts[:-1]
        self.parts = list(itertools.chain(*stored))
        self.part_starts = list(itertools.accumulate((part.room_nbytes for part in self.parts), initial=0))
        # In RAM a tensor lies within whole blocks as it does in its file, unless it has been joined.
        shifts = [parts[0].offsets % IO_ALIGNMENT * (len(parts) == 1) for parts in stored]
        self._in_ram: list[list[int]] = np.add(np.transpose(shifts), self._starts).tolist()

    def offsets(self, cache: SlotCache, key: int) -> list[int]:
        """Of the expert's matrices in the cache's arena."""
        start = cache.offsets[cache.slot_of[key]]
        return [start + each for each in self.within(cache.tier, key)]

    def within(self, tier: Tier, key: int) -> Sequence[int]:
        return self._in_ram[key - self.keys.start] if tier is Tier.CPU else self._starts


class ExpertLoader:
    def __init__(self, ram: SlotCache, tiers: Tiers, reader: Reader, drive: Drive, kernels: Kernels) -> None:
        self.arriving: dict[int, Layer] = {}  # by key: they have a slot in RAM, but cannot be used yet
        self._ram, self._tiers, self._reader, self._drive, self._kernels = ram, tiers, reader, drive, kernels

    def read(self, layer: Layer, key: int, slot: int) -> None:
        self.arriving.pop(self._ram.vacate(slot), None)
        buffer, expert = self._ram.buffers[slot], key - layer.keys.start
        with Turn(self._drive, buffer):
            for part, start in zip(layer.parts, layer.part_starts, strict=False):
                first, shift = divmod(int(part.offsets[expert]), IO_ALIGNMENT)
                file, nbytes = self._reader.file(part.paths[expert]), shift + part.nbytes
                target = buffer.data[start : start + round_up(nbytes, IO_ALIGNMENT)]
                self._drive.copy(target, FileSpan(file, first * IO_ALIGNMENT, nbytes, part.name))
        self.arriving[key] = layer
        self._ram.assign(key, slot)

    def withdraw(self, key: int) -> None:
        """Give up a read that followed no other work, unless all of it has begun."""
        if key in self.arriving and self._drive.withdraw(*self._ram.buffers[self._ram.slot_of[key]].pending):
            self._ram.forget([key])
            del self.arriving[key]

    def is_usable(self, key: int) -> bool:
        """In RAM, with no wait."""
        if key in self.arriving and self._ram.buffers[self._ram.slot_of[key]].idle:
            self.await_read(key)
        return key in self._ram.slot_of and key not in self.arriving

    def await_read(self, key: int) -> None:
        layer, buffer = self.arriving[key], self._ram.buffers[self._ram.slot_of[key]]
        self._tiers.finish(buffer)
        buffer.pending = ()
        experts, expert = layer.unit.experts, key - layer.keys.start

        def bytes_of(part: Stored, start: int) -> np.ndarray:
            data: np.ndarray = buffer.data[start + int(part.offsets[expert]) % IO_ALIGNMENT :][: part.nbytes]
            return data

        for linear, (first, *others), start in zip(
            experts.linears, experts.stored, experts.starts, strict=False
        ):
            for quants in others:
                halves = bytes_of(first, start), bytes_of(quants, start + first.room_nbytes)
                self._kernels.join(*halves, buffer.data[start : start + linear.weight.nbytes])
        del self.arriving[key]

    def upload(self, layer: Layer, key: int, gpu: SlotCache, slot: int) -> None:
        gpu.vacate(slot)
        source, target = self._ram.buffers[self._ram.slot_of[key]], gpu.buffers[slot]
        queue, starts = (
            self._tiers.links[Tier.CPU, Tier.GPU],
            (layer.within(t, key) for t in (Tier.CPU, Tier.GPU)),
        )
        with Turn(queue, source, target), queue.traced("copy", f"{layer.unit.name} experts"):
            for linear, here, there in zip(layer.unit.experts.linears, *starts, strict=True):
                nbytes = linear.weight.nbytes
                queue.copy(target.data[there : there + nbytes], source.data[here : here + nbytes])
        gpu.assign(key, slot)

    def stop(self) -> None:
        """On return no slot is being read or written, and each holds a whole expert or none."""
        self._drive.drain()
        self._tiers.drain()
        self._ram.forget(self.arriving)
        self.arriving.clear()
