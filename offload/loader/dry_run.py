"""The plan that a model would get, from its config and headers alone."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from offload import system
from offload.checkpoint.local import Checkpoint
from offload.checkpoint.locate import describe_checkpoint
from offload.checkpoint.reader import workspace_nbytes
from offload.config import DRAFTS, EngineConfig
from offload.limits import HostLimits
from offload.loader import calibration as unpacking
from offload.loader import devices, probes
from offload.loader.bundle import SELF_COMPRESSION, ModelBundle, check_copy, open_draft
from offload.loader.calibration import Calibration
from offload.loader.devices import Devices
from offload.loader.fitting import (
    CACHED_KERNEL_NBYTES,
    PROCESS_NBYTES,
    checked_gpu,
    compiling_nbytes,
    fit,
    usual_nbytes,
)
from offload.loader.packing import cached_folder, wanted_contents
from offload.memory.disk import spill_room
from offload.ops.device import Tier
from offload.pack.contents import LOSSLESS
from offload.planner.draft import DraftPlan
from offload.planner.forecast import Forecast, forecast
from offload.planner.hardware import Hardware, MachineDescription, load_description
from offload.planner.plan import Plan, peak_nbytes
from offload.planner.request import Budget, ram_budget, vram_budget
from offload.planner.search import fitting_context, make_plan
from offload.sizes import GIB, MIB
from offload.trace import Trace

_MOST_PADDING = 512  # of an embedding. Sizes that differ by more are taken to be those of two tokenizers
_TABLE_SHARE = 1 / 8192  # of a pack's weights: where its chunks lie, and their checksums
# On a described machine: what the system and the desktop are assumed to hold, and to leave on disk.
_SYSTEM_RAM_NBYTES, _DESKTOP_VRAM_NBYTES, _FREE_DISK_NBYTES = 3 * GIB, 400 * MIB, 200 * GIB


class DryRun(NamedTuple):
    plan: Plan
    hardware: Hardware
    measured: bool  # or else from datasheets
    forecast: Forecast
    peak_nbytes: dict[Tier, int]
    bundle: ModelBundle
    draft_title: str
    draft: DraftPlan | None


class _Pack(NamedTuple):
    framed: bool
    nbytes: int  # of its weights
    plain_nbytes: int


def dry_run(
    model: str | os.PathLike[str], settings: EngineConfig, described: str | os.PathLike[str] | None
) -> DryRun:
    description = None if described is None else load_description(described)
    bundle, pack, folder = _lined_up(model, settings)
    if description:
        settings = replace(settings, spill_nbytes=_FREE_DISK_NBYTES)
        hardware, ram_nbytes, on_gpu = _described(description, settings)
    else:
        hardware, ram_nbytes, on_gpu = _measured(bundle, settings, folder)
    if pack and pack.framed:
        rates = unpacking.assumed_unpacking if description else unpacking.measured_unpacking
        hardware = replace(hardware, unpacking=rates(pack.nbytes / pack.plain_nbytes))

    process_nbytes = _process_nbytes(bundle, pack, settings, has_gpu=bool(on_gpu))
    compiling = compiling_nbytes(*bundle.specs)
    steady_nbytes = usual_nbytes(bundle, settings, has_gpu=bool(on_gpu)) + CACHED_KERNEL_NBYTES
    worst, usual = (
        {Tier.CPU: Budget(ram_nbytes, process_nbytes + kernels_nbytes, steady_nbytes), **on_gpu}
        for kernels_nbytes in (compiling, CACHED_KERNEL_NBYTES)
    )
    bundle, request, draft = fit(bundle, settings, worst)
    plan = make_plan(replace(request, budgets=usual, context_cap=fitting_context(request)), hardware, draft)
    peaks = {tier: peak_nbytes(plan, tier) for tier in Tier}
    # A first run also compiles kernels, and measures the machine before there is an arena.
    first_run = max(peaks[Tier.CPU], process_nbytes + probes.SAMPLE_NBYTES) + compiling
    peaks[Tier.CPU] = min(first_run, ram_nbytes)
    plain = forecast(plan, hardware, plan.workload)
    return DryRun(plan, hardware, not description, plain, peaks, bundle, bundle.title(settings), draft)


def _process_nbytes(bundle: ModelBundle, pack: _Pack | None, settings: EngineConfig, *, has_gpu: bool) -> int:
    nbytes = usual_nbytes(bundle, settings, has_gpu=has_gpu)
    if pack:
        return nbytes + workspace_nbytes(framed=pack.framed) + int(_TABLE_SHARE * pack.plain_nbytes)
    return nbytes + workspace_nbytes(framed=False) * (bundle.method == "self" or any(bundle.manifests))


def _lined_up(
    model: str | os.PathLike[str], settings: EngineConfig
) -> tuple[ModelBundle, _Pack | None, Path]:
    """With a folder on the drive to time, in case the weights are not there yet."""
    source = describe_checkpoint(model)
    checkpoint, pack = _to_run(source, settings.compression)
    bundle = ModelBundle.of(checkpoint, checkpoint.spec(), settings)
    if settings.draft == "self":
        check_copy(source.spec(), settings)
        bundle = bundle.with_copy(_to_run(source, SELF_COMPRESSION)[0].spec(), None)
    elif settings.draft not in DRAFTS:
        bundle = bundle.with_model(open_draft(settings.draft, describe_checkpoint))
    if draft := bundle.draft:
        bundle = replace(bundle, translated=abs(draft.vocab_size - bundle.spec.vocab_size) > _MOST_PADDING)
    return bundle, pack, settings.spill_folder if checkpoint is source else system.cache_folder()


def _to_run(checkpoint: Checkpoint, compression: str | None) -> tuple[Checkpoint, _Pack | None]:
    """A pack need not have been made."""
    if contents := wanted_contents(checkpoint, compression):
        pack = _Pack(contents.framed, contents.expected_nbytes, sum(item.nbytes for item in contents.items))
        return replace(checkpoint, tensors=contents.expected_tensors(cached_folder(contents))), pack
    if not (manifest := checkpoint.manifest):
        return checkpoint, None
    nbytes = sum(manifest.files[name].nbytes for name in manifest.weights)
    plain_nbytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    return checkpoint, _Pack(manifest.compression == LOSSLESS, nbytes, plain_nbytes)


def _described(
    description: MachineDescription, settings: EngineConfig
) -> tuple[Hardware, int, dict[Tier, Budget]]:
    hardware, total_nbytes, vram_nbytes = description
    free_nbytes = max(total_nbytes - _SYSTEM_RAM_NBYTES, total_nbytes // 2)
    ram_nbytes = ram_budget(settings.ram_nbytes, HostLimits(total_nbytes, free_nbytes, 0), 0)
    if hardware.gpu and settings.device != "cpu":
        with devices.passed_over(settings):
            devices.require_ram(ram_nbytes)
            held = devices.LIBRARY_VRAM_NBYTES
            free_nbytes = vram_nbytes - held - (0 if settings.vram_nbytes else _DESKTOP_VRAM_NBYTES)
            return (
                hardware,
                ram_nbytes,
                {Tier.GPU: Budget(vram_budget(settings.vram_nbytes, free_nbytes, held), held)},
            )
    return replace(hardware, gpu=None), ram_nbytes, {}


def _measured(
    bundle: ModelBundle, settings: EngineConfig, folder: Path
) -> tuple[Hardware, int, dict[Tier, Budget]]:
    with contextlib.ExitStack() as resources:
        processors = Devices(settings, Trace(), resources)
        on_gpu = checked_gpu(bundle, processors)
        room_nbytes = (
            processors.ram_nbytes
            - system.resident_nbytes()
            - PROCESS_NBYTES
            - compiling_nbytes(*bundle.specs)
        )
        calibration = Calibration(processors, room_nbytes)
        paths = bundle.spec.own_paths
        if all(path.is_file() for path in paths):
            disk = calibration.drive_of(paths)
        else:
            disk = calibration.drive_at(folder, spill_room(folder, chosen=False))
        return calibration.hardware(bundle.kinds, disk), processors.ram_nbytes, on_gpu
