"""Plans a model for a machine: works out the budgets, fits the draft and the context, calibrates, searches.

A run and `offload plan` both do this with one `Planner`. A dry run differs only in what it gives it: a bundle
from headers, perhaps a described machine, and no kernels, so that the process is estimated and not measured.
"""

import contextlib
import functools
import gc
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from offload import system
from offload.checkpoint import reader
from offload.config import EngineConfig
from offload.errors import BudgetError
from offload.layers.model import ModelSpec, cached_per_model
from offload.limits import HostLimits, host_limits, ram_budget, vram_budget
from offload.loader.bundle import ModelBundle, OpenModel, check_draft, open_bundle
from offload.loader.calibration import SAMPLE_NBYTES, Calibration, measured_decompression
from offload.loader.devices import LIBRARY_VRAM_NBYTES, Devices, falling_back_to_cpu, require_ram_for_gpu
from offload.loader.draft_search import Suggestion, Target, with_best_draft
from offload.memory.disk import spill_room
from offload.memory.kv_layout import KVLayout
from offload.memory.placement import footprint
from offload.memory.tensor_reader import JOINING_NBYTES
from offload.ops.device import Tier
from offload.planner import draft as drafts
from offload.planner.hardware import Decompression, Hardware, load_machine
from offload.planner.ledger import Budget, PlanRequest
from offload.planner.plan import Plan, peak_nbytes
from offload.planner.search import fitting_context, make_plan
from offload.planner.work import count_ops
from offload.sizes import GIB, MIB, format_size
from offload.trace import Trace

if TYPE_CHECKING:
    from offload.backends.cpu.kernels import CpuKernels

logger = logging.getLogger(__name__)

# Estimates of the memory that a run measures. "Word" means an entry of the vocabulary.
_PYTHON_NBYTES = 132 * MIB  # with numba
_GPU_LIBRARY_NBYTES = 1536 * MIB  # torch, CUDA and Triton
_CACHED_KERNELS_NBYTES = 20 * MIB
_TOKENIZER_NBYTES_PER_WORD = 900
_BYTE_CODEC_NBYTES_PER_WORD = 64
_GRAMMAR_NBYTES = 7 * MIB
_GRAMMAR_NBYTES_PER_WORD = 90
_NBYTES_PER_TENSOR = 500  # what reading its header leaves on the heap
_CHUNK_TABLE_SHARE = 1 / 8192  # a pack's offsets and checksums, as a share of its weights

# Reserves for what the process allocates only later. The first two are repeated here, and checked by a test,
# because their modules import libraries that a dry run does without.
_PROMPT_CACHE_NBYTES = 12 * MIB  # its index and its buffer
_THREAD_NBYTES = MIB // 2  # the workspace of each of the CPU's threads
_RAM_DISK_NBYTES = 256 * MIB  # the default size of a prompt cache whose files are in RAM
_GPU_JIT_NBYTES = 256 * MIB  # for compiling a variant of a GPU kernel that the warm-up did not foresee
_CALIBRATION_SHARE = 0.9  # the share of free RAM that its samples may take
_CALIBRATION_HEAP_NBYTES = 4 * MIB

# Compiling takes a fixed amount, and more for each weight format and for each of these kernels with its
# companions: those of MoE layers, recurrent layers and sparse attention.
COMPILER_NBYTES = 68 * MIB
_VARIANT_NBYTES = 12 * MIB
_LARGE_KERNELS = {"route", "delta_rule", "selective_scan", "select_tokens", "select_entries", "attend_sparse"}

_MIN_CONTEXT_SHARE = 0.75  # A drafter that nobody asked for must leave this share of the context.
_LOGITS_SHARE = 0.01  # the share of RAM for rows of logits beyond the minimum
_PROMPT_LOGPROB_TOKENS = 128  # in one sweep
_TREE_TOKENS = {"none": 0, "ngram": 16}  # by draft method
# A head or a model drafts trees of at least this size, which is also the most that a recurrent page keeps.
_DRAFTER_TREE_TOKENS = 32


# A machine from a hardware file is assumed to have this much taken by other programs, and free on disk.
_SYSTEM_RAM_NBYTES = 3 * GIB
_DESKTOP_VRAM_NBYTES = 400 * MIB
_FREE_DISK_NBYTES = 200 * GIB
_ASSUMED_ZSTD_BYTES_PER_S = 1.2e9

# Outlines are cached by the identity of a layout, so each is made only once.
_cached_layout = cached_per_model(KVLayout.of)


class Host(NamedTuple):
    """The machine that a plan is for."""

    ram_nbytes: int
    gpu_budget: Budget | None
    rates: Callable[[ModelBundle, int], Hardware]  # It may use that many bytes of RAM to measure them.
    decompression: Callable[[float], Decompression]  # from a zstd pack's stored share
    is_measured: bool  # If not, its rates come from datasheets.


class FittedModel(NamedTuple):
    bundle: ModelBundle  # without a drafter that did not fit
    request: PlanRequest
    draft: drafts.DraftPlan | None = None


class PlannedModel(NamedTuple):
    planner: "Planner"
    bundle: ModelBundle
    plan: Plan
    draft: drafts.DraftPlan | None
    hardware: Hardware
    suggestion: Suggestion | None = None


@dataclass(frozen=True)
class Planner:
    bundle: ModelBundle
    config: EngineConfig
    host: Host
    kernels: "CpuKernels | None" = None  # None in a dry run

    def plan(self, fitted: FittedModel | None = None) -> PlannedModel:
        """Plan the model, with the drafter and the context of `fitted` if those are chosen already."""
        bundle, request, draft = fitted or self.fit()
        if bundle is not self.bundle:
            logger.info("The model's prediction head would take too much memory, so n-grams draft alone.")
        context = fitting_context(request)
        if self.kernels:
            self._warm_up(self.kernels, bundle)
            # The plan goes by what the kernels did take, so that the rest holds weights.
            free_nbytes = self._budgets(0)[Tier.CPU].free_nbytes
        else:
            free_nbytes = request.budgets[Tier.CPU].free_nbytes  # Calibrating may yet compile some.
        hardware = self.host.rates(bundle, int(_CALIBRATION_SHARE * (free_nbytes - _CALIBRATION_HEAP_NBYTES)))
        if (pack := bundle.packs[0]) and pack.is_zstd:
            decompression = self.host.decompression(pack.stored_nbytes / pack.plain_nbytes)
            hardware = replace(hardware, decompression=decompression)
        budgets = self._budgets(0 if self.kernels else _CACHED_KERNELS_NBYTES)
        plan = make_plan(replace(request, budgets=budgets, context_cap=context), hardware, draft)
        return PlannedModel(self, bundle, plan, draft, hardware)

    def fit(self) -> FittedModel:
        """Choose the drafter. This allows for compiling, so that it does not depend on the kernel cache."""
        yet_to_compile_nbytes = max(self.compiling_nbytes() - self.config.grown_nbytes, 0)
        return fit(self.bundle, self.config, self._budgets(yet_to_compile_nbytes))

    def reserves(self) -> dict[str, int]:
        """Return the RAM that the process will take later, apart from what the plan's own ledger counts."""
        bundle, config = self.bundle, self.config
        has_gpu = bool(self.host.gpu_budget)
        nbytes = {"kernels": _THREAD_NBYTES * (config.threads or host_limits().num_cores)}
        if has_gpu:
            nbytes["kernels"] += _GPU_JIT_NBYTES
        if packs := list(filter(None, bundle.packs)):
            nbytes["reader"] = reader.workspace_nbytes(is_zstd=any(pack.is_zstd for pack in packs))
        if num_joining := sum(bool(spec.packings) for spec in bundle.specs):
            nbytes["reader"] = nbytes.get("reader", 0) + num_joining * JOINING_NBYTES
        if bundle.draft:
            layout = _kv_layout(bundle.draft, bundle, config)
            nbytes["draft"] = drafts.draft_heap_nbytes(bundle.draft, layout, has_gpu=has_gpu)
        if config.prompt_folder:
            nbytes["prompt_cache"] = _PROMPT_CACHE_NBYTES + ram_disk_nbytes(config)
        if config.reserved_nbytes:
            nbytes["requests"] = config.reserved_nbytes
        return nbytes

    def estimated_nbytes(self) -> int:
        """Estimate the process with its reserves, but without its kernels and arenas."""
        bundle = self.bundle
        num_words = bundle.spec.vocab_size
        nbytes = _PYTHON_NBYTES + _TOKENIZER_NBYTES_PER_WORD * num_words + sum(self.reserves().values())
        nbytes += _NBYTES_PER_TENSOR * bundle.num_tensors
        nbytes += sum(int(_CHUNK_TABLE_SHARE * pack.plain_nbytes) for pack in bundle.packs if pack)
        if self.host.gpu_budget:
            nbytes += _GPU_LIBRARY_NBYTES
        if self.config.with_extras:
            nbytes += _GRAMMAR_NBYTES + _GRAMMAR_NBYTES_PER_WORD * num_words
        if bundle.draft and bundle.cross_tokenizer:
            nbytes += _TOKENIZER_NBYTES_PER_WORD * bundle.draft.vocab_size
            nbytes += _BYTE_CODEC_NBYTES_PER_WORD * (num_words + bundle.draft.vocab_size)
        return nbytes

    def compiling_nbytes(self) -> int:
        """Return the most that the CPU's kernels add to the process, which is when none is cached."""
        bundle = self.bundle
        variants: set[object] = {kind.format for kind in bundle.weight_kinds}
        for spec in bundle.specs:
            variants |= _LARGE_KERNELS & count_ops(spec, _kv_layout(spec, bundle, self.config)).kernels
        if bundle.draft:
            variants.add("draft")  # Its activations and norms may differ from the model's.
        return COMPILER_NBYTES + _VARIANT_NBYTES * len(variants)

    def peak_nbytes(self, plan: Plan) -> dict[Tier, int]:
        """Bound each tier's use in a first run, which compiles, and calibrates before it has an arena."""
        peaks = {tier: peak_nbytes(plan, tier) for tier in Tier}
        first_run = max(peaks[Tier.CPU], self.estimated_nbytes() + SAMPLE_NBYTES) + self.compiling_nbytes()
        return peaks | {Tier.CPU: min(first_run, self.host.ram_nbytes)}

    def _budgets(self, kernels_nbytes: int) -> dict[Tier, Budget]:
        """Return the budgets of a process that has yet to load that many bytes of kernels."""
        nbytes = estimate = self.estimated_nbytes()
        if self.kernels:
            gc.collect()
            system.trim_heap()
            nbytes = system.resident_nbytes() + sum(self.reserves().values())
        ram = Budget(self.host.ram_nbytes, nbytes + kernels_nbytes, estimate + _CACHED_KERNELS_NBYTES)
        return {Tier.CPU: ram, Tier.GPU: self.host.gpu_budget} if self.host.gpu_budget else {Tier.CPU: ram}

    def _warm_up(self, kernels: "CpuKernels", bundle: ModelBundle) -> None:
        from offload.backends.cpu import jit

        with jit.report_compilation():
            for spec in bundle.specs:
                kernels.warm_up(spec, _kv_layout(spec, bundle, self.config).layers)


def ram_disk_nbytes(config: EngineConfig) -> int:
    """Return the most that the prompt cache's files may take if its folder is in RAM, and otherwise 0."""
    if not config.prompt_folder or not system.is_in_ram(config.prompt_folder):
        return 0
    return _RAM_DISK_NBYTES if config.prompt_folder_nbytes is None else config.prompt_folder_nbytes


def dry_run(
    model: str | os.PathLike[str], config: EngineConfig, hardware_file: str | os.PathLike[str] | None
) -> PlannedModel:
    """Plan a model from its headers, for the machine in a hardware file or else for this one."""
    host = None
    if hardware_file is not None:
        config, host = described_machine(hardware_file, config)
    check_draft(model, config)
    opened = OpenModel(model, config, dry_run=True)
    bundle = open_bundle(opened, config)[0]
    with contextlib.ExitStack() as resources:
        devices = functools.cache(lambda: Devices(config, Trace(), resources))

        def host_for(bundle: ModelBundle) -> Host:
            return host or local_host(bundle, devices(), dry_run=True)

        planned = Planner(bundle, config, host_for(bundle)).plan()
        target = Target(model, bundle.fallback or bundle, opened.tokenizer_if_readable, opened.control_token)
        return with_best_draft(planned, target, host_for)


def local_host(bundle: ModelBundle, devices: Devices, *, dry_run: bool) -> Host:
    """Describe this machine, once the GPU kernels that the bundle needs are tested and loaded."""
    config, gpu = devices.config, devices.gpu
    if gpu:
        from offload.backends.selftest.run import KernelNeeds

        for spec in bundle.specs:
            layouts = _kv_layout(spec, bundle, config).layers
            if not dry_run:  # This compiles most of the self-test's kernels too, and in parallel.
                gpu.warm_up(spec, layouts)
            gpu.check(KernelNeeds.of(spec, config.cache_format, bits=config.cache_bits), devices.cpu)
            if gpu.fallbacks and not dry_run:  # Their torch forms launch other kernels.
                gpu.warm_up(spec, layouts)

    def rates(fitted: ModelBundle, room_nbytes: int) -> Hardware:
        calibration = Calibration(devices, room_nbytes)
        paths = fitted.spec.own_paths
        if dry_run and not all(path.is_file() for path in paths):  # They are not downloaded or packed yet.
            folder = system.cache_folder() if config.compression else config.spill_folder
            disk = calibration.disk_of_folder(folder, spill_room(folder, chosen=False))
        else:
            disk = calibration.disk_of_files(paths)
        return calibration.hardware(fitted.weight_kinds, disk)

    gpu_budget = gpu.budget() if gpu else None
    return Host(devices.ram_nbytes, gpu_budget, rates, measured_decompression, is_measured=True)


def described_machine(
    hardware_file: str | os.PathLike[str], config: EngineConfig
) -> tuple[EngineConfig, Host]:
    """Return the config and the host for a hardware file. A budget beyond its memory adds memory to it."""
    config = replace(config, spill_nbytes=_FREE_DISK_NBYTES)
    hardware, total_ram, total_vram = load_machine(hardware_file)
    added = []
    if config.ram_nbytes and config.ram_nbytes > total_ram:
        added.append(f"{format_size(config.ram_nbytes)} of RAM")
        total_ram = config.ram_nbytes + _SYSTEM_RAM_NBYTES
    if config.vram_nbytes and not hardware.gpu:
        logger.warning("%s has no GPU, so --vram does nothing. Give --hardware one that has.", hardware_file)
    elif config.vram_nbytes and config.vram_nbytes > total_vram:
        added.append(f"{format_size(config.vram_nbytes)} of VRAM")
        total_vram = config.vram_nbytes
    if added:
        hardware = replace(hardware, name=f"{hardware.name}, but with {' and '.join(added)}")
    free_ram = max(total_ram - _SYSTEM_RAM_NBYTES, total_ram // 2)
    ram_nbytes = ram_budget(config.ram_nbytes, HostLimits(total_ram, free_ram, num_cores=0), process_nbytes=0)
    gpu_budget = None
    if hardware.gpu and config.device != "cpu":
        with falling_back_to_cpu(config):
            require_ram_for_gpu(ram_nbytes)
            free_vram = total_vram - LIBRARY_VRAM_NBYTES - (0 if config.vram_nbytes else _DESKTOP_VRAM_NBYTES)
            vram_nbytes = vram_budget(config.vram_nbytes, free_vram, LIBRARY_VRAM_NBYTES)
            gpu_budget = Budget(vram_nbytes, LIBRARY_VRAM_NBYTES)
    if not gpu_budget:
        hardware = replace(hardware, gpu=None)

    def decompression(stored_share: float) -> Decompression:
        return Decompression(stored_share, _ASSUMED_ZSTD_BYTES_PER_S, hardware.num_cores)

    return config, Host(ram_nbytes, gpu_budget, lambda *_: hardware, decompression, is_measured=False)


def fit(bundle: ModelBundle, config: EngineConfig, budgets: Mapping[Tier, Budget]) -> FittedModel:
    """Fit the model with its drafter, or without one that nobody asked for and that would crowd it."""
    fitted = _fit_draft(bundle, config, budgets)
    if bundle.fallback:
        without = fit(bundle.fallback, config, budgets)
        min_context = _MIN_CONTEXT_SHARE * fitting_context(without.request)
        forces_streaming = _fits_whole(without.request) and not _fits_whole(fitted.request)
        if _context_or_zero(fitted.request) < min_context or forces_streaming:
            return without
    return fitted


def _fit_draft(bundle: ModelBundle, config: EngineConfig, budgets: Mapping[Tier, Budget]) -> FittedModel:
    """Choose the best plan for a draft model that leaves the model room, or the smallest if none does."""
    request = _request(bundle, config, budgets)
    if not bundle.draft:
        return FittedModel(bundle, request)
    hit_rate = drafts.CROSS_VOCAB_HIT_RATE if bundle.cross_tokenizer else drafts.SAME_VOCAB_HIT_RATE
    for plan in drafts.draft_plans(bundle.draft, _kv_layout(bundle.draft, bundle, config), request):
        draft = drafts.DraftPlan(plan, hit_rate)
        request = replace(request, draft_nbytes=draft.arena_nbytes)
        if _context_or_zero(request):
            break
    return FittedModel(bundle, request, draft)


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
    drafter_rows = min(max(affordable_rows, _DRAFTER_TREE_TOKENS), 1 + drafts.MAX_DRAFT_TOKENS)
    tree_rows = _TREE_TOKENS.get(bundle.method, drafter_rows)
    logprob_rows = min(affordable_rows, _PROMPT_LOGPROB_TOKENS) if config.with_extras else 0
    layout = _kv_layout(spec, bundle, config)
    request = PlanRequest(spec, layout, config.exact, budgets, config.spill_nbytes, config.policy)
    return replace(request, context=config.context, wanted_outputs=max(logprob_rows, tree_rows))


def _kv_layout(spec: ModelSpec, bundle: ModelBundle, config: EngineConfig) -> KVLayout:
    tree_tokens = _TREE_TOKENS.get(bundle.method, _DRAFTER_TREE_TOKENS)
    return _cached_layout(spec, config.cache_format, tree_tokens, config.cache_bits)
