"""The slots that cache experts in RAM and on the GPU, and the transfers that fill them.

An expert's key is its index among the experts of all layers.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from offload.checkpoint.reader import Reader
from offload.layers.model import SlotOrder
from offload.layers.moe import MoE
from offload.memory.arena import Buffer, Tiers, ordered_on
from offload.memory.disk import Drive
from offload.memory.placement import ExpertSlots, Location
from offload.ops.device import FileSpan, Tier
from offload.ops.kernels import Kernels
from offload.ops.moe import ExpertTensor
from offload.sizes import round_up
from offload.system import IO_ALIGNMENT

Keys = NDArray[np.int64]
Worth = Callable[[Keys], NDArray[np.float64]]  # how much it is worth to keep each of those experts

_EMPTY = -1


class SlotCache:
    """Records which expert is in which of one tier's slots."""

    def __init__(self, tier: Tier, tiers: Tiers, order: SlotOrder) -> None:
        self.tier = tier
        self.slots = ExpertSlots(0, 0)
        self.slot_of: dict[int, int] = {}  # by key
        self.holds = np.zeros(len(order), bool)  # by key: `slot_of` for many keys at once
        self.in_use: set[int] = set()  # the keys that must not be evicted
        self.buffers: list[Buffer] = []
        self.offsets: list[int] = []
        self._tiers = tiers
        self._order = order
        self._keys: Keys = np.full(len(order), _EMPTY)  # by slot
        self._slots_by_size: dict[int, Keys] = {}

    def arrange(self, slots: ExpertSlots) -> None:
        """Grow or shrink to those slots. No transfer may be under way."""
        assert slots.stop == self.slots.stop or not self.slots.count
        order = self._order
        kept = min(slots.count, self.slots.count)
        self.forget([key for key in self._keys[kept:].tolist() if key != _EMPTY])
        self.slots = ExpertSlots(slots.stop, kept)  # This stays true even if the rest is interrupted.
        del self.buffers[kept:], self.offsets[kept:]
        for slot in range(kept, slots.count):
            self.offsets.append(slots.stop - order.nbytes(slot + 1))
            self.buffers.append(self._tiers.buffer(Location(self.tier, self.offsets[-1]), order.sizes[slot]))
        for buffer in self.buffers:
            buffer.pending = ()
        sizes = np.array(order.sizes[: slots.count])
        self._slots_by_size = {size: np.flatnonzero(sizes == size) for size in set(order.size_of.values())}
        self.slots = slots
        self.in_use.clear()

    def keys(self, size: int) -> Keys:
        """Return the key in each slot of that size, or a negative one where it is empty."""
        return self._keys[self._slots_by_size[size]]

    def cheapest(self, size: int, count: int, worth: Worth, below: float = np.inf) -> list[int]:
        """Return up to `count` slots that are not in use and are worth less than `below`, the empty first."""
        slots = self._slots_by_size[size]
        keys = self.keys(size)
        is_in_use = np.zeros_like(self.holds)
        is_in_use[list(self.in_use)] = True
        values = np.where(keys == _EMPTY, -np.inf, np.where(is_in_use[keys], np.inf, worth(keys)))
        best = values.argpartition(count)[:count] if count < len(values) else np.arange(len(values))
        best = best[values[best].argsort()]
        return list(slots[best[values[best] < below]].tolist())

    def vacate(self, slot: int) -> int:
        """Empty a slot, and return the key that was there, or a negative one."""
        key = int(self._keys[slot])
        self.forget([key])
        return key

    def assign(self, key: int, slot: int) -> None:
        self._keys[slot] = key
        self.holds[key] = True
        self.slot_of[key] = slot

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            if key in self.slot_of:
                self._keys[self.slot_of.pop(key)] = _EMPTY
                self.holds[key] = False

    def lacking(self, keys: Collection[int]) -> list[int]:
        return [key for key in keys if key not in self.slot_of]

    def buffer_of(self, key: int) -> Buffer:
        return self.buffers[self.slot_of[key]]


class LayerExperts:
    """The keys of an MoE layer's experts, and how each one lies in a slot of `size` bytes."""

    def __init__(self, unit: MoE, first_key: int, size: int) -> None:
        self.unit = unit
        self.size = size
        self.keys = range(first_key, first_key + unit.routing.num_experts)
        stored = unit.experts.stored
        self.tensors = list(itertools.chain(*stored))
        self.tensor_starts = list(itertools.accumulate((t.room_nbytes for t in self.tensors), initial=0))
        self._on_gpu = unit.experts.starts[:-1]
        # In RAM a tensor lies within whole blocks as it does in its file, unless it has been joined.
        shifts = [
            first.offsets % IO_ALIGNMENT if not others else np.zeros_like(first.offsets)
            for first, *others in stored
        ]
        self._in_ram: list[list[int]] = np.add(np.transpose(shifts), self._on_gpu).tolist()

    def offsets(self, cache: SlotCache, key: int) -> list[int]:
        """Return where the expert's matrices lie in the cache's arena."""
        start = cache.offsets[cache.slot_of[key]]
        return [start + offset for offset in self.within_slot(cache.tier, key)]

    def within_slot(self, tier: Tier, key: int) -> Sequence[int]:
        return self._in_ram[key - self.keys.start] if tier is Tier.CPU else self._on_gpu


class ExpertLoader:
    """Reads experts from their files into slots in RAM, and uploads them from there."""

    def __init__(self, ram: SlotCache, tiers: Tiers, reader: Reader, drive: Drive, kernels: Kernels) -> None:
        self.arriving: dict[int, LayerExperts] = {}  # These keys have a slot in RAM, but cannot be used yet.
        self._ram = ram
        self._tiers = tiers
        self._reader = reader
        self._drive = drive
        self._kernels = kernels

    def read(self, layer: LayerExperts, key: int, slot: int) -> None:
        self.arriving.pop(self._ram.vacate(slot), None)
        buffer = self._ram.buffers[slot]
        expert = key - layer.keys.start
        with ordered_on(self._drive, buffer):
            for tensor, start in zip(layer.tensors, layer.tensor_starts, strict=False):
                block, shift = divmod(int(tensor.offsets[expert]), IO_ALIGNMENT)
                nbytes = shift + tensor.nbytes
                source = FileSpan(
                    self._reader.file(tensor.paths[expert]), block * IO_ALIGNMENT, nbytes, tensor.name
                )
                self._drive.copy(buffer.data[start : start + round_up(nbytes, IO_ALIGNMENT)], source)
        self.arriving[key] = layer
        self._ram.assign(key, slot)

    def withdraw(self, key: int) -> None:
        """Cancel a read that followed no other work, unless all of it has begun."""
        if key in self.arriving and self._drive.withdraw(*self._ram.buffer_of(key).pending):
            self._ram.forget([key])
            del self.arriving[key]

    def is_usable(self, key: int) -> bool:
        """Return whether the expert can be used in RAM without a wait."""
        if key in self.arriving and self._ram.buffer_of(key).idle:
            self.await_read(key)
        return key in self._ram.slot_of and key not in self.arriving

    def await_read(self, key: int) -> None:
        """Wait for a read, and then join any matrices whose scales and quants are stored apart."""
        layer = self.arriving[key]
        buffer = self._ram.buffer_of(key)
        self._tiers.finish(buffer)
        buffer.pending = ()

        def bytes_of(tensor: ExpertTensor, start: int) -> np.ndarray:
            start += int(tensor.offsets[key - layer.keys.start]) % IO_ALIGNMENT
            data: np.ndarray = buffer.data[start : start + tensor.nbytes]
            return data

        experts = layer.unit.experts
        for linear, tensors, start in zip(experts.linears, experts.stored, experts.starts, strict=False):
            if len(tensors) > 1:
                scales, quants = tensors
                halves = bytes_of(scales, start), bytes_of(quants, start + scales.room_nbytes)
                self._kernels.join_mxfp4(*halves, buffer.data[start : start + linear.weight.nbytes])
        del self.arriving[key]

    def upload(self, layer: LayerExperts, key: int, gpu: SlotCache, slot: int) -> None:
        gpu.vacate(slot)
        source = self._ram.buffer_of(key)
        target = gpu.buffers[slot]
        queue = self._tiers.links[Tier.CPU, Tier.GPU]
        starts = layer.within_slot(Tier.CPU, key), layer.within_slot(Tier.GPU, key)
        with ordered_on(queue, source, target), queue.traced("copy", f"{layer.unit.name} experts"):
            for linear, in_ram, on_gpu in zip(layer.unit.experts.linears, *starts, strict=True):
                nbytes = linear.weight.nbytes
                queue.copy(target.data[on_gpu : on_gpu + nbytes], source.data[in_ram : in_ram + nbytes])
        gpu.assign(key, slot)

    def stop(self) -> None:
        """Stop all transfers, so that each slot holds a whole expert or none."""
        self._drive.drain()
        self._tiers.drain()
        self._ram.forget(self.arriving)
        self.arriving.clear()
