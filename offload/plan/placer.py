"""Sharing each tier's memory between the KV cache, the rings and the weights, for a cache of a given size."""

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from offload.plan.request import Request, Tuning
from offload.spec.model import ModelSpec, Unit
from offload.spec.placement import CachePlacement, Home, Placement, Tier, WeightPlacement, footprint

T = TypeVar("T")

_PATIENCE = 8  # units tried after the first that does not fit. More would reshuffle the next tier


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


@functools.lru_cache(maxsize=1)
def _rank(spec: ModelSpec) -> _Ranking:
    units = {unit: footprint(unit) for stage in _spread(spec.stages) for unit in stage}
    stage_nbytes = max(sum(units[unit] for unit in stage) for stage in spec.stages)
    return _Ranking(_spread(range(len(spec.layers))), units, max(units.values()), stage_nbytes)


def _spread(items: Sequence[T]) -> list[T]:
    """Bit-reversed: any run of the result is spread through the sweep, so no link is ever idle for long."""
    width = len(items).bit_length()
    return [items[index] for index in sorted(range(len(items)), key=lambda i: f"{i:0{width}b}"[::-1])]


@dataclass(frozen=True)
class Placer:
    """In each room the cache lies at the start and the weights at the end, with their rings in between."""

    request: Request
    tuning: Tuning
    rooms: Mapping[Tier, range]  # fastest first, and last the spill file's
    max_pages: int

    @property
    def stage_nbytes(self) -> int:
        return _rank(self.request.spec).stage_nbytes

    def place(self, num_pages: int) -> Placement:
        ranking, policy = _rank(self.request.spec), self.request.policy
        layer_nbytes = num_pages * self.request.layout.page_nbytes
        layers, units = list(ranking.layers), dict(ranking.units)  # those without a home so far
        layer_homes: dict[int, Home] = {}
        unit_homes: dict[Unit, Home] = {}
        cache_rings: dict[Tier, range] = {}
        weight_rings: dict[Tier, range] = {}
        for tier, room in self.rooms.items():
            if tier is Tier.DISK:
                break
            if tier is Tier.CPU:
                units = dict(reversed(units.items()))
            chosen = self._chosen_units(tier, units) if policy.weights else None
            loading = tier is Tier.CPU and bool(unit_homes)  # the GPU's units reach it through RAM
            weights = _Weights(self, tier, units, chosen, loading)

            count, num_buffers = self._num_layers(tier, len(room), len(layers), layer_nbytes, weights)
            for index, layer in enumerate(layers[:count]):
                layer_homes[layer] = Home(tier, room.start + index * layer_nbytes)
            floor = room.start + (count + num_buffers) * layer_nbytes
            layers, cache_rings[tier] = layers[count:], range(floor - num_buffers * layer_nbytes, floor)

            kept, ring_nbytes = weights.fill(room.stop - floor)
            stop = room.stop
            for unit in kept:
                stop -= units[unit]
                unit_homes[unit] = Home(tier, stop)
            units = {unit: nbytes for unit, nbytes in units.items() if unit not in unit_homes}
            weight_rings[tier] = range(stop - ring_nbytes, stop)

        # On disk a layer has room for every page from the start, and so never moves.
        for index, layer in enumerate(reversed(layers)):
            layer_homes[layer] = Home(
                Tier.DISK, self.rooms[Tier.DISK].start + index * self._full_layer_nbytes
            )
        homes = tuple(layer_homes[layer] for layer in range(len(layer_homes)))
        return Placement(
            WeightPlacement(unit_homes, weight_rings), CachePlacement(num_pages, homes, cache_rings)
        )

    def used_nbytes(self, tier: Tier, num_pages: int) -> int:
        """The most of a room that is written while the cache grows to that size."""
        room, empty, full = self.rooms[tier], self.place(1), self.place(num_pages)
        used = full.cache.num_layers(tier) * num_pages * self.request.layout.page_nbytes
        if tier is not Tier.DISK:
            used += len(full.cache.rings[tier])
            used += max(room.stop - each.weights.rings[tier].start for each in (empty, full))
            used += self.stage_nbytes * (empty.weights != full.weights)  # gaps differ in between
        return min(used, len(room))

    def _chosen_units(self, tier: Tier, units: Mapping[Unit, int]) -> list[Unit]:
        """The first of `units` that bring this tier and the faster ones nearest to the policy's shares."""
        split, total = self.request.policy.weights, sum(_rank(self.request.spec).units.values())
        assert split
        wanted = total * (split.gpu + split.cpu * (tier is Tier.CPU)) - (total - sum(units.values()))
        stops = itertools.accumulate(units.values())
        middles = [stop - nbytes / 2 for stop, nbytes in zip(stops, units.values(), strict=True)]
        return list(units)[: bisect.bisect(middles, wanted)] if split.share(tier) else []

    def _num_layers(
        self, tier: Tier, nbytes: int, num_left: int, layer_nbytes: int, weights: "_Weights"
    ) -> tuple[int, int]:
        """How many of the cache's layers are at home here, and how many buffers serve those that are not.

        The cache goes before resident weights, as it is written as well as read, but after a second buffer.
        """
        policy, most = self.request.policy, num_left
        if policy.kv_cache:
            most = policy.kv_cache.counts(self.request.layout.num_layers)[tier]
        elif tier is Tier.GPU:
            most = round(num_left * self.tuning.gpu_cache_share)
        staged, short = tier is Tier.CPU or policy.attention_site is not Tier.CPU, tier
        frugal = most * layer_nbytes <= self.stage_nbytes  # so small a cache is not worth a file
        for depth, wanted in ((2, 2), (0, 2), (0, 1))[frugal:]:
            num_slots, num_buffers = (nbytes - weights.least_nbytes(depth)) // layer_nbytes, wanted * staged
            if most == num_left <= num_slots:
                return most, 0
            count = most if policy.kv_cache else min(most, num_slots - num_buffers)
            if 0 <= count <= num_slots - num_buffers:
                if num_left - count <= self._most_passed_on(tier, layer_nbytes):
                    return count, num_buffers
                short = Tier.DISK
        raise NoRoom(short)

    def _most_passed_on(self, tier: Tier, layer_nbytes: int) -> int:
        """Of the cache's layers. The next tier is ready for no more than it gets when the cache is full."""
        if tier is Tier.CPU:
            return len(self.rooms[Tier.DISK]) // self._full_layer_nbytes
        on_gpu = self._full_on_gpu if layer_nbytes < self._full_layer_nbytes else 0
        return self.request.layout.num_layers - on_gpu

    @property
    def _full_layer_nbytes(self) -> int:
        return self.max_pages * self.request.layout.page_nbytes

    @functools.cached_property
    def _full_on_gpu(self) -> int:
        return self.place(self.max_pages).cache.num_layers(Tier.GPU)


class _Weights:
    """One tier's part in placing `units`: it keeps `chosen`, or if that is None, what fits."""

    def __init__(
        self, placer: Placer, tier: Tier, units: Mapping[Unit, int], chosen: list[Unit] | None, loading: bool
    ) -> None:
        policy, tuning = placer.request.policy, placer.tuning
        self._ranking, self._tier, self._units = _rank(placer.request.spec), tier, units
        self._kept = list(units) if chosen is None else chosen
        self._kept_nbytes, self._fixed = sum(units[unit] for unit in self._kept), chosen is not None
        self._depth = tuning.read_ahead if tier is Tier.CPU else tuning.upload_ahead
        self._streams = tier is Tier.CPU or policy.weights_site is not Tier.CPU
        self._needs_ring = loading or len(self._kept) < len(units)  # even beside all of `_kept`

    def least_nbytes(self, depth: int) -> int:
        """With a ring of up to that many layers. One of no layers still takes any single unit."""
        ring_nbytes = self._ring_nbytes(min(depth, self._depth))
        whole = self._kept_nbytes + ring_nbytes * self._needs_ring
        return whole if self._fixed else min(whole, ring_nbytes)

    def fill(self, nbytes: int) -> tuple[list[Unit], int]:
        """The units that stay, and the size of the ring."""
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
