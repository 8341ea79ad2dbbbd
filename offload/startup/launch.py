"""Making a model ready to run."""

import contextlib
import gc
import logging
from collections.abc import Sequence
from dataclasses import replace

from offload import system
from offload.checkpoint import Reader
from offload.checkpoint.manifest import Manifest
from offload.device.drive import DriveQueue
from offload.device.spill import SpillFile
from offload.engine.runner import Machine, Runner
from offload.kernels.interface import Kernels
from offload.plan import Budget, Plan, Request, fitting_context, make_plan
from offload.plan.forecast import zstd_speedup
from offload.plan.speculation import MAX_NODES
from offload.sizes import MIB, format_size
from offload.spec.model import ModelSpec
from offload.spec.pages import CacheLayout
from offload.spec.placement import Tier
from offload.startup import unpacking
from offload.startup.calibration import Calibration
from offload.startup.gpu import LATE_RAM_NBYTES
from offload.startup.processors import Processors
from offload.startup.settings import DRAFTS, Settings
from offload.trace import Trace

logger = logging.getLogger(__name__)

_SLACK_NBYTES = 4 * MIB  # what measuring adds to the heap
_LOGITS_SHARE = 0.01  # of RAM, for rows beyond the least
_SCORED_TOKENS = 128  # of a prompt in one sweep
_SMALL_TREE, _RECURRENT_TREE = 16, 32  # tokens: for n-grams, and the most whose inputs a recurrent page keeps


def compiling_nbytes(spec: ModelSpec) -> int:
    """The most that readying the CPU's kernels adds to the process, which is when none is cached."""
    others = len({type(mixer) for mixer in spec.mixers}) - 1 + bool(spec.mixtures) + 2 * bool(spec.indexers)
    return 64 * MIB + 12 * MIB * (len({kind.format for kind in spec.kinds}) + others)


def request_for(spec: ModelSpec, settings: Settings, budgets: dict[Tier, Budget]) -> Request:
    affordable = int(_LOGITS_SHARE * budgets[Tier.CPU].nbytes) // (4 * spec.vocab_size)
    tree_tokens = 0 if settings.draft == "none" else _SMALL_TREE
    if spec.sidecar or settings.draft not in DRAFTS:
        tree_tokens = min(max(affordable, 2 * _SMALL_TREE), 1 + MAX_NODES)
    layout = CacheLayout.of(
        spec, settings.cache_format, min(tree_tokens, _RECURRENT_TREE), settings.cache_bits
    )
    request = Request(
        spec, layout, settings.exact, budgets, settings.spill_nbytes, settings.policy, settings.context
    )
    return replace(
        request, wanted_outputs=max(settings.with_extras * min(affordable, _SCORED_TOKENS), tree_tokens)
    )


def checked_gpu(spec: ModelSpec, processors: Processors) -> dict[Tier, Budget]:
    """Its budget, if there is one, once the model's kernels are known to work on it."""
    if not (gpu := processors.gpu):
        return {}
    from offload.kernels.trials import Needs

    settings = processors.settings
    gpu.check(Needs.of(spec, settings.cache_format, bits=settings.cache_bits), processors.cpu)
    return {Tier.GPU: gpu.budget()}


def launch(
    spec: ModelSpec,
    manifests: Sequence[Manifest | None],
    settings: Settings,
    trace: Trace,
    resources: contextlib.ExitStack,
) -> Runner:
    from offload.kernels.cpu import jit, warm_up

    reader = resources.enter_context(contextlib.closing(Reader(spec.paths, *manifests)))
    processors = Processors(settings, trace, resources)
    gpu, cpu_kernels, on_gpu = processors.gpu, processors.cpu_kernels, checked_gpu(spec, processors)

    def budgets(coming_nbytes: int) -> dict[Tier, Budget]:
        gc.collect()
        system.trim_heap()
        coming_nbytes += cpu_kernels.workspace_nbytes + reader.workspace_nbytes + LATE_RAM_NBYTES * bool(gpu)
        coming_nbytes += settings.reserved_nbytes
        return {Tier.CPU: Budget(processors.ram_nbytes, system.resident_nbytes() + coming_nbytes), **on_gpu}

    # A budget is accepted or refused with the most that compiling can take, whatever the kernel cache holds.
    # The plan then goes by what it did take, so that the rest holds weights.
    request = request_for(spec, settings, budgets(compiling_nbytes(spec)))
    context = fitting_context(request)
    with jit.explained():
        warm_up.warm_up(cpu_kernels, spec, request.layout)
    ram = budgets(_SLACK_NBYTES)[Tier.CPU]
    calibration = Calibration(processors, int(0.9 * (ram.nbytes - ram.process_nbytes)))
    hardware = calibration.hardware(spec.kinds, calibration.drive_of(spec.paths))
    if reader.stored_share:
        hardware = replace(hardware, unpacking=unpacking.measured_unpacking(reader.stored_share))
    plan = make_plan(replace(request, budgets=budgets(0), context_cap=context), hardware)
    _announce(plan, settings, gpu.device.name if gpu else None)
    if speedup := zstd_speedup(plan, hardware):
        logger.info("%s.", unpacking.verdict(speedup))

    kernels: dict[Tier, Kernels] = {Tier.CPU: cpu_kernels, **({Tier.GPU: gpu.kernels} if gpu else {})}
    spill_file = resources.enter_context(contextlib.closing(SpillFile(settings.spill_folder)))
    reads, spills, fetches = (
        resources.enter_context(contextlib.closing(DriveQueue(n, trace))) for n in ("read", "spill", "fetch")
    )
    machine = Machine(
        processors.cpu,
        gpu.device if gpu else None,
        kernels,
        reader,
        spill_file,
        reads,
        spills,
        fetches,
        trace,
    )
    return Runner(plan, hardware, machine)


def _announce(plan: Plan, settings: Settings, gpu_name: str | None) -> None:
    if settings.context is None and plan.context < plan.spec.max_context:
        logger.warning(
            "The context is %d tokens, lowered from %d to fit in memory.", plan.context, plan.spec.max_context
        )
    placement = plan.place(0)
    nbytes = placement.weight_nbytes(plan.spec)
    places = {Tier.GPU: f"on the {gpu_name}", Tier.CPU: "in RAM"}
    held = [(format_size(nbytes[tier]), place) for tier, place in places.items() if nbytes[tier]]
    (size, place), *others = held or [("None", "in memory")]
    staying = f"{size} of the weights stay {place}" + "".join(
        f" and {size} {place}" for size, place in others
    )
    if nbytes[Tier.DISK]:
        how = (
            "are read from disk when chosen"
            if len(placement.weights.homes) == len(plan.spec.all_units)
            else "stream from disk"
        )
        logger.info("%s; %s %s.", staying, format_size(nbytes[Tier.DISK]), how)
    else:
        logger.info("%s.", staying if others else f"All {size} of weights stay {place}")
