"""Making a model ready to run."""

import contextlib
import gc
import logging
import math
from dataclasses import replace

from offload import system
from offload.checkpoint import Reader
from offload.device.drive import DriveQueue
from offload.device.spill import SpillFile
from offload.engine.machine import Machine
from offload.engine.runner import Runner
from offload.kernels.interface import Kernels
from offload.pack.contents import LOSSLESS
from offload.plan import Budget, Plan, fitting_context, make_plan
from offload.plan.draft import Draft
from offload.plan.forecast import zstd_speedup
from offload.plan.peaks import draft_nbytes
from offload.sizes import MIB, format_size
from offload.spec.placement import Tier
from offload.startup import unpacking
from offload.startup.calibration import Calibration
from offload.startup.fitting import (
    CACHED_KERNEL_NBYTES,
    checked_gpu,
    compiling_nbytes,
    drafting_nbytes,
    fit,
    usual_nbytes,
)
from offload.startup.gpu import LATE_RAM_NBYTES
from offload.startup.lineup import Lineup
from offload.startup.processors import Processors
from offload.startup.settings import Settings
from offload.trace import Trace

logger = logging.getLogger(__name__)

_SLACK_NBYTES = 4 * MIB  # what measuring adds to the heap


def launch(
    lineup: Lineup, settings: Settings, trace: Trace, resources: contextlib.ExitStack
) -> tuple[Runner, Runner | None]:
    """The model's runner, and a draft model's."""
    from offload.kernels.cpu import jit, warm_up

    paths = (path for spec in lineup.specs for path in spec.paths)
    reader = Reader(paths, *lineup.manifests, stamps=lineup.stamps)
    resources.callback(reader.close)
    processors = Processors(settings, trace, resources)
    gpu, cpu_kernels, on_gpu = processors.gpu, processors.cpu_kernels, checked_gpu(lineup, processors)

    def budgets(coming_nbytes: int) -> dict[Tier, Budget]:
        gc.collect()
        system.trim_heap()
        coming_nbytes += cpu_kernels.workspace_nbytes + reader.workspace_nbytes + LATE_RAM_NBYTES * bool(gpu)
        coming_nbytes += settings.reserved_nbytes + drafting_nbytes(lineup)
        usual = (
            usual_nbytes(lineup, settings, has_gpu=bool(gpu))
            + CACHED_KERNEL_NBYTES
            + settings.reserved_nbytes
        )
        return {
            Tier.CPU: Budget(processors.ram_nbytes, system.resident_nbytes() + coming_nbytes, usual),
            **on_gpu,
        }

    # A budget is accepted or refused with the most that compiling can take, whatever the kernel cache holds.
    # The plan then goes by what it did take, so that the rest holds weights.
    lineup, request, draft = fit(lineup, settings, budgets(compiling_nbytes(*lineup.specs)))
    context, drafts = fitting_context(request), [draft] if draft else []
    with jit.explained():
        for each in (request, *(each.plan.request for each in drafts)):
            warm_up.warm_up(cpu_kernels, each.spec, each.layout)
    ram = budgets(_SLACK_NBYTES)[Tier.CPU]
    calibration = Calibration(processors, int(0.9 * (ram.nbytes - ram.process_nbytes)))
    hardware = calibration.hardware(lineup.kinds, calibration.drive_of(request.spec.own_paths))
    if reader.stored_share and (own := lineup.manifests[0]) and own.compression == LOSSLESS:
        hardware = replace(hardware, unpacking=unpacking.measured_unpacking(reader.stored_share))
    plan = make_plan(replace(request, budgets=budgets(0), context_cap=context), hardware, *drafts)
    _announce(plan, settings, gpu.device.name if gpu else None)
    _announce_draft(lineup, plan, draft, settings)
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


def _announce_draft(lineup: Lineup, plan: Plan, draft: Draft | None, settings: Settings) -> None:
    places = {Tier.GPU: "on the GPU", Tier.CPU: "in RAM"}
    nbytes = draft_nbytes(plan)
    if held := [f"{format_size(nbytes[tier])} {place}" for tier, place in places.items() if nbytes[tier]]:
        context = f", with a context of {draft.plan.context} tokens" if draft else ""
        logger.info("Drafting with %s: %s%s.", lineup.title(settings), " and ".join(held), context)
