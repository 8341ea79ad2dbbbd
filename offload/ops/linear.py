"""What units are made of: matrices, norms and small vectors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offload.ops.device import Array
from offload.quant.formats import Format, TensorInfo
from offload.sizes import ceil_div

CLAMP_LIMIT, CLAMP_SLOPE = 7.0, 1.702
ROOT_FLOOR = 1e-6
SCALE_BLOCK = 128  # the side of the square of FP8 weights that share a scale


class Activation(IntEnum):
    SILU = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3
    SIGMOID = 4
    ROOT_SIGMOID = 5  # of the signed square root, of no less than ROOT_FLOOR
    CLAMPED = 6  # gate * sigmoid(CLAMP_SLOPE * gate) * (up + 1), with both clamped at CLAMP_LIMIT
    CLAMPED_PAIRS = 7  # the same, where each gate is followed by its up


@dataclass(frozen=True, eq=False)
class Vector:
    """A small tensor that stays resident in float32, as `adjust` leaves it."""

    tensor: TensorInfo
    adjust: Callable[[np.ndarray], np.ndarray] | None = None
    following: tuple[TensorInfo, ...] = ()  # more of the same shape, which lie after it

    @property
    def tensors(self) -> tuple[TensorInfo, ...]:
        return (self.tensor, *self.following)


@dataclass(frozen=True, eq=False)
class Norm:
    """LayerNorm if it centres its input, otherwise RMSNorm."""

    weight: Vector | None
    bias: Vector | None
    eps: float
    centred: bool = False


class WeightKind(NamedTuple):
    """Of a matrix: what decides the kernel that multiplies it."""

    format: Format
    transposed: bool = False

    def __str__(self) -> str:
        return f"{self.format}{' transposed' * self.transposed}"


@dataclass(frozen=True, eq=False)
class Linear:
    weight: TensorInfo  # [outputs, inputs], or the reverse if transposed
    bias: Vector | None = None
    transposed: bool = False
    scales: Vector | None = None  # of FP8: one for each block of the stored matrix, by rows

    @classmethod
    def sample(cls, kind: WeightKind, num_outputs: int, num_inputs: int) -> "Linear":
        """One that lies in no file, for trying a kernel."""
        shape = (num_inputs, num_outputs) if kind.transposed else (num_outputs, num_inputs)
        return cls(TensorInfo("sample", Path(), 0, shape, kind.format), transposed=kind.transposed)

    @cached_property
    def kind(self) -> WeightKind:
        return WeightKind(self.weight.format, self.transposed)

    @property
    def scales_shape(self) -> tuple[int, int]:
        return ceil_div(self.weight.shape[0], SCALE_BLOCK), ceil_div(self.weight.shape[1], SCALE_BLOCK)

    @property
    def num_outputs(self) -> int:
        return self.weight.shape[self.transposed]

    @property
    def num_inputs(self) -> int:
        return self.weight.shape[not self.transposed]


def total_outputs(linears: tuple[Linear, ...]) -> int:
    return sum(linear.num_outputs for linear in linears)


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer in memory, still encoded."""

    spec: Linear
    data: Array  # bytes: [stored rows, bytes of a row]
    bias: Array | None
    scales: Array | None = None  # of FP8, flat. Without any, all are 1


@dataclass(frozen=True, slots=True)
class NormWeights:
    spec: Norm
    weight: Array | None
    bias: Array | None


@dataclass(frozen=True, eq=False)
class PerHeadLinear:
    """A matrix for each head: rows `first_row` on of each head's equal share of `stack`."""

    stack: Linear
    first_row: int
    shape: tuple[int, int]
    transposed: bool

    @cached_property
    def linear(self) -> Linear:
        """The shape of one head's."""
        return Linear(replace(self.stack.weight, shape=self.shape), transposed=self.transposed)


Widths = list[tuple[str, int]]  # working buffers by name, with the floats that one token needs there


@dataclass(frozen=True, eq=False)
class MLP:
    inputs: tuple[Linear, ...]  # give the values to activate, then (if gated) the values that those multiply
    output: Linear
    activation: Activation

    @cached_property
    def inner_size(self) -> int:
        return total_outputs(self.inputs)

    @property
    def widths(self) -> Widths:
        return [("inner", self.inner_size), ("mixed", self.output.num_inputs)]
