"""TODO."""

from dataclasses import dataclass

from offload.layers.residual import ResidualBlock
from offload.ops.linear import Activation, Linear, Norm, Widths
from offload.ops.recurrent import Convolution, DeltaRule


@dataclass(frozen=True, eq=False)
class DeltaNet(ResidualBlock):
    convolution: Convolution  # of the queries, keys and values
    rule: DeltaRule
    inputs: tuple[Linear, ...]
    gate: Linear
    gate_activation: Activation
    head_norm: Norm
    output: Linear

    @property
    def widths(self) -> Widths:
        wide, narrow = self.rule.input_size, self.rule.output_size
        return [*super().widths, ("inner", wide), ("spare", wide), ("mixed", narrow), ("gate", narrow)]
