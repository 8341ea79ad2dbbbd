"""Shares each tier's memory between the weights, the rings and a KV cache of a given size."""

import bisect
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from offload.layers.base import Unit
from offload.layers.model import ModelSpec, cached_per_model
from offload.memory.kv_layout import KVCapacity, KVLayout
from offload.memory.placement import ExpertSlots, KVPlacement, Location, Placement, WeightPlacement, footprint
from offload.ops.device import Tier
from offload.ops.pages import PageLayout
from offload.ops.recurrent import RecurrentLayout
from offload.planner.ledger import PlanRequest, Tuning

T = TypeVar("T")

# After a unit that does not fit, the GPU tries this many in all. Trying more would reshuffle RAM's units.
_MAX_LOOKAHEAD = 8
_SPARE_LAYERS = 2  # RAM has room for this many layers of experts beyond its share of a split, if that fits.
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
    withheld_nbytes: int = 0  # of RAM's room, which weights and experts leave vacant as far as they can

    @property
    def stage_nbytes(self) -> int:
        return self.ranking.max_stage_nbytes

    @functools.cached_property
    def ranking(self) -> "_Ranking":
        request = self.request
        if Tier.GPU in self.rooms and is_hybrid(request.layout):
            return _rank_hybrid(request.spec, request.draft_units, request.layout, request.draft_head_tier)
        return _rank(request.spec, request.draft_units)

    def room_after_draft_head(self, tier: Tier) -> range:
        taken = self._draft_head_offsets[-1] if tier is self.request.draft_head_tier else 0
        return self.rooms[tier][taken:]

    def sizes(self, capacity: KVCapacity) -> tuple[int, ...]:
        """Return the bytes of each layer of the KV cache."""
        return self.request.layout.sizes(capacity, self.tuning.sweep_tokens)

    def place(self, capacity: KVCapacity) -> Placement:
        ranking = self.ranking
        draft_units = self.request.draft_units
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
            barred: set[Unit] = set()
            if tier is Tier.GPU and self.keeps_state_with_weights:
                mixers = [self.request.spec.mixers[layer] for layer in layers]
                count, kv_ring_nbytes = self._fit_whole_layers(capacity, mixers, layer_sizes, weights)
                barred.update(mixers[count:])
            else:
                count, kv_ring_nbytes = self._fit_kv_layers(tier, capacity, layer_sizes, weights)
            left = len(room) - sum(layer_sizes[:count]) - kv_ring_nbytes
            if tier is Tier.CPU and self.withheld_nbytes:
                left = max(left - self.withheld_nbytes, min(left, weights.min_nbytes(2)))
            kept, ring_nbytes, num_slots = weights.fit(left, barred)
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

    def vacant(self, placement: Placement) -> range:
        """Return the span of RAM's arena, between the KV cache and the experts, that holds nothing."""
        slots = placement.experts[Tier.CPU]
        experts_start = slots.stop - self.request.spec.slots.nbytes(slots.count)
        return range(placement.cache.rings[Tier.CPU].stop, experts_start)

    def excess_nbytes(self, placement: Placement) -> int:
        """Return how much of the withheld RAM a placement takes nonetheless."""
        return max(self.withheld_nbytes - len(self.vacant(placement)), 0)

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
        total = sum(self.ranking.units.values())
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
            counts = policy.weights.counts(len(order))
            count = max(counts[tier], fewest)
            if tier is Tier.GPU or counts[Tier.DISK] or not counts[Tier.CPU]:
                return count, count
            # An expert is promoted only once the one that it displaces has a spare slot in RAM.
            num_spare = _SPARE_LAYERS * len(order) // len(self.request.spec.moe_layers)
            return count, min(count + num_spare, len(order))
        # RAM also keeps the GPU's experts if it can, for when they are evicted, unless the GPU has them all.
        return fewest, fewest if any(slots.count == len(order) for slots in faster.values()) else len(order)

    def _fit_whole_layers(
        self, capacity: KVCapacity, mixers: Sequence[Unit], sizes: Sequence[int], weights: "_TierWeights"
    ) -> tuple[int, int]:
        """Return how many mixers the GPU holds with their state, and the size of the KV cache's ring."""
        room = len(self.room_after_draft_head(Tier.GPU))
        num_buffers = 0 if self.request.policy.attention_device is Tier.CPU else 2
        draft_units = self.request.spec.draft_units if self.request.draft_head_tier is Tier.GPU else ()
        state_nbytes = sum(sizes)
        largest_away = 0
        for mixer, size, count in zip(mixers[::-1], sizes[::-1], range(len(sizes), 0, -1), strict=True):
            needed = weights.min_nbytes(2) if mixer in draft_units else weights.nbytes_to_keep(mixer)
            if needed + state_nbytes + num_buffers * largest_away <= room:
                return count, num_buffers * largest_away
            state_nbytes -= size
            largest_away = max(largest_away, size)
        return self._fit_kv_layers(Tier.GPU, capacity, sizes, weights)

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
        elif tier is Tier.GPU and self.keeps_state_with_weights:
            wanted = 0  # Not one layer fits beside its weights, so only the ring is left to size.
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
    def keeps_state_with_weights(self) -> bool:
        """Whether each layer's state is on the GPU exactly if its weights are.

        Other models keep their KV cache there before any weights, as the GPU attends to a long context far
        faster. A hybrid gets that from its ranking, and its recurrent layers need not cross the bus.
        """
        policy = self.request.policy
        is_free = not policy.kv_cache and self.tuning.gpu_cache_share == 1
        may_use_cpu = Tier.GPU not in (policy.weights_device, policy.attention_device)
        return is_free and may_use_cpu and is_hybrid(self.request.layout)

    @functools.cached_property
    def _draft_head_offsets(self) -> list[int]:
        return list(itertools.accumulate(map(footprint, self.request.draft_units), initial=0))

    @functools.cached_property
    def _disk_offsets(self) -> list[int]:
        """Where KV layers start on disk, lowest rank first. Each has its full size, and so never moves."""
        sizes = self.sizes(self.max_capacity)
        ranked = (sizes[layer] for layer in reversed(self.ranking.layers))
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
        self._ranking = placer.ranking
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

    def nbytes_to_keep(self, unit: Unit) -> float:
        """Return the least room in which a unit stays, with all before it. It is infinite if none will do."""
        if unit not in self._stops:
            return math.inf
        if self._is_fixed:
            return self.min_nbytes(self._depth)
        resident = self._stops[unit] + self._ring_nbytes(self._depth)
        if unit is self._ranking.last_mixer and not self._always_needs_ring:
            resident = min(resident, self._wanted_nbytes)
        return self._min_slots_nbytes + resident

    def fit(self, nbytes: int, barred: set[Unit]) -> tuple[list[Unit], int, int]:
        """Return the units that stay in `nbytes`, the size of the ring, and the number of expert slots.

        Those that are `barred` stay only if they are required.
        """
        kept, ring_nbytes = self._fit_units(nbytes - self._min_slots_nbytes, barred.intersection(self._units))
        left = nbytes - ring_nbytes - sum(self._units[unit] for unit in kept)
        return kept, ring_nbytes, min(self._slots.count_within(left), self._max_slots)

    @functools.cached_property
    def _stops(self) -> dict[Unit, int]:
        """Return, for each unit that may stay, its bytes and those of all before it."""
        return dict(
            zip(self._wanted, itertools.accumulate(map(self._units.__getitem__, self._wanted)), strict=True)
        )

    def _fit_units(self, nbytes: int, barred: set[Unit]) -> tuple[list[Unit], int]:
        keeps_all = not self._always_needs_ring and (self._is_fixed or not barred)
        if keeps_all and self._wanted_nbytes <= nbytes:
            return self._wanted, 0
        if self._is_fixed:
            return self._wanted, min(self._ring_nbytes(self._depth), nbytes - self._wanted_nbytes)
        ring_nbytes = min(self._ring_nbytes(self._depth), nbytes)
        left = nbytes - ring_nbytes
        kept = []
        since_first_miss = 0
        for unit, unit_nbytes in self._units.items():
            fits = unit_nbytes <= left and unit not in barred
            if since_first_miss or not fits:
                since_first_miss += 1
            if since_first_miss > _MAX_LOOKAHEAD and self._tier is Tier.GPU:
                break
            if fits:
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
    last_mixer: Unit | None = None  # of `units`


@cached_per_model
def _rank(spec: ModelSpec, draft_units: tuple[Unit, ...]) -> _Ranking:
    ranked = itertools.chain(*_bit_reversed(spec.stages))
    # A draft head reads these layers for every draft token, so they get the fastest tier.
    borrowed = spec.draft_head.borrowed_layers if spec.draft_head else ()
    return _Ranking(
        layers=sorted(_bit_reversed(range(len(spec.mixers))), key=lambda layer: layer not in borrowed),
        units={unit: footprint(unit) for unit in ranked if unit not in draft_units},
        max_unit_nbytes=max(map(footprint, spec.all_units)),
        max_stage_nbytes=max(footprint(*stage) for stage in spec.stages),
    )


@cached_per_model
def _rank_hybrid(
    spec: ModelSpec, draft_units: tuple[Unit, ...], layout: KVLayout, draft_head_tier: Tier
) -> _Ranking:
    """Rank the attention layers first, and the KV cache's layers in the order of their weights.

    The hidden state then changes device only between layers, so the host seldom waits for the GPU.
    """
    usual = _rank(spec, draft_units)
    layouts = zip(layout.mixers, layout.layers, strict=True)
    attending = {mixer for mixer, layer in layouts if isinstance(layer, PageLayout)}
    stages = sorted(_bit_reversed(spec.stages), key=attending.isdisjoint)
    units = {unit: usual.units[unit] for stage in stages for unit in stage if unit in usual.units}
    own = set(spec.mixers)
    mixers = [unit for unit in units if unit in own]
    of_draft = [unit for unit in spec.draft_units if unit in own]
    ranked = of_draft + mixers if draft_head_tier is Tier.GPU else mixers + of_draft
    return usual._replace(
        layers=[spec.kv_layer_of[mixer] for mixer in ranked], units=units, last_mixer=mixers[-1]
    )


def is_hybrid(layout: KVLayout) -> bool:
    """Return whether some of a model's layers are recurrent."""
    return any(isinstance(layer, RecurrentLayout) for layer in layout.distinct)


def _bit_reversed(items: Sequence[T]) -> list[T]:
    """Reorder so that any run of the result is spread through the sweep, and no link is idle for long."""
    width = len(items).bit_length()
    return [items[index] for index in sorted(range(len(items)), key=lambda i: f"{i:0{width}b}"[::-1])]
