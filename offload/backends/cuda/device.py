"""A `Gpu` with CUDA streams for queues, which ROCm's torch imitates. No other file uses `torch.cuda`."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from offload import system
from offload.backends.cuda import driver
from offload.backends.cuda.cards import pci_address
from offload.errors import BudgetError, OffloadError, UsageError
from offload.ops.device import Array, QueueEvent
from offload.sizes import GIB, MIB, format_size, round_up
from offload.trace import Trace

if TYPE_CHECKING:
    from offload.backends.cuda.native import DirectCalls, DriverRecording

logger = logging.getLogger(__name__)

_PIN_NBYTES = 64 * MIB
# A wait polls, so that it can give up. Most are short and on a token's path, so at first it does not sleep.
_SPIN_S = 1e-3
_NAP_S = 1e-4
_AMD_WITHOUT_MATRIX_CORES = "gfx900", "gfx906", "gfx10"

# A hung GPU's arenas cannot be unpinned, so they stay mapped. The driver knows pinned memory by its address,
# and would copy from the old pages in place of a later arena's at the same address.
_arenas_left_pinned: list[Array] = []


def why_unavailable(*, is_amd: bool) -> str | None:
    """Return why torch cannot use a GPU, with the remedy, or None if it can."""
    if torch.cuda.is_available() and (torch.version.cuda or torch.version.hip):
        return None
    if is_amd and torch.version.hip:
        return f"torch finds no GPU that ROCm {torch.version.hip} can use. Join the render and video groups"
    if not is_amd and torch.version.cuda:
        return f"torch finds no GPU that CUDA {torch.version.cuda} can use. Update the NVIDIA driver"
    # Not --force-reinstall, which would also replace torch's dependencies with that index's copies.
    runtime, packages, index = ("ROCm", "torch triton", "rocm7.2") if is_amd else ("CUDA", "torch", "cu130")
    return (
        f"this build of torch has no {runtime}. Replace it: pip uninstall {packages}, then pip install torch "
        f"--index-url https://download.pytorch.org/whl/{index}"
    )


def num_gpus() -> int:
    return torch.cuda.device_count()


def release_cached_memory() -> bool:
    """Free the earlier arenas that torch still caches, and return whether this process has used CUDA."""
    torch.cuda.empty_cache()
    return bool(torch.cuda.is_initialized())


def release_workspaces() -> None:
    """Free cuBLAS's workspaces. torch keeps one for every stream, and each `CudaDevice` takes new streams.

    Another library's CUDA graphs may point into them, so this is only for a process of our own.
    """
    if torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # A failed GPU has nothing to give back.
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()


class CudaDevice:
    def __init__(self, index: int, trace: Trace) -> None:
        self.device = torch.device("cuda", index)
        self._arena_nbytes = 0
        self.has_hung = False
        self._sweep_s = 0.0
        # The native loop sets these. They then take the queues' work in place of torch.
        self.recording: DriverRecording | None = None
        self.direct: DirectCalls | None = None
        with self._selected():
            properties: Any = torch.cuda.get_device_properties(index)
            self.name: str = properties.name
            # A GPU whose tensor cores Triton uses also has bfloat16.
            if torch.version.hip:
                self.uuid = pci_address(
                    properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id
                )
                self.has_tensor_cores = not properties.gcnArchName.startswith(_AMD_WITHOUT_MATRIX_CORES)
            else:
                self.uuid = f"GPU-{properties.uuid}"
                self.has_tensor_cores = properties.major >= 8
            self._pinner = _Pinner(self.device)
            self.queue = _CudaQueue("gpu", self, self._pinner, trace)
            self.uploads = _CudaQueue("uploads", self, self._pinner, trace)
            self.downloads = _CudaQueue("downloads", self, self._pinner, trace)
        with self.active():
            torch.ones(1, device=self.device)  # This fails on a GPU that torch was not built for.

    def free_nbytes(self) -> int:
        """Return the free VRAM, after emptying torch's cache."""
        with self._selected():
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.device)[0]

    def arena(self, nbytes: int) -> Array:
        with self.active():
            torch.cuda.empty_cache()
            arena = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        self._arena_nbytes = nbytes
        return arena

    def floats(self, span: Array) -> Array:
        return span.view(torch.float32)

    def integers(self, span: Array) -> Array:
        return span.view(torch.int32)

    def longs(self, span: Array) -> Array:
        return span.view(torch.int64)

    def expect(self, seconds: float) -> None:
        self._sweep_s = seconds

    @property
    def deadline_s(self) -> float:
        return driver.WAIT_DEADLINE_S + driver.SLOWDOWN_ALLOWED * self._sweep_s

    def attach(self, host_arena: Array) -> None:
        with self._selected():
            try:
                for queue in (self.queue, self.uploads, self.downloads):
                    queue.drain()
            except OffloadError:
                self._pinner.keep_mapped()
                raise
            self._pinner.set_arena(host_arena)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._selected(), torch.cuda.stream(self.queue.stream):
            yield

    @contextlib.contextmanager
    def _selected(self) -> Iterator[None]:
        """Select this GPU, so that torch opens no context on the first one, and translate CUDA's errors."""
        try:
            with torch.cuda.device(self.device):
                yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            if isinstance(error, torch.OutOfMemoryError) or "out of memory" in cause:
                raise self._out_of_memory() from error
            if "no kernel image" in cause or "invalid device function" in cause:
                raise UsageError(
                    f"This torch is not built for the {self.name}. Install one that is."
                ) from error
            if "CUDA" not in cause and "HIP" not in cause:
                raise
            raise driver.gpu_failure(cause) from error

    def _out_of_memory(self) -> BudgetError:
        try:
            room = torch.cuda.mem_get_info(self.device)[0] + self._arena_nbytes
        except RuntimeError:
            room = 0
        # A budget must also cover the libraries, which `room` excludes, so this one leaves a margin.
        lower = f"lower the budget to --vram {room // MIB}M, " if room > GIB else ""
        return BudgetError(
            f"The GPU is out of memory: other programs leave {format_size(room)} for the model. "
            f"Close them, {lower}or use --device cpu."
        )


class _Pinner:
    """Pins an arena a piece at a time, as copies first touch it.

    Memory that is never copied is then never locked, and a system that limits pinning still grants a part.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arena: Array = np.empty(0, np.uint8)  # kept alive while any of it is pinned
        self.address = 0  # the arena's
        self._pinned: set[int] = set()  # the offsets of pieces
        self._refused = False

    def set_arena(self, arena: Array) -> None:
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self.address + self._pinned.pop())
        self._arena = arena
        self.address = arena.ctypes.data

    def keep_mapped(self) -> None:
        if self._pinned:
            _arenas_left_pinned.append(self._arena)

    def pieces(self, address: int, nbytes: int) -> Iterator[tuple[int, int]]:
        """Pin a span and yield its part in each piece, since the driver refuses a copy across two pieces."""
        start = address - self.address
        assert 0 <= start <= len(self._arena) - nbytes, "copies use the attached arena"
        for offset in range(start // _PIN_NBYTES * _PIN_NBYTES, start + nbytes, _PIN_NBYTES):
            if offset not in self._pinned and not self._refused:
                self._pin(offset)
            yield max(offset - start, 0), min(offset + _PIN_NBYTES - start, nbytes)

    def split(self, copies: NDArray[np.int64]) -> NDArray[np.int64]:
        """Do as `pieces` for many copies, in place. A row is a target, an offset in the arena and a size."""
        pieces, in_piece = np.divmod(copies[:, 1], _PIN_NBYTES)
        for piece in np.flatnonzero(np.bincount(pieces)).tolist():
            if piece * _PIN_NBYTES not in self._pinned and not self._refused:
                self._pin(piece * _PIN_NBYTES)
        excess = in_piece + copies[:, 2] - _PIN_NBYTES
        crossing = np.flatnonzero(excess > 0)
        if not len(crossing):
            return copies
        rests = copies[crossing]
        copies[crossing, 2] -= excess[crossing]
        rests[:, :2] += copies[crossing, 2:]
        rests[:, 2] = excess[crossing]
        return np.concatenate([copies, self.split(rests)])

    def unpin(self, span: Array) -> Array:
        """Unpin the pieces that lie wholly in a span, and return them."""
        start = span.ctypes.data - self.address
        first = round_up(start, _PIN_NBYTES)
        stop = start + len(span)
        if stop < len(self._arena):  # The arena's last piece may be short.
            stop -= stop % _PIN_NBYTES
        for offset in self._pinned.intersection(range(first, stop, _PIN_NBYTES)):
            self._pinned.remove(offset)
            torch.cuda.cudart().cudaHostUnregister(self.address + offset)
        return self._arena[first:stop]

    def _pin(self, offset: int) -> None:
        piece = self._arena[offset : offset + _PIN_NBYTES]
        allowed = len(self._pinned) * _PIN_NBYTES < system.max_pinned_nbytes()
        if allowed and int(torch.cuda.cudart().cudaHostRegister(piece.ctypes.data, len(piece), 0)) == 0:
            self._pinned.add(offset)
            return
        self._refused = True
        logger.warning(
            "The system refused to pin more than %s of RAM; the rest is copied to the GPU more slowly.",
            format_size(len(self._pinned) * _PIN_NBYTES),
        )
        with contextlib.suppress(RuntimeError):  # The next launch reports the refusal once more.
            torch.ones(1, device=self._device)


class _CudaEvent:
    def __init__(self, gpu: CudaDevice, stream: Any, *, timed: bool = False) -> None:
        self.event: Any = torch.cuda.Event(enable_timing=timed)
        self.event.record(stream)
        self._gpu = gpu
        self._thread = threading.get_ident()

    def query(self) -> bool:
        return bool(self.event.query())

    def synchronize(self) -> None:
        start_s = time.monotonic()
        while not self.event.query():
            waited_s = time.monotonic() - start_s
            if self._gpu.has_hung or waited_s > self._gpu.deadline_s:
                self._gpu.has_hung = True
                raise driver.gpu_failure(f"no answer within {self._gpu.deadline_s:.0f} s")
            # A disk's thread that spun would take the GIL from the one that launches kernels.
            if waited_s > _SPIN_S or threading.get_ident() != self._thread:
                time.sleep(_NAP_S)


class _CudaQueue:
    def __init__(self, name: str, gpu: CudaDevice, pinner: _Pinner, trace: Trace) -> None:
        self.stream: Any = torch.cuda.Stream(gpu.device)
        self.handle: int = self.stream.cuda_stream
        self._name = name
        self._gpu = gpu
        self._pinner = pinner
        self._trace = trace
        self._spans: deque[tuple[str, str, Any, Any]] = deque()  # category, name, start and stop events
        if trace.enabled:
            origin = _CudaEvent(gpu, self.stream, timed=True)
            origin.synchronize()
            self._origin = origin.event
            self._origin_s = time.perf_counter()

    def copy(self, target: Array, source: Array) -> None:
        upward = isinstance(source, np.ndarray)
        if not upward and not isinstance(target, np.ndarray):
            assert not self._gpu.recording
            with torch.cuda.stream(self.stream):
                target.copy_(source)
            return
        in_ram, on_gpu = (source, target) if upward else (target, source)
        assert in_ram.flags.c_contiguous and on_gpu.is_contiguous() and in_ram.nbytes == on_gpu.nbytes
        calls = self._gpu.recording or self._gpu.direct
        address = in_ram.ctypes.data
        for start, stop in self._pinner.pieces(address, in_ram.nbytes):
            if calls:
                addresses = on_gpu.data_ptr() + start, address + start
                to, origin = addresses if upward else reversed(addresses)
                calls.copy(to, origin, stop - start, self.handle, upward=upward)
                continue
            piece = torch.from_numpy(in_ram.reshape(-1).view(np.uint8)[start:stop])
            piece_on_gpu = on_gpu.view(-1).view(torch.uint8)[start:stop]
            with torch.cuda.stream(self.stream):
                if upward:
                    piece_on_gpu.copy_(piece, non_blocking=True)
                else:
                    piece.copy_(piece_on_gpu, non_blocking=True)

    def copy_spans(self, target: Array, source: Array, spans: NDArray[np.int64]) -> None:
        if direct := self._gpu.direct:
            arena_address = self._pinner.address
            copies = self._pinner.split(
                np.add(spans, (target.data_ptr(), source.ctypes.data - arena_address, 0))
            )
            direct.upload_all(np.add(copies, (0, arena_address, 0)), self.handle)
            return
        for to, start, nbytes in spans.tolist():
            self.copy(target[to : to + nbytes], source[start : start + nbytes])

    def pin(self, source: Array) -> None:
        for _ in self._pinner.pieces(source.ctypes.data, source.nbytes):
            pass

    def unpin(self, span: Array) -> Array:
        return self._pinner.unpin(span)

    def wait(self, event: QueueEvent) -> None:
        if recording := self._gpu.recording:
            recording.wait(self.handle, event)
        elif isinstance(event, _CudaEvent):
            self.stream.wait_event(event.event)
        else:
            with self._trace.span("wait", "wait"):
                event.synchronize()

    def record(self) -> QueueEvent:
        recording = self._gpu.recording
        return recording.record(self.handle) if recording else _CudaEvent(self._gpu, self.stream)

    def drain(self) -> None:
        _CudaEvent(self._gpu, self.stream).synchronize()
        self._report_finished_spans()

    def traced(self, category: str, name: str) -> contextlib.AbstractContextManager[object]:
        return self._timed(category, name) if self._trace.enabled else contextlib.nullcontext()

    @contextlib.contextmanager
    def _timed(self, category: str, name: str) -> Iterator[None]:
        start = self._timed_event()
        yield
        self._spans.append((category, name, start, self._timed_event()))
        self._report_finished_spans()

    def _timed_event(self) -> Any:
        return _CudaEvent(self._gpu, self.stream, timed=True).event

    def _report_finished_spans(self) -> None:
        while self._spans and self._spans[0][-1].query():
            category, name, start, stop = self._spans.popleft()
            start_s = self._origin_s + self._origin.elapsed_time(start) / 1e3
            self._trace.add(self._name, category, name, start_s, start_s + start.elapsed_time(stop) / 1e3)
