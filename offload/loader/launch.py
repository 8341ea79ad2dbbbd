"""Makes a model ready to run: opens the devices, compiles kernels, plans, and builds the runners."""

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
from offload.loader.bundle import ModelBundle
from offload.loader.calibration import Calibration, describe_zstd_speedup, measured_decompression
from offload.loader.devices import JIT_RAM_NBYTES, Devices
from offload.loader.fitting import (
    CACHED_KERNEL_NBYTES,
    check_gpu,
    compiling_nbytes,
    draft_heap_nbytes,
    estimate_process_nbytes,
    fit,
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

_CALIBRATION_HEAP_NBYTES = 4 * MIB


def launch(
    bundle: ModelBundle, config: EngineConfig, trace: Trace, resources: contextlib.ExitStack
) -> tuple[Runner, Runner | None]:
    """Return the model's runner, and the draft model's if there is one."""
    from offload.backends.cpu import jit

    paths = (path for spec in bundle.specs for path in spec.paths)
    reader = Reader(paths, *bundle.manifests, stamps=bundle.stamps)
    resources.callback(reader.close)
    devices = Devices(config, trace, resources)
    gpu, cpu_kernels = devices.gpu, devices.cpu_kernels
    gpu_budgets = check_gpu(bundle, devices)

    def budgets(coming_nbytes: int) -> dict[Tier, Budget]:
        """Measure the process, and add to that what it has yet to allocate."""
        gc.collect()
        system.trim_heap()
        coming_nbytes += cpu_kernels.workspace_nbytes + reader.workspace_nbytes
        coming_nbytes += config.reserved_nbytes + (JIT_RAM_NBYTES if gpu else 0)
        coming_nbytes += draft_heap_nbytes(bundle, has_gpu=bool(gpu))
        estimate = estimate_process_nbytes(bundle, config, has_gpu=bool(gpu))
        estimate += CACHED_KERNEL_NBYTES + config.reserved_nbytes
        ram = Budget(devices.ram_nbytes, system.resident_nbytes() + coming_nbytes, estimate)
        return {Tier.CPU: ram, **gpu_budgets}

    # A budget is accepted or refused with the most that compiling can take, whatever the kernel cache holds.
    # The plan then goes by what it did take, so that the rest holds weights.
    bundle, request, draft = fit(bundle, config, budgets(compiling_nbytes(*bundle.specs)))
    context = fitting_context(request)
    with jit.report_compilation():
        cpu_kernels.warm_up(request.spec, request.layout.layers)
        if draft:
            cpu_kernels.warm_up(draft.plan.spec, draft.plan.layout.layers)
    calibration = Calibration(devices, int(0.9 * budgets(_CALIBRATION_HEAP_NBYTES)[Tier.CPU].free_nbytes))
    hardware = calibration.hardware(bundle.weight_kinds, calibration.disk_of_files(request.spec.own_paths))
    manifest = bundle.manifests[0]
    if reader.stored_share and manifest and manifest.compression == LOSSLESS:
        hardware = replace(hardware, decompression=measured_decompression(reader.stored_share))
    plan = make_plan(replace(request, budgets=budgets(0), context_cap=context), hardware, draft)
    _log_plan(plan, config, gpu.device.name if gpu else None)
    _log_draft(bundle, plan, draft, config)
    if speedup := zstd_speedup(plan, hardware):
        logger.info("%s.", describe_zstd_speedup(speedup))

    spill_file = resources.enter_context(contextlib.closing(SpillFile(config.spill_folder)))

    def machine(plan: Plan, prefix: str = "") -> Machine:
        queues = (DriveQueue(prefix + name, trace) for name in ("read", "spill", "fetch"))
        reads, spills, fetches = (resources.enter_context(contextlib.closing(queue)) for queue in queues)
        kernels: dict[Tier, Kernels] = {Tier.CPU: cpu_kernels}
        device = None
        if gpu and Tier.GPU in plan.ledgers:
            kernels[Tier.GPU] = gpu.kernels
            device = gpu.device
        return Machine(devices.cpu, device, kernels, reader, spill_file, reads, spills, fetches, trace)

    runner = Runner(plan, hardware, machine(plan))
    if not draft:
        return runner, None
    draft_runner = Runner(draft.plan, hardware, machine(draft.plan, "draft "), host=runner)
    draft_runner.prepare(timeout_s=math.inf)
    return runner, draft_runner


def _log_plan(plan: Plan, config: EngineConfig, gpu_name: str | None) -> None:
    if config.context is None and plan.context < plan.spec.max_context:
        message = "The context is %d tokens, lowered from %d to fit in memory."
        logger.warning(message, plan.context, plan.spec.max_context)
    placement = plan.place(0)
    nbytes = placement.weight_nbytes(plan.spec)
    places = {Tier.GPU: f"on the {gpu_name}", Tier.CPU: "in RAM"}
    held = [(format_size(nbytes[tier]), place) for tier, place in places.items() if nbytes[tier]]
    (size, place), *others = held or [("None", "in memory")]
    staying = " and ".join([f"{size} of the weights stay {place}", *map(" ".join, others)])
    if nbytes[Tier.DISK]:
        only_experts = len(placement.weights.homes) == len(plan.spec.all_units)
        how = "are read from disk when chosen" if only_experts else "stream from disk"
        logger.info("%s; %s %s.", staying, format_size(nbytes[Tier.DISK]), how)
    else:
        logger.info("%s.", staying if others else f"All {size} of weights stay {place}")


def _log_draft(bundle: ModelBundle, plan: Plan, draft: DraftPlan | None, config: EngineConfig) -> None:
    places = {Tier.GPU: "on the GPU", Tier.CPU: "in RAM"}
    nbytes = draft_nbytes(plan)
    held = [f"{format_size(nbytes[tier])} {place}" for tier, place in places.items() if nbytes[tier]]
    if held:
        context = f", with a context of {draft.plan.context} tokens" if draft else ""
        logger.info("Drafting with %s: %s%s.", bundle.draft_title(config), " and ".join(held), context)
