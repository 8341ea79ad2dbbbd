"""What the pipeline sees: `torch.cuda`, the drive's queue, the driver's list of cards, and RAM."""

import collections
import contextlib
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import offload
from offload.backends.cpu import device as cpu
from offload.backends.cpu.drive import DriveQueue
from offload.backends.cpu.kernels import CpuKernels
from offload.backends.cpu.pool import ThreadPool
from offload.backends.cuda import device as cuda
from offload.backends.cuda import driver
from offload.backends.cuda.cards import Card
from offload.backends.cuda.native import DriverRecording
from offload.executor.builder import _Sink
from offload.layers.base import find
from offload.loader import devices
from offload.memory.activations import AuxHiddenStates
from offload.ops.device import FileSpan, Tier
from offload.ops.linear import Matrix
from offload.ops.program import Wait
from offload.sizes import GIB, MIB
from offload.trace import Trace
from tests.simulator.driver import Library
from tests.simulator.tensors import DEVICE, Dispatcher, GpuTensor, access
from tests.simulator.timeline import Access, Lane, Point, Timeline, Violation

CONTEXT_NBYTES = 300 * MIB

_PACKAGE = Path(offload.__file__).parent
_WAIT_HELPERS = {"arena.py", "execute", "emit", "cross", "wait_for_gpu"}  # files and functions


class Simulator:
    """Installed with a `monkeypatch`. Rates are in bytes a second; without `values`, nothing is moved."""

    def __init__(self, patch, *, values=True, disk_rate=1e9, bus_rate=1e10, launch_s=0.0):
        self.timeline, self.values = Timeline(), values
        self.disk_rate, self.bus_rate, self.launch_s = disk_rate, bus_rate, launch_s
        self.card_nbytes, self.major, self.pin_limit = 8 * GIB, 8, float("inf")
        self.budgets = dict.fromkeys(Tier, float("inf"))
        self.held, self.peak = collections.Counter(), collections.Counter()
        self.uploaded = collections.Counter()  # bytes, by the name of the span that they were copied in
        self.launches = collections.Counter()  # the same
        self.resident = set()  # names of the units in which the host must not wait for the GPU
        self.num_syncs, self.pinned, self.has_context, self.reserved_nbytes = 0, {}, False, 0
        self.waits, self.deleted_wait = set(), None
        self.streams, self._spans, self.next_error = [], [], None
        self.library, self._recording, self._arenas = Library(self), None, []
        self._install(patch)

    # What `Dispatcher` reports.

    def launch(self, accesses, name, seconds=0.0):
        if not self.streams:
            raise Violation(f"{name} was launched outside any stream")
        if error := self.next_error:
            self.next_error = None
            raise RuntimeError(f"CUDA error: {error}\nSome advice on debugging.")
        self.launches[self._spans[-1] if self._spans else None] += 1
        self.host_work([], self.launch_s, "launching")
        self.timeline.work(self.streams[-1].lane, accesses, "gpu", seconds)

    def bus_copy(self, target, source, non_blocking):
        upward = isinstance(target, GpuTensor)
        here = access(source if upward else target, writes=not upward)
        if not (source.is_contiguous() and target.is_contiguous() and source.dtype == target.dtype):
            raise Violation("a copy over the bus is not of one contiguous span")
        there = access(target if upward else source, writes=upward)
        self.bus_work(here, there, self.streams[-1].lane, non_blocking)

    def bus_work(self, here, there, lane, non_blocking=True):
        pins = [
            (start, stop) for start, stop in self.pinned.items() if start < here.stop and here.start < stop
        ]
        if pins and not (pins[0][0] <= here.start and here.stop <= pins[0][1]):
            raise RuntimeError("CUDA error: invalid argument")
        nbytes, upward = here.stop - here.start, there.writes
        self.host_work([], self.launch_s, "launching")
        self.timeline.work(lane, [here, there], "up" if upward else "down", nbytes / self.bus_rate)
        if upward and lane is not self.streams[0].lane and self._spans:
            self.uploaded[self._spans[-1]] += nbytes
        if not (pins and non_blocking):
            self.sync(lane.now)

    def is_in_arena(self, access):
        arenas = (arena for arena in self._arenas if arena.space == access.space)
        return any(arena.start <= access.start and access.stop <= arena.stop for arena in arenas)

    def implicit_sync(self, name):
        if self._spans:
            raise Violation(f"host sync: {name} in {self._spans[-1]}")
        self.sync(self.streams[-1].lane.now)

    def allocated(self, values):
        nbytes = values.untyped_storage().nbytes()
        if nbytes > self._free_nbytes():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self._hold(Tier.GPU, values.untyped_storage(), nbytes)
        self.reserved_nbytes = max(self.reserved_nbytes, self.held[Tier.GPU])
        return values

    # The host.

    def host_work(self, accesses, seconds=0.0, resource="cpu"):
        self.when_run(lambda: self.timeline.work(self.timeline.host, accesses, resource, seconds))

    def when_run(self, work):
        """Call it now, or if a program is being recorded, whenever that reaches this point."""
        if self._recording:
            self.library.defer(self._recording, work)
        else:
            work()

    def host_reads(self, array):
        self.host_work([array_access(array, writes=False)])

    def sync(self, point):
        if self.resident.intersection(self._spans):
            raise Violation(f"host sync inside {self._spans[0]}")
        self.num_syncs += 1
        self.timeline.host.now |= point

    def drive(self, *_):
        return _Drive(self)

    def waiting(self):
        """Whether the wait that is being asked for is to happen. It goes by the lines that ask for it."""
        frame, lines = sys._getframe(2), []
        while frame and (not lines or _WAIT_HELPERS.intersection(lines[-1])):
            if (path := Path(frame.f_code.co_filename)).is_relative_to(_PACKAGE):
                lines.append((path.name, frame.f_code.co_name, frame.f_lineno))
            frame = frame.f_back
        if lines[0][0] == "device.py":  # between one owner of the device and the next, who share no memory
            return True
        self.waits.update(lines)
        return self.deleted_wait not in lines

    def _add_arena(self, arena):
        self._arenas.append(arena)
        self.timeline.arenas.add(arena[1:3])

    def _hold(self, tier, owner, nbytes):
        self.held[tier] += nbytes
        weakref.finalize(owner, self.held.subtract, {tier: nbytes})
        self.reach(tier, self.held[tier] + CONTEXT_NBYTES * (tier is Tier.GPU))

    def reach(self, tier, nbytes):
        self.peak[tier] = max(self.peak[tier], nbytes)
        if nbytes > self.budgets[tier]:
            raise Violation(f"over budget: {nbytes} bytes of {tier}, where {self.budgets[tier]} are allowed")

    def _free_nbytes(self):
        return self.card_nbytes - CONTEXT_NBYTES * self.has_context - self.held[Tier.GPU]

    def _install(self, patch):
        def deletable(method):
            return lambda *arguments: method(*arguments) if self.waiting() else None

        for owner, name in (
            (cpu._ThreadQueue, "wait"),
            (cuda._CudaQueue, "wait"),
            (cuda._CudaQueue, "drain"),
        ):
            patch.setattr(owner, name, deletable(getattr(owner, name)))
        experts, gpu_arena = CpuKernels.experts, cuda.CudaDevice.arena
        run, arena, traced = ThreadPool.run, cpu.CpuDevice.arena, cuda._CudaQueue.traced

        def run_on_cpu(pool, kernel, *arguments, **repeat):
            arrays = [each for each in arguments if isinstance(each, np.ndarray)]
            self.host_work(
                [array_access(each, writes=each.ndim > 1) for each in arrays]
            )  # vectors are constant
            run(pool, kernel, *arguments, **repeat)

        def host_arena(device, nbytes):
            memory = arena(device, nbytes)
            self._hold(Tier.CPU, memory, nbytes)
            self._add_arena(array_access(memory, False))
            return memory

        def card_arena(device, nbytes):
            memory = gpu_arena(device, nbytes)
            self._add_arena(access(memory, False))
            return memory

        def experts_on_cpu(kernels, x, weights, expert_batch, *others):
            self.host_work([array_access(each, False) for each in matrices_of(weights, expert_batch)])
            experts(kernels, x, weights, expert_batch, *others)

        def resolved_on_cpu(kernels, x, weights, resolved, *others):
            """Which experts it reads is known only when it runs."""

            def read():
                for groups in resolved.groups:
                    batch = SimpleNamespace(groups=groups)
                    self.host_work([array_access(each, False) for each in matrices_of(weights, batch)])

            self.when_run(read)
            resolved_experts(kernels, x, weights, resolved, *others)

        def request_on_cpu(kernels, tables, layer, *others):
            """It may read into any slot."""
            slots = tables.arena + tables.offsets[layer.slots]
            self.when_run(
                lambda: self.host_work([Access("memory", at, at + 1, True) for at in slots.tolist()])
            )
            request_experts(kernels, tables, layer, *others)

        def preceding_on_cpu(states, *arguments):
            self.host_reads(states.rows)
            preceding(states, *arguments)

        def capturing(recording, *arguments):
            self._recording = recording
            try:
                capture(recording, *arguments)
            finally:
                self._recording = None

        def with_weights(multiply):
            def method(kernels, x, *operands, **options):
                matrices = list(find(Matrix, operands))  # A streamed one moves from sweep to sweep.
                self.when_run(lambda: self.host_work([array_access(each.data, False) for each in matrices]))
                multiply(kernels, x, *operands, **options)

            return method

        def elementwise_on_cpu(kernels, operator, out, x):
            self.host_work([array_access(out, True), array_access(np.asarray(x), False)])
            elementwise(kernels, operator, out, x)

        @contextlib.contextmanager
        def span(queue, category, name):
            self._spans.append(name)
            try:
                with traced(queue, category, name):
                    yield
            finally:
                self._spans.pop()

        def emit_unless_deleted(sink, op):
            """A replayed wait has no caller, so it is deleted where a layer asks for it."""
            if not isinstance(op, Wait) or self.waiting():
                emit(sink, op)

        elementwise, emit = CpuKernels._elementwise, _Sink.emit
        resolved_experts, capture = CpuKernels.resolved_experts, DriverRecording.capture
        patch.setattr(CpuKernels, "resolved_experts", resolved_on_cpu)
        request_experts = CpuKernels.request_experts
        patch.setattr(CpuKernels, "request_experts", request_on_cpu)
        preceding = AuxHiddenStates.preceding
        patch.setattr(AuxHiddenStates, "preceding", preceding_on_cpu)
        patch.setattr(DriverRecording, "capture", capturing)
        patch.setattr(driver, "load_library", lambda: self.library)
        # Simulated time passes only in a wait, so polling would never end.
        patch.setattr(cuda._CudaEvent, "synchronize", lambda event: event.event.synchronize())
        patch.setattr(_Sink, "emit", emit_unless_deleted)
        patch.setattr(CpuKernels, "_elementwise", elementwise_on_cpu)
        for name in ("linear", "linear_per_head"):
            patch.setattr(CpuKernels, name, with_weights(getattr(CpuKernels, name)))
        patch.setattr(ThreadPool, "run", run_on_cpu)
        patch.setattr(cpu.CpuDevice, "arena", host_arena)
        patch.setattr(cuda.CudaDevice, "arena", card_arena)
        patch.setattr(CpuKernels, "experts", experts_on_cpu)
        patch.setattr(cuda._CudaQueue, "traced", span)
        patch.setattr(cuda, "torch", _Torch(self))
        patch.setattr(cpu.CpuDevice, "open_drive", self.drive)
        patch.setattr(devices, "nvidia_cards", self._cards)

    def _cards(self):
        return {"GPU-0": Card("Simulated", self.card_nbytes, self._free_nbytes() - self._cached_nbytes())}

    def _cached_nbytes(self):
        """Freed tensors are not the driver's until torch is told to empty its cache."""
        return self.reserved_nbytes - self.held[Tier.GPU]


def matrices_of(weights, expert_batch):
    """The parts of the arena that a wave reads."""
    sizes = [linear.weight.nbytes for linear in weights.spec.linears]
    places = (zip(group[3:], sizes, strict=True) for group in expert_batch.groups.tolist() if group[2])
    return [weights.memory[start : start + nbytes] for place in places for start, nbytes in place]


def array_access(array, writes):
    return Access("memory", *np.lib.array_utils.byte_bounds(array), writes)


class _Torch:
    """torch as `backends/cuda/device.py` sees it."""

    def __init__(self, simulator):
        class Stream:
            def __init__(self, device):
                self.lane, simulator.has_context = Lane("a stream"), True
                self.cuda_stream = id(self)
                simulator.library.streams[self.cuda_stream] = self

            def wait_event(self, event):
                self.lane.now |= event.point

        class Event:
            def __init__(self, enable_timing=False):
                self.timed = enable_timing

            def record(self, stream):
                self.point = stream.lane.now | simulator.timeline.host.now

            def query(self):
                return self.point.time <= simulator.timeline.host.now.time

            def synchronize(self):
                simulator.sync(self.point)

            def elapsed_time(self, other):
                assert self.timed and other.timed and other.query()
                return 1e3 * (other.point.time - self.point.time)

        @contextlib.contextmanager
        def stream(stream):
            simulator.streams.append(stream)
            try:
                with contextlib.nullcontext() if len(simulator.streams) > 1 else Dispatcher(simulator):
                    yield
            finally:
                simulator.streams.pop()

        def register(address, nbytes, flags):
            if nbytes + sum(stop - start for start, stop in simulator.pinned.items()) > simulator.pin_limit:
                simulator.next_error = "out of memory"
                return 2
            assert address not in simulator.pinned
            simulator.pinned[address] = address + nbytes
            return 0

        self.version, self.device = SimpleNamespace(cuda="12.8", hip=None), lambda *_: DEVICE
        self._C = SimpleNamespace(_cuda_clearCublasWorkspaces=lambda: None)
        self.cuda = SimpleNamespace(
            Stream=Stream,
            Event=Event,
            stream=stream,
            is_available=lambda: True,
            device_count=lambda: 1,
            is_initialized=lambda: simulator.has_context,
            device=lambda _: contextlib.nullcontext(),
            empty_cache=lambda: setattr(simulator, "reserved_nbytes", simulator.held[Tier.GPU]),
            mem_get_info=lambda _: (max(simulator._free_nbytes(), 0), simulator.card_nbytes),
            get_device_properties=lambda _: SimpleNamespace(
                name="Simulated", uuid="0", major=simulator.major
            ),
            cudart=lambda: SimpleNamespace(
                cudaHostRegister=register, cudaHostUnregister=simulator.pinned.pop
            ),
        )

    def __getattr__(self, name):
        return getattr(torch, name)


class _Done:
    def __init__(self, timeline, point):
        self.point, self._timeline = point, timeline

    def query(self):
        return self.point.time <= self._timeline.host.now.time

    def synchronize(self):
        self._timeline.host.now |= self.point


class _Drive:
    """As with the real one, a transfer follows only what was waited for since the last `record`."""

    nbytes_by_descriptor = 0

    def __init__(self, simulator):
        self.nbytes_read, self._simulator = 0, simulator
        self._lane, self._all = Lane("the drive"), Point()
        self._real = None

    def attach(self, table, read):
        """A program's own reads are real, and take no simulated time."""
        self._real = DriveQueue("simulated", Trace())
        return self._real.attach(table, read)

    def copy(self, target, source):
        simulator, reads = self._simulator, isinstance(source, FileSpan)
        span, memory = (source, target) if reads else (target, source)
        assert span.offset % 4096 == memory.ctypes.data % 4096 == len(memory) % 4096 == 0
        accesses = [
            array_access(memory, reads),
            Access(span.file, span.offset, span.offset + len(span), not reads),
        ]
        simulator.timeline.work(self._lane, accesses, "disk", len(span) / simulator.disk_rate)
        self._all |= self._lane.now
        self.nbytes_read += len(span) * reads
        if not reads:
            simulator.reach(Tier.DISK, span.offset + len(span))
        if simulator.values and reads:
            span.file.read(span.offset, memoryview(memory), len(span))
        elif simulator.values:
            span.file.write(span.offset, memoryview(memory))

    def wait(self, event):
        if self._simulator.waiting():
            self._lane.now |= getattr(getattr(event, "event", event), "point", Point())

    def record(self):
        lane, self._lane = self._lane, Lane("the drive")
        return _Done(self._simulator.timeline, lane.now)

    def withdraw(self, event):
        return False

    def drain(self):
        if self._real:
            self._real.drain()
        if self._simulator.waiting():
            self._simulator.timeline.host.now |= self._all

    def traced(self, category, name):
        return contextlib.nullcontext()

    def close(self):
        if self._real:
            self._real.close()
