"""Feed-forward blocks: dense ones, and mixtures of experts."""

from dataclasses import replace

from offload.layers.mlp import FeedForward
from offload.layers.moe import MoE
from offload.models.architecture import MoEShape
from offload.models.assembly.claims import Scope
from offload.models.assembly.experts import experts
from offload.models.assembly.junctions import residual
from offload.ops.linear import MLP, Norm


def feed_forward(scope: Scope, size: int) -> FeedForward:
    return FeedForward(f"layer {scope.layer} feed-forward", residual(scope, "ffn"), _mlp(scope, "", size))


def mixture(scope: Scope, shape: MoEShape) -> MoE:
    hidden, num_experts = scope.arch.hidden_size, shape.routing.num_experts
    joint, shared_norm = residual(scope, "ffn"), None
    if "experts_norm" in scope:  # then the block's usual norm is the shared expert's alone
        joint, shared_norm = replace(joint, norm=scope.norm("experts_norm", hidden)), joint.norm
    return MoE(
        name=f"layer {scope.layer} mixture",
        residual=joint,
        router=scope.linear("router", num_experts, hidden),
        routing=replace(
            shape.routing,
            bias=scope.optional_vector("routing_bias", num_experts),
            gains=scope.optional_vector("routing_gains", num_experts),
        ),
        experts=experts(scope, num_experts, shape.expert_size),
        shared=_mlp(scope, "shared_", shape.shared_size) if shape.shared_size else None,
        shared_gate=scope.linear("shared_share", 1, hidden) if "shared_share" in scope else None,
        router_norm=_router_norm(scope) if "router_scale" in scope else None,
        shared_norm=shared_norm,
        shared_output_norm=scope.optional_norm("shared_output_norm", hidden),
        experts_output_norm=scope.optional_norm("experts_output_norm", hidden),
    )


def _mlp(scope: Scope, stem: str, size: int) -> MLP:
    hidden = scope.arch.hidden_size
    inputs = tuple(scope.linear(stem + role, size, hidden) for role in ("gate", "up") if stem + role in scope)
    return MLP(inputs, scope.linear(stem + "down", hidden, size), scope.arch.activation)


def _router_norm(scope: Scope) -> Norm:
    hidden = scope.arch.hidden_size
    weight = scope.vector("router_scale", hidden, adjust=lambda scale: scale * hidden**-0.5)
    return Norm(weight, None, scope.arch.norm_eps)
