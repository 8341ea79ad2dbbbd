"""TODO."""

from dataclasses import dataclass

from offload.layers.residual import ResidualBlock
from offload.ops.linear import MLP, Widths


@dataclass(frozen=True, eq=False)
class FeedForward(ResidualBlock):
    mlp: MLP

    @property
    def widths(self) -> Widths:
        return super().widths + self.mlp.widths
