"""One tier's cache of experts. An expert's key is its index among those of all layers."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from offload.checkpoint.reader import Reader
from offload.layers.experts import ExpertSlots, SlotOrder
from offload.layers.moe import MoE
from offload.memory.arena import Buffer, Tiers, ordered_on
from offload.memory.disk import Drive
from offload.memory.placement import Location
from offload.ops.device import FileSpan, Tier
from offload.ops.kernels import Kernels
from offload.ops.moe import ExpertTensor
from offload.sizes import round_up
from offload.system import IO_ALIGNMENT

Keys = NDArray[np.int64]
Worth = Callable[[Keys], NDArray[np.float64]]  # of keeping each

_EMPTY = -1


class SlotCache:
    def __init__(self, tier: Tier, tiers: Tiers, order: SlotOrder) -> None:
        self.tier, self.slots = tier, ExpertSlots(0, 0)
        self.slot_of: dict[int, int] = {}  # by key
        self.pinned: set[int] = set()  # keys that must stay
        self.buffers: list[Buffer] = []
        self.offsets: list[int] = []
        self.holds = np.zeros(len(order), bool)  # `slot_of`, for many keys at once
        self._tiers, self._order = tiers, order
        self._keys: Keys = np.full(len(order), _EMPTY)  # by slot
        self._by_size: dict[int, Keys] = {}

    def arrange(self, slots: ExpertSlots) -> None:
        """Nothing may be under way."""
        assert slots.stop == self.slots.stop or not self.slots.count
        order, kept = self._order, min(slots.count, self.slots.count)
        self.forget([key for key in self._keys[kept:].tolist() if key != _EMPTY])
        self.slots = ExpertSlots(slots.stop, kept)  # true even if the rest is interrupted
        del self.buffers[kept:], self.offsets[kept:]
        for slot in range(kept, slots.count):
            self.offsets.append(slots.stop - order.nbytes(slot + 1))
            self.buffers.append(self._tiers.buffer(Location(self.tier, self.offsets[-1]), order.sizes[slot]))
        for buffer in self.buffers:
            buffer.pending = ()
        sizes = np.array(order.sizes[: slots.count])
        self._by_size = {size: np.flatnonzero(sizes == size) for size in set(order.size_of.values())}
        self.slots = slots
        self.pinned.clear()

    def keys(self, size: int) -> Keys:
        """In each slot of that size: negative where there is none."""
        return self._keys[self._by_size[size]]

    def cheapest(self, size: int, count: int, worth: Worth, below: float = np.inf) -> list[int]:
        """Up to that many slots that are not pinned and are worth less than `below`, the empty first."""
        slots, keys = self._by_size[size], self.keys(size)
        is_pinned = np.zeros_like(self.holds)
        is_pinned[list(self.pinned)] = True
        values = np.where(keys == _EMPTY, -np.inf, np.where(is_pinned[keys], np.inf, worth(keys)))
        best = values.argpartition(count)[:count] if count < len(values) else np.arange(len(values))
        best = best[values[best].argsort()]
        return list(slots[best[values[best] < below]].tolist())

    def vacate(self, slot: int) -> int:
        """Returns the key that was there, or a negative one."""
        if (key := int(self._keys[slot])) != _EMPTY:
            self.forget([key])
        return key

    def assign(self, key: int, slot: int) -> None:
        self._keys[slot], self.holds[key], self.slot_of[key] = key, True, slot

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            if (slot := self.slot_of.pop(key, None)) is not None:
                self._keys[slot], self.holds[key] = _EMPTY, False

    def lacking(self, keys: Collection[int]) -> list[int]:
        return [key for key in keys if key not in self.slot_of]


# Moving experts from their files into slots in RAM, and from there into slots on the GPU.


class LayerExperts:
    """A mixture's experts: their keys, and how each lies in a slot."""

    def __init__(self, unit: MoE, first_key: int, size: int) -> None:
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
        self.arriving: dict[int, LayerExperts] = {}  # by key: they have a slot in RAM, but cannot be used yet
        self._ram, self._tiers, self._reader, self._drive, self._kernels = ram, tiers, reader, drive, kernels

    def read(self, layer: LayerExperts, key: int, slot: int) -> None:
        self.arriving.pop(self._ram.vacate(slot), None)
        buffer, expert = self._ram.buffers[slot], key - layer.keys.start
        with ordered_on(self._drive, buffer):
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

        def bytes_of(part: ExpertTensor, start: int) -> np.ndarray:
            data: np.ndarray = buffer.data[start + int(part.offsets[expert]) % IO_ALIGNMENT :][: part.nbytes]
            return data

        for linear, (first, *others), start in zip(
            experts.linears, experts.stored, experts.starts, strict=False
        ):
            for quants in others:
                halves = bytes_of(first, start), bytes_of(quants, start + first.room_nbytes)
                self._kernels.join_mxfp4(*halves, buffer.data[start : start + linear.weight.nbytes])
        del self.arriving[key]

    def upload(self, layer: LayerExperts, key: int, gpu: SlotCache, slot: int) -> None:
        gpu.vacate(slot)
        source, target = self._ram.buffers[self._ram.slot_of[key]], gpu.buffers[slot]
        queue, starts = (
            self._tiers.links[Tier.CPU, Tier.GPU],
            (layer.within(t, key) for t in (Tier.CPU, Tier.GPU)),
        )
        with ordered_on(queue, source, target), queue.traced("copy", f"{layer.unit.name} experts"):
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
