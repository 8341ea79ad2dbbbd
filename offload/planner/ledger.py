"""Every large allocation other than the weights and the KV cache, at its worst case."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping

from offload.layers.builder import Per
from offload.layers.model import ModelSpec
from offload.layers.outline import ScratchKey, outline
from offload.memory.kv_layout import KVLayout
from offload.memory.placement import activation_slot_nbytes
from offload.ops.batch import DONE_TOKENS_STEP, MAX_CPU_TOKENS
from offload.ops.device import Tier
from offload.ops.pages import pages_for, table_width
from offload.ops.recurrent import RecurrentLayout
from offload.planner.request import PlanRequest, Tuning
from offload.planner.work import count_ops
from offload.sizes import KIB, MIB, ceil_div, round_up
from offload.system import IO_ALIGNMENT

# The Python heap may grow by a fixed part, the sampler's arrays, and a prompt that is being tokenized.
HEAP_NBYTES_PER_TOKEN = 768
_HEAP_NBYTES = 12 * MIB
_HEAP_NBYTES_PER_WORD = 48
_HEAP_NBYTES_PER_EXPERT = 1024  # the records of an expert cache's slot
_HEAP_NBYTES_PER_PAIR = 96  # for a token and an expert that it chose, with the prefetch for the next layer
_CACHED_PROGRAMS = 16
_PAGE_TABLE_SHARE = 1 / 256  # the operating system's own bookkeeping, which a cgroup counts
# Many sequences' prompts get this share of RAM, and so do their replies. A KV cache is over 256 times larger.
_TOKENS_SHARE = 1 / 256
_BACKLOG_SAFETY = 1.25
_FEW_REQUESTS_NBYTES = 2 * MIB  # The fixed part of the heap has room for a few.
_GPU_SCRATCH_NBYTES = 8 * MIB  # for partial results of attention
_STAGED_MICRO_BATCHES = 3  # one arriving, one in use and one leaving
_INDICES_PER_TOKEN = 7
_GROUP_NBYTES = 96


def outside_nbytes(request: PlanRequest, tuning: Tuning, tier: Tier, context: int) -> int:
    """Return the part of a budget that is not the arena."""
    budget = request.budgets[tier]
    if tier is Tier.GPU:
        return budget.process_nbytes
    spec = request.spec
    heap = _HEAP_NBYTES + _HEAP_NBYTES_PER_WORD * spec.vocab_size + HEAP_NBYTES_PER_TOKEN * context
    heap += _HEAP_NBYTES_PER_EXPERT * len(spec.slots) + _HEAP_NBYTES_PER_PAIR * _num_pairs(request, tuning)
    heap += backlog_nbytes(request, tuning) - _FEW_REQUESTS_NBYTES + _tokens_nbytes(request, tuning)
    heap += programs_nbytes(spec, request.layout, has_gpu=Tier.GPU in request.budgets)
    if spec.aux_units:  # Each sequence keeps its last token's hidden state.
        heap += 4 * spec.residual_size * request.max_running(tuning)
    return budget.process_nbytes + heap + math.ceil(budget.nbytes * _PAGE_TABLE_SHARE)


def max_cached_ops(spec: ModelSpec, layout: KVLayout) -> int:
    """Return how many operations a runner's cached programs may have together."""
    return _CACHED_PROGRAMS * count_ops(spec, layout).num_ops


def programs_nbytes(spec: ModelSpec, layout: KVLayout, *, has_gpu: bool) -> int:
    """A compiled operation is only its packed arguments, while a GPU's holds on to torch's views."""
    return max_cached_ops(spec, layout) * (2 * KIB if has_gpu else KIB)


def backlog_nbytes(request: PlanRequest, tuning: Tuning) -> int:
    """Return what requests that are submitted together may hold on the heap, before they have replies."""
    if tuning.num_sequences == 1:
        return _FEW_REQUESTS_NBYTES
    measured = int(_BACKLOG_SAFETY * tuning.num_sequences * request.policy.sequence_nbytes)
    return max(measured, _tokens_nbytes(request, tuning), _FEW_REQUESTS_NBYTES)


def fixed_parts(request: PlanRequest, tuning: Tuning, tier: Tier, context: int) -> dict[str, int]:
    """Return the size of each part of an arena that comes before the weights and the KV cache."""
    parts = {"activations": _activations_nbytes(request, tuning, tier)}
    if tier is not Tier.DISK:
        parts |= _working_parts(request, tuning, tier, context)
    parts["draft"] = request.draft_nbytes.get(tier, 0)  # It is last, so that the weights can take it over.
    return {name: round_up(nbytes, IO_ALIGNMENT) for name, nbytes in parts.items()}


def laid_out(parts: Mapping[str, int]) -> dict[str, range]:
    bounds = itertools.pairwise(itertools.accumulate(parts.values(), initial=0))
    return dict(zip(parts, itertools.starmap(range, bounds), strict=True))


def packed_nbytes(request: PlanRequest, num_tokens: int) -> int:
    """Return the size of the CPU's copy of a matmul's input, which is padded to whole tiles and spans."""
    sizes = []
    for kind in count_ops(request.spec, request.layout).matmul_kinds:
        num_values = (num_tokens * kind.rows_per_token + 7 * kind.num_matrices) * round_up(
            kind.num_inputs, 256
        )
        is_int8 = kind.quantized and not request.exact
        sizes.append(num_values * 3 // 2 if is_int8 else num_values * 4)  # int8 comes with scales and sums.
    return max(sizes)


def _tokens_nbytes(request: PlanRequest, tuning: Tuning) -> int:
    return int(_TOKENS_SHARE * request.budgets[Tier.CPU].nbytes) if tuning.num_sequences > 1 else 0


def _activations_nbytes(request: PlanRequest, tuning: Tuning, tier: Tier) -> int:
    """A sweep that multiplies on the CPU has more and smaller micro-batches. A lone one needs no home."""
    sizes = [0]
    for tokens in (tuning.micro_batch_tokens, min(tuning.micro_batch_tokens, MAX_CPU_TOKENS)):
        if (count := ceil_div(tuning.sweep_tokens, tokens)) > 1:
            num_homes = math.ceil(tuning.activations.share(tier) * count)
            sizes.append(num_homes * activation_slot_nbytes(tokens, request.spec.residual_size))
    return max(sizes)


def _working_parts(request: PlanRequest, tuning: Tuning, tier: Tier, context: int) -> dict[str, int]:
    spec = request.spec
    tokens = tuning.micro_batch_tokens
    has_gpu = Tier.GPU in request.budgets
    floats = _scratch_floats(request, tuning, tier, context)
    floats["vectors"] = max((span.stop for span in spec.vector_spans.values()), default=1)
    if tier is Tier.CPU:
        floats["aux"] = len(spec.aux_units) * tuning.sweep_tokens * spec.residual_size
        floats["encoded rows"] = max(floats["normed"], *(math.prod(v.tensor.shape) for v in spec.vectors), 0)
    parts = {name: 4 * count for name, count in floats.items()}

    passes_through = tuning.activations.share(tier) < 1 or (tier is Tier.CPU and has_gpu)
    num_slots = _STAGED_MICRO_BATCHES if passes_through else 1
    parts["hidden"] = num_slots * activation_slot_nbytes(tokens, spec.residual_size)
    cpu_tokens = min(tokens, MAX_CPU_TOKENS)
    parts["scratch"] = packed_nbytes(request, cpu_tokens) if tier is Tier.CPU else _GPU_SCRATCH_NBYTES
    if has_gpu:
        parts["indices"] = _indices_nbytes(request, tuning, context)
        # Each pair has an index and a weight, and each group a padded row.
        num_pairs = _num_pairs(request, tuning)
        num_groups = (
            max((moe.routing.num_experts for moe in spec.moe_layers), default=0) + num_pairs // cpu_tokens
        )
        parts["expert indices"] = 8 * num_pairs + _GROUP_NBYTES * num_groups
    return parts


def _scratch_floats(request: PlanRequest, tuning: Tuning, tier: Tier, context: int) -> dict[str, int]:
    """Return the most that the layers ask of each scratch buffer, whichever devices do the work."""
    devices = [device for device in Tier if device in request.budgets]
    width = table_width(pages_for(context))
    floats: dict[str, int] = defaultdict(int)
    for weights_device, kv_device in itertools.product(devices, repeat=2):
        tokens = tuning.micro_batch_tokens
        rows = {
            Per.MICRO_BATCH_TOKEN: tokens if weights_device is Tier.GPU else min(tokens, MAX_CPU_TOKENS),
            Per.SWEEP_TOKEN: tuning.sweep_tokens,
            Per.OUTPUT: request.max_outputs(tuning),
        }
        sizes = _scratch_per_token(request.spec, request.layout, weights_device, kv_device, width)
        for (device, name, per), count in sizes.items():
            if device is tier:
                floats[name] = max(floats[name], rows[per] * count)
    return dict(floats)


@functools.lru_cache(maxsize=128)
def _scratch_per_token(
    spec: ModelSpec, layout: KVLayout, weights_device: Tier, kv_device: Tier, width: int
) -> dict[ScratchKey, int]:
    return outline(spec, layout.layers, weights_device, kv_device, table_width=width).scratch


def _num_pairs(request: PlanRequest, tuning: Tuning) -> int:
    return max((moe.routing.top_k for moe in request.spec.moe_layers), default=0) * tuning.sweep_tokens


def _indices_nbytes(request: PlanRequest, tuning: Tuning, context: int) -> int:
    """Each window has its attention metadata with and without the causal mask."""
    tokens = tuning.sweep_tokens
    num_sequences = request.max_running(tuning)
    num_indices = _INDICES_PER_TOKEN * (tokens + DONE_TOKENS_STEP + 4)
    metadata = 4 * (num_indices + num_sequences * table_width(pages_for(context)))
    num_parts = num_sequences + ceil_div(tokens, min(tuning.micro_batch_tokens, MAX_CPU_TOKENS))
    recurrent = (layer for layer in request.layout.distinct if isinstance(layer, RecurrentLayout))
    tables = sum(layer.table_nbytes(tokens, num_parts) for layer in recurrent)
    return 2 * len(request.layout.windows) * metadata + tables
