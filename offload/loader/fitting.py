"""What a model and its draft ask of the budgets."""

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
from offload.loader.devices import LATE_RAM_NBYTES, LIBRARY_RAM_NBYTES, Devices
from offload.memory.kv_layout import KVLayout
from offload.memory.placement import footprint
from offload.ops.device import Tier
from offload.planner.draft import SAME_HIT_RATE, TRANSLATED_HIT_RATE, DraftPlan, draft_plans, heap_nbytes
from offload.planner.forecast import MAX_NODES
from offload.planner.request import Budget, PlanRequest
from offload.planner.search import fitting_context
from offload.sizes import MIB

logger = logging.getLogger(__name__)

# The command's own memory, which a real run measures: Python and numba, the tokenizer, and kernels.
PROCESS_NBYTES, _PROCESS_NBYTES_PER_WORD, CACHED_KERNEL_NBYTES = 132 * MIB, 900, 20 * MIB
_THREAD_NBYTES = MIB // 2
_SPELLER_NBYTES_PER_WORD = 64
_KEPT_CONTEXT = 0.75  # of what fits without a sidecar that nobody asked for
_LOGITS_SHARE = 0.01  # of RAM, for rows beyond the least
_SCORED_TOKENS = 128  # of a prompt in one sweep
_SMALL_TREE, _RECURRENT_TREE = 16, 32  # tokens: for n-grams, and the most whose inputs a recurrent page keeps


class Fit(NamedTuple):
    bundle: ModelBundle
    request: PlanRequest
    draft: DraftPlan | None = None


def compiling_nbytes(*specs: ModelSpec) -> int:
    """The most that readying the CPU's kernels adds to the process, which is when none is cached."""
    others = len({type(mixer) for spec in specs for mixer in spec.mixers}) - 1
    others += any(spec.moe_layers for spec in specs) + 2 * any(spec.indexers for spec in specs)
    others += len(specs) - 1  # a draft's activations and norms may be other variants
    return 64 * MIB + 12 * MIB * (len({kind.format for spec in specs for kind in spec.kinds}) + others)


def drafting_nbytes(bundle: ModelBundle) -> int:
    """What a draft model will add to the process, beside its arenas."""
    return heap_nbytes(bundle.draft) if bundle.draft else 0


def usual_nbytes(bundle: ModelBundle, settings: EngineConfig, *, has_gpu: bool) -> int:
    """An estimate of the process, without its kernels, its arenas and what reads a pack."""
    nbytes = PROCESS_NBYTES + _PROCESS_NBYTES_PER_WORD * bundle.spec.vocab_size + drafting_nbytes(bundle)
    nbytes += _THREAD_NBYTES * (settings.threads or host_limits().num_cores)
    nbytes += (LIBRARY_RAM_NBYTES + LATE_RAM_NBYTES) * has_gpu
    if bundle.draft and bundle.translated:
        nbytes += _PROCESS_NBYTES_PER_WORD * bundle.draft.vocab_size
        nbytes += _SPELLER_NBYTES_PER_WORD * sum(spec.vocab_size for spec in bundle.specs)
    return nbytes


def checked_gpu(bundle: ModelBundle, processors: Devices) -> dict[Tier, Budget]:
    """Its budget, if there is one, once the models' kernels are known to work on it."""
    if not (gpu := processors.gpu):
        return {}
    from offload.backends.selftest.needs import KernelNeeds

    settings = processors.settings
    for spec in bundle.specs:
        gpu.check(KernelNeeds.of(spec, settings.cache_format, bits=settings.cache_bits), processors.cpu)
    return {Tier.GPU: gpu.budget()}


def fit(bundle: ModelBundle, settings: EngineConfig, budgets: Mapping[Tier, Budget]) -> Fit:
    """With the best draft that leaves the model room. If none does, with the smallest."""
    request = _request(bundle, settings, budgets)
    if bundle.fallback:
        lesser = fit(bundle.fallback, settings, budgets)
        wanted = _KEPT_CONTEXT * fitting_context(lesser.request)
        if _context(request) < wanted or _fits_whole(lesser.request) > _fits_whole(request):
            logger.info("The model's prediction head would take too much memory, so n-grams draft alone.")
            return lesser
    if not bundle.draft:
        return Fit(bundle, request)
    for plan in draft_plans(bundle.draft, _layout(bundle.draft, settings, _RECURRENT_TREE), request):
        draft = DraftPlan(plan, TRANSLATED_HIT_RATE if bundle.translated else SAME_HIT_RATE)
        if _context(request := replace(request, draft_nbytes=draft.arena_nbytes)):
            break
    return Fit(bundle, request, draft)


def _fits_whole(request: PlanRequest) -> bool:
    """In the fastest tier, about. A head is not worth making such a model stream."""
    spec, budget = request.spec, request.budgets.get(Tier.GPU) or request.budgets[Tier.CPU]
    nbytes = footprint(*spec.all_units) + spec.slots.nbytes(len(spec.slots))
    return nbytes <= budget.nbytes - (budget.usual_nbytes or budget.process_nbytes)


def _context(request: PlanRequest) -> int:
    with contextlib.suppress(BudgetError):
        return fitting_context(request)
    return 0


def _request(bundle: ModelBundle, settings: EngineConfig, budgets: Mapping[Tier, Budget]) -> PlanRequest:
    spec = bundle.spec
    affordable = int(_LOGITS_SHARE * budgets[Tier.CPU].nbytes) // (4 * spec.vocab_size)
    tree_tokens = 0 if bundle.method == "none" else _SMALL_TREE
    if spec.draft_head or bundle.draft:
        tree_tokens = min(max(affordable, 2 * _SMALL_TREE), 1 + MAX_NODES)
    layout = _layout(spec, settings, tree_tokens)
    request = PlanRequest(
        spec, layout, settings.exact, budgets, settings.spill_nbytes, settings.policy, settings.context
    )
    return replace(
        request, wanted_outputs=max(settings.with_extras * min(affordable, _SCORED_TOKENS), tree_tokens)
    )


def _layout(spec: ModelSpec, settings: EngineConfig, tree_tokens: int) -> KVLayout:
    return KVLayout.of(spec, settings.cache_format, min(tree_tokens, _RECURRENT_TREE), settings.cache_bits)
