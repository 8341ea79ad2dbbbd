"""Decides which experts are cached in RAM and on the GPU, and the order in which the others are fetched.

In each layer, wrong prefetches that have not begun are dropped, the missing experts are requested, and the
next layer's likely experts are queued behind them. The experts that are in memory run first, and the others
follow as they arrive. Counts of uses are kept by expert and not by slot, so they outlast an eviction.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from offload.layers.model import ModelSpec
from offload.layers.moe import MoE
from offload.memory.arena import Tiers, ordered_on
from offload.memory.expert_fetcher import NativeFetcher
from offload.memory.expert_slots import ExpertLoader, Keys, LayerExperts, SlotCache
from offload.memory.placement import ExpertSlots
from offload.memory.promotion import Promoter
from offload.memory.tensor_reader import TensorReader
from offload.ops.device import Drive, Tier
from offload.ops.moe import HELD, NEEDED, SPARED_WORTH, FetchedLayer, ResidentExperts
from offload.sizes import MIB
from offload.trace import Trace

GPU, CPU, _ = Tier

# The tokens in which a count of uses halves. Promotion needs a longer memory, or it would chase chance.
_HALF_LIFE = 64
_HALF_LIFE_WITH_GPU = 256
_FILL_NBYTES = 64 * MIB  # A request that comes in idle time waits for this much to be read.


class ExpertCache:
    """Each tier evicts the expert with the lowest decayed count of uses. No chosen expert is ever skipped.

    The two devices round differently, so the speed of the drive must not decide what the GPU holds. While the
    CPU runs the misses, that changes only between sweeps, in `rebalance`. Otherwise the experts to evict are
    chosen before any read has ended. If a sweep fails, `arrange` recovers.
    """

    def __init__(
        self, spec: ModelSpec, tiers: Tiers, reader: TensorReader, drive: Drive, trace: Trace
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
        self._loader = ExpertLoader(self._layers.values(), (self._gpu, self._ram), tiers, reader, drive)
        self._layer_of = [layer for layer in self._layers.values() for _ in layer.keys]  # by key
        self._uses = np.zeros(len(spec.slots))
        self._decay = 0.5 ** (1 / (_HALF_LIFE_WITH_GPU if GPU in tiers.arenas else _HALF_LIFE))
        self._promoter = Promoter(self._gpu, self._ram, self._loader, self._layer_of, self._uses)
        self._counters = np.zeros(2, np.int64)  # Compiled programs add to these too.
        self.fetcher = NativeFetcher(
            self._layer_of, (self._gpu, self._ram), tiers, reader, drive, self._uses, self._counters
        )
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
        self._to_prefetch_on_gpu: list[int] = []  # the same
        self._prefetched_on_gpu: set[int] = set()  # those of them for which a slot was emptied
        self._upload_slots: dict[int, int] = {}  # by key, for the wanted that are on their way to the GPU
        self._needs_most_experts = False

    @property
    def num_needed(self) -> int:
        return int(self._counters[NEEDED])

    @property
    def num_held(self) -> int:
        """How many of the needed experts were cached. One that was prefetched does not count."""
        return int(self._counters[HELD])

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
        self._loader.stop()
        self.fetcher.stop()
        for cache in caches:
            cache.arrange(placement[cache.tier])
        # Slots fill on demand, so that no request waits for experts that it does not need. A GPU's start
        # full, because what they hold decides which device runs an expert.
        self._to_load = deque(
            () if self._is_loaded or not self._gpu.slots.count else self._initial_contents()
        )
        self._wanted = {}
        self._prefetched = set()
        self._to_prefetch_on_gpu = []
        self._prefetched_on_gpu = set()
        self._promoter.arrange()
        self._is_consistent = True

    def load(self, deadline: float) -> bool:
        """Fill the slots for the first time if a GPU has any. Return whether the deadline was enough."""
        while self._to_load:
            self._preload(*self._to_load.popleft())
            if time.monotonic() > deadline:
                break
        self._is_loaded = not self._to_load
        return self._is_loaded

    def fill(self) -> bool:
        """Read a few experts into RAM's empty slots, in idle time. Return whether there were any."""
        contents = None if self._gpu.slots.count else next(self._initial_contents(), None)
        if contents:
            tier, layer, keys = contents
            self._preload(tier, layer, keys[: max(_FILL_NBYTES // layer.size, 1)])
        return contents is not None

    def begin_sweep(self, num_tokens: int, offload_device: Tier, *, is_draft: bool = False) -> None:
        """`offload_device` runs the experts that are not on the GPU. A draft's tokens age no counts."""
        self._is_consistent = False
        self._offload_device = offload_device
        self._num_tokens = num_tokens
        if offload_device is GPU:  # The sweep may take any slot.
            self._promoter.admit()
        decay = self._decay**num_tokens
        if not is_draft:
            self._uses *= decay
        self._use_weight = (1 - decay) / (1 - self._decay) / num_tokens  # the mean over the sweep's tokens

    def end_sweep(self) -> None:
        self.fetcher.finish()
        self._is_consistent = True

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Forget the uses that are counted meanwhile, by a sweep that repeats the last one."""
        uses = self._uses.copy()
        counters = self._counters.copy()
        try:
            yield
        finally:
            self._uses[:] = uses
            self._counters[:] = counters

    @property
    def devices(self) -> tuple[Tier, ...]:
        """The devices that may run experts in this sweep, in the order in which they should start."""
        if not self._gpu.slots.count:
            return (CPU,)
        is_all_on_gpu = self._gpu.holds.all()
        return (GPU,) if is_all_on_gpu or self._offload_device is GPU else (GPU, CPU)

    @property
    def holds_all(self) -> bool:
        """Whether every expert has a slot on the device that would run it in this sweep."""
        held = self._gpu.holds | self._ram.holds if self._offload_device is CPU else self._gpu.holds
        return bool(held.all())

    def await_transfers(self) -> None:
        """Make every cached expert ready for a program, which looks its experts up without waiting."""
        for key in self._gpu.lacking(self._loader.arriving):
            self._loader.await_read(key)
        self._loader.await_uploads()

    @property
    def can_fetch_natively(self) -> bool:
        """Whether a program may read this sweep's missing experts itself, as it may if the CPU runs them."""
        return self._offload_device is CPU and self.fetcher.is_available

    def begin_native_fetching(self) -> None:
        """Leave the slots in RAM to the running program, until the sweep ends."""
        self._loader.finish()
        self._loader.await_uploads()
        self.fetcher.begin()

    def fetched_layer(self, unit: MoE) -> FetchedLayer:
        layer = self._layers[unit]
        matrix_starts = np.array(unit.experts.starts[:-1], np.int64)
        slots = self._ram.slots_of_size(layer.size)
        return FetchedLayer(layer.keys.start, layer.keys.stop, slots, matrix_starts)

    def resident(self, unit: MoE, device: Tier) -> ResidentExperts:
        """Describe a layer to a program that looks its experts up without Python."""
        layer = self._layers[unit]
        keys = slice(layer.keys.start, layer.keys.stop)
        return ResidentExperts(
            starts=(self._gpu if device is GPU else self._ram).starts[keys],
            within_slot=layer.within_slot[device],
            gpu_starts=self._gpu.starts[keys if device is CPU else slice(0)],
            uses=self._uses[keys],
            use_weight=self._use_weight,
            counters=self._counters,
        )

    def rebalance(self) -> None:
        """Between two sweeps, move the experts that the CPU runs most often to the GPU."""
        if self._gpu.slots.count:
            self._is_consistent = False
            self._needs_most_experts = False
            self._promoter.step(self._bring_to_ram, promotes=CPU in self.devices)
            self._is_consistent = True

    def request(self, unit: MoE, experts: Keys, num_tokens: Keys) -> NDArray[np.bool_]:
        """Start fetching the experts that so many tokens chose, and return which of them the GPU will run."""
        layer = self._layers[unit]
        keys = experts + layer.keys.start
        self._uses[keys] += num_tokens * self._use_weight
        is_on_gpu = self._gpu.starts[keys] >= 0
        is_for_gpu = is_on_gpu | (self._offload_device is GPU)
        wanted = dict.fromkeys(keys.tolist(), self._offload_device)
        wanted.update(dict.fromkeys(keys[is_on_gpu].tolist(), GPU))
        num_prefetched = len(self._prefetched.intersection(wanted))
        num_held = int(np.count_nonzero(is_on_gpu | (self._ram.starts[keys] >= 0))) - num_prefetched
        self._counters += len(wanted), num_held
        details = {"held": num_held, "requested": num_prefetched, "slots": self._ram.slots.count}
        with self._trace.span("experts", unit.name, needed=experts.tolist(), **details):
            for key in self._prefetched.difference(wanted):  # What is needed should not queue behind them.
                self._loader.withdraw(key)
            self._prefetched = set()
            self._gpu.forget(self._prefetched_on_gpu.difference(wanted))  # Timing decides which got there.
            self._needs_most_experts = self._num_tokens > 1 and 2 * len(wanted) > len(layer.keys)
            self._want(layer, wanted)
            self._prefetched_on_gpu = set()
        return is_for_gpu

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
            for key, slot in zip(absent, filter(ram.is_idle, slots), strict=False):
                self._loader.read(layer, key, slot)
                self._prefetched.add(key)
        if self._offload_device is GPU:
            self._to_prefetch_on_gpu = keys

    def arrivals(self) -> Iterator[tuple[Tier, Keys]]:
        """Yield the requested experts as they reach their devices. The GPU's may still be on the bus.

        The work on them must be queued, inside `using`, before the next are asked for. The GPU's come first,
        so that it works while the CPU does.
        """
        layer = self._layer
        wanted = self._wanted
        gpu = self._gpu
        ram = self._ram
        while wanted:
            if ready := [key for key in wanted if wanted[key] is GPU and key in gpu]:
                yield GPU, np.subtract(ready, layer.keys.start)
            elif ready := [key for key in wanted if wanted[key] is CPU and self._loader.is_usable(key)]:
                yield CPU, np.subtract(ready, layer.keys.start)
            elif reading := [key for key in self._loader.arriving if key in wanted]:
                self._loader.await_read(reading[0])
            for key in ready:
                del wanted[key]
            ram.in_use.difference_update(ready)
            if wanted:
                if not self._upload_slots and not gpu.holding(wanted):
                    self._choose_upload_slots()
                self._fetch()
                assert any(
                    key in self._loader.arriving or key in (gpu if device is GPU else ram)
                    for key, device in wanted.items()
                ), "the plan leaves a slot on each device"
        # These come last, so that this layer's small copies do not queue behind them on the bus. Its experts
        # are still marked as in use, because an upload into their slots would wait for their kernels.
        if keys := self._to_prefetch_on_gpu:
            self._to_prefetch_on_gpu = []
            self._prefetch_on_gpu(keys)

    def offsets(self, device: Tier, experts: Keys) -> Keys:
        """Return where the matrices of some of the current layer's experts lie in a device's arena."""
        layer = self._layer
        starts = (self._gpu if device is GPU else self._ram).starts[experts + layer.keys.start]
        return starts[:, None] + layer.within_slot[device][experts, : len(layer.unit.experts.linears)]

    @contextlib.contextmanager
    def using(self, device: Tier, experts: Keys) -> Iterator[None]:
        """Order the work that is queued meanwhile after these experts' uploads, and before any later ones."""
        if device is CPU:
            yield
            return
        slots = self._gpu.slot_of[experts + self._layer.keys.start]
        with ordered_on(self._tiers.queue(GPU), self._gpu.work_on(slots)):
            yield

    def _preload(self, tier: Tier, layer: LayerExperts, keys: Sequence[int]) -> None:
        self._is_consistent = False
        self._needs_most_experts = False
        self._bring(layer, keys, tier)
        if tier is CPU and self._gpu.slots.count:
            for key in self._ram.holding(keys):
                self._tiers.uploads.pin(self._ram.data(self._ram.slot_of[key]))
        self._is_consistent = True

    def _bring(self, layer: LayerExperts, keys: Sequence[int], tier: Tier) -> None:
        self._want(layer, dict.fromkeys(keys, tier))
        for _ in self.arrivals():
            pass

    def _bring_to_ram(self, key: int) -> None:
        self._bring(self._layer_of[key], [key], CPU)

    def _want(self, layer: LayerExperts, wanted: dict[int, Tier]) -> None:
        self._layer = layer
        self._wanted = wanted
        self._ram.in_use = set(self._gpu.lacking(wanted))
        self._choose_upload_slots()
        self._fetch()

    def _choose_upload_slots(self) -> None:
        """Give slots on the GPU to as many wanted experts as fit. The others wait until these have run."""
        gpu = self._gpu
        gpu.in_use = set(self._wanted)
        keys = [key for key in gpu.lacking(self._wanted) if self._wanted[key] is GPU]
        slots = gpu.cheapest(self._layer.size, len(keys), self._worth_on_gpu) if keys else []
        if len(slots) < len(keys):
            keys.sort(key=self._prefetched_on_gpu.__contains__, reverse=True)
        self._upload_slots = dict(zip(keys, slots, strict=False))

    def _fetch(self) -> None:
        """Take each wanted expert as far toward its device as there are slots."""
        ram = self._ram
        self._upload(self._layer, self._upload_slots)
        if absent := ram.lacking(self._gpu.lacking(self._wanted)):
            absent.sort(key=self._upload_slots.__contains__, reverse=True)
            slots = ram.cheapest(self._layer.size, len(absent), self._worth_in_ram)
            if not slots and self._upload_slots and not ram.holding(self._upload_slots):
                ram.in_use = set(self._upload_slots)  # RAM is full of experts whose turn comes later.
                slots = ram.cheapest(self._layer.size, len(self._upload_slots), self._worth_in_ram)
            for key, slot in zip(absent, slots, strict=False):
                self._loader.read(self._layer, key, slot)

    def _prefetch_on_gpu(self, keys: Sequence[int]) -> None:
        """Empty a slot for each of a later layer's experts, and upload those that are in RAM already."""
        gpu = self._gpu
        layer = self._layer_of[keys[0]]
        gpu.in_use.update(keys)
        if absent := gpu.lacking(keys):
            slots = gpu.cheapest(layer.size, len(absent), self._worth_on_gpu)
            gpu.vacate_all(np.array(slots, np.int64))
            self._prefetched_on_gpu = set(absent[: len(slots)])
            pairs = zip(absent, slots, strict=False)
            self._upload(layer, {key: slot for key, slot in pairs if key not in self._prefetched})

    def _upload(self, layer: LayerExperts, slots: dict[int, int]) -> None:
        """Upload the experts that have arrived in RAM to their `slots`, and take them out of that."""
        if keys := self._loader.usable(slots):
            upload = self._loader.upload(keys, list(map(slots.pop, keys)), f"{layer.unit.name} experts")
            self._loader.admit(upload)
            self._ram.in_use.difference_update(keys)

    def _worth(self, keys: Keys) -> NDArray[np.float64]:
        """A sweep that needs most experts spares those that it has yet to reach, above all the nearest."""
        uses = self._uses[keys]
        return (
            np.where(keys >= self._layer.keys.stop, SPARED_WORTH - keys, uses)
            if self._needs_most_experts
            else uses
        )

    def _worth_on_gpu(self, keys: Keys) -> NDArray[np.float64]:
        """If the disk need never be read, an expert that RAM lacks is evicted last."""
        worth = self._worth(keys)
        return (
            np.where(self._ram.starts[keys] < 0, worth + SPARED_WORTH, worth)
            if self._promoter.has_room_for_all
            else worth
        )

    def _worth_in_ram(self, keys: Keys) -> NDArray[np.float64]:
        worth = self._worth(keys)
        return self._promoter.duplicates_first(keys, worth) if self._gpu.slots.count else worth

    def _initial_contents(self) -> Iterator[tuple[Tier, LayerExperts, list[int]]]:
        """Take equally many from each layer. RAM gets those that the GPU lacks, in place of any others."""
        taken = self._gpu.holds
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
