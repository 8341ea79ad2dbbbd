"""Which experts are kept in RAM and on the GPU, and the order in which the others are fetched."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from offload.checkpoint.reader import Reader
from offload.layers.experts import ExpertSlots
from offload.layers.model import ModelSpec
from offload.layers.moe import MoE
from offload.memory.arena import Tiers, ordered_on
from offload.memory.disk import Drive
from offload.memory.expert_slots import ExpertLoader, Keys, LayerExperts, SlotCache
from offload.ops.device import Tier
from offload.ops.kernels import Kernels
from offload.trace import Trace

GPU, CPU, _ = Tier

_DECAY = 0.5 ** (1 / 64)  # of an expert's count of uses, with each token
_PROMOTION_SHARE = 0.5  # an upload is worth it if it displaces an expert with under this share of the uses
_SOON = 1e9  # more than any count


class ExpertCache:
    """Each cache evicts the expert with the lowest decayed count of uses. None is ever left out."""

    def __init__(
        self, spec: ModelSpec, tiers: Tiers, reader: Reader, drive: Drive, kernels: Kernels, trace: Trace
    ) -> None:
        self.num_needed = self.num_held = 0  # the latter by the caches alone, without a guess
        self._order, self._tiers, self._trace = spec.slots, tiers, trace
        firsts = itertools.accumulate((unit.routing.num_experts for unit in spec.moe_layers), initial=0)
        self._layers = {
            unit: LayerExperts(unit, first, spec.slots.size_of[unit])
            for unit, first in zip(spec.moe_layers, firsts, strict=False)
        }
        self._gpu, self._ram = (SlotCache(tier, tiers, spec.slots) for tier in (GPU, CPU))
        self._loader = ExpertLoader(self._ram, tiers, reader, drive, kernels)
        self._uses = np.zeros(len(spec.slots))
        self._unfilled: deque[tuple[Tier, LayerExperts, list[int]]] = deque()
        self._loaded = False
        self._sound = False  # nothing was left half done

        # Of the sweep under way, and of its present mixture.
        self._away_site, self._num_tokens, self._use_weight, self._scanning = CPU, 1, 1.0, False
        self._layer: LayerExperts
        self._wanted: dict[int, Tier] = {}  # until they are handed out
        self._guessed: set[int] = set()  # read because of a guess at the next mixture

    @property
    def progress(self) -> tuple[int, int]:
        """Of filling the slots: bytes so far, and in all."""
        total = sum(self._order.nbytes(cache.slots.count) for cache in (self._gpu, self._ram))
        return total - sum(layer.size * len(keys) for _, layer, keys in self._unfilled), total

    def arrange(self, placement: Mapping[Tier, ExpertSlots]) -> None:
        """On return, memory outside `placement` is free for other use."""
        caches = [cache for cache in (self._gpu, self._ram) if cache.tier in placement]
        if not self._layers or (self._sound and all(each.slots == placement[each.tier] for each in caches)):
            return
        self._sound = False
        self._loader.stop()
        for cache in caches:
            cache.arrange(placement[cache.tier])
        # Slots that are gained later fill on demand, so that no reply under way has to wait for them.
        self._unfilled = deque(() if self._loaded else self._fillings())
        self._wanted, self._guessed = {}, set()
        self._sound = True

    def settle(self, deadline: float) -> bool:
        """Fill the slots for the first time. Returns whether that is done before the time is up."""
        while self._unfilled:
            self._sound = self._scanning = False
            tier, layer, keys = self._unfilled.popleft()
            self._want(layer, dict.fromkeys(keys, tier))
            deque(self.arrivals(), 0)
            self._sound = True
            if time.monotonic() > deadline:
                break
        self._loaded = not self._unfilled
        return self._loaded

    @contextlib.contextmanager
    def sweep(self, num_tokens: int, away_site: Tier) -> Iterator[None]:
        """Experts that are not on the GPU are computed at `away_site`. If it fails, `arrange` recovers."""
        self._sound, self._away_site, self._num_tokens = False, away_site, num_tokens
        decay = _DECAY**num_tokens
        self._uses *= decay
        self._use_weight = (1 - decay) / (1 - _DECAY) / num_tokens  # the mean over its tokens
        yield
        self._sound = True

    def request(self, unit: MoE, num_tokens: Mapping[int, int]) -> Mapping[int, Tier]:
        layer, on_gpu, in_ram = self._layers[unit], self._gpu.slot_of, self._ram.slot_of
        wanted = {}
        for expert, count in num_tokens.items():
            key = layer.keys.start + expert
            wanted[key] = GPU if key in on_gpu else self._away_site
            self._uses[key] += count * self._use_weight
        num_requested = len(self._guessed.intersection(wanted))
        num_held = sum(key in on_gpu or key in in_ram for key in wanted) - num_requested
        self.num_needed, self.num_held = self.num_needed + len(wanted), self.num_held + num_held
        details = {"held": num_held, "requested": num_requested, "slots": self._ram.slots.count}
        with self._trace.span("experts", unit.name, needed=list(num_tokens), **details):
            for key in self._guessed.difference(wanted):  # so that what is needed goes first
                self._loader.withdraw(key)
            self._guessed, self._scanning = set(), 2 * len(wanted) > len(layer.keys) and self._num_tokens > 1
            self._want(layer, wanted)
        return dict(zip(num_tokens, wanted.values(), strict=True))

    def lacks(self, unit: MoE) -> bool:
        if len(self._ram.slot_of if self._away_site is CPU else self._gpu.slot_of) == len(self._uses):
            return False
        keys = slice(self._layers[unit].keys.start, self._layers[unit].keys.stop)
        on_gpu = self._gpu.holds[keys]
        return not (on_gpu | self._ram.holds[keys] if self._away_site is CPU else on_gpu).all()

    def guess(self, unit: MoE, experts: Sequence[int]) -> None:
        layer, ram, gpu = self._layers[unit], self._ram, self._gpu
        if ram.lacking(gpu.lacking(self._wanted)):  # slots are short even for what is needed
            return
        keys = [layer.keys.start + expert for expert in experts]
        away = gpu.lacking(keys)
        ram.pinned.update(away)
        if absent := ram.lacking(away):
            # Spare ones, since the cheapest of all are wrong guesses that may still be arriving.
            slots = ram.cheapest(layer.size, 2 * len(absent) + 2, self._worth_in_ram)
            for key, slot in zip(absent, (slot for slot in slots if ram.buffers[slot].idle), strict=False):
                self._loader.read(layer, key, slot)
                self._guessed.add(key)
        if self._away_site is GPU and not gpu.lacking(self._wanted):
            gpu.pinned.update(keys)
            self._upload(layer, [key for key in away if key not in self._guessed])

    def arrivals(self) -> Iterator[tuple[Tier, Mapping[int, Sequence[int]]]]:
        """The GPU's come first, so that it works while the CPU does."""
        layer, wanted, gpu, ram = self._layer, self._wanted, self._gpu, self._ram
        while wanted:
            if ready := [key for key in wanted if wanted[key] is GPU and key in gpu.slot_of]:
                with ordered_on(self._tiers.queue(GPU), *(gpu.buffers[gpu.slot_of[key]] for key in ready)):
                    yield GPU, {key - layer.keys.start: layer.offsets(gpu, key) for key in ready}
            elif ready := [key for key in wanted if wanted[key] is CPU and self._loader.is_usable(key)]:
                yield CPU, {key - layer.keys.start: layer.offsets(ram, key) for key in ready}
                self._promote(layer, ready)
            elif reading := [key for key in self._loader.arriving if key in wanted]:
                self._loader.await_read(reading[0])
            for key in ready:
                del wanted[key]
            gpu.pinned.difference_update(ready)
            ram.pinned.difference_update(ready)
            if wanted:
                self._fetch()
                assert any(
                    key in self._loader.arriving or key in (gpu if site is GPU else ram).slot_of
                    for key, site in wanted.items()
                ), "the plan leaves a slot at each site"

    def _want(self, layer: LayerExperts, wanted: dict[int, Tier]) -> None:
        self._layer, self._wanted = layer, wanted
        self._gpu.pinned, self._ram.pinned = set(wanted), set(self._gpu.lacking(wanted))
        self._fetch()

    def _fetch(self) -> None:
        """Take what is wanted as far toward its site as there are slots."""
        layer, wanted = self._layer, self._wanted
        away = self._gpu.lacking(wanted)
        self._upload(layer, [key for key in away if wanted[key] is GPU])
        if absent := self._ram.lacking(away):
            slots = self._ram.cheapest(layer.size, len(absent), self._worth_in_ram)
            for key, slot in zip(absent, slots, strict=False):
                self._loader.read(layer, key, slot)

    def _upload(self, layer: LayerExperts, keys: Sequence[int], below: float = np.inf) -> None:
        """Those that have arrived in RAM, as far as there are slots."""
        if keys := list(filter(self._loader.is_usable, keys)):
            for key, slot in zip(
                keys, self._gpu.cheapest(layer.size, len(keys), self._worth, below), strict=False
            ):
                self._loader.upload(layer, key, self._gpu, slot)
                self._ram.pinned.discard(key)

    def _promote(self, layer: LayerExperts, keys: Sequence[int]) -> None:
        if self._gpu.slots.count:
            best = max(keys, key=self._uses.__getitem__)
            self._upload(layer, [best], (self._uses[best] - 1) * _PROMOTION_SHARE)

    def _worth(self, keys: Keys) -> NDArray[np.float64]:
        """A sweep that needs most experts spares those that it has yet to reach, above all the next."""
        uses = self._uses[keys]
        return np.where(keys >= self._layer.keys.stop, _SOON - keys, uses) if self._scanning else uses

    def _worth_in_ram(self, keys: Keys) -> NDArray[np.float64]:
        worth = self._worth(keys)
        return np.where(self._gpu.holds[keys], -1.0, worth) if self._gpu.slot_of else worth

    def _fillings(self) -> Iterator[tuple[Tier, LayerExperts, list[int]]]:
        """As many from each layer. RAM gets those that the GPU does not, in place of any that it does."""
        taken = self._gpu.holds.copy()
        for cache, size in itertools.product(
            (self._gpu, self._ram), sorted(set(self._order.size_of.values()))
        ):
            if not cache.slots.count:
                continue
            layers = [layer for layer in self._layers.values() if layer.size == size]
            present = cache.keys(size)
            is_free = (present < 0) | taken[present] if cache is self._ram else present < 0
            in_turn = np.transpose([layer.keys for layer in layers]).ravel()
            chosen = in_turn[~(taken | cache.holds)[in_turn]][: is_free.sum()]
            taken[chosen] = True
            for layer in layers:
                if own := chosen[(chosen >= layer.keys.start) & (chosen < layer.keys.stop)].tolist():
                    yield cache.tier, layer, own
