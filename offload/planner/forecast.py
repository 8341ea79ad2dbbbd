"""Predicts how fast a plan runs a workload, with and without speculative decoding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from offload.layers.inputs import DFlashInput
from offload.memory.kv_layout import KVCapacity
from offload.memory.placement import Placement
from offload.ops.device import Tier
from offload.ops.pages import pages_for
from offload.planner.cost import CostModel, SweepCost
from offload.planner.draft import DraftPlan
from offload.planner.hardware import Hardware
from offload.planner.plan import Plan
from offload.planner.request import Workload
from offload.planner.work import BatchShape
from offload.sizes import ceil_div

MAX_DRAFT_TOKENS = 63  # draft tokens for one sequence in one sweep

_LONGEST_CHAIN = 20  # More draft tokens add next to nothing at the assumed acceptance rates.
_SPECULATION_MARGIN = 1.15  # Speculation is costed this much higher, as a smaller gain could be an error.
_TREE_S, _NODE_S = 200e-6, 50e-6  # Python's time to grow a tree and commit a path: fixed, and for each node


class SweepYield(NamedTuple):
    """The tokens that one sequence is expected to gain in a sweep, and its share of the sweep's time."""

    num_tokens: float
    seconds: float

    @property
    def tokens_per_s(self) -> float:
        return self.num_tokens / self.seconds


class DraftForecast(NamedTuple):
    hit_rate: float  # the assumed acceptance rate
    tokens_per_sweep: float  # for each sequence
    tokens_per_s: float  # for all sequences together


class Forecast(NamedTuple):
    workload: Workload
    costs: CostModel  # for the placement halfway through the replies
    prefill: SweepCost  # the middle sweep of prefill
    prefill_s: float
    decode: SweepCost  # one sweep without a draft

    @property
    def placement(self) -> Placement:
        return self.costs.placement

    @property
    def seconds(self) -> float:
        return self.seconds_with(None)

    def seconds_with(self, draft: DraftForecast | None) -> float:
        token_s = self.workload.num_sequences / draft.tokens_per_s if draft else self.decode.seconds
        return self.prefill_s + (self.workload.max_tokens - 1) * token_s

    @property
    def prefill_tokens_per_s(self) -> float:
        return self.workload.num_sequences * self.workload.prompt_tokens / self.prefill_s

    @property
    def decode_tokens_per_s(self) -> float:
        return self.workload.num_sequences / self.decode.seconds


def forecast(plan: Plan, hardware: Hardware, workload: Workload) -> Forecast:
    count, prompt, reply = workload
    num_pages = min(count * pages_for(prompt + reply // 2), plan.max_pages)
    costs = CostModel(plan, hardware, plan.placer.place(KVCapacity(num_pages, count)))
    num_sweeps = ceil_div(count * prompt, costs.chunk_tokens)
    chunk = ceil_div(count * prompt, num_sweeps)
    num_prefilling = ceil_div(chunk, prompt)
    prefill = costs.cost(BatchShape(num_prefilling, chunk, max(prompt - chunk, 0) / 2, num_prefilling))
    decode = costs.cost(BatchShape(count, count, prompt + reply / 2, count))
    return Forecast(workload, costs, prefill, num_sweeps * prefill.seconds, decode)


def sustained_s(plan: Plan, baseline: Forecast) -> float:
    """Return the workload's time under continuous batching, where prefill chunks share decode sweeps."""
    count, prompt, reply = baseline.workload
    if count == 1:
        return baseline.seconds
    costs = baseline.costs
    context_len = prompt + reply / 2
    chunk = min(
        max(costs.min_chunk_tokens(count, context_len) - count, count), plan.tuning.sweep_tokens - count
    )
    num_mixed = count * prompt / chunk
    num_sweeps = max(num_mixed, reply - 1 + ceil_div(prompt, chunk))
    decoding = math.ceil(count * (reply - 1) / num_sweeps)
    mixed_s = costs.cost(BatchShape(decoding + 1, decoding + chunk, context_len, decoding + 1)).seconds
    decode_s = costs.cost(BatchShape(decoding, decoding, context_len, decoding)).seconds if decoding else 0
    return min(num_mixed * mixed_s + (num_sweeps - num_mixed) * decode_s, baseline.seconds)


def zstd_speedup(plan: Plan, hardware: Hardware) -> float | None:
    """Return how many times faster decoding is thanks to zstd, or None if the weights do not use it."""
    if not hardware.decompression:
        return None
    baseline = forecast(plan, replace(hardware, decompression=None), plan.workload)
    return baseline.decode.seconds / forecast(plan, hardware, plan.workload).decode.seconds


def forecast_draft(
    plan: Plan, hardware: Hardware, base: Forecast, draft: DraftPlan | None
) -> DraftForecast | None:
    """Forecast decoding with a draft model or head. What n-grams gain depends on the text, and gives None."""
    count, prompt, reply = base.workload
    context_len = prompt + reply / 2
    tree_tokens = min(plan.max_outputs // count, plan.layout.max_tree_tokens(default=plan.max_outputs))
    if draft:
        draft_costs = CostModel(draft.plan, hardware, draft.plan.place(0))
        start_s = step_s = draft_costs.cost(BatchShape(1, 1, min(context_len, draft.plan.context), 1)).seconds
        hit_rate = draft.hit_rate
    elif draft_head := plan.spec.draft_head:
        start_s = step_s = base.costs.draft_head_s(1, context_len)
        hit_rate = draft_head.usual_hit_rate
        dflash = draft_head.spec.project_in
        if isinstance(dflash, DFlashInput):  # It drafts a whole block in one pass.
            tree_tokens = min(tree_tokens, dflash.block_tokens)
            start_s = base.costs.draft_head_s(dflash.block_tokens, context_len)
            step_s = 0
    else:
        return None
    weights = base.placement.weights
    prefetch_nbytes = min(len(weights.rings[Tier.CPU]), weights.tensor_nbytes(plan.spec.units)[Tier.DISK])

    def sweep_s(length: int) -> float:
        cost = base.costs.cost(BatchShape(count, count * (1 + length), context_len, count * (1 + length)))
        # While the draft runs, reads fill the ring. The sweep then has that much less to wait for.
        waiting_s = max(cost.seconds - max(cost.cpu_s + cost.gpu_s, cost.bus_s), 0)
        drafting_s = count * (start_s + (length - 1) * step_s) if length else 0
        hidden_s = min(drafting_s, prefetch_nbytes / hardware.disk.bytes_per_s, waiting_s)
        return (cost.seconds - hidden_s) / count

    lengths = range(min(tree_tokens, 1 + _LONGEST_CHAIN))
    best = best_chain(hit_rate, list(map(sweep_s, lengths)), start_s, step_s)
    return DraftForecast(hit_rate, best.num_tokens, best.tokens_per_s)


def verify_times(costs: CostModel, num_sequences: int, context_len: float, max_nodes: int) -> list[float]:
    """Return one sequence's share of a sweep's time, indexed by the draft tokens that each verifies."""
    counts = (num_sequences * (1 + num_nodes) for num_nodes in range(max_nodes + 1))
    plain_s, *others = (
        costs.cost(BatchShape(num_sequences, n, context_len, n)).seconds / num_sequences for n in counts
    )
    extras = (max(seconds - plain_s, 0) + _TREE_S + n * _NODE_S for n, seconds in enumerate(others, 1))
    return [plain_s, *(plain_s + _SPECULATION_MARGIN * seconds for seconds in extras)]


def best_chain(hit_rate: float, verify_s: Sequence[float], start_s: float, step_s: float) -> SweepYield:
    """Return the yield of the best length of draft chain, which may be zero. A tree does a little better.

    The first draft token takes `start_s` and each later one `step_s`. `verify_s` is indexed by the length.
    """
    best = SweepYield(1, verify_s[0])
    num_tokens = 1.0
    for length in range(1, len(verify_s)):
        num_tokens += hit_rate**length
        drafting_s = start_s + (step_s * (length - 1) if length > 1 else 0)
        chain = SweepYield(num_tokens, verify_s[length] + _SPECULATION_MARGIN * drafting_s)
        if chain.tokens_per_s > best.tokens_per_s:
            best = chain
    return best


def bucket_length(context_len: int) -> float:
    """Return the middle of the length's power-of-two bucket, so that few batch shapes are ever costed."""
    return 0.75 * (1 << context_len.bit_length())
