"""Plans for a draft model. It is wholly resident, so that its cache never moves and a tree can grow in it."""

import bisect
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from offload.layers.model import ModelSpec
from offload.memory.kv_layout import KVCapacity, KVLayout
from offload.memory.placement import Split
from offload.ops.batch import MAX_CPU_TOKENS
from offload.ops.device import Tier
from offload.ops.pages import PAGE_TOKENS, pages_for
from offload.planner.ledger import programs_nbytes
from offload.planner.plan import Plan
from offload.planner.policy import Policy
from offload.planner.request import Budget, PlanRequest, Tuning
from offload.quant.formats import F32
from offload.sizes import MIB

# How often a draft's top token is assumed to be accepted, until that has been measured.
SAME_VOCAB_HIT_RATE, CROSS_VOCAB_HIT_RATE = 0.7, 0.5

_CACHE_SHARE = 0.03  # the share of its device's budget that the draft's KV cache may take
_GPU_SHARE = 0.5  # the share of the GPU's room that the whole draft may take
_MIN_CONTEXT = 1024
_MAX_CONTEXT_FACTOR = 4  # A KV cache of more than this many times the model's context would seldom fill.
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


def heap_nbytes(spec: ModelSpec, *, has_gpu: bool) -> int:
    """Return the memory that a draft model adds to the process outside its arenas."""
    nbytes = (
        _HEAP_NBYTES + _HEAP_NBYTES_PER_WORD * spec.vocab_size + _HEAP_NBYTES_PER_EXPERT * len(spec.slots)
    )
    return nbytes + programs_nbytes(spec, KVLayout.of(spec, F32), has_gpu=has_gpu)


def draft_plans(spec: ModelSpec, layout: KVLayout, target: PlanRequest) -> Iterator[Plan]:
    """Yield plans for a draft of `target`, best first. The last is the smallest, whatever the budgets."""
    gpu = target.budgets.get(Tier.GPU)
    if gpu and target.policy.weights_site is not Tier.CPU:
        plan = _resident(spec, layout, target, Tier.GPU, _CACHE_SHARE * gpu.nbytes)
        if plan.arena_nbytes(Tier.GPU) <= _GPU_SHARE * gpu.free_nbytes:
            yield plan
    for kv_nbytes in (_CACHE_SHARE * target.budgets[Tier.CPU].nbytes, 0):
        yield _resident(spec, layout, target, Tier.CPU, kv_nbytes)


def _resident(spec: ModelSpec, layout: KVLayout, target: PlanRequest, tier: Tier, kv_nbytes: float) -> Plan:
    """Return a plan in one tier that spends `kv_nbytes` first on context and then on sequences."""

    def nbytes(num_tokens: int, num_sequences: int = _MIN_SEQUENCES) -> int:
        return sum(layout.sizes(KVCapacity(pages_for(num_tokens), num_sequences), MAX_CPU_TOKENS))

    useful = _MAX_CONTEXT_FACTOR * (target.context or target.spec.max_context)
    max_context = min(spec.max_context, max(useful, _MIN_CONTEXT))
    contexts = [*range(_MIN_CONTEXT, max_context, PAGE_TOKENS), max_context]
    context = contexts[bisect.bisect(contexts, kv_nbytes, lo=1, key=nbytes) - 1]
    counts = range(_MIN_SEQUENCES, target.min_running + 1)
    allowed = max(kv_nbytes, nbytes(context))
    count = counts[bisect.bisect(counts, allowed, key=lambda n: nbytes(context, n)) - 1]

    split = Split(1, 0) if tier is Tier.GPU else Split(0, 1)
    policy = Policy(weights=split, kv_cache=split, weights_site=tier, attention_site=tier)
    budgets = dict.fromkeys((Tier.CPU, tier), _UNBOUNDED)
    request = PlanRequest(spec, layout, target.exact, budgets, spill_nbytes=0, policy=policy, context=context)
    request = replace(request, min_running=count, wanted_outputs=_NUM_OUTPUTS)
    tuning = Tuning(micro_batch_tokens=MAX_CPU_TOKENS, sweep_tokens=MAX_CPU_TOKENS, activations=split)
    return Plan.lay_out(request, tuning, context)
