"""A mixture of experts. The whole sweep is routed first, so that each expert is fetched and run once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from offload.executor.forward.hidden import Hidden
from offload.executor.forward.step import Step
from offload.layers.base import UnitWeights
from offload.layers.moe import MoE
from offload.memory.context import DeviceContext, DeviceContexts
from offload.ops.batch import MAX_CPU_TOKENS
from offload.ops.device import Array, Tier
from offload.ops.linear import Activation
from offload.ops.moe import MAX_EXPERT_GROUPS, ExpertBatch, ExpertWeights, RoutingWeights

Pairs = Mapping[int, list[int]]  # by expert: `token * num_chosen + choice`


class Mixing:
    """One mixture's part in every sweep."""

    def __init__(self, unit: MoE, sites: DeviceContexts) -> None:
        self.unit, self._sites, self._host = unit, sites, sites[Tier.CPU]
        routing, experts = unit.routing, unit.experts
        self._routing = RoutingWeights(
            routing, self._host.vector(routing.bias), self._host.vector(routing.gains)
        )
        self._weights = {
            tier: ExpertWeights(
                experts,
                routing.top_k,
                site.arena,
                [site.vector(each.bias) for each in experts.linears],
                [site.vector(each.scales) for each in experts.linears],
            )
            for tier, site in sites.items()
        }

    def run(self, step: Step, hidden: Hidden, num_tokens: int, following: "Mixing | None") -> None:
        """`following` is the next mixture, if it takes the same tokens."""
        unit, source = self.unit, step.sweep.experts
        ahead = (
            step.sweep.resident.get(following.unit) if following and source.lacks(following.unit) else None
        )
        routed = step.buffer("routed", num_tokens, unit.router.num_inputs)
        scores, guessed = self._score(
            step, hidden, routed, ahead if ahead and ahead.site is step.site.tier else None
        )
        choices, shares = self._route(scores)
        pairs = _by_expert(choices)
        homes = source.request(unit, {expert: len(own) for expert, own in pairs.items()})
        if following and len(guessed):
            # By columns, so that the likeliest are read first.
            source.guess(following.unit, list(dict.fromkeys(following._route(guessed)[0].T.ravel().tolist())))
        sums = self._mix(step, routed, pairs, homes, choices, shares)
        for first, x in hidden.visit(step.site.tier):
            rows = slice(first, first + len(x))
            step.join(unit.residual, first, x, self._with_shared(step, x, routed[rows], sums[rows]))

    def _score(
        self, step: Step, hidden: Hidden, routed: Array, ahead: UnitWeights | None
    ) -> tuple[Array, Array]:
        """In RAM: this router's scores, and those of the next on the same hidden state."""
        unit, count = self.unit, len(routed)
        scores = step.buffer("scores", count * (1 + bool(ahead)), unit.routing.num_experts)
        for first, x in hidden.visit(step.site.tier):
            rows = slice(first, first + len(x))
            normed = step.enter(unit.residual, first, x, routed[rows])
            own = step.normalize(x, unit.router_norm, "normed") if unit.router_norm else normed
            step.linear(own, (unit.router,), scores[rows])
            if ahead and isinstance(other := ahead.unit, MoE):
                if not other.residual.streams:
                    normed = step.normalize(x, other.router_norm or other.residual.norm, "normed")
                step.kernels.linear(normed, [ahead.matrices[other.router]], scores[count:][rows])
        scores = self._sites.bring(scores, step.site, self._host, "scores")
        return scores[:count], scores[count:]

    def _route(self, scores: Array) -> tuple[np.ndarray, np.ndarray]:
        shape = len(scores), self.unit.routing.top_k
        choices, shares = np.empty(shape, np.int32), np.empty(shape, np.float32)
        self._host.kernels.route(scores, self._routing, choices, shares)
        return choices, shares

    def _mix(
        self,
        step: Step,
        routed: Array,
        pairs: Pairs,
        homes: Mapping[int, Tier],
        choices: Array,
        shares: Array,
    ) -> Array:
        """Each site sums its own results in a fixed order, so the order of arrival changes no bit."""
        size, mlp, inputs = routed.shape[1], self.unit.experts.mlp, {}
        for tier in set(homes.values()):  # before any work, which a crossing would wait for
            inputs[tier] = self._sites.bring(routed, step.site, self._sites[tier], "routed")
            self._sites[tier].routes.clear()
        most = step.sweep.micro_batch_tokens * choices.shape[1]
        for tier, offsets in step.sweep.experts.arrivals():
            site = self._sites[tier]
            results = site.buffer("results", choices.size, size)
            for groups, members in _waves(pairs, offsets, most):
                inner = site.buffer("inner", len(members), mlp.inner_size)
                mixed = site.buffer("mixed", len(members), mlp.output.num_inputs)
                expert_batch = ExpertBatch(groups, *site.routes.put(groups, members))
                site.kernels.experts(inputs[tier], self._weights[tier], expert_batch, inner, mixed, results)

        if len(inputs) == 1:
            site = self._sites[next(iter(inputs))]
            return self._sites.bring(_combined(site, shares, size), site, step.site, "sums")
        is_here = np.isin(choices, [expert for expert, tier in homes.items() if tier is step.site.tier])
        other = next(site for site in self._sites.values() if site is not step.site)
        sums = _combined(step.site, shares * is_here, size)
        sums += self._sites.bring(_combined(other, shares * ~is_here, size), other, step.site, "results")
        return sums

    def _with_shared(self, step: Step, x: Array, normed: Array, sums: Array) -> Array:
        unit = self.unit
        if unit.experts_output_norm:
            step.normalize(sums, unit.experts_output_norm, sums)
        if not unit.shared:
            return sums
        if unit.shared_norm:
            normed = step.normalize(x, unit.shared_norm, "normed")
        gate = step.linear(normed, (unit.shared_gate,), "gate") if unit.shared_gate else None
        result = step.linear(step.expand(normed, unit.shared), (unit.shared.output,), "normed")
        if gate is not None:
            result *= step.activated(gate, Activation.SIGMOID)
        if unit.shared_output_norm:
            step.normalize(result, unit.shared_output_norm, result)
        sums += result
        return sums


def _by_expert(choices: np.ndarray) -> Pairs:
    pairs = defaultdict(list)
    for pair, expert in enumerate(choices.ravel().tolist()):
        pairs[expert].append(pair)
    return pairs


def _waves(pairs: Pairs, offsets: Mapping[int, Sequence[int]], most: int) -> Iterator[tuple[Array, Array]]:
    """The groups and pairs of as few waves as hold these experts, with at most that many pairs in each."""
    groups: list[tuple[int, ...]] = []
    members: list[int] = []
    size = min(most, MAX_CPU_TOKENS)
    for expert, places in offsets.items():
        for start in range(0, len(pairs[expert]), size):
            own = pairs[expert][start : start + size]
            if len(members) + len(own) > most or len(groups) == MAX_EXPERT_GROUPS:
                yield np.array(groups, np.int64), np.array(members, np.int32)
                groups, members = [], []
            groups.append((expert, len(members), len(members) + len(own), *places))
            members += own
    yield np.array(groups, np.int64), np.array(members, np.int32)


def _combined(site: DeviceContext, shares: np.ndarray, size: int) -> Array:
    sums = site.buffer("sums", len(shares), size)
    site.kernels.combine(site.buffer("results", shares.size, size), site.routes.put(shares)[0], sums)
    return sums
