"""Turns a model and its draft into a plan request that fits the budgets."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from offload.config import EngineConfig
from offload.errors import BudgetError
from offload.layers.model import ModelSpec
from offload.limits import host_limits
from offload.loader.bundle import ModelBundle
from offload.loader.devices import JIT_RAM_NBYTES, LIBRARY_RAM_NBYTES, Devices
from offload.memory.kv_layout import KVLayout
from offload.memory.placement import footprint
from offload.ops.device import Tier
from offload.planner.draft import (
    CROSS_VOCAB_HIT_RATE,
    SAME_VOCAB_HIT_RATE,
    DraftPlan,
    draft_plans,
    heap_nbytes,
)
from offload.planner.forecast import MAX_DRAFT_TOKENS
from offload.planner.request import Budget, PlanRequest
from offload.planner.search import fitting_context
from offload.planner.work import count_ops
from offload.quant.formats import F32
from offload.sizes import MIB

logger = logging.getLogger(__name__)

# Estimates of the process's own memory, which a real run measures: Python and numba, tokenizer, kernels.
PROCESS_NBYTES, _TOKENIZER_NBYTES_PER_WORD, CACHED_KERNEL_NBYTES = 132 * MIB, 900, 20 * MIB
_THREAD_NBYTES = MIB // 2
_SPELLER_NBYTES_PER_WORD = 64
_MIN_CONTEXT_SHARE = 0.75  # A draft head that nobody asked for must leave this share of the context.
_LOGITS_SHARE = 0.01  # the share of RAM for rows of logits beyond the minimum
_PROMPT_LOGPROB_TOKENS = 128  # in one sweep
_NGRAM_TREE_TOKENS = 16
_RECURRENT_TREE_TOKENS = 32  # the largest tree whose inputs a recurrent page keeps
_USUAL_KERNELS = {"copy", "add", "multiply", "normalize", "linear", "activate", "attend"}


class FittedModel(NamedTuple):
    bundle: ModelBundle
    request: PlanRequest
    draft: DraftPlan | None = None


def fit(bundle: ModelBundle, config: EngineConfig, budgets: Mapping[Tier, Budget]) -> FittedModel:
    """Choose the best draft that leaves the model room, or the smallest if none does."""
    request = _request(bundle, config, budgets)
    if bundle.fallback:
        headless = fit(bundle.fallback, config, budgets)
        min_context = _MIN_CONTEXT_SHARE * fitting_context(headless.request)
        forces_streaming = _fits_whole(headless.request) and not _fits_whole(request)
        if _context_or_zero(request) < min_context or forces_streaming:
            logger.info("The model's prediction head would take too much memory, so n-grams draft alone.")
            return headless
    if not bundle.draft:
        return FittedModel(bundle, request)
    for plan in draft_plans(bundle.draft, _kv_layout(bundle.draft, config, _RECURRENT_TREE_TOKENS), request):
        draft = DraftPlan(plan, CROSS_VOCAB_HIT_RATE if bundle.cross_tokenizer else SAME_VOCAB_HIT_RATE)
        request = replace(request, draft_nbytes=draft.arena_nbytes)
        if _context_or_zero(request):
            break
    return FittedModel(bundle, request, draft)


def compiling_nbytes(*specs: ModelSpec) -> int:
    """Return the most that preparing the CPU's kernels adds to the process, which is when none is cached."""
    count = len({kind.format for spec in specs for kind in spec.kinds})
    count += len(
        set().union(*(count_ops(spec, KVLayout.of(spec, F32)).kernels for spec in specs)) - _USUAL_KERNELS
    )
    count += len(specs) - 1  # A draft model's activations and norms may need other variants.
    return 64 * MIB + 12 * MIB * count


def draft_heap_nbytes(bundle: ModelBundle, *, has_gpu: bool) -> int:
    return heap_nbytes(bundle.draft, has_gpu=has_gpu) if bundle.draft else 0


def estimate_process_nbytes(bundle: ModelBundle, config: EngineConfig, *, has_gpu: bool) -> int:
    """Estimate the process's memory without its kernels, its arenas and a pack's reader."""
    nbytes = PROCESS_NBYTES + _TOKENIZER_NBYTES_PER_WORD * bundle.spec.vocab_size
    nbytes += draft_heap_nbytes(bundle, has_gpu=has_gpu)
    nbytes += _THREAD_NBYTES * (config.threads or host_limits().num_cores)
    if has_gpu:
        nbytes += LIBRARY_RAM_NBYTES + JIT_RAM_NBYTES
    if bundle.draft and bundle.cross_tokenizer:
        nbytes += _TOKENIZER_NBYTES_PER_WORD * bundle.draft.vocab_size
        nbytes += _SPELLER_NBYTES_PER_WORD * sum(spec.vocab_size for spec in bundle.specs)
    return nbytes


def check_gpu(bundle: ModelBundle, devices: Devices) -> dict[Tier, Budget]:
    """Self-test the GPU kernels that the bundle needs, and return the GPU's budget if there is one."""
    if not (gpu := devices.gpu):
        return {}
    from offload.backends.selftest.needs import KernelNeeds

    config = devices.config
    for spec in bundle.specs:
        gpu.check(KernelNeeds.of(spec, config.cache_format, bits=config.cache_bits), devices.cpu)
    return {Tier.GPU: gpu.budget()}


def _fits_whole(request: PlanRequest) -> bool:
    """Return roughly whether all the weights fit in the fastest tier."""
    spec = request.spec
    budget = request.budgets.get(Tier.GPU) or request.budgets[Tier.CPU]
    nbytes = footprint(*spec.all_units) + spec.slots.nbytes(len(spec.slots))
    return nbytes <= budget.without_noise().free_nbytes


def _context_or_zero(request: PlanRequest) -> int:
    with contextlib.suppress(BudgetError):
        return fitting_context(request)
    return 0


def _request(bundle: ModelBundle, config: EngineConfig, budgets: Mapping[Tier, Budget]) -> PlanRequest:
    spec = bundle.spec
    affordable_rows = int(_LOGITS_SHARE * budgets[Tier.CPU].nbytes) // (4 * spec.vocab_size)
    tree_tokens = 0 if bundle.method == "none" else _NGRAM_TREE_TOKENS
    if spec.draft_head or bundle.draft:
        tree_tokens = min(max(affordable_rows, 2 * _NGRAM_TREE_TOKENS), 1 + MAX_DRAFT_TOKENS)
    logprob_rows = min(affordable_rows, _PROMPT_LOGPROB_TOKENS) if config.with_extras else 0
    layout = _kv_layout(spec, config, tree_tokens)
    request = PlanRequest(spec, layout, config.exact, budgets, config.spill_nbytes, config.policy)
    return replace(request, context=config.context, wanted_outputs=max(logprob_rows, tree_tokens))


def _kv_layout(spec: ModelSpec, config: EngineConfig, tree_tokens: int) -> KVLayout:
    return KVLayout.of(spec, config.cache_format, min(tree_tokens, _RECURRENT_TREE_TOKENS), config.cache_bits)
