"""The mixture-of-experts (MoE) block.

Its router and its shared expert are one unit, while each routed expert is cached and moved by itself. The
whole sweep is routed before any expert runs, so that each expert is fetched and run once.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from offload.layers.builder import DeviceContext, HiddenState, Per, UnitBuilder
from offload.layers.experts import load_experts
from offload.layers.loading import Scope
from offload.layers.mlp import gate_up, load_mlp
from offload.layers.residual import Residual, ResidualBlock
from offload.ops.device import Array
from offload.ops.linear import MLP, Activation, Linear, Matrix, Norm, num_weights
from offload.ops.moe import Experts, ExpertWeights, Routing, RoutingWeights
from offload.ops.program import RunExperts


@dataclass(frozen=True)
class MoEShape:
    routing: Routing  # still without its vectors
    expert_size: int
    shared_size: int = 0

    def load(self, scope: Scope) -> "MoE":
        hidden = scope.arch.hidden_size
        num_experts = self.routing.num_experts
        residual = Residual.load(scope, "ffn")
        shared_norm = None
        if "experts_norm" in scope:  # The block's usual norm then belongs to the shared expert alone.
            shared_norm = residual.norm
            residual = replace(residual, norm=scope.norm("experts_norm", hidden))
        router_norm = None
        if "router_scale" in scope:
            weight = scope.vector("router_scale", hidden, adjust=lambda scale: scale * hidden**-0.5)
            router_norm = Norm(weight, None, scope.arch.norm_eps)
        return MoE(
            name=f"layer {scope.layer} MoE",
            residual=residual,
            router=scope.linear("router", num_experts, hidden),
            routing=replace(
                self.routing,
                bias=scope.optional_vector("routing_bias", num_experts),
                gains=scope.optional_vector("routing_gains", num_experts),
            ),
            experts=load_experts(scope, num_experts, self.expert_size),
            shared=load_mlp(scope, "shared_", self.shared_size) if self.shared_size else None,
            shared_gate=scope.linear("shared_share", 1, hidden) if "shared_share" in scope else None,
            router_norm=router_norm,
            shared_norm=shared_norm,
            shared_output_norm=scope.optional_norm("shared_output_norm", hidden),
            experts_output_norm=scope.optional_norm("experts_output_norm", hidden),
        )


@dataclass(frozen=True, eq=False)
class MoE(ResidualBlock):
    router: Linear
    routing: Routing
    experts: Experts = field(metadata={"own": False})
    shared: MLP | None = None
    shared_gate: Linear | None = None
    router_norm: Norm | None = None  # replaces the residual's norm for the router
    shared_norm: Norm | None = None  # replaces it for the shared expert
    shared_output_norm: Norm | None = None
    experts_output_norm: Norm | None = None

    num_visits: ClassVar[int] = 2

    @cached_property
    def num_active_weights(self) -> int:
        return num_weights(self.linears) + self.routing.top_k * num_weights(self.experts.linears)

    def forward(self, build: UnitBuilder, hidden: HiddenState) -> None:
        program = build.program
        if not hidden.num_rows:
            return
        normed = build.scratch("routed", hidden.num_rows, self.router.num_inputs, Per.SWEEP_TOKEN)
        following = self._following_router(build)
        scores = self._score(build, hidden, normed, following)
        topk_ids, topk_weights = self._route(program.cpu, scores[: len(normed)], "topk")
        prefetch = None
        if following:
            likely_ids, _ = following[0]._route(program.cpu, scores[len(normed) :], "next topk")
            prefetch = following[0], likely_ids

        mlp = self.experts.mlp
        micro_batch_pairs = min(len(normed), program.micro_batch_tokens) * self.routing.top_k
        sums = build.scratch("sums", len(normed), normed.shape[1], Per.SWEEP_TOKEN)
        run = RunExperts(
            device=build.device.tier,
            layer=self,
            weights=self.expert_weights(build.device),
            x=normed,
            topk_ids=topk_ids,
            topk_weights=topk_weights,
            inner=build.scratch("inner", micro_batch_pairs, mlp.inner_size),
            mixed=build.scratch("mixed", micro_batch_pairs, mlp.output.num_inputs),
            results=build.scratch("results", topk_ids.size, normed.shape[1], Per.SWEEP_TOKEN),
            out=sums,
            prefetch=prefetch,
            resident=program.resident_experts(self),
        )
        program.emit(run)

        for first, x in hidden.visit(build.device.tier):
            rows = slice(first, first + len(x))
            if self.experts_output_norm:
                build.normalize(sums[rows], self.experts_output_norm, sums[rows])
            if self.shared:
                build.kernels.add(sums[rows], self._shared_expert(build, self.shared, x, normed[rows]))
            self.residual.add_residual(build, first, x, sums[rows])

    def expert_weights(self, device: DeviceContext) -> ExpertWeights:
        linears = self.experts.linears
        biases = [device.vector(linear.bias) for linear in linears]
        scales = [device.vector(linear.scales) for linear in linears]
        return ExpertWeights(self.experts, self.routing.top_k, device.arena, biases, scales)

    def _following_router(self, build: UnitBuilder) -> tuple["MoE", Matrix] | None:
        """Return the next MoE layer and its router, if that can predict here which experts to prefetch."""
        unit = build.program.prefetch_target(self)
        if not isinstance(unit, MoE) or unit.routing.num_experts != self.routing.num_experts:
            return None
        weights = build.program.resident(unit)
        if not weights or weights.device is not build.device.tier:
            return None
        return unit, weights.matrices[unit.router]

    def _score(
        self, build: UnitBuilder, hidden: HiddenState, normed: Array, following: tuple["MoE", Matrix] | None
    ) -> Array:
        """Fill `normed`, and return this router's scores in RAM, followed by those of the next router."""
        count = len(normed)
        num_rows = 2 * count if following else count
        scores = build.scratch("scores", num_rows, self.routing.num_experts, Per.SWEEP_TOKEN)
        for first, x in hidden.visit(build.device.tier):
            rows = slice(first, first + len(x))
            own = self.residual.pre_norm(build, first, x, normed[rows])
            router_input = build.normalize(x, self.router_norm, "normed") if self.router_norm else own
            build.linear(router_input, (self.router,), scores[rows])
            if following:
                unit, router = following
                if not unit.residual.streams:
                    own = build.normalize(x, unit.router_norm or unit.residual.norm, "normed")
                build.kernels.linear(own, [router], scores[count:][rows])
        return build.program.to_device(scores, build.device, build.program.cpu, "scores", Per.SWEEP_TOKEN)

    def _route(self, cpu: DeviceContext, scores: Array, name: str) -> tuple[Array, Array]:
        routing = self.routing
        topk_ids = cpu.scratch(f"{name} ids", len(scores), routing.top_k, Per.SWEEP_TOKEN).view(np.int32)
        topk_weights = cpu.scratch(f"{name} weights", len(scores), routing.top_k, Per.SWEEP_TOKEN)
        weights = RoutingWeights(routing, cpu.vector(routing.bias), cpu.vector(routing.gains))
        cpu.kernels.route(scores, weights, topk_ids, topk_weights)
        return topk_ids, topk_weights

    def _shared_expert(self, build: UnitBuilder, mlp: MLP, x: Array, normed: Array) -> Array:
        if self.shared_norm:
            normed = build.normalize(x, self.shared_norm, "normed")
        gates = build.linear(normed, (self.shared_gate,), "gate") if self.shared_gate else None
        result = build.linear(gate_up(build, mlp, normed), (mlp.output,), "normed")
        if gates is not None:
            build.kernels.multiply(result, build.activate(gates, Activation.SIGMOID))
        if self.shared_output_norm:
            build.normalize(result, self.shared_output_norm, result)
        return result
