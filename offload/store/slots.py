"""One tier's cache of experts. An expert's key is its index among those of all layers."""

from collections.abc import Callable, Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from offload.spec.placement import Home, Tier
from offload.spec.slots import SlotOrder, Slots
from offload.store.buffers import Buffer
from offload.store.tiers import Tiers

Keys = NDArray[np.int64]
Worth = Callable[[Keys], NDArray[np.float64]]  # of keeping each

_EMPTY = -1


class SlotCache:
    def __init__(self, tier: Tier, tiers: Tiers, order: SlotOrder) -> None:
        self.tier, self.slots = tier, Slots(0, 0)
        self.slot_of: dict[int, int] = {}  # by key
        self.pinned: set[int] = set()  # keys that must stay
        self.buffers: list[Buffer] = []
        self.offsets: list[int] = []
        self.holds = np.zeros(len(order), bool)  # `slot_of`, for many keys at once
        self._tiers, self._order = tiers, order
        self._keys: Keys = np.full(len(order), _EMPTY)  # by slot
        self._by_size: dict[int, Keys] = {}

    def arrange(self, slots: Slots) -> None:
        """Nothing may be under way."""
        assert slots.stop == self.slots.stop or not self.slots.count
        order, kept = self._order, min(slots.count, self.slots.count)
        self.forget([key for key in self._keys[kept:].tolist() if key != _EMPTY])
        self.slots = Slots(slots.stop, kept)  # true even if the rest is interrupted
        del self.buffers[kept:], self.offsets[kept:]
        for slot in range(kept, slots.count):
            self.offsets.append(slots.stop - order.nbytes(slot + 1))
            self.buffers.append(self._tiers.buffer(Home(self.tier, self.offsets[-1]), order.sizes[slot]))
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
