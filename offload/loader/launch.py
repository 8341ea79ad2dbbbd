"""Making a model ready to run."""

import contextlib
import gc
import logging
import math
from dataclasses import replace

from offload import system
from offload.checkpoint.reader import Reader
from offload.config import EngineConfig
from offload.executor.machine import Machine
from offload.executor.runner import Runner
from offload.loader import calibration as unpacking
from offload.loader.bundle import ModelBundle
from offload.loader.calibration import Calibration
from offload.loader.devices import LATE_RAM_NBYTES, Devices
from offload.loader.fitting import (
    CACHED_KERNEL_NBYTES,
    checked_gpu,
    compiling_nbytes,
    drafting_nbytes,
    fit,
    usual_nbytes,
)
from offload.memory.disk import DriveQueue, SpillFile
from offload.ops.device import Tier
from offload.ops.kernels import Kernels
from offload.pack.contents import LOSSLESS
from offload.planner.draft import DraftPlan
from offload.planner.forecast import zstd_speedup
from offload.planner.plan import Plan, draft_nbytes
from offload.planner.request import Budget
from offload.planner.search import fitting_context, make_plan
from offload.sizes import MIB, format_size
from offload.trace import Trace

logger = logging.getLogger(__name__)

_SLACK_NBYTES = 4 * MIB  # what measuring adds to the heap


def launch(
    bundle: ModelBundle, settings: EngineConfig, trace: Trace, resources: contextlib.ExitStack
) -> tuple[Runner, Runner | None]:
    """The model's runner, and a draft model's."""
    from offload.backends.cpu import jit, warm_up

    paths = (path for spec in bundle.specs for path in spec.paths)
    reader = Reader(paths, *bundle.manifests, stamps=bundle.stamps)
    resources.callback(reader.close)
    processors = Devices(settings, trace, resources)
    gpu, cpu_kernels, on_gpu = processors.gpu, processors.cpu_kernels, checked_gpu(bundle, processors)

    def budgets(coming_nbytes: int) -> dict[Tier, Budget]:
        gc.collect()
        system.trim_heap()
        coming_nbytes += cpu_kernels.workspace_nbytes + reader.workspace_nbytes + LATE_RAM_NBYTES * bool(gpu)
        coming_nbytes += settings.reserved_nbytes + drafting_nbytes(bundle)
        usual = (
            usual_nbytes(bundle, settings, has_gpu=bool(gpu))
            + CACHED_KERNEL_NBYTES
            + settings.reserved_nbytes
        )
        return {
            Tier.CPU: Budget(processors.ram_nbytes, system.resident_nbytes() + coming_nbytes, usual),
            **on_gpu,
        }

    # A budget is accepted or refused with the most that compiling can take, whatever the kernel cache holds.
    # The plan then goes by what it did take, so that the rest holds weights.
    bundle, request, draft = fit(bundle, settings, budgets(compiling_nbytes(*bundle.specs)))
    context, drafts = fitting_context(request), [draft] if draft else []
    with jit.explained():
        for each in (request, *(each.plan.request for each in drafts)):
            warm_up.warm_up(cpu_kernels, each.spec, each.layout)
    ram = budgets(_SLACK_NBYTES)[Tier.CPU]
    calibration = Calibration(processors, int(0.9 * (ram.nbytes - ram.process_nbytes)))
    hardware = calibration.hardware(bundle.kinds, calibration.drive_of(request.spec.own_paths))
    if reader.stored_share and (own := bundle.manifests[0]) and own.compression == LOSSLESS:
        hardware = replace(hardware, unpacking=unpacking.measured_unpacking(reader.stored_share))
    plan = make_plan(replace(request, budgets=budgets(0), context_cap=context), hardware, *drafts)
    _announce(plan, settings, gpu.device.name if gpu else None)
    _announce_draft(bundle, plan, draft, settings)
    if speedup := zstd_speedup(plan, hardware):
        logger.info("%s.", unpacking.verdict(speedup))

    spill_file = resources.enter_context(contextlib.closing(SpillFile(settings.spill_folder)))

    def machine(own: Plan, prefix: str = "") -> Machine:
        names = (prefix + name for name in ("read", "spill", "fetch"))
        reads, spills, fetches = (
            resources.enter_context(contextlib.closing(DriveQueue(n, trace))) for n in names
        )
        kernels: dict[Tier, Kernels] = {Tier.CPU: cpu_kernels}
        if card := gpu if Tier.GPU in own.ledgers else None:
            kernels[Tier.GPU] = card.kernels
        device = card.device if card else None
        return Machine(processors.cpu, device, kernels, reader, spill_file, reads, spills, fetches, trace)

    runner = Runner(plan, hardware, machine(plan))
    if not draft:
        return runner, None
    draft_runner = Runner(draft.plan, hardware, machine(draft.plan, "draft "), host=runner)
    draft_runner.prepare(timeout_s=math.inf)
    return runner, draft_runner


def _announce(plan: Plan, settings: EngineConfig, gpu_name: str | None) -> None:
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


def _announce_draft(bundle: ModelBundle, plan: Plan, draft: DraftPlan | None, settings: EngineConfig) -> None:
    places = {Tier.GPU: "on the GPU", Tier.CPU: "in RAM"}
    nbytes = draft_nbytes(plan)
    if held := [f"{format_size(nbytes[tier])} {place}" for tier, place in places.items() if nbytes[tier]]:
        context = f", with a context of {draft.plan.context} tokens" if draft else ""
        logger.info("Drafting with %s: %s%s.", bundle.title(settings), " and ".join(held), context)
