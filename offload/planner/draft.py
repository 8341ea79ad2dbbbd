"""Plans for a draft model. It is wholly resident, so that its cache never moves and a tree can grow in it."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from offload.layers.model import ModelSpec
from offload.memory.kv_layout import KVCapacity, KVLayout
from offload.memory.placement import Split
from offload.ops.batch import MAX_CPU_TOKENS
from offload.ops.device import Tier
from offload.ops.pages import PAGE_TOKENS, pages_for
from offload.planner.plan import Plan
from offload.planner.policy import Policy
from offload.planner.request import Budget, PlanRequest, Tuning
from offload.sizes import MIB

SAME_HIT_RATE, TRANSLATED_HIT_RATE = 0.7, 0.5  # of its first choice, until it has been tried

_CACHE_SHARE = 0.03  # of the budget of its site
_GPU_SHARE = 0.5  # the most that it may take of the room there
_MIN_CONTEXT = 1024
_CONTEXTS = 4  # of the model's, beyond which a cache would seldom fill
_MIN_SEQUENCES = 2  # one that runs, and a snapshot of its prompt
_NUM_OUTPUTS = 16
_UNBOUNDED = Budget(1 << 50, 0)
_HEAP_NBYTES, _HEAP_NBYTES_PER_WORD, _HEAP_NBYTES_PER_EXPERT = 4 * MIB, 32, 1024


class DraftPlan(NamedTuple):
    plan: Plan
    hit_rate: float

    @property
    def arena_nbytes(self) -> dict[Tier, int]:
        return {tier: self.plan.arena_nbytes(tier) for tier in self.plan.request.budgets}


def heap_nbytes(spec: ModelSpec) -> int:
    """What drafting adds to the process beside the arenas."""
    return _HEAP_NBYTES + _HEAP_NBYTES_PER_WORD * spec.vocab_size + _HEAP_NBYTES_PER_EXPERT * len(spec.slots)


def draft_plans(spec: ModelSpec, layout: KVLayout, host: PlanRequest) -> Iterator[Plan]:
    """The best first. The last is the smallest, and is the same whatever the budgets."""
    if (gpu := host.budgets.get(Tier.GPU)) and host.policy.weights_site is not Tier.CPU:
        plan = _resident(spec, layout, host, Tier.GPU, _CACHE_SHARE * gpu.nbytes)
        if plan.arena_nbytes(Tier.GPU) <= _GPU_SHARE * (gpu.nbytes - gpu.process_nbytes):
            yield plan
    for cache_nbytes in (_CACHE_SHARE * host.budgets[Tier.CPU].nbytes, 0):
        yield _resident(spec, layout, host, Tier.CPU, cache_nbytes)


def _resident(spec: ModelSpec, layout: KVLayout, host: PlanRequest, site: Tier, cache_nbytes: float) -> Plan:
    def nbytes(num_tokens: int, count: int) -> int:
        return sum(layout.sizes(KVCapacity(pages_for(num_tokens), count), MAX_CPU_TOKENS))

    most = min(spec.max_context, max(_CONTEXTS * (host.context or host.spec.max_context), _MIN_CONTEXT))
    contexts = [*range(_MIN_CONTEXT, most, PAGE_TOKENS), most]
    context = contexts[bisect.bisect(contexts, cache_nbytes, 1, key=lambda n: nbytes(n, _MIN_SEQUENCES)) - 1]
    counts = range(_MIN_SEQUENCES, host.min_running + 1)
    allowed = max(cache_nbytes, nbytes(context, _MIN_SEQUENCES))
    count = counts[bisect.bisect(counts, allowed, key=lambda n: nbytes(context, n)) - 1]

    split = Split(1, 0) if site is Tier.GPU else Split(0, 1)
    policy = Policy(weights=split, kv_cache=split, weights_site=site, attention_site=site)
    budgets = dict.fromkeys((Tier.CPU, site), _UNBOUNDED)
    request = PlanRequest(spec, layout, host.exact, budgets, 0, policy, context, None, count, _NUM_OUTPUTS)
    return Plan.lay_out(request, Tuning(1, MAX_CPU_TOKENS, MAX_CPU_TOKENS, 1, 1, split, 1), context)
