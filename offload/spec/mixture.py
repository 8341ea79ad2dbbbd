"""A mixture of experts. Its router and shared expert are one unit; each routed expert moves by itself."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from offload.sizes import round_up
from offload.spec.parts import Activation, Linear, Norm, Vector
from offload.spec.units import Block, Mlp, Widths
from offload.system import IO_ALIGNMENT

MAX_WAVE_GROUPS = 64  # in one call of the experts' kernel


@dataclass(frozen=True, eq=False)
class Routing:
    num_experts: int
    num_chosen: int
    sigmoid: bool = False  # of each score. Otherwise their softmax
    normalized: bool = True  # the chosen shares add up to 1, before the gains
    gain: float = 1.0
    num_groups: int = 1  # each ranked by its two best experts
    num_chosen_groups: int = 1
    bias: Vector | None = None  # counts for the choice only
    gains: Vector | None = None  # by expert


@dataclass(frozen=True, eq=False)
class Stored:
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

    mlp: Mlp  # the shapes of each. A bias, or scales, have a part for every expert
    # For each matrix: its tensor, or if it is split, its scales and its quants, to be joined once read.
    stored: tuple[tuple[Stored, ...], ...]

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


@dataclass(frozen=True, eq=False)
class Mixture(Block):
    router: Linear
    routing: Routing
    experts: Experts = field(metadata={"own": False})
    shared: Mlp | None = None
    shared_gate: Linear | None = None
    router_norm: Norm | None = None  # this and the next replace the junction's
    shared_norm: Norm | None = None
    shared_output_norm: Norm | None = None
    experts_output_norm: Norm | None = None
    num_visits: ClassVar[int] = 2

    @property
    def widths(self) -> Widths:
        routed = [(name, width * self.routing.num_chosen) for name, width in self.experts.mlp.widths]
        return [*super().widths, *routed, *(self.shared.widths if self.shared else []), ("gate", 1)]

    @property
    def activations(self) -> list[Activation]:
        gates = [Activation.SIGMOID] * bool(self.shared_gate)
        return [*super().activations, self.experts.mlp.activation, *gates]
