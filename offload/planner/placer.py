"""Shares each tier's memory between the weights, the rings and a KV cache of a given size."""

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from offload.layers.base import Unit
from offload.layers.model import ModelSpec, cached_per_model
from offload.memory.kv_layout import KVCapacity
from offload.memory.placement import ExpertSlots, KVPlacement, Location, Placement, WeightPlacement, footprint
from offload.ops.device import Tier
from offload.planner.ledger import PlanRequest, Tuning

T = TypeVar("T")

# After a unit that does not fit, the GPU tries this many in all. Trying more would reshuffle RAM's units.
_MAX_LOOKAHEAD = 8
# Pairs of (stages in the weights' ring, layers in the KV cache's ring), best first.
_FULL_RINGS = ((2, 2),)
_SMALLER_RINGS = ((0, 2), (0, 1))


class NoRoom(Exception):
    def __init__(self, tier: Tier) -> None:
        self.tier = tier


@dataclass(frozen=True)
class Placer:
    """Places weights and KV cache in `rooms`, the part of each arena that the ledger leaves.

    From a room's start lie the draft head, resident units, their ring, the KV cache and its ring. Experts lie
    downward from its end. Only the KV cache moves when the sizes change, which it must anyway as it grows.
    """

    request: PlanRequest
    tuning: Tuning
    rooms: Mapping[Tier, range]  # fastest first, ending with the spill file
    max_capacity: KVCapacity

    @property
    def stage_nbytes(self) -> int:
        return _rank(self.request.spec).max_stage_nbytes

    def room_after_draft_head(self, tier: Tier) -> range:
        taken = self._draft_head_offsets[-1] if tier is self.request.draft_head_tier else 0
        return self.rooms[tier][taken:]

    def sizes(self, capacity: KVCapacity) -> tuple[int, ...]:
        """Return the bytes of each layer of the KV cache."""
        return self.request.layout.sizes(capacity, self.tuning.sweep_tokens)

    def place(self, capacity: KVCapacity) -> Placement:
        ranking = _rank(self.request.spec)
        draft_units = self.request.spec.draft_units
        sizes = self.sizes(capacity)
        layers, units = ranking.layers, ranking.units  # those that have no home yet
        layer_homes: dict[int, Location] = {}
        unit_homes: dict[Unit, Location] = {}
        kv_rings: dict[Tier, range] = {}
        weight_rings: dict[Tier, range] = {}
        experts: dict[Tier, ExpertSlots] = {}
        for tier in self.rooms:
            if tier is Tier.DISK:
                break
            room = self.room_after_draft_head(tier)
            if tier is Tier.CPU:
                units = dict(reversed(units.items()))
            required = self._units_by_policy(tier, units) if self.request.policy.weights else None
            feeds_gpu = tier is Tier.CPU and bool(unit_homes)  # The GPU's units reach it through RAM.
            weights = _TierWeights(self, tier, units, required, feeds_gpu, self._slot_range(tier, experts))

            layer_sizes = [sizes[layer] for layer in layers]
            count, kv_ring_nbytes = self._fit_kv_layers(tier, capacity, layer_sizes, weights)
            kept, ring_nbytes, num_slots = weights.fit(len(room) - sum(layer_sizes[:count]) - kv_ring_nbytes)
            parts = [*(units[unit] for unit in kept), ring_nbytes, *layer_sizes[:count], kv_ring_nbytes]
            bounds = itertools.accumulate(parts, initial=room.start)
            spans = itertools.starmap(range, itertools.pairwise(bounds))
            unit_homes |= {unit: Location(tier, next(spans).start) for unit in kept}
            if tier is self.request.draft_head_tier:
                for unit, offset in zip(draft_units, self._draft_head_offsets, strict=False):
                    unit_homes[unit] = Location(tier, self.rooms[tier].start + offset)
            weight_rings[tier] = next(spans)
            layer_homes |= {layer: Location(tier, next(spans).start) for layer in layers[:count]}
            kv_rings[tier] = next(spans)
            experts[tier] = ExpertSlots(room.stop, num_slots)
            layers = layers[count:]
            units = {unit: nbytes for unit, nbytes in units.items() if unit not in unit_homes}

        for layer, start in zip(reversed(layers), self._disk_offsets, strict=False):
            layer_homes[layer] = Location(Tier.DISK, start)
        homes = tuple(layer_homes[layer] for layer in range(len(layer_homes)))
        cache = KVPlacement(capacity, sizes, homes, kv_rings)
        return Placement(WeightPlacement(unit_homes, weight_rings), cache, experts)

    def used_nbytes(self, tier: Tier, capacity: KVCapacity) -> int:
        """Return how much of a room is ever written while the KV cache grows to `capacity`."""
        room = self.rooms[tier]
        empty, full = self.place(KVCapacity(1)), self.place(capacity)
        used = full.cache.nbytes(tier)
        if tier is not Tier.DISK:
            used += len(full.cache.rings[tier])
            used += max(empty.weights.rings[tier].stop, full.weights.rings[tier].stop) - room.start
            used += self.request.spec.slots.nbytes(max(empty.experts[tier].count, full.experts[tier].count))
            if empty.weights != full.weights:  # The placements in between leave different gaps.
                used += self.stage_nbytes
        return min(used, len(room))

    def _units_by_policy(self, tier: Tier, units: Mapping[Unit, int]) -> list[Unit]:
        """Return the first of `units` that bring this tier and the faster ones nearest to the policy's split.

        In an MoE model the split applies to the experts, and all units go to the fastest tier with a share.
        """
        split = self.request.policy.weights
        assert split
        if self.request.spec.moe_layers or not split.share(tier):
            return list(units) if split.share(tier) else []
        total = sum(_rank(self.request.spec).units.values())
        share = split.gpu + split.cpu if tier is Tier.CPU else split.gpu
        wanted = total * share - (total - sum(units.values()))
        stops = itertools.accumulate(units.values())
        middles = [stop - nbytes / 2 for stop, nbytes in zip(stops, units.values(), strict=True)]
        return list(units)[: bisect.bisect(middles, wanted)]

    def _slot_range(self, tier: Tier, faster: Mapping[Tier, ExpertSlots]) -> tuple[int, int]:
        """Return the fewest and the most expert slots that a tier may have."""
        order, policy = self.request.spec.slots, self.request.policy
        fewest = order.least if tier is Tier.CPU or policy.weights_device is not Tier.CPU else 0
        if policy.weights:
            count = max(policy.weights.counts(len(order))[tier], fewest)
            return count, count
        # RAM also keeps the GPU's experts if it can, for when they are evicted, unless the GPU has them all.
        return fewest, fewest if any(slots.count == len(order) for slots in faster.values()) else len(order)

    def _fit_kv_layers(
        self, tier: Tier, capacity: KVCapacity, sizes: Sequence[int], weights: "_TierWeights"
    ) -> tuple[int, int]:
        """Return how many KV layers of these sizes stay in this tier, and the size of the ring for the rest.

        KV layers come before resident weights, as they are also written, but after double buffering.
        """
        policy = self.request.policy
        stops = list(itertools.accumulate(sizes, initial=0))
        wanted = len(sizes)
        if policy.kv_cache:
            wanted = policy.kv_cache.counts(len(self.request.spec.mixers))[tier]
        elif tier is Tier.GPU:
            wanted = round(len(sizes) * self.tuning.gpu_cache_share)
        # It is better to shrink a ring than to spill a KV cache that is smaller than one stage.
        is_small = stops[wanted] <= self.stage_nbytes
        needs_ring = tier is Tier.CPU or policy.attention_device is not Tier.CPU
        short_tier = tier
        for depth, num_buffers in _SMALLER_RINGS if is_small else _FULL_RINGS + _SMALLER_RINGS:
            room = len(self.room_after_draft_head(tier)) - weights.min_nbytes(depth)
            if wanted == len(sizes) and stops[wanted] <= room:
                return wanted, 0
            ring_nbytes = num_buffers * max(sizes, default=0) if needs_ring else 0
            fitting = bisect.bisect(stops, room - ring_nbytes) - 1
            count = wanted if policy.kv_cache else min(wanted, fitting)
            if 0 <= count <= fitting:
                if len(sizes) - count <= self._max_layers_below(tier, capacity):
                    return count, ring_nbytes
                short_tier = Tier.DISK
        raise NoRoom(short_tier)

    def _max_layers_below(self, tier: Tier, capacity: KVCapacity) -> int:
        """Return how many KV layers may go to slower tiers, which are sized for a full KV cache."""
        if tier is Tier.CPU:
            return bisect.bisect(self._disk_offsets, self.rooms[Tier.DISK].stop) - 1
        must_stay = self._gpu_layers_when_full if capacity != self.max_capacity else 0
        return len(self.request.spec.mixers) - must_stay

    @functools.cached_property
    def _draft_head_offsets(self) -> list[int]:
        return list(itertools.accumulate(map(footprint, self.request.spec.draft_units), initial=0))

    @functools.cached_property
    def _disk_offsets(self) -> list[int]:
        """Where KV layers start on disk, lowest rank first. Each has its full size, and so never moves."""
        sizes = self.sizes(self.max_capacity)
        ranked = (sizes[layer] for layer in reversed(_rank(self.request.spec).layers))
        return list(itertools.accumulate(ranked, initial=self.rooms[Tier.DISK].start))

    @functools.cached_property
    def _gpu_layers_when_full(self) -> int:
        return self.place(self.max_capacity).cache.num_layers(Tier.GPU)


class _TierWeights:
    """Decides which of `units` stay in one tier: those that are `required`, or if that is None, what fits.

    Experts get what is left, as a token uses every unit but only some experts.
    """

    def __init__(
        self,
        placer: Placer,
        tier: Tier,
        units: Mapping[Unit, int],
        required: list[Unit] | None,
        feeds_gpu: bool,
        slot_range: tuple[int, int],
    ) -> None:
        self._tier = tier
        self._units = units
        self._ranking = _rank(placer.request.spec)
        self._is_fixed = required is not None
        self._wanted = list(units) if required is None else required
        self._wanted_nbytes = sum(units[unit] for unit in self._wanted)
        self._depth = placer.tuning.read_ahead if tier is Tier.CPU else placer.tuning.upload_ahead
        self._streams = tier is Tier.CPU or placer.request.policy.weights_device is not Tier.CPU
        self._always_needs_ring = feeds_gpu or len(self._wanted) < len(units)
        self._slots = placer.request.spec.slots
        min_slots, self._max_slots = slot_range
        self._min_slots_nbytes = self._slots.nbytes(min_slots)

    def min_nbytes(self, depth: int) -> int:
        """Return the least room that the weights need with a ring of up to `depth` stages."""
        ring_nbytes = self._ring_nbytes(min(depth, self._depth))
        resident = self._wanted_nbytes + (ring_nbytes if self._always_needs_ring else 0)
        return self._min_slots_nbytes + (resident if self._is_fixed else min(resident, ring_nbytes))

    def fit(self, nbytes: int) -> tuple[list[Unit], int, int]:
        """Return the units that stay in `nbytes`, the size of the ring, and the number of expert slots."""
        kept, ring_nbytes = self._fit_units(nbytes - self._min_slots_nbytes)
        left = nbytes - ring_nbytes - sum(self._units[unit] for unit in kept)
        return kept, ring_nbytes, min(self._slots.count_within(left), self._max_slots)

    def _fit_units(self, nbytes: int) -> tuple[list[Unit], int]:
        if not self._always_needs_ring and self._wanted_nbytes <= nbytes:
            return self._wanted, 0
        if self._is_fixed:
            return self._wanted, min(self._ring_nbytes(self._depth), nbytes - self._wanted_nbytes)
        ring_nbytes = min(self._ring_nbytes(self._depth), nbytes)
        left = nbytes - ring_nbytes
        kept = []
        since_first_miss = 0
        for unit, unit_nbytes in self._units.items():
            if since_first_miss or unit_nbytes > left:
                since_first_miss += 1
            if since_first_miss > _MAX_LOOKAHEAD and self._tier is Tier.GPU:
                break
            if unit_nbytes <= left:
                kept.append(unit)
                left -= unit_nbytes
        return kept, ring_nbytes

    def _ring_nbytes(self, depth: int) -> int:
        """Return the size of a ring of `depth` stages. Even at depth 0 it holds any single unit."""
        ranking = self._ranking
        return max(depth * ranking.max_stage_nbytes, ranking.max_unit_nbytes) if self._streams else 0


class _Ranking(NamedTuple):
    """The GPU takes from the front and RAM from the back, so giving up memory moves none of what stays."""

    layers: list[int]
    units: dict[Unit, int]  # each with its bytes
    max_unit_nbytes: int
    max_stage_nbytes: int


@cached_per_model
def _rank(spec: ModelSpec) -> _Ranking:
    draft_units = set(spec.draft_units)
    ranked = itertools.chain(*_bit_reversed(spec.stages))
    return _Ranking(
        layers=_bit_reversed(range(len(spec.mixers))),
        units={unit: footprint(unit) for unit in ranked if unit not in draft_units},
        max_unit_nbytes=max(map(footprint, spec.all_units)),
        max_stage_nbytes=max(footprint(*stage) for stage in spec.stages),
    )


def _bit_reversed(items: Sequence[T]) -> list[T]:
    """Reorder so that any run of the result is spread through the sweep, and no link is idle for long."""
    width = len(items).bit_length()
    return [items[index] for index in sorted(range(len(items)), key=lambda i: f"{i:0{width}b}"[::-1])]
