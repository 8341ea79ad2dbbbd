"""Every large allocation other than weights and KV cache, at its worst case."""

import itertools
import math
from collections.abc import Mapping

from offload.layers.head import HeadBlock
from offload.memory.placement import activation_slot_nbytes
from offload.ops.batch import MAX_CPU_TOKENS
from offload.ops.device import Tier
from offload.ops.pages import pages_for
from offload.ops.recurrent import RecurrentLayout
from offload.planner.request import PlanRequest, Tuning
from offload.sizes import MIB, ceil_div, round_up
from offload.system import IO_ALIGNMENT

# What the Python heap may grow by: a fixed part, the sampler's arrays, and a prompt being tokenized.
HEAP_NBYTES_PER_TOKEN = 768
_HEAP_NBYTES, _HEAP_NBYTES_PER_WORD = 12 * MIB, 48
_HEAP_NBYTES_PER_EXPERT = 1024  # the records of a cache's slot
_HEAP_NBYTES_PER_PAIR = 96  # of a token and an expert that it chose, with the guess at the next layer
_PAGE_TABLE_SHARE = 1 / 256  # the system's own bookkeeping, which a cgroup counts
# Of RAM, for many sequences' prompts, and again for their replies, whose KV cache is over 256 times as large.
_TOKENS_SHARE = 1 / 256
_BACKLOG_SAFETY, _FEW_REQUESTS_NBYTES = 1.25, 2 * MIB  # the fixed part of the heap has room for a few
_GPU_SCRATCH_NBYTES = 8 * MIB  # for partial results of attention
_STAGED_MICRO_BATCHES = 3  # one arriving, one in use, one leaving
_INDICES_PER_TOKEN, _INDICES_PER_UNMASKED, _GROUP_NBYTES = 7, 3, 96


def outside_nbytes(request: PlanRequest, tuning: Tuning, tier: Tier, context: int) -> int:
    """The part of a budget that is not the arena."""
    budget = request.budgets[tier]
    if tier is Tier.GPU:
        return budget.process_nbytes
    heap = _HEAP_NBYTES + _HEAP_NBYTES_PER_WORD * request.spec.vocab_size + HEAP_NBYTES_PER_TOKEN * context
    heap += _HEAP_NBYTES_PER_EXPERT * len(request.spec.slots) + _HEAP_NBYTES_PER_PAIR * _num_pairs(
        request, tuning
    )
    heap += (
        4 * request.spec.residual_size * request.max_running(tuning) * bool(request.spec.aux_units)
    )  # carried
    heap += backlog_nbytes(request, tuning) - _FEW_REQUESTS_NBYTES + _tokens_nbytes(request, tuning)
    return budget.process_nbytes + heap + math.ceil(budget.nbytes * _PAGE_TABLE_SHARE)


def backlog_nbytes(request: PlanRequest, tuning: Tuning) -> int:
    """What requests that are submitted together may hold on the heap, before they have replies."""
    measured = _BACKLOG_SAFETY * tuning.num_sequences * request.policy.sequence_nbytes
    return max(
        int(measured) * (tuning.num_sequences > 1), _tokens_nbytes(request, tuning), _FEW_REQUESTS_NBYTES
    )


def _tokens_nbytes(request: PlanRequest, tuning: Tuning) -> int:
    return int(_TOKENS_SHARE * request.budgets[Tier.CPU].nbytes) * (tuning.num_sequences > 1)


def fixed_parts(request: PlanRequest, tuning: Tuning, tier: Tier, context: int) -> dict[str, int]:
    parts = {"activations": _activations_nbytes(request, tuning, tier)}
    if tier is not Tier.DISK:
        parts |= _working_parts(request, tuning, tier, context)
    parts["draft"] = request.draft_nbytes.get(tier, 0)  # last, so that the shared room can take it over
    return {name: round_up(nbytes, IO_ALIGNMENT) for name, nbytes in parts.items()}


def laid_out(parts: Mapping[str, int]) -> dict[str, range]:
    stops = itertools.accumulate(parts.values())
    return {
        name: range(stop - nbytes, stop) for (name, nbytes), stop in zip(parts.items(), stops, strict=True)
    }


def _activations_nbytes(request: PlanRequest, tuning: Tuning, tier: Tier) -> int:
    """A sweep that multiplies on the CPU has more, smaller micro-batches. A lone one needs no home."""
    most, share = tuning.micro_batch_tokens, tuning.activations.share(tier)
    counts = {size: ceil_div(tuning.sweep_tokens, size) for size in (most, min(most, MAX_CPU_TOKENS))}
    return max(
        math.ceil(share * count) * activation_slot_nbytes(size, request.spec.residual_size) * (count > 1)
        for size, count in counts.items()
    )


def _working_parts(request: PlanRequest, tuning: Tuning, tier: Tier, context: int) -> dict[str, int]:
    spec, tokens, outputs = request.spec, tuning.micro_batch_tokens, request.max_outputs(tuning)
    on_cpu, has_gpu = tier is Tier.CPU, Tier.GPU in request.budgets
    # The CPU may attend for a whole micro-batch of the GPU's, but multiplies fewer tokens at a time.
    multiplied = min(tokens, MAX_CPU_TOKENS) if on_cpu else tokens
    widest = max(spec.hidden_size, spec.token_embedding.shape[1], request.widths.get(("normed", True), 0))
    head_blocks = (unit for unit in spec.all_units if isinstance(unit, HeadBlock))
    words = {
        "vectors": max((span.stop for span in spec.vector_spans.values()), default=1),
        "normed": tokens * widest,
        "final": outputs * spec.residual_size,
        "projected": outputs * widest if spec.project_out else 0,
        "logits": outputs
        * max(on_cpu * each.first_token_id + each.linear.num_outputs for each in head_blocks),
        "taps": on_cpu * len(spec.aux_units) * tuning.sweep_tokens * spec.residual_size,
        "rows": on_cpu
        * max(tokens * widest, *(math.prod(each.tensor.shape) for each in spec.vectors), 0),  # encoded
        "feeds": tuning.sweep_tokens * spec.num_streams * (spec.num_streams > 1),
        "chosen": max((tokens * (context // each.group_tokens + 1) for each in spec.indexers), default=0),
    }
    for (name, of_mixer), width in request.widths.items():
        words[name] = max(words.get(name, 0), (tokens if of_mixer else multiplied) * width)
    num_experts = max((each.routing.num_experts for each in spec.moe_layers), default=0)
    num_pairs = _num_pairs(request, tuning)
    if spec.moe_layers:  # a whole sweep is routed at once, by its own router and by the next
        words |= dict.fromkeys(("routed", "sums"), tuning.sweep_tokens * spec.hidden_size)
        words |= {"scores": 2 * tuning.sweep_tokens * num_experts, "results": num_pairs * spec.hidden_size}
    staged = tuning.activations.share(tier) < 1 or (on_cpu and has_gpu)
    return {name: 4 * count for name, count in words.items()} | {
        "indices": has_gpu * _indices_nbytes(request, tuning, context),
        # Each pair's index and share, and each group's row with its padding. A full group has `tokens` pairs.
        "routes": has_gpu
        * (8 * num_pairs + _GROUP_NBYTES * (num_experts + num_pairs // min(tokens, MAX_CPU_TOKENS))),
        "hidden": (_STAGED_MICRO_BATCHES if staged else 1)
        * activation_slot_nbytes(tokens, spec.residual_size),
        "scratch": packed_nbytes(request, multiplied) if on_cpu else _GPU_SCRATCH_NBYTES,
    }


def _num_pairs(request: PlanRequest, tuning: Tuning) -> int:
    return max((each.routing.top_k for each in request.spec.moe_layers), default=0) * tuning.sweep_tokens


def _indices_nbytes(request: PlanRequest, tuning: Tuning, context: int) -> int:
    tokens, count = tuning.sweep_tokens, request.max_running(tuning)
    lookup = 4 * (_INDICES_PER_TOKEN * (tokens + 4) + count * pages_for(context) + 4)
    num_parts = count + ceil_div(tokens, min(tuning.micro_batch_tokens, MAX_CPU_TOKENS))
    recurrent = (each for each in request.layout.distinct if isinstance(each, RecurrentLayout))
    unmasked = 4 * _INDICES_PER_UNMASKED * (request.max_outputs(tuning) + 4) * request.num_unmasked
    schedules = sum(each.table_nbytes(tokens, num_parts) for each in recurrent)
    return len(request.layout.windows) * lookup + unmasked + schedules


def packed_nbytes(request: PlanRequest, num_tokens: int) -> int:
    """The CPU's copy of a product's input: float32, or int8 with scales, in whole tiles and spans."""
    return max(
        (num_tokens * kind.rows_per_token + 7 * kind.num_matrices)
        * round_up(kind.num_inputs, 256)
        * (3 if kind.quantized and not request.exact else 8)
        // 2
        for kind in request.product_kinds
    )
