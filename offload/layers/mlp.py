"""The dense feed-forward block."""

from dataclasses import dataclass

from offload.layers.builder import HiddenState, UnitBuilder
from offload.layers.loading import Scope
from offload.layers.residual import Residual, ResidualBlock
from offload.ops.device import Array
from offload.ops.linear import MLP


@dataclass(frozen=True)
class MLPShape:
    size: int

    def load(self, scope: Scope) -> "FeedForward":
        residual = Residual.load(scope, "ffn")
        return FeedForward(f"layer {scope.layer} feed-forward", residual, load_mlp(scope, "", self.size))


@dataclass(frozen=True, eq=False)
class FeedForward(ResidualBlock):
    mlp: MLP

    def forward(self, build: UnitBuilder, hidden: HiddenState) -> None:
        for first, x in hidden.visit(build.device.tier):
            mixed = gate_up(build, self.mlp, self.residual.pre_norm(build, first, x))
            self.residual.add_projection(build, first, x, mixed, self.mlp.output)


def load_mlp(scope: Scope, stem: str, size: int) -> MLP:
    hidden = scope.arch.hidden_size
    inputs = tuple(scope.linear(stem + role, size, hidden) for role in ("gate", "up") if stem + role in scope)
    return MLP(inputs, scope.linear(stem + "down", hidden, size), scope.arch.activation)


def gate_up(build: UnitBuilder, mlp: MLP, x: Array) -> Array:
    """Emit all of an MLP but its down projection."""
    mixed = build.scratch("mixed", len(x), mlp.output.num_inputs)
    build.kernels.activate(build.linear(x, mlp.inputs, "inner"), mlp.activation, mixed)
    return mixed
