"""TODO."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offload.ops.device import Array
from offload.ops.linear import MLP, Linear, Vector
from offload.ops.recurrent import IntTable
from offload.sizes import round_up
from offload.system import IO_ALIGNMENT

MAX_EXPERT_GROUPS = 64  # in one call of the experts' kernel


@dataclass(frozen=True, eq=False)
class Routing:
    num_experts: int
    top_k: int
    sigmoid: bool = False  # of each score. Otherwise their softmax
    normalized: bool = True  # the chosen shares add up to 1, before the gains
    gain: float = 1.0
    num_groups: int = 1  # each ranked by its two best experts
    top_k_groups: int = 1
    bias: Vector | None = None  # counts for the choice only
    gains: Vector | None = None  # by expert


@dataclass(frozen=True, eq=False)
class ExpertTensor:
    """Where one tensor of every expert lies."""

    name: str
    nbytes: int
    paths: tuple[Path, ...]
    offsets: NDArray[np.int64]

    @property
    def room_nbytes(self) -> int:
        """For the whole blocks of a file that any of them touches."""
        return round_up(self.nbytes + int((self.offsets % IO_ALIGNMENT).max()), IO_ALIGNMENT)


@dataclass(frozen=True, eq=False)
class Experts:
    """An expert's tensors are read into a slot, one after the other."""

    mlp: MLP  # the shapes of each. A bias, or scales, have a part for every expert
    # For each matrix: its tensor, or if it is split, its scales and its quants, to be joined once read.
    stored: tuple[tuple[ExpertTensor, ...], ...]

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        return (*self.mlp.inputs, self.mlp.output)

    @cached_property
    def nbytes(self) -> int:
        """Of one expert's weights."""
        return sum(linear.weight.nbytes for linear in self.linears)

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Of each matrix's room in a slot, and last of the next slot."""
        rooms = (sum(each.room_nbytes for each in parts) for parts in self.stored)
        return tuple(itertools.accumulate(rooms, initial=0))

    @property
    def slot_nbytes(self) -> int:
        return self.starts[-1]


@dataclass(frozen=True, slots=True)
class RoutingWeights:
    spec: Routing
    bias: Array | None = None
    gains: Array | None = None


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    spec: Experts
    top_k: int
    memory: Array  # bytes, among which a wave's offsets find the matrices
    biases: Sequence[Array | None]  # for each matrix: every expert's, end to end
    scales: Sequence[Array | None] = (None, None, None)  # the same


class ExpertBatch(NamedTuple):
    """Experts that are in memory together, each with the tokens that chose it.

    A pair is `token * num_chosen + choice`. A group is one expert and up to `MAX_CPU_TOKENS` of its pairs.
    """

    # [groups, 3 + matrices]: the expert, its first and stop in `pairs`, and the offset of each matrix.
    # The groups' pairs follow each other without gaps.
    groups: IntTable
    placed: Array  # the same, in the site's memory
    pairs: Array  # int32, there too
