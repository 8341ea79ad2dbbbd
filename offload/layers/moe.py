"""The mixture-of-experts (MoE) block.

Its router and its shared expert are one unit, while each routed expert is cached and moved by itself. The
whole sweep is routed before any expert runs, so that each expert is fetched and run once.

When a GPU decodes, one copy brings down the scores and the experts' input, and the host waits only for that.
One small upload then tells the GPU its experts, while the CPU runs the others. The CPU's sum is uploaded
without a wait, and one kernel adds both sums and the shared expert to the residual.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from offload.layers import hash_routing
from offload.layers.builder import DeviceContext, HiddenState, Per, ProgramBuilder, UnitBuilder
from offload.layers.experts import load_experts
from offload.layers.loading import Scope
from offload.layers.mlp import gate_up, load_mlp
from offload.layers.residual import Residual, ResidualBlock
from offload.ops.device import Array, Tier
from offload.ops.fused import (
    ExpertSums,
    InputNorm,
    Projection,
    SharedExpert,
    finish_shared_expert,
    normalize_input,
    sum_experts,
)
from offload.ops.linear import MLP, Activation, Linear, Matrix, Norm, num_weights
from offload.ops.moe import Experts, ExpertWeights, Routing, RoutingWeights
from offload.ops.program import Copy, Record, RunExperts, Wait


@dataclass(frozen=True)
class MoEShape:
    routing: Routing  # still without its vectors
    expert_size: int
    shared_size: int = 0
    latent_size: int = 0  # the width of the routed experts' input and output, if it is not the hidden size
    has_table: bool = False  # for hash routing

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
                bias=None if self.has_table else scope.optional_vector("routing_bias", num_experts),
                table=hash_routing.load_table(scope, self.routing) if self.has_table else None,
                gains=scope.optional_vector("routing_gains", num_experts),
            ),
            experts=load_experts(scope, num_experts, self.expert_size, self.latent_size),
            latent=self._load_latent(scope) if self.latent_size else None,
            shared=load_mlp(scope, "shared_", self.shared_size) if self.shared_size else None,
            shared_gate=scope.linear("shared_share", 1, hidden) if "shared_share" in scope else None,
            router_norm=router_norm,
            shared_norm=shared_norm,
            shared_output_norm=scope.optional_norm("shared_output_norm", hidden),
            experts_output_norm=scope.optional_norm("experts_output_norm", hidden),
        )

    def _load_latent(self, scope: Scope) -> "LatentProjections":
        hidden = scope.arch.hidden_size
        return LatentProjections(
            input=scope.linear("experts_input", self.latent_size, hidden),
            output=scope.linear("experts_output", hidden, self.latent_size),
        )


@dataclass(frozen=True, eq=False)
class LatentProjections:
    """The matrices before and after routed experts that are narrower than the hidden state."""

    input: Linear
    output: Linear


class _Routed(NamedTuple):
    """The experts' input and the scores lie together, so that one copy brings both down from the GPU."""

    whole: Array
    x: Array  # [tokens, hidden or latent channels]
    scores: Array  # [tokens, experts], followed by as many rows from the next router if there is a prefetch


class _SharedRows(NamedTuple):
    """What the shared expert keeps for every token of the sweep."""

    mlp: MLP
    x: Array  # its input
    gate: Array | None
    mixed: Array


@dataclass(frozen=True, eq=False)
class MoE(ResidualBlock):
    router: Linear
    routing: Routing
    experts: Experts = field(metadata={"own": False})
    latent: LatentProjections | None = None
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
        """Emit the layer. The host waits once, for the scores, while a GPU starts on the shared expert."""
        program = build.program
        num_tokens = hidden.num_rows
        if not num_tokens:
            return
        following = self._following_router(build)
        here = self._routed(build.device, num_tokens, with_next=bool(following))
        in_ram = self._routed(program.cpu, num_tokens, with_next=bool(following))
        shared = self._shared_rows(build, here.x)
        topk_ids, topk_weights = self._topk(program.cpu, num_tokens, "topk")
        own_weights = program.own_topk_weights(topk_weights)
        parts = self._score(build, hidden, here, following, shared)

        on_gpu = build.device.tier is Tier.GPU
        if on_gpu:
            needs_x = Tier.CPU in own_weights
            program.emit(Copy(in_ram.whole, here.whole) if needs_x else Copy(in_ram.scores, here.scores))
            program.emit(Record())
        if shared:
            for rows in parts:
                gate_up(build, shared.mlp, shared.x[rows], shared.mixed[rows])
        if on_gpu:
            program.emit(Wait())
        elif Tier.GPU in own_weights:
            program.to_device(here.x, program.cpu, program.devices[Tier.GPU], "routed", Per.SWEEP_TOKEN)

        self._route(program, in_ram.scores[:num_tokens], topk_ids, topk_weights)
        prefetch = None
        if following:
            likely = self._topk(program.cpu, num_tokens, "next topk")
            following[0]._route(program, in_ram.scores[num_tokens:], *likely)
            prefetch = following[0], likely[0]

        mlp = self.experts.mlp
        micro_batch_pairs = min(num_tokens, program.micro_batch_tokens) * self.routing.top_k
        run = RunExperts(
            device=build.device.tier,
            layer=self,
            weights=self.expert_weights(build.device),
            x=here.x,
            topk_ids=topk_ids,
            topk_weights=topk_weights,
            inner=build.scratch("inner", micro_batch_pairs, mlp.inner_size),
            mixed=build.scratch("mixed", micro_batch_pairs, mlp.output.num_inputs),
            results=build.scratch("results", topk_ids.size, here.x.shape[1], Per.SWEEP_TOKEN),
            own_weights=own_weights,
            prefetch=prefetch,
        )
        program.emit(run)
        self._add_results(build, hidden, run, shared)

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

    def _routed(self, device: DeviceContext, num_tokens: int, *, with_next: bool) -> _Routed:
        width = self.experts.mlp.output.num_outputs
        num_scores = self.routing.num_experts * (2 if with_next else 1)
        whole = device.scratch("routed", num_tokens, width + num_scores, Per.SWEEP_TOKEN).reshape(-1)
        x = whole[: num_tokens * width].reshape(num_tokens, width)
        return _Routed(whole, x, whole[num_tokens * width :].reshape(-1, self.routing.num_experts))

    def _shared_rows(self, build: UnitBuilder, routed: Array) -> _SharedRows | None:
        def rows(name: str, width: int) -> Array:
            return build.scratch(name, len(routed), width, Per.SWEEP_TOKEN)

        if not self.shared:
            return None
        has_own_input = self.shared_norm or self.latent
        return _SharedRows(
            mlp=self.shared,
            x=rows("shared input", self.router.num_inputs) if has_own_input else routed,
            gate=rows("shared gate", 1) if self.shared_gate else None,
            mixed=rows("shared expert", self.shared.output.num_inputs),
        )

    def _topk(self, cpu: DeviceContext, num_tokens: int, name: str) -> tuple[Array, Array]:
        shape = num_tokens, self.routing.top_k
        topk_ids = cpu.scratch(f"{name} ids", *shape, Per.SWEEP_TOKEN).view(np.int32)
        return topk_ids, cpu.scratch(f"{name} weights", *shape, Per.SWEEP_TOKEN)

    def _score(
        self,
        build: UnitBuilder,
        hidden: HiddenState,
        out: _Routed,
        following: tuple["MoE", Matrix] | None,
        shared: _SharedRows | None,
    ) -> list[slice]:
        """Fill `out` and the shared expert's input and gate, and return each micro-batch's rows."""
        parts = []
        for first, x in hidden.visit(build.device.tier):
            rows = slice(first, first + len(x))
            parts.append(rows)
            block_input = out.x[rows]
            if self.latent:
                block_input = shared.x[rows] if shared else "spare"
            source, norm = self.residual.fused_input(build, first, x, block_input)
            # The projections that need no norm of their own share a launch.
            by_norm: dict[Norm | None, list[Projection]] = defaultdict(list)
            by_norm[self.router_norm].append(build.projection((self.router,), out.scores[rows]))
            if self.latent:
                by_norm[None].append(build.projection((self.latent.input,), out.x[rows]))
            if following:
                unit, router = following
                next_norm = None if unit.residual.streams else unit.router_norm or unit.residual.norm
                by_norm[next_norm].append(Projection([router], out.scores[hidden.num_rows :][rows]))
            if shared and self.shared_norm:
                build.normalize(x, self.shared_norm, shared.x[rows])
            if shared and self.shared_gate and shared.gate is not None:
                gate = build.projection((self.shared_gate,), shared.gate[rows], Activation.SIGMOID)
                by_norm[self.shared_norm].append(gate)

            if None in by_norm:
                build.kernels.project(source, by_norm.pop(None), norm)
            else:
                normalize_input(build.kernels, source, norm)
            for own, projections in by_norm.items():
                assert own
                normed = build.scratch("normed", *x.shape)
                build.kernels.project(x, projections, InputNorm(build.device.norm(own), normed))
        return parts

    def _route(self, program: ProgramBuilder, scores: Array, topk_ids: Array, topk_weights: Array) -> None:
        routing = self.routing
        cpu = program.cpu
        counts = hash_routing.count_choices(program, routing, len(scores))
        weights = RoutingWeights(routing, cpu.vector(routing.bias), cpu.vector(routing.gains), counts)
        cpu.kernels.route(scores, weights, topk_ids, topk_weights)

    def _add_results(
        self, build: UnitBuilder, hidden: HiddenState, run: RunExperts, shared: _SharedRows | None
    ) -> None:
        """Each device sums its own experts' results in a fixed order, so their timing changes no bit."""
        program = build.program
        top_k = self.routing.top_k
        remote = None  # the other device's sums
        for tier, weights in run.own_weights.items():
            if tier is not run.device:
                other = program.devices[tier]
                sums = other.scratch("sums", len(run.x), run.x.shape[1], Per.SWEEP_TOKEN)
                other.kernels.combine(
                    other.scratch("results", len(run.results), run.x.shape[1], Per.SWEEP_TOKEN), weights, sums
                )
                remote = program.to_device(sums, other, build.device, "sums", Per.SWEEP_TOKEN)

        for first, x in hidden.visit(run.device):
            rows = slice(first, first + len(x))
            experts = ExpertSums(None, None, None if remote is None else remote[rows])
            if run.device in run.own_weights:
                results = run.results[rows.start * top_k : rows.stop * top_k]
                experts = ExpertSums(results, run.own_weights[run.device][rows], experts.remote)
            if self.latent:
                sums = sum_experts(build.kernels, experts, build.scratch("mixed", len(x), run.x.shape[1]))
                experts = ExpertSums(None, None, build.linear(sums, (self.latent.output,), "spare"))
            shared_expert = None
            if shared:
                shared_expert = SharedExpert(
                    x=shared.mixed[rows],
                    matrix=build.matrices[shared.mlp.output],
                    gate=None if shared.gate is None else shared.gate[rows],
                    scratch=build.scratch("inner", len(x), self.router.num_inputs),
                )
            if self.experts_output_norm or self.shared_output_norm or not self.residual.takes_result_as_is:
                self.residual.add_residual(
                    build, first, x, self._normed_sums(build, experts, shared_expert, len(x))
                )
            else:
                self.residual.add_experts(build, first, x, experts, shared_expert)

    def _normed_sums(
        self, build: UnitBuilder, experts: ExpertSums, shared: SharedExpert | None, num_tokens: int
    ) -> Array:
        sums = sum_experts(
            build.kernels, experts, build.scratch("normed", num_tokens, self.router.num_inputs)
        )
        if self.experts_output_norm:
            build.normalize(sums, self.experts_output_norm, sums)
        if shared:
            result = finish_shared_expert(build.kernels, shared)
            if self.shared_output_norm:
                build.normalize(result, self.shared_output_norm, result)
            build.kernels.add(sums, result)
        return sums
