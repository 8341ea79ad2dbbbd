"""Makes the plan that a model would get, from its config and headers alone."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from offload import system
from offload.checkpoint.local import Checkpoint
from offload.checkpoint.locate import describe_checkpoint
from offload.checkpoint.reader import workspace_nbytes
from offload.config import EngineConfig
from offload.engine_args import DRAFTS
from offload.limits import HostLimits
from offload.loader import probes
from offload.loader.bundle import SELF_COMPRESSION, ModelBundle, check_self_draft, open_draft
from offload.loader.calibration import Calibration, assumed_decompression, measured_decompression
from offload.loader.devices import LIBRARY_VRAM_NBYTES, Devices, falling_back_to_cpu, require_ram_for_gpu
from offload.loader.fitting import (
    CACHED_KERNEL_NBYTES,
    PROCESS_NBYTES,
    check_gpu,
    compiling_nbytes,
    estimate_process_nbytes,
    fit,
)
from offload.loader.packing import cached_folder, wanted_contents
from offload.memory.disk import spill_room
from offload.ops.device import Tier
from offload.pack.contents import LOSSLESS
from offload.planner.draft import DraftPlan
from offload.planner.forecast import Forecast, forecast
from offload.planner.hardware import Hardware, MachineDescription, load_machine
from offload.planner.plan import Plan, peak_nbytes
from offload.planner.request import Budget, ram_budget, vram_budget
from offload.planner.search import fitting_context, make_plan
from offload.sizes import GIB, MIB
from offload.trace import Trace

_MAX_VOCAB_PADDING = 512  # Embeddings whose sizes differ by more are taken to belong to different tokenizers.
_CHUNK_TABLE_SHARE = 1 / 8192  # a pack's offsets and checksums, as a share of its weights
# A machine from a hardware file is assumed to have this much taken by other programs, and free on disk.
_SYSTEM_RAM_NBYTES, _DESKTOP_VRAM_NBYTES, _FREE_DISK_NBYTES = 3 * GIB, 400 * MIB, 200 * GIB

_Machine = tuple[Hardware, int, dict[Tier, Budget]]  # its rates, RAM's budget, and the GPU's if it has one


class DryRun(NamedTuple):
    plan: Plan
    hardware: Hardware
    measured: bool  # If not, the rates come from datasheets.
    forecast: Forecast
    peak_nbytes: dict[Tier, int]
    bundle: ModelBundle
    draft_title: str
    draft: DraftPlan | None


class _PackSize(NamedTuple):
    is_zstd: bool
    stored_nbytes: int
    plain_nbytes: int


def dry_run(
    model: str | os.PathLike[str], config: EngineConfig, hardware_file: str | os.PathLike[str] | None
) -> DryRun:
    description = None if hardware_file is None else load_machine(hardware_file)
    bundle, pack, folder = _describe_model(model, config)
    if description:
        config = replace(config, spill_nbytes=_FREE_DISK_NBYTES)
        hardware, ram_nbytes, gpu_budgets = _described_machine(description, config)
    else:
        hardware, ram_nbytes, gpu_budgets = _measured_machine(bundle, config, folder)
    if pack and pack.is_zstd:
        rates = assumed_decompression if description else measured_decompression
        hardware = replace(hardware, decompression=rates(pack.stored_nbytes / pack.plain_nbytes))

    estimate = estimate_process_nbytes(bundle, config, has_gpu=bool(gpu_budgets))
    process_nbytes = estimate + _reader_nbytes(bundle, pack)
    compiling = compiling_nbytes(*bundle.specs)

    def budgets(kernels_nbytes: int) -> dict[Tier, Budget]:
        ram = Budget(ram_nbytes, process_nbytes + kernels_nbytes, estimate + CACHED_KERNEL_NBYTES)
        return {Tier.CPU: ram, **gpu_budgets}

    bundle, request, draft = fit(bundle, config, budgets(compiling))
    request = replace(request, budgets=budgets(CACHED_KERNEL_NBYTES), context_cap=fitting_context(request))
    plan = make_plan(request, hardware, draft)
    peaks = {tier: peak_nbytes(plan, tier) for tier in Tier}
    # A first run also compiles kernels, and measures the machine before there is an arena.
    first_run = max(peaks[Tier.CPU], process_nbytes + probes.SAMPLE_NBYTES) + compiling
    peaks[Tier.CPU] = min(first_run, ram_nbytes)
    speeds = forecast(plan, hardware, plan.workload)
    return DryRun(plan, hardware, not description, speeds, peaks, bundle, bundle.draft_title(config), draft)


def _reader_nbytes(bundle: ModelBundle, pack: _PackSize | None) -> int:
    """Return the memory that reading the model's pack, or else its draft's, would take."""
    if pack:
        return workspace_nbytes(is_zstd=pack.is_zstd) + int(_CHUNK_TABLE_SHARE * pack.plain_nbytes)
    return workspace_nbytes(is_zstd=False) if bundle.method == "self" or any(bundle.manifests) else 0


def _describe_model(
    model: str | os.PathLike[str], config: EngineConfig
) -> tuple[ModelBundle, _PackSize | None, Path]:
    """Return the bundle, its pack's size, and a folder on the drive to time if the weights are absent."""
    source = describe_checkpoint(model)
    checkpoint, pack = _as_packed(source, config.compression)
    bundle = ModelBundle.of(checkpoint, checkpoint.spec(), config)
    if config.draft == "self":
        check_self_draft(source.spec(), config)
        copy, _ = _as_packed(source, SELF_COMPRESSION)
        bundle = bundle.with_self_draft(copy.spec(), None)
    elif config.draft not in DRAFTS:
        bundle = bundle.with_draft_model(open_draft(config.draft, describe_checkpoint))
    if bundle.draft and abs(bundle.draft.vocab_size - bundle.spec.vocab_size) > _MAX_VOCAB_PADDING:
        bundle = replace(bundle, cross_tokenizer=True)
    return bundle, pack, config.spill_folder if checkpoint is source else system.cache_folder()


def _as_packed(checkpoint: Checkpoint, compression: str | None) -> tuple[Checkpoint, _PackSize | None]:
    """Return the checkpoint as it would be after compression, without making the pack."""
    if contents := wanted_contents(checkpoint, compression):
        plain_nbytes = sum(item.nbytes for item in contents.items)
        packed = replace(checkpoint, tensors=contents.expected_tensors(cached_folder(contents)))
        return packed, _PackSize(contents.is_zstd, contents.expected_nbytes, plain_nbytes)
    if not (manifest := checkpoint.manifest):
        return checkpoint, None
    stored_nbytes = sum(manifest.files[name].nbytes for name in manifest.weights)
    plain_nbytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    return checkpoint, _PackSize(manifest.compression == LOSSLESS, stored_nbytes, plain_nbytes)


def _described_machine(description: MachineDescription, config: EngineConfig) -> _Machine:
    hardware, total_ram, total_vram = description
    free_ram = max(total_ram - _SYSTEM_RAM_NBYTES, total_ram // 2)
    ram_nbytes = ram_budget(config.ram_nbytes, HostLimits(total_ram, free_ram, num_cores=0), process_nbytes=0)
    if hardware.gpu and config.device != "cpu":
        with falling_back_to_cpu(config):
            require_ram_for_gpu(ram_nbytes)
            free_vram = total_vram - LIBRARY_VRAM_NBYTES - (0 if config.vram_nbytes else _DESKTOP_VRAM_NBYTES)
            vram_nbytes = vram_budget(config.vram_nbytes, free_vram, LIBRARY_VRAM_NBYTES)
            return hardware, ram_nbytes, {Tier.GPU: Budget(vram_nbytes, LIBRARY_VRAM_NBYTES)}
    return replace(hardware, gpu=None), ram_nbytes, {}


def _measured_machine(bundle: ModelBundle, config: EngineConfig, folder: Path) -> _Machine:
    with contextlib.ExitStack() as resources:
        devices = Devices(config, Trace(), resources)
        gpu_budgets = check_gpu(bundle, devices)
        taken = system.resident_nbytes() + PROCESS_NBYTES + compiling_nbytes(*bundle.specs)
        calibration = Calibration(devices, devices.ram_nbytes - taken)
        paths = bundle.spec.own_paths
        if all(path.is_file() for path in paths):
            disk = calibration.disk_of_files(paths)
        else:
            disk = calibration.disk_of_folder(folder, spill_room(folder, chosen=False))
        return calibration.hardware(bundle.weight_kinds, disk), devices.ram_nbytes, gpu_budgets
