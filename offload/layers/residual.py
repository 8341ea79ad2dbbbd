"""TODO."""

from dataclasses import dataclass
from functools import cached_property

from offload.layers.base import Unit
from offload.ops.linear import Activation, Linear, Norm, Vector, Widths


@dataclass(frozen=True, eq=False)
class HyperConnections:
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
class DynamicConv:
    """Convolves a block's input, and then its result, along one chain. Nothing precedes its first token."""

    num_taps: int
    taps: Vector  # [input or result, taps, channels], newest first
    changes: Linear  # of the taps, from each token's input, for groups of channels

    @property
    def widths(self) -> Widths:
        size = self.changes.num_inputs
        return [("changes", self.changes.num_outputs), ("spare", size), ("gate", size)]


@dataclass(frozen=True, eq=False)
class Residual:
    """hidden = (hidden + gain * output_norm(block(norm(hidden)))) * sum_gain"""

    norm: Norm
    post_norm: bool = False  # normalize the sum rather than the input
    output_norm: Norm | None = None
    gain: float = 1.0
    sum_gain: Vector | None = None
    streams: HyperConnections | None = None
    filter: DynamicConv | None = None

    @cached_property
    def only_adds(self) -> bool:
        return self.gain == 1 and not self.output_norm and not self.streams and not self.filter


@dataclass(frozen=True, eq=False)
class ResidualBlock(Unit):
    residual: Residual

    @property
    def widths(self) -> Widths:
        parts = self.residual.streams, self.residual.filter
        return [width for part in parts if part for width in part.widths]

    @property
    def activations(self) -> list[Activation]:
        return super().activations + [Activation.SILU, Activation.SIGMOID] * bool(self.residual.streams)


@dataclass(frozen=True, eq=False)
class StreamMerge(ResidualBlock):
    """Blends the streams into one, after the last layer."""
