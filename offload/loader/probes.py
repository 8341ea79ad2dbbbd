"""Times a device's kernels, the bus and a drive, for a fraction of a second each."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offload.checkpoint.raw_reader import RawReader
from offload.memory.disk import DriveQueue
from offload.memory.staging import Uploads
from offload.ops.attention import AttentionWeights, Heads
from offload.ops.batch import Batch, Segment
from offload.ops.device import Array, Device, FileSpan, Gpu
from offload.ops.kernels import Kernels
from offload.ops.linear import Linear, Matrix, Norm, NormWeights, WeightKind
from offload.ops.pages import PAGE_TOKENS, AttentionMetadata, PagedBatch, PageLayout
from offload.planner.hardware import Curve, Disk
from offload.quant.formats import Format
from offload.sizes import MIB
from offload.system import IO_ALIGNMENT
from offload.trace import Trace

SAMPLE_NBYTES = 256 * MIB  # well over a processor's caches
DRIVE_NBYTES = 4096 * MIB

_POINT_S, _DRIVE_S = 0.12, 0.6  # the time spent on one point of a curve, and on one pass over a drive
_MIN_RUNS = 3
_FILL = 0x3C  # A run of this byte is an ordinary number in every format.
_WIDTH, _KV_HEADS, _HEAD_DIM, _KEY_PAGES = 4096, 8, 128, 64


class _Scale(NamedTuple):
    token_counts: tuple[int, ...]
    num_results: int  # the most outputs of one matmul


_CPU, _GPU = _Scale((1, 4, 32, 128), 1 << 18), _Scale((1, 4, 16, 64, 512), 1 << 22)


class DeviceProbe:
    """Times one device. Operands rotate through a large sample, so they miss the caches as a model's do."""

    def __init__(self, kernels: Kernels, cpu: Device, gpu: Gpu | None, nbytes: int) -> None:
        self._kernels, self._cpu, self._gpu = kernels, cpu, gpu
        self._device = gpu or cpu
        self._scale = _GPU if gpu else _CPU
        arena = self._device.arena(nbytes)
        arena[:] = _FILL
        x_nbytes = 4 * _WIDTH * (self._scale.token_counts[-1] + 8)
        x_stop, out_stop, stop = itertools.accumulate((x_nbytes, 4 * self._scale.num_results, x_nbytes))
        self._x, self._out = self._device.floats(arena[:x_stop]), self._device.floats(arena[x_stop:out_stop])
        self._indices, self._sample = arena[stop : stop + MIB], arena[stop + MIB :]
        kernels.use_scratch(arena[out_stop:stop])
        if gpu:
            self._host = cpu.arena(min(len(self._sample), SAMPLE_NBYTES // 2))
            gpu.attach(self._host)

    def memory_bytes_per_s(self) -> float:
        """Return the bandwidth of a copy, counting both the bytes read and the bytes written."""
        half = len(self._sample) // 2
        return 2 * half / self._copy_s(self._sample[:half], self._sample[-half:])

    def call_s(self, kind: WeightKind) -> float:
        matmul = self._matmul_call(kind, num_tokens=1, num_outputs=16, num_inputs=256)
        return self._seconds(lambda: [matmul() for _ in range(100)]) / 100

    def matmul(self, kind: WeightKind) -> Curve:
        sample_rows = len(self._sample) // kind.format.nbytes(_WIDTH)
        seconds = []
        for count in self._scale.token_counts:
            rows = min(self._scale.num_results // count, sample_rows) // 64 * 64
            seconds.append(self._seconds(self._matmul_call(kind, count, rows, _WIDTH)) / (rows * _WIDTH))
        return Curve(self._scale.token_counts, tuple(seconds))

    def attention(self, format: Format, bits: int | None) -> Curve:
        shapes = (1, 1), (1, 8), (self._scale.token_counts[-1] // 4, 4)  # (tokens, GQA group size)
        layout = PageLayout(_KV_HEADS, _HEAD_DIM, format, bits=bits)
        seconds = tuple(self._attention_s(layout, *shape) for shape in shapes)
        self._sample[:] = _FILL
        return Curve(tuple(tokens * group for tokens, group in shapes), seconds)

    def bus_bytes_per_s(self) -> float:
        self._host[:] = _FILL
        return len(self._host) / self._copy_s(self._sample[: len(self._host)], self._host)

    def bus_latency_s(self) -> float:
        return self._copy_s(self._host[:_WIDTH], self._sample[:_WIDTH])

    def _copy_s(self, target: Array, source: Array) -> float:
        return self._seconds(lambda: self._device.queue.copy(target, source))

    def _matmul_call(
        self, kind: WeightKind, num_tokens: int, num_outputs: int, num_inputs: int
    ) -> Callable[[], None]:
        linear = Linear.sample(kind, num_outputs, num_inputs)
        x, out = _rows(self._x, num_tokens, num_inputs), _rows(self._out, num_tokens, num_outputs)
        spans = self._spans(linear.weight.nbytes)
        matrices = itertools.cycle(
            [Matrix(linear, span.reshape(linear.weight.shape[0], -1), None)] for span in spans
        )
        return lambda: self._kernels.linear(x, next(matrices), out)

    def _attention_s(self, layout: PageLayout, num_tokens: int, group: int) -> float:
        num_pages = min(_KEY_PAGES * (8 if self._gpu else 1), len(self._sample) // layout.page_nbytes)
        batch = Batch.pack([Segment(0, num_pages * PAGE_TOKENS - num_tokens, [0] * num_tokens)])
        metadata = AttentionMetadata.of(batch, np.arange(num_pages, dtype=np.int32)[None])
        if self._gpu:
            metadata = AttentionMetadata(*Uploads(self._gpu, self._host, self._indices).put(*metadata))
        spans = self._spans(num_pages * layout.page_nbytes)
        layers = itertools.cycle(
            PagedBatch(batch, layout, span.reshape(-1, *layout.shape), metadata) for span in spans
        )
        weights = AttentionWeights(Heads.sample(group * _KV_HEADS, _KV_HEADS, _HEAD_DIM))
        qkv = _rows(self._x, num_tokens, (group + 2) * _KV_HEADS * _HEAD_DIM)
        out = _rows(self._out, num_tokens, group * _KV_HEADS * _HEAD_DIM)
        seconds = self._seconds(lambda: self._kernels.attend(qkv, weights, next(layers), 0, out))
        return seconds / (num_pages * PAGE_TOKENS * 2 * _KV_HEADS * _HEAD_DIM)

    def _spans(self, nbytes: int) -> Iterator[Array]:
        for start in range(0, len(self._sample) - nbytes + 1, nbytes):
            yield self._sample[start : start + nbytes]

    def _seconds(self, work: Callable[[], object]) -> float:
        """Return the median time of `work`, leaving out a first run that may compile."""

        def finish() -> None:
            work()
            self._cpu.queue.wait(self._device.queue.record())

        times: list[float] = []
        while len(times) <= _MIN_RUNS or sum(times[1:]) < _POINT_S:
            times.append(timed(finish))
        return statistics.median(times[1:])


class DriveProbe:
    """Times direct reads as a sweep makes them: many at once, into memory that has been used before."""

    def __init__(self, path: Path, kernels: Kernels, cpu: Device, nbytes: int) -> None:
        self._path, self._kernels = path, kernels
        memory = cpu.arena(nbytes)
        memory[:] = _FILL
        self._piece = min(nbytes // 16, 32 * MIB) // IO_ALIGNMENT * IO_ALIGNMENT
        self._targets = memory[: 8 * self._piece].reshape(8, -1)
        self._floats = _rows(cpu.floats(memory[8 * self._piece :]), 2 * self._piece // _WIDTH, _WIDTH)

    def measure(self) -> Disk:
        work_s = statistics.median(timed(self._work) for _ in range(2 * _MIN_RUNS))
        alone, _ = self._read(busy=False)
        loaded, works_per_s = self._read(busy=True)
        together = min(max(loaded / alone + works_per_s * work_s, 1), 2)  # It is 2 if they fully overlap.
        return Disk(alone, 2 / together - 1)

    def _work(self) -> None:
        """Run a kernel that uses every thread and is bound by memory, as decoding is."""
        norm = NormWeights(Norm(None, None, 1e-5, False), None, None)
        self._kernels.normalize(self._floats, norm, self._floats)

    def _read(self, *, busy: bool) -> tuple[float, float]:
        """Return the bytes read in a second and, if `busy`, how often `_work` ran in a second meanwhile."""
        offsets = range(0, min(self._path.stat().st_size, DRIVE_NBYTES) - self._piece + 1, self._piece)
        with (
            contextlib.closing(RawReader([self._path])) as reader,
            contextlib.closing(DriveQueue("probe", Trace())) as drive,
        ):
            start = time.perf_counter()
            num_works = 0
            for target, offset in zip(itertools.cycle(self._targets), offsets):
                drive.copy(target, FileSpan(reader.file(self._path), offset, self._piece, "probe"))
            reads = drive.record()
            while not reads.query() and time.perf_counter() - start < _DRIVE_S:
                if busy:
                    self._work()
                else:
                    time.sleep(0.002)
                num_works += 1
            works_per_s = num_works / (time.perf_counter() - start)
            if reads.query():
                reads.synchronize()
            drive.drain()
            return max(drive.nbytes_read, 1) / (time.perf_counter() - start), works_per_s


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _rows(floats: Array, num_rows: int, width: int) -> Array:
    return floats[: num_rows * width].reshape(num_rows, width)
