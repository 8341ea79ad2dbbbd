"""The units that every model has, and the way that a block joins the hidden state."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, TypeVar

from offload.spec.parts import Activation, Linear, Norm, Vector, total_outputs
from offload.spec.tensors import TensorInfo

T = TypeVar("T")
Widths = list[tuple[str, int]]  # working buffers by name, with the floats that one token needs there


@dataclass(frozen=True, eq=False)
class Unit:
    """What is placed and moved as one: the matrices in `linears`. Its vectors are always resident."""

    name: str
    num_visits: ClassVar[int] = 1  # to the hidden state, in a sweep

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(dict.fromkeys(find(Linear, self)))

    @cached_property
    def weight_nbytes(self) -> int:
        return sum(linear.weight.nbytes for linear in self.linears)

    @property
    def widths(self) -> Widths:
        return []

    @property
    def activations(self) -> list[Activation]:
        """Those that it names, and those of its gates."""
        return list(find(Activation, self))


def find(kind: type[T], part: object) -> Iterator[T]:
    """Everything of that type among a part's fields, however deep, in their order."""
    if isinstance(part, kind):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from find(kind, item)
    elif dataclasses.is_dataclass(part) and not isinstance(part, TensorInfo):
        for field in dataclasses.fields(part):
            if field.metadata.get("own", True):
                yield from find(kind, getattr(part, field.name))


@dataclass(frozen=True, eq=False)
class Streams:
    """Hyper-connections: the hidden state is `count` streams, which learned gates blend and feed."""

    count: int
    weight: Vector  # of the norm, over all streams
    down: Linear
    feed: Linear | None
    up: Linear

    @property
    def widths(self) -> Widths:
        size = self.up.num_outputs
        return [("inner", size), ("gate", size), ("mixed", self.down.num_outputs)]


@dataclass(frozen=True, eq=False)
class Filter:
    """Convolves a block's input, and then its result, along one chain. Nothing precedes its first token."""

    num_taps: int
    taps: Vector  # [input or result, taps, channels], newest first
    changes: Linear  # of the taps, from each token's input, for groups of channels

    @property
    def widths(self) -> Widths:
        size = self.changes.num_inputs
        return [("changes", self.changes.num_outputs), ("spare", size), ("gate", size)]


@dataclass(frozen=True, eq=False)
class Junction:
    """hidden = (hidden + gain * output_norm(block(norm(hidden)))) * sum_gain"""

    norm: Norm
    post_norm: bool = False  # normalize the sum rather than the input
    output_norm: Norm | None = None
    gain: float = 1.0
    sum_gain: Vector | None = None
    streams: Streams | None = None
    filter: Filter | None = None

    @cached_property
    def only_adds(self) -> bool:
        return self.gain == 1 and not self.output_norm and not self.streams and not self.filter


@dataclass(frozen=True, eq=False)
class Block(Unit):
    junction: Junction

    @property
    def widths(self) -> Widths:
        parts = self.junction.streams, self.junction.filter
        return [width for part in parts if part for width in part.widths]

    @property
    def activations(self) -> list[Activation]:
        return super().activations + [Activation.SILU, Activation.SIGMOID] * bool(self.junction.streams)


@dataclass(frozen=True, eq=False)
class Mlp:
    inputs: tuple[Linear, ...]  # give the values to activate, then (if gated) the values that those multiply
    output: Linear
    activation: Activation

    @cached_property
    def inner_size(self) -> int:
        return total_outputs(self.inputs)

    @property
    def widths(self) -> Widths:
        return [("inner", self.inner_size), ("mixed", self.output.num_inputs)]


@dataclass(frozen=True, eq=False)
class FeedForward(Block):
    mlp: Mlp

    @property
    def widths(self) -> Widths:
        return super().widths + self.mlp.widths


@dataclass(frozen=True, eq=False)
class Merge(Block):
    """Blends the streams into one, after the last layer."""


@dataclass(frozen=True, eq=False)
class Projection(Unit):
    linear: Linear


@dataclass(frozen=True, eq=False)
class Fusion(Unit):
    """Makes a prediction head's input from a token's embedding and each stream of the state before it."""

    embedding_norm: Norm
    norm: Norm  # of one stream, without the weight that follows
    weight: Vector
    matrices: tuple[Linear, ...]  # one for the embedding and a stream side by side, or one for each

    @property
    def widths(self) -> Widths:
        size = self.matrices[0].num_outputs
        return [("inner", 2 * size), ("mixed", size)]


@dataclass(frozen=True, eq=False)
class HeadBlock(Projection):
    """A block of rows of the output head."""

    first_token_id: int
