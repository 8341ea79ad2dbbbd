"""Sharing each tier's memory between the KV cache, the rings and the weights, for a cache of a given size."""

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from offload.layers.base import Unit
from offload.layers.experts import ExpertSlots
from offload.layers.model import ModelSpec
from offload.memory.kv_layout import KVCapacity
from offload.memory.placement import KVPlacement, Location, Placement, WeightPlacement, footprint
from offload.ops.device import Tier
from offload.planner.request import PlanRequest, Tuning

T = TypeVar("T")

_PATIENCE = 8  # units tried after the first that does not fit. More would reshuffle the next tier
_BUFFERINGS = (2, 2), (0, 2), (0, 1)  # layers in the rings of the weights and of the cache, best first


class NoRoom(Exception):
    def __init__(self, tier: Tier) -> None:
        self.tier = tier


@dataclass(frozen=True)
class _Ranking:
    """The GPU takes from the front and RAM from the back, so giving up memory moves none of what stays."""

    layers: list[int]
    units: dict[Unit, int]  # to their bytes
    unit_nbytes: int  # of the largest
    stage_nbytes: int


@functools.lru_cache(maxsize=2)  # a model and its draft
def _rank(spec: ModelSpec) -> _Ranking:
    pinned, ranked = set(spec.draft_units), itertools.chain(*_spread(spec.stages))
    units = {unit: footprint(unit) for unit in ranked if unit not in pinned}
    stage_nbytes = max(footprint(*stage) for stage in spec.stages)
    return _Ranking(
        _spread(range(len(spec.mixers))), units, max(map(footprint, spec.all_units)), stage_nbytes
    )


def _spread(items: Sequence[T]) -> list[T]:
    """Bit-reversed: any run of the result is spread through the sweep, so no link is ever idle for long."""
    width = len(items).bit_length()
    return [items[index] for index in sorted(range(len(items)), key=lambda i: f"{i:0{width}b}"[::-1])]


@dataclass(frozen=True)
class Placer:
    """From a room's start lie a sidecar, units, their ring, the cache and its ring. From its end, experts.

    Only the cache moves when the sizes change, and it must as it grows.
    """

    request: PlanRequest
    tuning: Tuning
    rooms: Mapping[Tier, range]  # fastest first, and last the spill file's
    most: KVCapacity

    @property
    def stage_nbytes(self) -> int:
        return _rank(self.request.spec).stage_nbytes

    def free(self, tier: Tier) -> range:
        """Its room, after a sidecar's units."""
        return self.rooms[tier][self._pinned_starts[-1] * (tier is self.request.draft_head_tier) :]

    def sizes(self, fill: KVCapacity) -> tuple[int, ...]:
        return self.request.layout.sizes(fill, self.tuning.sweep_tokens)

    def place(self, fill: KVCapacity) -> Placement:
        ranking, sizes = _rank(self.request.spec), self.sizes(fill)
        layers, units = list(ranking.layers), dict(ranking.units)  # those without a home so far
        layer_homes: dict[int, Location] = {}
        unit_homes: dict[Unit, Location] = {}
        cache_rings: dict[Tier, range] = {}
        weight_rings: dict[Tier, range] = {}
        experts: dict[Tier, ExpertSlots] = {}
        for tier in self.rooms:
            if tier is Tier.DISK:
                break
            room = self.free(tier)
            if tier is Tier.CPU:
                units = dict(reversed(units.items()))
            chosen = self._chosen_units(tier, units) if self.request.policy.weights else None
            loading = tier is Tier.CPU and bool(unit_homes)  # the GPU's units reach it through RAM
            weights = _Weights(self, tier, units, chosen, loading, self._slot_counts(tier, experts))

            own = [sizes[layer] for layer in layers]
            count, cache_ring_nbytes = self._num_layers(tier, fill, own, weights)
            kept, ring_nbytes, num_slots = weights.fill(len(room) - sum(own[:count]) - cache_ring_nbytes)
            parts = [*(units[unit] for unit in kept), ring_nbytes, *own[:count], cache_ring_nbytes]
            spans = itertools.starmap(
                range, itertools.pairwise(itertools.accumulate(parts, initial=room.start))
            )
            unit_homes |= {unit: Location(tier, next(spans).start) for unit in kept}
            if tier is self.request.draft_head_tier:
                pinned = zip(self.request.spec.draft_units, self._pinned_starts, strict=False)
                unit_homes |= {unit: Location(tier, self.rooms[tier].start + at) for unit, at in pinned}
            weight_rings[tier] = next(spans)
            layer_homes |= {layer: Location(tier, next(spans).start) for layer in layers[:count]}
            cache_rings[tier], experts[tier] = next(spans), ExpertSlots(room.stop, num_slots)
            layers = layers[count:]
            units = {unit: nbytes for unit, nbytes in units.items() if unit not in unit_homes}

        for layer, start in zip(reversed(layers), self._disk_starts, strict=False):
            layer_homes[layer] = Location(Tier.DISK, start)
        homes = tuple(layer_homes[layer] for layer in range(len(layer_homes)))
        cache = KVPlacement(fill, sizes, homes, cache_rings)
        return Placement(WeightPlacement(unit_homes, weight_rings), cache, experts)

    def used_nbytes(self, tier: Tier, fill: KVCapacity) -> int:
        """The most of a room that is written while the cache grows to that size."""
        room, empty, full = self.rooms[tier], self.place(KVCapacity(1)), self.place(fill)
        used = full.cache.nbytes(tier)
        if tier is not Tier.DISK:
            used += len(full.cache.rings[tier])
            used += max(each.weights.rings[tier].stop - room.start for each in (empty, full))
            used += self.request.spec.slots.nbytes(max(each.experts[tier].count for each in (empty, full)))
            used += self.stage_nbytes * (empty.weights != full.weights)  # gaps differ in between
        return min(used, len(room))

    def _chosen_units(self, tier: Tier, units: Mapping[Unit, int]) -> list[Unit]:
        """The first of `units` that bring this tier and the faster ones nearest to the policy's shares.

        Where there are experts the shares are theirs, and all units go to the fastest tier that has one.
        """
        split, total = self.request.policy.weights, sum(_rank(self.request.spec).units.values())
        assert split
        if self.request.spec.moe_layers or not split.share(tier):
            return list(units) if split.share(tier) else []
        wanted = total * (split.gpu + split.cpu * (tier is Tier.CPU)) - (total - sum(units.values()))
        stops = itertools.accumulate(units.values())
        middles = [stop - nbytes / 2 for stop, nbytes in zip(stops, units.values(), strict=True)]
        return list(units)[: bisect.bisect(middles, wanted)]

    def _slot_counts(self, tier: Tier, faster: Mapping[Tier, ExpertSlots]) -> tuple[int, int]:
        """The least and the most. RAM keeps what the GPU does too, if it can, for when that is evicted."""
        order, policy = self.request.spec.slots, self.request.policy
        least = order.least * (tier is Tier.CPU or policy.weights_site is not Tier.CPU)
        if policy.weights:
            count = policy.weights.counts(len(order))[tier]
            return (max(count, least),) * 2
        return least, least if any(slots.count == len(order) for slots in faster.values()) else len(order)

    def _num_layers(
        self, tier: Tier, fill: KVCapacity, sizes: Sequence[int], weights: "_Weights"
    ) -> tuple[int, int]:
        """How many of these layers of the cache are at home here, and the bytes of the ring for the others.

        The cache goes before resident weights, as it is written as well as read, but after a second buffer.
        """
        policy, most, stops = self.request.policy, len(sizes), list(itertools.accumulate(sizes, initial=0))
        if policy.kv_cache:
            most = policy.kv_cache.counts(len(self.request.spec.mixers))[tier]
        elif tier is Tier.GPU:
            most = round(len(sizes) * self.tuning.gpu_cache_share)
        staged, short = tier is Tier.CPU or policy.attention_site is not Tier.CPU, tier
        frugal = stops[most] <= self.stage_nbytes  # so small a cache is not worth a file
        for depth, num_buffers in _BUFFERINGS[frugal:]:
            room = len(self.free(tier)) - weights.least_nbytes(depth)
            if most == len(sizes) and stops[most] <= room:
                return most, 0
            ring_nbytes = num_buffers * staged * max(sizes, default=0)
            fitting = bisect.bisect(stops, room - ring_nbytes) - 1
            count = most if policy.kv_cache else min(most, fitting)
            if 0 <= count <= fitting:
                if len(sizes) - count <= self._most_passed_on(tier, fill):
                    return count, ring_nbytes
                short = Tier.DISK
        raise NoRoom(short)

    def _most_passed_on(self, tier: Tier, fill: KVCapacity) -> int:
        """Of the cache's layers. The next tier is ready for no more than it gets when the cache is full."""
        if tier is Tier.CPU:
            return bisect.bisect(self._disk_starts, self.rooms[Tier.DISK].stop) - 1
        return len(self.request.spec.mixers) - (self._full_on_gpu if fill != self.most else 0)

    @functools.cached_property
    def _pinned_starts(self) -> list[int]:
        return list(itertools.accumulate(map(footprint, self.request.spec.draft_units), initial=0))

    @functools.cached_property
    def _disk_starts(self) -> list[int]:
        """From the back of the ranking. On disk a layer has its full size at once, and so never moves."""
        sizes = self.sizes(self.most)
        ranked = (sizes[layer] for layer in reversed(_rank(self.request.spec).layers))
        return list(itertools.accumulate(ranked, initial=self.rooms[Tier.DISK].start))

    @functools.cached_property
    def _full_on_gpu(self) -> int:
        return self.place(self.most).cache.num_layers(Tier.GPU)


class _Weights:
    """One tier's part in placing `units`: it keeps `chosen`, or if that is None, what fits.

    Experts come after them, as a token uses every unit but only some experts.
    """

    def __init__(
        self,
        placer: Placer,
        tier: Tier,
        units: Mapping[Unit, int],
        chosen: list[Unit] | None,
        loading: bool,
        slot_counts: tuple[int, int],
    ) -> None:
        spec, policy, tuning = placer.request.spec, placer.request.policy, placer.tuning
        self._ranking, self._tier, self._units = _rank(spec), tier, units
        self._kept = list(units) if chosen is None else chosen
        self._kept_nbytes, self._fixed = sum(units[unit] for unit in self._kept), chosen is not None
        self._depth = tuning.read_ahead if tier is Tier.CPU else tuning.upload_ahead
        self._streams = tier is Tier.CPU or policy.weights_site is not Tier.CPU
        self._needs_ring = loading or len(self._kept) < len(units)  # even beside all of `_kept`
        self._order, (least_slots, self._most_slots) = spec.slots, slot_counts
        self._slots_nbytes = spec.slots.nbytes(least_slots)

    def least_nbytes(self, depth: int) -> int:
        """With a ring of up to that many layers. One of no layers still takes any single unit."""
        ring_nbytes = self._ring_nbytes(min(depth, self._depth))
        whole = self._kept_nbytes + ring_nbytes * self._needs_ring
        return self._slots_nbytes + (whole if self._fixed else min(whole, ring_nbytes))

    def fill(self, nbytes: int) -> tuple[list[Unit], int, int]:
        """The units that stay, the size of the ring, and the number of slots."""
        kept, ring_nbytes = self._fill_units(nbytes - self._slots_nbytes)
        left = nbytes - ring_nbytes - sum(self._units[unit] for unit in kept)
        return kept, ring_nbytes, min(self._order.count_within(left), self._most_slots)

    def _fill_units(self, nbytes: int) -> tuple[list[Unit], int]:
        if not self._needs_ring and self._kept_nbytes <= nbytes:
            return self._kept, 0
        if self._fixed:
            return self._kept, min(self._ring_nbytes(self._depth), nbytes - self._kept_nbytes)
        ring_nbytes = min(self._ring_nbytes(self._depth), nbytes)
        kept, left, misses = [], nbytes - ring_nbytes, 0
        for unit, unit_nbytes in self._units.items():
            misses += bool(misses) or unit_nbytes > left
            if misses > _PATIENCE and self._tier is Tier.GPU:
                break
            if unit_nbytes <= left:
                kept.append(unit)
                left -= unit_nbytes
        return kept, ring_nbytes

    def _ring_nbytes(self, depth: int) -> int:
        return self._streams * max(depth * self._ranking.stage_nbytes, self._ranking.unit_nbytes)
