"""A mixture of experts. Its router and shared expert are one unit; each routed expert moves by itself."""

from dataclasses import dataclass, field
from typing import ClassVar

from offload.layers.residual import ResidualBlock
from offload.ops.linear import MLP, Activation, Linear, Norm, Widths
from offload.ops.moe import Experts, Routing


@dataclass(frozen=True, eq=False)
class MoE(ResidualBlock):
    router: Linear
    routing: Routing
    experts: Experts = field(metadata={"own": False})
    shared: MLP | None = None
    shared_gate: Linear | None = None
    router_norm: Norm | None = None  # this and the next replace the junction's
    shared_norm: Norm | None = None
    shared_output_norm: Norm | None = None
    experts_output_norm: Norm | None = None
    num_visits: ClassVar[int] = 2

    @property
    def widths(self) -> Widths:
        routed = [(name, width * self.routing.top_k) for name, width in self.experts.mlp.widths]
        return [*super().widths, *routed, *(self.shared.widths if self.shared else []), ("gate", 1)]

    @property
    def activations(self) -> list[Activation]:
        gates = [Activation.SIGMOID] * bool(self.shared_gate)
        return [*super().activations, self.experts.mlp.activation, *gates]
