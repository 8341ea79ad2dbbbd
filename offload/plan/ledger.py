"""Every large allocation other than weights and KV cache, at its worst case."""

import itertools
import math
from collections.abc import Mapping

from offload.plan.request import Request, Tuning
from offload.sizes import MIB, ceil_div, round_up
from offload.spec.batch import MAX_CPU_TOKENS
from offload.spec.model import Attention
from offload.spec.pages import pages_for
from offload.spec.placement import Tier, activation_slot_nbytes
from offload.system import IO_ALIGNMENT

# What the Python heap may grow by: a fixed part, the sampler's arrays, and a prompt being tokenized.
HEAP_NBYTES_PER_TOKEN = 768
_HEAP_NBYTES, _HEAP_NBYTES_PER_WORD = 12 * MIB, 48
_PAGE_TABLE_SHARE = 1 / 256  # the system's own bookkeeping, which a cgroup counts
_GPU_SCRATCH_NBYTES = 8 * MIB  # for partial results of attention
_STAGED_MICRO_BATCHES = 3  # one arriving, one in use, one leaving
_INDICES_PER_TOKEN = 7


def outside_nbytes(request: Request, tier: Tier, context: int) -> int:
    """The part of a budget that is not the arena."""
    budget = request.budgets[tier]
    if tier is Tier.GPU:
        return budget.process_nbytes
    heap = _HEAP_NBYTES + _HEAP_NBYTES_PER_WORD * request.spec.vocab_size + HEAP_NBYTES_PER_TOKEN * context
    return budget.process_nbytes + heap + math.ceil(budget.nbytes * _PAGE_TABLE_SHARE)


def fixed_parts(request: Request, tuning: Tuning, tier: Tier, context: int) -> dict[str, int]:
    parts = {"activations": _activations_nbytes(request, tuning, tier)}
    if tier is not Tier.DISK:
        parts |= _working_parts(request, tuning, tier, context)
    return {name: round_up(nbytes, IO_ALIGNMENT) for name, nbytes in parts.items()}


def laid_out(parts: Mapping[str, int]) -> dict[str, range]:
    stops = itertools.accumulate(parts.values())
    return {
        name: range(stop - nbytes, stop) for (name, nbytes), stop in zip(parts.items(), stops, strict=True)
    }


def _activations_nbytes(request: Request, tuning: Tuning, tier: Tier) -> int:
    """A sweep that multiplies on the CPU has more, smaller micro-batches. A lone one needs no home."""
    most, share = tuning.micro_batch_tokens, tuning.activations.share(tier)
    counts = {size: ceil_div(tuning.sweep_tokens, size) for size in (most, min(most, MAX_CPU_TOKENS))}
    return max(
        math.ceil(share * count) * activation_slot_nbytes(size, request.spec.hidden_size) * (count > 1)
        for size, count in counts.items()
    )


def _working_parts(request: Request, tuning: Tuning, tier: Tier, context: int) -> dict[str, int]:
    spec, tokens, outputs = request.spec, tuning.micro_batch_tokens, request.max_outputs(tuning)
    on_cpu, has_gpu = tier is Tier.CPU, Tier.GPU in request.budgets
    # The CPU may attend for a whole micro-batch of the GPU's, but multiplies fewer tokens at a time.
    multiplied = min(tokens, MAX_CPU_TOKENS) if on_cpu else tokens
    blocks = [(unit, tokens if isinstance(unit, Attention) else multiplied) for unit in spec.layers[0]]
    widest = max(spec.hidden_size, spec.token_embedding.shape[1])
    words = {
        "vectors": max((span.stop for span in spec.vector_spans.values()), default=1),
        "indices": has_gpu
        * (_INDICES_PER_TOKEN * (tuning.sweep_tokens + 4) + outputs * pages_for(context) + 4),
        "normed": tokens * widest,
        "inner": max(count * unit.inner_size for unit, count in blocks),
        "mixed": max(count * unit.output.num_inputs for unit, count in blocks),
        "final": outputs * spec.hidden_size,
        "projected": outputs * widest if spec.project_out else 0,
        "logits": outputs
        * (spec.vocab_size if on_cpu else max(each.linear.num_outputs for each in spec.head)),
        "rows": on_cpu * max(tokens * widest, *(vector.shape[0] for vector in spec.vectors), 0),  # encoded
    }
    staged = tuning.activations.share(tier) < 1 or (on_cpu and has_gpu)
    return {name: 4 * count for name, count in words.items()} | {
        "hidden": (_STAGED_MICRO_BATCHES if staged else 1) * activation_slot_nbytes(tokens, spec.hidden_size),
        "scratch": packed_nbytes(request, multiplied) if on_cpu else _GPU_SCRATCH_NBYTES,
    }


def packed_nbytes(request: Request, num_tokens: int) -> int:
    """The CPU's copy of a product's input: float32, or int8 with scales, in whole tiles and spans."""
    return max(
        (num_tokens + 7) * round_up(num_inputs, 256) * (3 if quantized and not request.exact else 8) // 2
        for num_inputs, quantized in request.product_kinds
    )
