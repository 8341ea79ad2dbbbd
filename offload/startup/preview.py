"""The plan that a model would get, from its config and headers alone."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from offload import system
from offload.checkpoint import Checkpoint, describe_checkpoint
from offload.checkpoint.reader import workspace_nbytes
from offload.device.limits import Limits
from offload.device.spill import spill_room
from offload.pack.contents import LOSSLESS
from offload.plan import Budget, Hardware, Plan, fitting_context, make_plan
from offload.plan.budget import ram_budget, vram_budget
from offload.plan.forecast import Forecast, forecast, peak_nbytes
from offload.plan.hardware import Description, load_description
from offload.sizes import GIB, MIB
from offload.spec.families import build_spec
from offload.spec.model import ModelSpec
from offload.spec.placement import Tier
from offload.startup import gpu, probes, unpacking
from offload.startup.calibration import Calibration
from offload.startup.drafting import Lineup
from offload.startup.needs import checked_gpu, compiling_nbytes, request_for
from offload.startup.packing import cached_folder, wanted_contents
from offload.startup.processors import Processors
from offload.startup.settings import Settings
from offload.trace import Trace

# The command's own memory, which a real run measures: Python and numba, the tokenizer, and kernels.
_PROCESS_NBYTES, _PROCESS_NBYTES_PER_WORD, _CACHED_KERNEL_NBYTES = 132 * MIB, 900, 20 * MIB
_THREAD_NBYTES = MIB // 2
_TABLE_SHARE = 1 / 8192  # of a pack's weights: where its chunks lie, and their checksums
# On a described machine: what the system and the desktop are assumed to hold, and to leave on disk.
_SYSTEM_RAM_NBYTES, _DESKTOP_VRAM_NBYTES, _FREE_DISK_NBYTES = 3 * GIB, 400 * MIB, 200 * GIB


class Preview(NamedTuple):
    plan: Plan
    hardware: Hardware
    measured: bool  # or else from datasheets
    forecast: Forecast
    peak_nbytes: dict[Tier, int]


class _Pack(NamedTuple):
    framed: bool
    nbytes: int  # of its weights
    plain_nbytes: int


def preview(
    model: str | os.PathLike[str], settings: Settings, described: str | os.PathLike[str] | None
) -> Preview:
    description = None if described is None else load_description(described)
    spec, pack, folder = _to_run(describe_checkpoint(model), settings)
    if description:
        settings = replace(settings, spill_nbytes=_FREE_DISK_NBYTES)
        hardware, ram_nbytes, on_gpu = _described(description, settings)
    else:
        hardware, ram_nbytes, on_gpu = _measured(spec, settings, folder)
    if pack and pack.framed:
        rates = unpacking.assumed_unpacking if description else unpacking.measured_unpacking
        hardware = replace(hardware, unpacking=rates(pack.nbytes / pack.plain_nbytes))

    process_nbytes = _PROCESS_NBYTES + _PROCESS_NBYTES_PER_WORD * spec.vocab_size
    process_nbytes += _THREAD_NBYTES * (settings.threads or system.usable_cores())
    process_nbytes += (gpu.LIBRARY_RAM_NBYTES + gpu.LATE_RAM_NBYTES) * bool(on_gpu)
    if pack:
        process_nbytes += workspace_nbytes(framed=pack.framed) + int(_TABLE_SHARE * pack.plain_nbytes)
    worst, usual = (
        request_for(
            Lineup(spec, ()),
            settings,
            {Tier.CPU: Budget(ram_nbytes, process_nbytes + kernels_nbytes), **on_gpu},
        )[0]
        for kernels_nbytes in (compiling_nbytes(spec), _CACHED_KERNEL_NBYTES)
    )
    plan = make_plan(replace(usual, context_cap=fitting_context(worst)), hardware)
    peaks = {tier: peak_nbytes(plan, tier) for tier in Tier}
    # A first run also compiles kernels, and measures the machine before there is an arena.
    first_run = max(peaks[Tier.CPU], process_nbytes + probes.SAMPLE_NBYTES) + compiling_nbytes(spec)
    peaks[Tier.CPU] = min(first_run, ram_nbytes)
    return Preview(plan, hardware, not description, forecast(plan, hardware, plan.workload), peaks)


def _to_run(checkpoint: Checkpoint, settings: Settings) -> tuple[ModelSpec, _Pack | None, Path]:
    """With a folder on the drive to time, in case the weights are not there yet."""
    if contents := wanted_contents(checkpoint, settings.compression):
        pack = _Pack(contents.framed, contents.expected_nbytes, sum(item.nbytes for item in contents.items))
        return contents.expected_spec(cached_folder(contents)), pack, system.cache_folder()
    spec = build_spec(checkpoint.config, checkpoint.tensors, is_gguf=checkpoint.is_gguf)
    if not (manifest := checkpoint.manifest):
        return spec, None, settings.spill_folder
    nbytes = sum(manifest.files[name].nbytes for name in manifest.weights)
    plain_nbytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    return spec, _Pack(manifest.compression == LOSSLESS, nbytes, plain_nbytes), settings.spill_folder


def _described(description: Description, settings: Settings) -> tuple[Hardware, int, dict[Tier, Budget]]:
    hardware, total_nbytes, vram_nbytes = description
    free_nbytes = max(total_nbytes - _SYSTEM_RAM_NBYTES, total_nbytes // 2)
    ram_nbytes = ram_budget(settings.ram_nbytes, Limits(total_nbytes, free_nbytes, 0), 0)
    if hardware.gpu and settings.device != "cpu":
        with gpu.passed_over(settings):
            gpu.require_ram(ram_nbytes)
            held = gpu.LIBRARY_VRAM_NBYTES
            free_nbytes = vram_nbytes - held - (0 if settings.vram_nbytes else _DESKTOP_VRAM_NBYTES)
            return (
                hardware,
                ram_nbytes,
                {Tier.GPU: Budget(vram_budget(settings.vram_nbytes, free_nbytes, held), held)},
            )
    return replace(hardware, gpu=None), ram_nbytes, {}


def _measured(spec: ModelSpec, settings: Settings, folder: Path) -> tuple[Hardware, int, dict[Tier, Budget]]:
    with contextlib.ExitStack() as resources:
        processors = Processors(settings, Trace(), resources)
        on_gpu = checked_gpu(Lineup(spec, ()), processors)
        room_nbytes = (
            processors.ram_nbytes - system.resident_nbytes() - _PROCESS_NBYTES - compiling_nbytes(spec)
        )
        calibration = Calibration(processors, room_nbytes)
        if all(path.is_file() for path in spec.paths):
            disk = calibration.drive_of(spec.paths)
        else:
            disk = calibration.drive_at(folder, spill_room(folder, chosen=False))
        return calibration.hardware(spec.kinds, disk), processors.ram_nbytes, on_gpu
