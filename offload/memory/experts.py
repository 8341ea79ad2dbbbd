"""Decides which experts are cached in RAM and on the GPU, and the order in which the others are fetched."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from offload.checkpoint.reader import Reader
from offload.layers.model import ModelSpec
from offload.layers.moe import MoE
from offload.memory.arena import Tiers, ordered_on
from offload.memory.disk import Drive
from offload.memory.expert_slots import ExpertLoader, Keys, LayerExperts, SlotCache
from offload.memory.placement import ExpertSlots
from offload.ops.device import Tier
from offload.ops.kernels import Kernels
from offload.ops.moe import ResidentExperts
from offload.trace import Trace

GPU, CPU, _ = Tier

_DECAY = 0.5 ** (1 / 64)  # Each token multiplies every expert's count of uses by this.
_PROMOTION_SHARE = 0.5  # An upload pays if it displaces an expert with under this share of the uses.
_SOON = 1e9  # more than any count of uses


class ExpertCache:
    """Each tier evicts the expert with the lowest decayed count of uses. No chosen expert is ever skipped.

    If a sweep fails, `arrange` recovers.
    """

    def __init__(
        self, spec: ModelSpec, tiers: Tiers, reader: Reader, drive: Drive, kernels: Kernels, trace: Trace
    ) -> None:
        self._order = spec.slots
        self._tiers = tiers
        self._trace = trace
        first_keys = itertools.accumulate((moe.routing.num_experts for moe in spec.moe_layers), initial=0)
        self._layers = {
            moe: LayerExperts(moe, first_key, spec.slots.size_of[moe])
            for moe, first_key in zip(spec.moe_layers, first_keys, strict=False)
        }
        self._gpu = SlotCache(GPU, tiers, spec.slots)
        self._ram = SlotCache(CPU, tiers, spec.slots)
        self._loader = ExpertLoader(self._ram, tiers, reader, drive, kernels)
        self._uses = np.zeros(len(spec.slots))
        self._counters = np.zeros(2, np.int64)  # Compiled programs add to these too.
        self._offset_tables: dict[MoE, NDArray[np.int64]] = {}
        self._to_load: deque[tuple[Tier, LayerExperts, list[int]]] = deque()
        self._is_loaded = False
        self._is_consistent = False
        # These describe the running sweep.
        self._offload_device = CPU
        self._num_tokens = 1
        self._use_weight = 1.0
        # These describe its current MoE layer.
        self._layer: LayerExperts
        self._wanted: dict[int, Tier] = {}  # the device for each key that has not been handed out
        self._prefetched: set[int] = set()  # keys of the next layer
        self._needs_most_experts = False

    @property
    def num_needed(self) -> int:
        return int(self._counters[0])

    @property
    def num_held(self) -> int:
        """How many of the needed experts were cached. One that was prefetched does not count."""
        return int(self._counters[1])

    @property
    def progress(self) -> tuple[int, int]:
        """The bytes of slots that are loaded, and their total."""
        total = sum(self._order.nbytes(cache.slots.count) for cache in (self._gpu, self._ram))
        return total - sum(layer.size * len(keys) for _, layer, keys in self._to_load), total

    def arrange(self, placement: Mapping[Tier, ExpertSlots]) -> None:
        """Adopt a placement. On return, the memory outside it is free."""
        if not self._layers:
            return
        caches = [cache for cache in (self._gpu, self._ram) if cache.tier in placement]
        if self._is_consistent and all(cache.slots == placement[cache.tier] for cache in caches):
            return
        self._is_consistent = False
        self._offset_tables.clear()
        self._loader.stop()
        for cache in caches:
            cache.arrange(placement[cache.tier])
        # Slots that are gained later fill on demand, so that no running request has to wait for them.
        self._to_load = deque(() if self._is_loaded else self._initial_contents())
        self._wanted = {}
        self._prefetched = set()
        self._is_consistent = True

    def load(self, deadline: float) -> bool:
        """Fill the slots for the first time, and return whether that was done before the deadline."""
        while self._to_load:
            self._is_consistent = False
            self._needs_most_experts = False
            tier, layer, keys = self._to_load.popleft()
            self._want(layer, dict.fromkeys(keys, tier))
            for _ in self.arrivals():
                pass
            self._is_consistent = True
            if time.monotonic() > deadline:
                break
        self._is_loaded = not self._to_load
        return self._is_loaded

    def begin_sweep(self, num_tokens: int, offload_device: Tier) -> None:
        """`offload_device` runs the experts that are not cached on the GPU."""
        self._is_consistent = False
        self._offload_device = offload_device
        self._num_tokens = num_tokens
        decay = _DECAY**num_tokens
        self._uses *= decay
        self._use_weight = (1 - decay) / (1 - _DECAY) / num_tokens  # the mean over the sweep's tokens

    def end_sweep(self) -> None:
        self._is_consistent = True

    def await_if_all_cached(self) -> bool:
        """Return whether every expert has a slot where this sweep runs it. If so, wait for their reads."""
        held = self._gpu.holds | self._ram.holds if self._offload_device is CPU else self._gpu.holds
        if not held.all():
            return False
        for key in list(self._loader.arriving):
            self._loader.await_read(key)
        return True

    def resident(self, unit: MoE) -> ResidentExperts:
        """Describe a layer to a compiled program. Every expert must be in RAM, so none will move."""
        layer = self._layers[unit]
        if unit not in self._offset_tables:
            self._offset_tables[unit] = np.array(
                [layer.offsets(self._ram, key) for key in layer.keys], np.int64
            )
        uses = self._uses[layer.keys.start : layer.keys.stop]
        return ResidentExperts(self._offset_tables[unit], uses, self._use_weight, self._counters)

    def request(self, unit: MoE, num_tokens: Mapping[int, int]) -> Mapping[int, Tier]:
        """Start fetching the experts that so many tokens chose, and return the device that will run each."""
        layer = self._layers[unit]
        on_gpu = self._gpu.slot_of
        wanted = {}
        for expert, count in num_tokens.items():
            key = layer.keys.start + expert
            wanted[key] = GPU if key in on_gpu else self._offload_device
            self._uses[key] += count * self._use_weight
        num_prefetched = len(self._prefetched.intersection(wanted))
        num_held = len(wanted) - len(self._ram.lacking(self._gpu.lacking(wanted))) - num_prefetched
        self._counters += len(wanted), num_held
        details = {"held": num_held, "requested": num_prefetched, "slots": self._ram.slots.count}
        with self._trace.span("experts", unit.name, needed=list(num_tokens), **details):
            for key in self._prefetched.difference(wanted):  # What is needed should not queue behind them.
                self._loader.withdraw(key)
            self._prefetched = set()
            self._needs_most_experts = self._num_tokens > 1 and 2 * len(wanted) > len(layer.keys)
            self._want(layer, wanted)
        return dict(zip(num_tokens, wanted.values(), strict=True))

    def prefetch(self, unit: MoE, experts: Sequence[int]) -> None:
        """Queue as many of a later layer's experts as there is room for, behind those already requested."""
        layer = self._layers[unit]
        ram = self._ram
        gpu = self._gpu
        if ram.lacking(gpu.lacking(self._wanted)):  # Slots are short even for what is needed.
            return
        keys = [layer.keys.start + expert for expert in experts]
        not_on_gpu = gpu.lacking(keys)
        ram.in_use.update(not_on_gpu)
        if absent := ram.lacking(not_on_gpu):
            # Ask for spare slots, since the cheapest hold wrong prefetches that may still be arriving.
            slots = ram.cheapest(layer.size, 2 * len(absent) + 2, self._worth_in_ram)
            for key, slot in zip(absent, (slot for slot in slots if ram.buffers[slot].idle), strict=False):
                self._loader.read(layer, key, slot)
                self._prefetched.add(key)
        if self._offload_device is GPU and not gpu.lacking(self._wanted):
            gpu.in_use.update(keys)
            self._upload(layer, [key for key in not_on_gpu if key not in self._prefetched])

    def arrivals(self) -> Iterator[tuple[Tier, Mapping[int, Sequence[int]]]]:
        """Yield the requested experts as they become ready, with where their matrices lie on their device.

        The work on them must be queued before the next are asked for. The GPU's come first, so that it works
        while the CPU does.
        """
        layer = self._layer
        wanted = self._wanted
        gpu = self._gpu
        ram = self._ram
        while wanted:
            if ready := [key for key in wanted if wanted[key] is GPU and key in gpu.slot_of]:
                with ordered_on(self._tiers.queue(GPU), *map(gpu.buffer_of, ready)):
                    yield GPU, {key - layer.keys.start: layer.offsets(gpu, key) for key in ready}
            elif ready := [key for key in wanted if wanted[key] is CPU and self._loader.is_usable(key)]:
                yield CPU, {key - layer.keys.start: layer.offsets(ram, key) for key in ready}
                self._promote(layer, ready)
            elif reading := [key for key in self._loader.arriving if key in wanted]:
                self._loader.await_read(reading[0])
            for key in ready:
                del wanted[key]
            gpu.in_use.difference_update(ready)
            ram.in_use.difference_update(ready)
            if wanted:
                self._fetch()
                assert any(
                    key in self._loader.arriving or key in (gpu if device is GPU else ram).slot_of
                    for key, device in wanted.items()
                ), "the plan leaves a slot on each device"

    def _want(self, layer: LayerExperts, wanted: dict[int, Tier]) -> None:
        self._layer = layer
        self._wanted = wanted
        self._gpu.in_use = set(wanted)
        self._ram.in_use = set(self._gpu.lacking(wanted))
        self._fetch()

    def _fetch(self) -> None:
        """Take each wanted expert as far toward its device as there are slots."""
        layer = self._layer
        not_on_gpu = self._gpu.lacking(self._wanted)
        self._upload(layer, [key for key in not_on_gpu if self._wanted[key] is GPU])
        if absent := self._ram.lacking(not_on_gpu):
            slots = self._ram.cheapest(layer.size, len(absent), self._worth_in_ram)
            for key, slot in zip(absent, slots, strict=False):
                self._loader.read(layer, key, slot)

    def _upload(self, layer: LayerExperts, keys: Sequence[int], below: float = np.inf) -> None:
        """Upload those that have arrived in RAM, into slots that are worth less than `below`."""
        if keys := list(filter(self._loader.is_usable, keys)):
            slots = self._gpu.cheapest(layer.size, len(keys), self._worth, below)
            for key, slot in zip(keys, slots, strict=False):
                self._loader.upload(layer, key, self._gpu, slot)
                self._ram.in_use.discard(key)

    def _promote(self, layer: LayerExperts, keys: Sequence[int]) -> None:
        """Upload the most used expert that the CPU has just run, if the GPU holds a far less used one."""
        if self._gpu.slots.count:
            best = max(keys, key=self._uses.__getitem__)
            self._upload(layer, [best], (self._uses[best] - 1) * _PROMOTION_SHARE)

    def _worth(self, keys: Keys) -> NDArray[np.float64]:
        """A sweep that needs most experts spares those that it has yet to reach, above all the nearest."""
        uses = self._uses[keys]
        return (
            np.where(keys >= self._layer.keys.stop, _SOON - keys, uses) if self._needs_most_experts else uses
        )

    def _worth_in_ram(self, keys: Keys) -> NDArray[np.float64]:
        worth = self._worth(keys)
        return np.where(self._gpu.holds[keys], -1.0, worth) if self._gpu.slot_of else worth

    def _initial_contents(self) -> Iterator[tuple[Tier, LayerExperts, list[int]]]:
        """Take equally many from each layer. RAM gets those that the GPU lacks, in place of any others."""
        taken = self._gpu.holds.copy()
        sizes = sorted(set(self._order.size_of.values()))
        for cache, size in itertools.product((self._gpu, self._ram), sizes):
            if not cache.slots.count:
                continue
            layers = [layer for layer in self._layers.values() if layer.size == size]
            present = cache.keys(size)
            is_free = (present < 0) | taken[present] if cache is self._ram else present < 0
            in_turn = np.transpose([layer.keys for layer in layers]).ravel()
            chosen = in_turn[~(taken | cache.holds)[in_turn]][: is_free.sum()]
            taken[chosen] = True
            for layer in layers:
                if keys := chosen[(chosen >= layer.keys.start) & (chosen < layer.keys.stop)].tolist():
                    yield cache.tier, layer, keys
