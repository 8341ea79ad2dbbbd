"""Where things are kept and computed, and how much room they take there."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from offload.layers.base import Unit
from offload.layers.experts import ExpertSlots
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
    """The shares of something on the GPU and in RAM, from 0 to 1. The rest is on disk."""

    gpu: float
    cpu: float

    def counts(self, total: int) -> dict[Tier, int]:
        """Of so many equal things."""
        first, second = (math.floor(total * share + 0.5) for share in (self.gpu, self.gpu + self.cpu))
        return {Tier.GPU: first, Tier.CPU: second - first, Tier.DISK: total - second}

    def share(self, tier: Tier) -> float:
        return {Tier.GPU: self.gpu, Tier.CPU: self.cpu}.get(tier, round(1 - self.gpu - self.cpu, 9))


class ComputePlacement(NamedTuple):
    """The sites, for one sweep, of the work whose operands are not at home on the GPU."""

    weights: Tier
    attention: Tier


@dataclass(frozen=True)
class WeightPlacement:
    homes: Mapping[Unit, Location]  # a unit with none is read from its checkpoint in every sweep
    rings: Mapping[Tier, range]  # of each arena, for the units that pass through

    def tier(self, unit: Unit) -> Tier:
        return self.homes[unit].tier if unit in self.homes else Tier.DISK

    def nbytes(self, tier: Tier) -> int:
        return footprint(*(unit for unit, home in self.homes.items() if home.tier is tier))

    def tensor_nbytes(self, units: Iterable[Unit]) -> dict[Tier, int]:
        """By tier: the matrices' own bytes, without the rest of the blocks that they lie in."""
        nbytes = dict.fromkeys(Tier, 0)
        for unit in units:
            nbytes[self.tier(unit)] += unit.weight_nbytes
        return nbytes


@dataclass(frozen=True)
class KVPlacement:
    """Each layer's pages lie together, so that a layer is moved, read or uploaded in one piece."""

    capacity: KVCapacity  # that there is room for
    sizes: tuple[int, ...]  # by layer, in bytes
    homes: tuple[Location, ...]
    rings: Mapping[Tier, range]  # of each arena, for the layers that pass through

    def num_layers(self, tier: Tier) -> int:
        return sum(home.tier is tier for home in self.homes)

    def nbytes(self, tier: Tier) -> int:
        return sum(size for size, home in zip(self.sizes, self.homes, strict=True) if home.tier is tier)


class Placement(NamedTuple):
    weights: WeightPlacement
    cache: KVPlacement
    experts: Mapping[Tier, ExpertSlots]

    def expert_shares(self, total: int) -> Split:
        """Of so many experts, taking RAM's to be others than the GPU's."""
        gpu, cpu = (
            self.experts[t].count / total if total and t in self.experts else 0 for t in (Tier.GPU, Tier.CPU)
        )
        return Split(gpu, min(cpu, 1 - gpu))

    def weight_nbytes(self, spec: ModelSpec) -> dict[Tier, int]:
        """By tier: the matrices' own bytes, experts included."""
        shares, units = self.expert_shares(len(spec.slots)), self.weights.tensor_nbytes(spec.units)
        experts = sum(each.routing.num_experts * each.experts.nbytes for each in spec.moe_layers)
        return {tier: units[tier] + round(shares.share(tier) * experts) for tier in Tier}


def activation_slot_nbytes(num_tokens: int, width: int) -> int:
    """For a micro-batch's hidden state in float32: whole blocks, since it may rest on disk."""
    return round_up(4 * num_tokens * width, IO_ALIGNMENT)


def extent(tensor: TensorInfo) -> range:
    """The whole blocks of its file that a tensor touches, which is what a direct read must fetch."""
    return range(
        tensor.offset // IO_ALIGNMENT * IO_ALIGNMENT, round_up(tensor.offset + tensor.nbytes, IO_ALIGNMENT)
    )


def footprint(*units: Unit) -> int:
    return sum(len(extent(linear.weight)) for unit in units for linear in unit.linears)
