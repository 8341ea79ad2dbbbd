"""This machine's CPU and GPU, open and with their kernels."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from offload import system
from offload.backends.cpu.device import CpuDevice
from offload.backends.cuda.cards import Card, nvidia_cards
from offload.config import EngineConfig
from offload.errors import BudgetError, OffloadError, UsageError
from offload.limits import host_limits
from offload.ops.device import Device
from offload.planner.request import Budget, ram_budget, vram_budget
from offload.sizes import GIB, MIB, format_size
from offload.trace import Trace

# Finding the GPU, opening it, and making sure of its kernels.


if TYPE_CHECKING:
    from offload.backends.reference.kernels import ReferenceKernels
    from offload.backends.selftest.needs import KernelNeeds

logger = logging.getLogger(__name__)

# Estimates of what torch, CUDA and Triton hold, for decisions that come before it can be measured.
LIBRARY_RAM_NBYTES, LIBRARY_VRAM_NBYTES = 1536 * MIB, 512 * MIB
# Variants of a kernel are compiled and loaded as they are first used.
LATE_RAM_NBYTES, _LATE_VRAM_NBYTES = 256 * MIB, 64 * MIB
_MIN_RAM_NBYTES, _MIN_VRAM_NBYTES = 3 * GIB, 3 * GIB // 2

_context_nbytes: dict[str, int] = {}  # by card. A context can be measured only as it is made, and then stays


def open_gpu(settings: EngineConfig, ram_nbytes: int, trace: Trace) -> "OpenGpu | None":
    had_context = False
    if settings.device != "cpu" and "torch" in sys.modules:
        from offload.backends.cuda.device import release_cached

        had_context = release_cached()
    cards = {} if settings.device == "cpu" else nvidia_cards()
    if not cards and not settings.device.startswith("cuda"):
        if settings.vram_nbytes is not None:
            logger.warning("--vram has no effect, since no GPU is in use.")
        return None
    with passed_over(settings):
        return OpenGpu(settings, cards, _chosen(settings, cards, ram_nbytes), had_context, trace)
    return None


@contextlib.contextmanager
def passed_over(settings: EngineConfig) -> Iterator[None]:
    """With `--device auto`, a reason not to use the card is only a notice."""
    try:
        yield
    except OffloadError as error:
        if settings.device != "auto":
            raise
        logger.warning("%s Using the CPU alone.", str(error))


def _chosen(settings: EngineConfig, cards: Mapping[str, Card], ram_nbytes: int) -> int:
    """The index of the card. What can be refused without importing torch comes first."""
    require_ram(ram_nbytes)
    if cards:
        _require_room(max(card.free_nbytes for card in cards.values()))
    from offload.backends.cuda import device

    if problem := device.unavailable():
        found = f"Found {next(iter(cards.values())).name}, but" if cards else "No NVIDIA GPU was found, and"
        raise UsageError(f"{found} {problem}.")
    index = int(settings.device.partition(":")[2] or 0)
    if index >= device.num_gpus():
        raise UsageError(f"There is no cuda:{index}. The last GPU is cuda:{device.num_gpus() - 1}.")
    return index


def require_ram(ram_nbytes: int) -> None:
    if ram_nbytes < _MIN_RAM_NBYTES:
        raise BudgetError(
            f"A GPU's libraries do not fit in {format_size(ram_nbytes)} of RAM. "
            f"It needs --ram {_MIN_RAM_NBYTES // GIB}G or more."
        )


def _require_room(free_nbytes: int) -> None:
    if free_nbytes < _MIN_VRAM_NBYTES:
        raise BudgetError(
            f"The GPU has under {format_size(_MIN_VRAM_NBYTES)} free. Close other programs, or use another."
        )


class OpenGpu:
    def __init__(
        self, settings: EngineConfig, cards: Mapping[str, Card], index: int, had_context: bool, trace: Trace
    ) -> None:
        from offload.backends.cuda.device import CudaDevice

        self.device, self._settings = CudaDevice(index, trace), settings
        card = cards.get(self.device.uuid)
        _require_room(card.free_nbytes if card else self.device.free_nbytes())
        self._free_before = card.free_nbytes if card and not had_context else None
        self.precision = settings.gpu_precision(has_bfloat16=self.device.capability >= 8)
        self.fallbacks: dict[str, str] = {}  # the kernels that run in plain torch, and why

    @functools.cached_property
    def kernels(self) -> "ReferenceKernels":
        from offload.backends.reference.kernels import ReferenceKernels

        try:
            from offload.backends.cuda.kernels import TritonKernels
        except ImportError as error:
            self.fallbacks["every"] = f"Triton is missing: {error}"
            logger.warning(
                "Triton is missing (%s), so the GPU runs far slower kernels. "
                "Install triton, or on Windows triton-windows.",
                str(error),  # a handler that kept the error would keep its callers' arenas
            )
            return ReferenceKernels(self.precision)
        return TritonKernels(self.precision, tensor_cores=self.device.capability >= 8)

    def check(self, needs: "KernelNeeds", cpu: Device) -> None:
        """Each kernel that is wrong on this card gives way to its torch form, which must be right."""
        from offload.backends.selftest.run import failures

        with self.device.active():
            wrong = dict(failures(self.kernels, needs, cpu, self.device))
            if wrong and hasattr(self.kernels, "failed"):
                for name, how in wrong.items():
                    logger.warning(
                        "The GPU's %s kernel failed its check (%s); using a far slower one.", name, how
                    )
                self.kernels.failed.update(wrong)
                self.fallbacks |= wrong
                wrong = dict(failures(self.kernels, needs, cpu, self.device))
        for name, how in wrong.items():
            remedy = "Turn TF32 off if it is on, or use" if self._settings.exact else "Use"
            raise OffloadError(
                f"The GPU's {name} is wrong even in plain torch ({how}). {remedy} --device cpu."
            )

    def release(self) -> None:
        """Let go of the arenas that the device and the kernels were last given."""
        self.kernels.use_scratch(self.device.arena(0))
        self.device.attach(np.empty(0, np.uint8))

    def close(self) -> None:
        with contextlib.suppress(
            OffloadError, RuntimeError
        ):  # a GPU that has failed has nothing to give back
            self.release()
            self.device.free_nbytes()

    def budget(self) -> Budget:
        self.release()
        free_nbytes, uuid, usual = self.device.free_nbytes(), self.device.uuid, LIBRARY_VRAM_NBYTES
        if card := nvidia_cards().get(uuid):
            free_nbytes = min(free_nbytes, card.free_nbytes)  # on Windows, CUDA overlooks other programs
            if self._free_before is not None:  # they come and go, so the difference is trusted only so far
                _context_nbytes[uuid] = min(max(self._free_before - card.free_nbytes, usual // 4), 2 * usual)
        held = _context_nbytes.get(uuid, usual)
        reserve = _LATE_VRAM_NBYTES + self.kernels.workspace_nbytes
        return Budget(vram_budget(self._settings.vram_nbytes, free_nbytes, held), held + reserve)


if TYPE_CHECKING:
    from offload.backends.cpu.kernels import CpuKernels


class Devices:
    def __init__(self, settings: EngineConfig, trace: Trace, resources: contextlib.ExitStack) -> None:
        self.settings, self._resources = settings, resources
        limits = host_limits()
        self.num_threads = settings.threads or limits.num_cores
        self.ram_nbytes = ram_budget(settings.ram_nbytes, limits, system.resident_nbytes())
        self.cpu, self.gpu = CpuDevice(trace), open_gpu(settings, self.ram_nbytes, trace)
        if self.gpu:
            resources.callback(self.gpu.close)

    @functools.cached_property
    def cpu_kernels(self) -> "CpuKernels":
        """Importing numba takes longer than planning does."""
        from offload.backends.cpu.kernels import CpuKernels

        kernels = CpuKernels(self.num_threads, exact=self.settings.exact)
        self._resources.callback(kernels.close)
        return kernels
