"""Where things are kept and computed, and how much room they take there."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from offload.layers.base import Unit
from offload.layers.model import ModelSpec
from offload.memory.kv_layout import KVCapacity
from offload.ops.device import Tier
from offload.quant.formats import TensorInfo
from offload.sizes import round_up
from offload.system import IO_ALIGNMENT


class Location(NamedTuple):
    tier: Tier
    offset: int  # in that tier's arena, or in the spill file


class Split(NamedTuple):
    """The shares of something that are on the GPU and in RAM, from 0 to 1. The rest is on disk."""

    gpu: float
    cpu: float

    def counts(self, total: int) -> dict[Tier, int]:
        """Divide `total` equal things among the tiers."""
        on_gpu = math.floor(total * self.gpu + 0.5)
        in_memory = math.floor(total * (self.gpu + self.cpu) + 0.5)
        return {Tier.GPU: on_gpu, Tier.CPU: in_memory - on_gpu, Tier.DISK: total - in_memory}

    def share(self, tier: Tier) -> float:
        return {Tier.GPU: self.gpu, Tier.CPU: self.cpu}.get(tier, round(1 - self.gpu - self.cpu, 9))


class ComputePlacement(NamedTuple):
    """The devices that, in one sweep, work on the weights and the KV cache that are not on the GPU."""

    weights: Tier
    attention: Tier


@dataclass(frozen=True)
class WeightPlacement:
    homes: Mapping[Unit, Location]  # A unit without one is read from its checkpoint in every sweep.
    rings: Mapping[Tier, range]  # the part of each arena that streamed units pass through

    def tier(self, unit: Unit) -> Tier:
        return self.homes[unit].tier if unit in self.homes else Tier.DISK

    def nbytes(self, tier: Tier) -> int:
        return footprint(*(unit for unit, home in self.homes.items() if home.tier is tier))

    def tensor_nbytes(self, units: Iterable[Unit]) -> dict[Tier, int]:
        """Return the bytes of the units' matrices in each tier, without their padding."""
        nbytes = dict.fromkeys(Tier, 0)
        for unit in units:
            nbytes[self.tier(unit)] += unit.weight_nbytes
        return nbytes


@dataclass(frozen=True)
class KVPlacement:
    """Each layer's pages lie together, so that a layer is moved, read or uploaded in one piece.

    Attention then also sees one tier at a time. The price is that the cache moves as it grows.
    """

    capacity: KVCapacity
    sizes: tuple[int, ...]  # by layer, in bytes
    homes: tuple[Location, ...]
    rings: Mapping[Tier, range]  # the part of each arena that moving layers pass through

    def num_layers(self, tier: Tier) -> int:
        return sum(home.tier is tier for home in self.homes)

    def nbytes(self, tier: Tier) -> int:
        return sum(size for size, home in zip(self.sizes, self.homes, strict=True) if home.tier is tier)


@dataclass(frozen=True)
class ExpertSlots:
    """The first `count` slots of a `SlotOrder`, which lie downward from `stop` in an arena."""

    stop: int
    count: int


class Placement(NamedTuple):
    weights: WeightPlacement
    cache: KVPlacement
    experts: Mapping[Tier, ExpertSlots]

    def expert_shares(self, total: int) -> Split:
        """Return the shares of `total` experts that are cached, assuming that none is cached twice."""
        shares = {tier: slots.count / total for tier, slots in self.experts.items()} if total else {}
        on_gpu = shares.get(Tier.GPU, 0)
        return Split(on_gpu, min(shares.get(Tier.CPU, 0), 1 - on_gpu))

    def weight_nbytes(self, spec: ModelSpec) -> dict[Tier, int]:
        """Return the bytes of matrices in each tier, experts included."""
        shares = self.expert_shares(len(spec.slots))
        units = self.weights.tensor_nbytes(spec.units)
        experts = sum(moe.routing.num_experts * moe.experts.nbytes for moe in spec.moe_layers)
        return {tier: units[tier] + round(shares.share(tier) * experts) for tier in Tier}


def activation_slot_nbytes(num_tokens: int, width: int) -> int:
    """Return the room for a micro-batch's hidden state. It is whole blocks, since it may rest on disk."""
    return round_up(4 * num_tokens * width, IO_ALIGNMENT)


def extent(tensor: TensorInfo) -> range:
    """Return the whole blocks of its file that a tensor touches, which is what a direct read must fetch."""
    start = tensor.offset // IO_ALIGNMENT * IO_ALIGNMENT
    return range(start, round_up(tensor.offset + tensor.nbytes, IO_ALIGNMENT))


def footprint(*units: Unit) -> int:
    return sum(len(extent(linear.weight)) for unit in units for linear in unit.linears)
