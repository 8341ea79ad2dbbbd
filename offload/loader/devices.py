"""Opens this machine's CPU and GPU, each with its kernels."""

import contextlib
import functools
import importlib.util
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from offload import system
from offload.backends.cpu.device import CpuDevice
from offload.backends.cuda.cards import Card, amd_cards, nvidia_cards
from offload.config import EngineConfig
from offload.errors import BudgetError, OffloadError, UsageError
from offload.layers.base import LayerLayout
from offload.layers.model import ModelSpec
from offload.limits import host_limits, ram_budget, ram_margin, vram_budget
from offload.ops.device import Device
from offload.planner.ledger import Budget
from offload.sizes import GIB, MIB, format_size
from offload.trace import Trace

if TYPE_CHECKING:
    from offload.backends.cpu.kernels import CpuKernels
    from offload.backends.cuda.kernels import TritonKernels
    from offload.backends.reference.kernels import ReferenceKernels
    from offload.backends.selftest.run import KernelNeeds
    from offload.loader.native import GpuExecutor

logger = logging.getLogger(__name__)

LIBRARY_VRAM_NBYTES = 512 * MIB  # an estimate of what CUDA holds, for when that cannot be measured
_JIT_VRAM_NBYTES = 64 * MIB  # for the kernels that are loaded after the budget is measured
_MIN_RAM_NBYTES = 3 * GIB
_MIN_VRAM_NBYTES = 3 * GIB // 2

# The size of each card's CUDA context, by UUID. It can be measured only as it is made, and then it stays.
_context_nbytes: dict[str, int] = {}


class Devices:
    """The CPU, the GPU if one is in use, and the budgets of RAM and threads."""

    def __init__(self, config: EngineConfig, trace: Trace, resources: contextlib.ExitStack) -> None:
        self.config = config
        self._resources = resources
        limits = host_limits()
        self.num_threads = config.threads or limits.num_cores
        self.ram_nbytes = ram_budget(config.ram_nbytes, limits, system.resident_nbytes())
        self.ram_margin = ram_margin(config.ram_nbytes, limits) if system.CAN_FOLLOW_FREE_RAM else None
        self.cpu = CpuDevice(trace)
        self.gpu = open_gpu(config, self.ram_nbytes, trace)
        if self.gpu:
            resources.callback(self.gpu.close)

    @functools.cached_property
    def cpu_kernels(self) -> "CpuKernels":
        """The CPU's kernels, which are made on first use because importing numba is slower than planning."""
        from offload.backends.cpu.kernels import CpuKernels

        kernels = CpuKernels(self.num_threads, exact=self.config.exact)
        self._resources.callback(kernels.close)
        return kernels


class OpenGpu:
    def __init__(
        self, config: EngineConfig, cards: Mapping[str, Card], index: int, had_context: bool, trace: Trace
    ) -> None:
        from offload.backends.cuda.device import CudaDevice

        self._config = config
        self.device = CudaDevice(index, trace)
        card = cards.get(self.device.uuid)
        _require_vram(card.free_nbytes if card else self.device.free_nbytes())
        self._free_before_context = card.free_nbytes if card and not had_context else None
        self.precision = config.gpu_precision(has_bfloat16=self.device.has_tensor_cores)
        self.fallbacks: dict[str, str] = {}  # the kernels that run in plain torch, and why

    @functools.cached_property
    def kernels(self) -> "ReferenceKernels":
        from offload.backends.reference.kernels import ReferenceKernels

        try:
            from offload.backends.cuda.kernels import TritonKernels
            from offload.backends.cuda.toolchain import start_triton
        except ImportError as error:
            self.fallbacks["every"] = f"Triton is missing: {error}"
            logger.warning(
                "Triton is missing (%s), so the GPU runs far slower kernels. "
                "Install triton, or on Windows triton-windows.",
                str(error),  # A log handler that kept the error would keep its callers' arenas alive.
            )
            return ReferenceKernels(self.precision)
        if failure := start_triton():
            self.fallbacks["every"] = failure.cause
            logger.warning("%s, so the GPU runs far slower kernels. %s", failure.cause, failure.remedy)
            return ReferenceKernels(self.precision)
        return TritonKernels(self.precision, tensor_cores=self.device.has_tensor_cores)

    @functools.cached_property
    def executor(self) -> "GpuExecutor":
        from offload.loader.native import GpuExecutor

        return GpuExecutor(self.device, self.kernels)

    @property
    def is_native(self) -> bool:
        return self.executor.problem is None

    def check(self, needs: "KernelNeeds", cpu: Device) -> None:
        """Self-test the kernels. One that fails falls back to its torch form, which must then pass."""
        from offload.backends.selftest.run import failed_kernels

        with self.device.active(), self._reporting_compilation():
            wrong = dict(failed_kernels(self.kernels, needs, cpu, self.device))
            if wrong and hasattr(self.kernels, "failed"):
                message = "The GPU's %s kernel failed its check (%s); using a far slower one."
                for name, how in wrong.items():
                    logger.warning(message, name, how)
                self.kernels.failed.update(wrong)
                self.fallbacks |= wrong
                wrong = dict(failed_kernels(self.kernels, needs, cpu, self.device))
        for name, how in wrong.items():
            remedy = "Turn TF32 off if it is on, or use" if self._config.exact else "Use"
            raise OffloadError(
                f"The GPU's {name} is wrong even in plain torch ({how}). {remedy} --device cpu."
            )

    def warm_up(self, spec: ModelSpec, layouts: Sequence[LayerLayout]) -> None:
        """Compile or load each kernel that the model will use, so that no request waits for one."""
        if self._has_triton:
            from offload.backends.cuda.warm_up import warm_up

            with self.device.active(), self._reporting_compilation():
                warm_up(cast("TritonKernels", self.kernels), spec, layouts)

    def budget(self) -> Budget:
        self.release()
        free_nbytes = self.device.free_nbytes()
        if card := _cards().get(self.device.uuid):
            free_nbytes = min(free_nbytes, card.free_nbytes)  # On Windows, CUDA overlooks other programs.
            if self._free_before_context is not None:
                # Other programs come and go, so the difference is trusted only within bounds.
                taken = max(self._free_before_context - card.free_nbytes, LIBRARY_VRAM_NBYTES // 4)
                _context_nbytes[self.device.uuid] = min(taken, 2 * LIBRARY_VRAM_NBYTES)
        held = _context_nbytes.get(self.device.uuid, LIBRARY_VRAM_NBYTES)
        reserve = _JIT_VRAM_NBYTES + self.kernels.workspace_nbytes
        return Budget(vram_budget(self._config.vram_nbytes, free_nbytes, held), held + reserve)

    def release(self) -> None:
        """Let go of the arenas that the device and the kernels were last given."""
        self.kernels.use_scratch(self.device.arena(0))
        self.device.attach(np.empty(0, np.uint8))

    def close(self) -> None:
        with contextlib.suppress(OffloadError, RuntimeError):  # A failed GPU has nothing to give back.
            self.release()
            self.device.free_nbytes()  # This also returns torch's cached memory to the driver.

    @property
    def _has_triton(self) -> bool:
        return hasattr(self.kernels, "failed")

    def _reporting_compilation(self) -> contextlib.AbstractContextManager[None]:
        if not self._has_triton:
            return contextlib.nullcontext()
        from offload.backends.cuda.toolchain import reporting_compilation

        return reporting_compilation()


def open_gpu(config: EngineConfig, ram_nbytes: int, trace: Trace) -> OpenGpu | None:
    had_context = False
    if config.device != "cpu" and sys.modules.get("torch"):
        from offload.backends.cuda.device import release_cached_memory

        had_context = release_cached_memory()
    cards = {} if config.device == "cpu" else _cards()
    if not cards and not config.device.startswith("cuda"):
        if config.vram_nbytes is not None:
            logger.warning("--vram has no effect, since no GPU is in use.")
        return None
    with falling_back_to_cpu(config):
        return OpenGpu(config, cards, _gpu_index(config, cards, ram_nbytes), had_context, trace)
    return None


@contextlib.contextmanager
def falling_back_to_cpu(config: EngineConfig) -> Iterator[None]:
    """With `--device auto`, turn an error that rules out the GPU into a warning."""
    try:
        yield
    except OffloadError as error:
        if config.device != "auto":
            raise
        logger.warning("%s Using the CPU alone.", str(error))


def release_gpu_workspaces() -> None:
    """Give back the VRAM that torch keeps for cuBLAS, if a GPU has been used."""
    if device := sys.modules.get("offload.backends.cuda.device"):
        device.release_workspaces()


def has_torch() -> bool:
    """Return whether torch is installed, which only a GPU and the kernels' self-test need."""
    return importlib.util.find_spec("torch") is not None


def _cards() -> dict[str, Card]:
    return nvidia_cards() | amd_cards()


def _gpu_index(config: EngineConfig, cards: Mapping[str, Card], ram_nbytes: int) -> int:
    """Return the index of the GPU to use. The checks that need no torch come before it is imported."""
    require_ram_for_gpu(ram_nbytes)
    if cards:
        _require_vram(max(card.free_nbytes for card in cards.values()))
    card = next(iter(cards.values()), None)
    found = f"Found {card.name}, but" if card else "No GPU was found, and"
    if not has_torch():
        raise UsageError(f"{found} torch is not installed. A GPU needs it: pip install torch.")
    from offload.backends.cuda import device

    if problem := device.why_unavailable(is_amd=bool(card and card.is_amd)):
        raise UsageError(f"{found} {problem}.")
    index = int(config.device.partition(":")[2] or (card.default_index if card else 0))
    if index >= device.num_gpus():
        raise UsageError(f"There is no cuda:{index}. The last GPU is cuda:{device.num_gpus() - 1}.")
    return index


def require_ram_for_gpu(ram_nbytes: int) -> None:
    if ram_nbytes < _MIN_RAM_NBYTES:
        raise BudgetError(
            f"A GPU's libraries do not fit in {format_size(ram_nbytes)} of RAM. "
            f"It needs --ram {_MIN_RAM_NBYTES // GIB}G or more."
        )


def _require_vram(free_nbytes: int) -> None:
    if free_nbytes < _MIN_VRAM_NBYTES:
        raise BudgetError(
            f"The GPU has under {format_size(_MIN_VRAM_NBYTES)} free. Close other programs, or use another."
        )
