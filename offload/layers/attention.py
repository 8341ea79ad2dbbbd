"""The units that pass information between tokens, and so keep state."""

from dataclasses import dataclass

from offload.layers.residual import ResidualBlock
from offload.ops.attention import Heads
from offload.ops.linear import Activation, Linear, Widths


@dataclass(frozen=True, eq=False)
class Attention(ResidualBlock):
    heads: Heads
    inputs: tuple[Linear, ...]  # their results lie side by side
    output: Linear
    gated: bool = False  # each query is followed by a gate for its head's result
    index_inputs: tuple[Linear, ...] = ()

    @property
    def widths(self) -> Widths:
        heads = self.heads
        own = [("inner", heads.input_size), ("mixed", heads.output_size)]
        own += [("spare", heads.input_size + heads.output_size), ("gate", heads.output_size)] * self.gated
        return super().widths + own + ([("spare", heads.indexer.width)] if heads.indexer else [])

    @property
    def activations(self) -> list[Activation]:
        return super().activations + [Activation.SIGMOID] * self.gated
