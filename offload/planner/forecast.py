"""How fast a plan should be for a workload."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from offload.layers.dflash import DFlashInput
from offload.memory.kv_layout import KVCapacity
from offload.memory.placement import Placement
from offload.ops.device import Tier
from offload.ops.pages import pages_for
from offload.planner.cost import Cost, CostModel
from offload.planner.draft import DraftPlan
from offload.planner.hardware import Hardware
from offload.planner.plan import Plan
from offload.planner.request import Workload
from offload.planner.work import BatchShape
from offload.sizes import ceil_div

# What speculation gains, by the cost model.


MAX_NODES = 63  # guessed for one sequence in one sweep
_CAUTION = 1.15  # on the cost of checking guesses. A gain that small could be the model's error
_TREE_S, _NODE_S = 200e-6, 50e-6  # in Python: growing a tree, and committing a path


class Gain(NamedTuple):
    num_tokens: float  # of one sequence in a sweep
    seconds: float

    @property
    def tokens_per_s(self) -> float:
        return self.num_tokens / self.seconds


def checking_s(costs: CostModel, num_sequences: int, num_past: float, most_nodes: int) -> list[float]:
    """One sequence's share of a sweep, by how many guesses each has."""
    counts = (num_sequences * (1 + num_nodes) for num_nodes in range(most_nodes + 1))
    plain_s, *others = (
        costs.cost(BatchShape(num_sequences, n, num_past, n)).seconds / num_sequences for n in counts
    )
    extras = (max(seconds - plain_s, 0) + _TREE_S + n * _NODE_S for n, seconds in enumerate(others, 1))
    return [plain_s, *(plain_s + _CAUTION * seconds for seconds in extras)]


def roughly(num_past: int) -> float:
    """So that few shapes are ever costed."""
    return 0.75 * (1 << num_past.bit_length())


def best_chain(hit_rate: float, checking_s: Sequence[float], start_s: float, step_s: float) -> Gain:
    """The best length of a chain of guesses, which may be none. A tree does a little better."""
    best, num_tokens = Gain(1, checking_s[0]), 1.0
    for length in range(1, len(checking_s)):
        num_tokens += hit_rate**length
        drafting_s = start_s + (step_s * (length - 1) if length > 1 else 0)
        gain = Gain(num_tokens, checking_s[length] + _CAUTION * drafting_s)
        if gain.tokens_per_s > best.tokens_per_s:
            best = gain
    return best


_LONGEST_CHAIN = 20  # more guesses add next to nothing, at the hit rates that are assumed


class Drafted(NamedTuple):
    hit_rate: float  # assumed
    tokens_per_sweep: float  # of each sequence
    tokens_per_s: float  # of all together


class Forecast(NamedTuple):
    workload: Workload
    costs: CostModel  # halfway through the replies
    prefill: Cost  # of the middle sweep
    prefill_s: float
    decode: Cost  # without a draft

    @property
    def placement(self) -> Placement:
        return self.costs.placement

    def seconds_with(self, drafted: Drafted | None) -> float:
        token_s = self.workload.num_sequences / drafted.tokens_per_s if drafted else self.decode.seconds
        return self.prefill_s + (self.workload.max_tokens - 1) * token_s

    @property
    def seconds(self) -> float:
        return self.seconds_with(None)

    @property
    def prefill_tokens_per_s(self) -> float:
        return self.workload.num_sequences * self.workload.prompt_tokens / self.prefill_s

    @property
    def decode_tokens_per_s(self) -> float:
        """Of all sequences together."""
        return self.workload.num_sequences / self.decode.seconds


def forecast(plan: Plan, hardware: Hardware, workload: Workload) -> Forecast:
    count, prompt, reply = workload
    num_pages = min(count * pages_for(prompt + reply // 2), plan.max_pages)
    costs = CostModel(plan, hardware, plan.placer.place(KVCapacity(num_pages, count)))
    num_sweeps = ceil_div(count * prompt, costs.chunk_tokens)
    num_tokens = ceil_div(count * prompt, num_sweeps)
    sharing = ceil_div(num_tokens, prompt)
    prefill = costs.cost(BatchShape(sharing, num_tokens, max(prompt - num_tokens, 0) / 2, sharing))
    decode = costs.cost(BatchShape(count, count, prompt + reply / 2, count))
    return Forecast(workload, costs, prefill, num_sweeps * prefill.seconds, decode)


def sustained_s(plan: Plan, plain: Forecast) -> float:
    """Of the workload amid many more requests, whose prompts then share the sweeps of its replies."""
    (count, prompt, reply), costs = plain.workload, plain.costs
    if count == 1:
        return plain.seconds
    num_past = prompt + reply / 2
    room = min(max(costs.hiding_tokens(count, num_past) - count, count), plan.tuning.sweep_tokens - count)
    num_mixed = count * prompt / room
    num_sweeps = max(num_mixed, reply - 1 + ceil_div(prompt, room))
    replying = math.ceil(count * (reply - 1) / num_sweeps)
    mixed = costs.cost(BatchShape(replying + 1, replying + room, num_past, replying + 1))
    unmixed_s = costs.cost(BatchShape(replying, replying, num_past, replying)).seconds if replying else 0
    return min(num_mixed * mixed.seconds + (num_sweeps - num_mixed) * unmixed_s, plain.seconds)


def drafted(plan: Plan, hardware: Hardware, plain: Forecast, draft: DraftPlan | None) -> Drafted | None:
    """Decoding with a draft model or a sidecar. What n-grams gain depends on the text alone."""
    (count, prompt, reply), costs = plain.workload, plain.costs
    num_past = prompt + reply / 2
    tree_tokens = min(plan.max_outputs // count, plan.layout.max_tree_tokens(default=plan.max_outputs))
    if draft:
        own = CostModel(draft.plan, hardware, draft.plan.place(0))
        start_s = step_s = own.cost(BatchShape(1, 1, min(num_past, draft.plan.context), 1)).seconds
        hit_rate = draft.hit_rate
    elif draft_head := plan.spec.draft_head:
        start_s = step_s = costs.draft_s(1, num_past)
        hit_rate = draft_head.usual_hit_rate
        if isinstance(block := draft_head.spec.project_in, DFlashInput):
            tree_tokens = min(tree_tokens, block.block_tokens)
            start_s, step_s = costs.draft_s(block.block_tokens, num_past), 0
    else:
        return None
    weights = plain.placement.weights
    ahead_nbytes = min(len(weights.rings[Tier.CPU]), weights.tensor_nbytes(plan.spec.units)[Tier.DISK])

    def sweep_s(length: int) -> float:
        """While the draft runs, reads fill the ring. The sweep then has that much less to wait for."""
        cost = costs.cost(BatchShape(count, count * (1 + length), num_past, count * (1 + length)))
        spare_s = max(cost.seconds - max(cost.cpu_s + cost.gpu_s, cost.bus_s), 0)
        drafting_s = count * (start_s + (length - 1) * step_s) if length else 0
        hidden_s = min(drafting_s, ahead_nbytes / hardware.disk.bytes_per_s, spare_s)
        return (cost.seconds - hidden_s) / count

    lengths = range(min(tree_tokens, 1 + _LONGEST_CHAIN))
    gain = best_chain(hit_rate, list(map(sweep_s, lengths)), start_s, step_s)
    return Drafted(hit_rate, gain.num_tokens, gain.tokens_per_s)


def zstd_speedup(plan: Plan, hardware: Hardware) -> float | None:
    """Of decoding, against the same plan with plain weights. None if they are plain."""
    if not hardware.unpacking:
        return None
    plain = forecast(plan, replace(hardware, unpacking=None), plan.workload)
    return plain.decode.seconds / forecast(plan, hardware, plan.workload).decode.seconds
