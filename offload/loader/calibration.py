"""This machine's rates: each measured when it is first needed, and remembered."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import zstandard

from offload import system
from offload.backends.sources import source_digest
from offload.checkpoint import pack_reader
from offload.checkpoint.pack_format import MAX_CHUNK_NBYTES
from offload.checkpoint.reader import NUM_DECOMPRESSORS
from offload.limits import host_limits
from offload.loader import calibration_cache, probes
from offload.loader.devices import Devices
from offload.ops.device import Tier
from offload.ops.linear import WeightKind
from offload.planner.hardware import Curve, Disk, Hardware, Rates, Unpacking
from offload.planner.request import Budget
from offload.sizes import MIB

logger = logging.getLogger(__name__)

_MIN_SAMPLE_NBYTES, _MIN_GPU_SAMPLE_NBYTES = 10 * MIB, 56 * MIB  # within what every plan keeps in reserve
_MIN_FILE_NBYTES, _OWN_FILE_NBYTES = 64 * MIB, 512 * MIB
_ASSUMED_DISK = Disk(1e9)  # for a drive with no file on it that is large enough to time


def _sample_nbytes(room_nbytes: int, least_nbytes: int) -> int:
    return min(max(room_nbytes // MIB * MIB, least_nbytes), probes.SAMPLE_NBYTES)


def _size(path: Path) -> int:
    """A model's file may lose its name once it is open."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


class Calibration:
    """Works in `room_nbytes` of RAM. Figures from a small sample give way once a larger one is possible."""

    def __init__(self, processors: Devices, room_nbytes: int, *, afresh: bool = False) -> None:
        self._processors, self._afresh = processors, afresh
        self._sample_nbytes = _sample_nbytes(room_nbytes, _MIN_SAMPLE_NBYTES)
        vram = processors.gpu.budget() if processors.gpu else Budget(0, 0)
        self._gpu_sample_nbytes = _sample_nbytes(vram.nbytes - vram.process_nbytes, _MIN_GPU_SAMPLE_NBYTES)
        self._probes: dict[Tier, probes.DeviceProbe] = {}
        self._announced = False

    def hardware(self, kinds: Sequence[WeightKind], disk: Disk) -> Hardware:
        hardware = Hardware(system.processor_name(), disk, self._rates(Tier.CPU, kinds))
        self._release()
        if gpu := self._processors.gpu:
            with gpu.device.active():
                rates = self._rates(Tier.GPU, kinds)
                bus, crossing = self._measured(
                    Tier.GPU, "bus", lambda p: [p.bus_bytes_per_s(), p.crossing_s()]
                )
                self._release()
            name = f"{gpu.device.name}, {hardware.name}"
            hardware = replace(hardware, name=name, gpu=rates, bus_bytes_per_s=bus, crossing_s=crossing)
        return hardware

    def drive_of(self, paths: Iterable[Path]) -> Disk:
        """The one that holds the largest of these files."""
        (file_nbytes, path), processors = max((_size(path), path) for path in paths), self._processors
        if file_nbytes < _MIN_FILE_NBYTES:
            return self._known_drive(path) or _ASSUMED_DISK

        def measure() -> list[float]:
            rate, contention = probes.DriveProbe(
                path, processors.cpu_kernels, processors.cpu, self._sample_nbytes
            ).figures()
            return [rate, max(contention, 1e-3)]

        nbytes = min(file_nbytes, probes.DRIVE_NBYTES) * self._sample_nbytes // probes.SAMPLE_NBYTES
        return Disk(*self._figures(self._drive_key(path), nbytes, measure))

    def drive_at(self, folder: Path, free_nbytes: int) -> Disk:
        """That folder's. If it has not been timed, a file is written there for the purpose."""
        if not self._afresh and (known := self._known_drive(folder)):
            return known
        path = folder / system.unique_name()
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            cleanup.callback(path.unlink, missing_ok=True)
            with path.open("xb") as file:
                block = os.urandom(MIB)  # a drive may compress zeros
                file.writelines(block for _ in range(min(_OWN_FILE_NBYTES, free_nbytes) // MIB))
                system.sync(file)
            if _size(path) >= _MIN_FILE_NBYTES:
                return self.drive_of([path])
        logger.warning(
            "There is no room in %s to time a drive, so 1 GB/s is assumed. Use --offload-dir.", folder
        )
        return _ASSUMED_DISK

    def _known_drive(self, path: Path) -> Disk | None:
        return Disk(*figures) if (figures := calibration_cache.recall(self._drive_key(path), 0)) else None

    def _drive_key(self, path: Path) -> object:
        return "drive", system.mount_of(path), self._processors.num_threads

    def _rates(self, site: Tier, kinds: Sequence[WeightKind]) -> Rates:
        def curve(name: str, measure: Callable[[probes.DeviceProbe], Curve]) -> Curve:
            figures = self._measured(
                site, name, lambda probe: [x for pair in zip(*measure(probe), strict=True) for x in pair]
            )
            return Curve(tuple(figures[::2]), tuple(figures[1::2]))

        format, bits = self._processors.settings.cache_format, self._processors.settings.cache_bits
        memory, call_s = self._measured(
            site, "basics", lambda p: [p.memory_bytes_per_s(), p.call_s(kinds[0])]
        )
        products = {kind: curve(str(kind), lambda p, kind=kind: p.products(kind)) for kind in kinds}  # type: ignore[misc]
        attention = curve(f"attention {bits or format}", lambda p: p.attention(format, bits))
        return Rates(memory, call_s, attention, products)

    def _measured(
        self, site: Tier, name: str, measure: Callable[[probes.DeviceProbe], list[float]]
    ) -> list[float]:
        processors = self._processors
        gpu = processors.gpu if site is Tier.GPU else None
        nbytes = self._gpu_sample_nbytes if gpu else self._sample_nbytes

        def probe() -> probes.DeviceProbe:
            if site not in self._probes:
                kernels, device = (gpu.kernels, gpu.device) if gpu else (processors.cpu_kernels, None)
                self._probes[site] = probes.DeviceProbe(kernels, processors.cpu, device, nbytes)
            return self._probes[site]

        if gpu:
            identity: tuple[object, ...] = gpu.device.uuid, gpu.precision.name, sorted(gpu.fallbacks)
        else:
            target = [os.environ.get(f"NUMBA_CPU_{each}") for each in ("NAME", "FEATURES")]
            identity = system.processor_name(), target, processors.num_threads, processors.settings.exact
        return self._figures((name, identity, source_digest()), nbytes, lambda: measure(probe()))

    def _figures(self, key: object, nbytes: int, measure: Callable[[], list[float]]) -> list[float]:
        if not self._afresh and (known := calibration_cache.recall(key, nbytes // 2)):
            return known
        if not self._announced:
            self._announced = True
            logger.info("Measuring this machine. Later runs reuse the figures.")
        from offload.backends.cpu import jit

        with jit.explained():
            figures = measure()
        calibration_cache.remember(key, nbytes, figures)
        return figures

    def _release(self) -> None:
        """Kernels hold on to a sample through their scratch."""
        if self._probes.pop(Tier.CPU, None):
            self._processors.cpu_kernels.use_scratch(self._processors.cpu.arena(1))
        if self._probes.pop(Tier.GPU, None) and (gpu := self._processors.gpu):
            gpu.release()


# How fast zstd packs are decompressed here, and whether that pays.


_NUM_ROUNDS = 16
_READER_SHARE = 0.55  # of the bare rate, once system calls, checksums and switching threads have had theirs
_ASSUMED_CORE_BYTES_PER_S, _ASSUMED_CORES = 1.2e9, 6  # of a described machine
_CLEAR_CHANGE = 0.05


def measured_unpacking(stored_share: float) -> Unpacking:
    key = "zstd", system.processor_name(), zstandard.ZSTD_VERSION
    if not (figures := calibration_cache.recall(key, 0)):
        calibration_cache.remember(key, MAX_CHUNK_NBYTES, figures := [_core_bytes_per_s()])
    num_cores = host_limits().num_cores
    return Unpacking(stored_share, figures[0], num_cores, min(num_cores, NUM_DECOMPRESSORS))


def assumed_unpacking(stored_share: float) -> Unpacking:
    return Unpacking(stored_share, _ASSUMED_CORE_BYTES_PER_S, _ASSUMED_CORES, _ASSUMED_CORES)


def verdict(speedup: float) -> str:
    """`speedup` is of decoding, against the same weights without zstd."""
    if speedup > 1 + _CLEAR_CHANGE:
        return f"zstd helps on this drive: decoding should be {speedup:.2f} times as fast as without it"
    if speedup < 1 - _CLEAR_CHANGE:
        return (
            f"zstd hurts on this drive, which is too fast for it: decoding should be {1 / speedup:.2f} times "
            "as fast without it"
        )
    return "zstd saves disk space here, but neither helps nor hurts the speed of decoding"


def _core_bytes_per_s() -> float:
    """Of normally distributed bfloat16. As in a sweep, no buffer is still in the core's caches."""
    floats = np.random.default_rng(0).standard_normal(MAX_CHUNK_NBYTES // 2, np.float32)
    frame = pack_reader.compress((floats.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8), 2)
    memory = np.frombuffer(system.map_memory(NUM_DECOMPRESSORS * 4 * MAX_CHUNK_NBYTES), np.uint8)
    turns = []  # in less memory than the reader's workspaces, which are not in use yet
    for buffers in memory.reshape(NUM_DECOMPRESSORS, 4, -1):
        (stored := buffers[0, : len(frame)].data)[:] = frame
        turns.append((pack_reader.Decompressor(buffers[2:].ravel()), stored, buffers[1]))
    seconds = []
    for decompressor, stored, out in turns * _NUM_ROUNDS:
        start = time.perf_counter()
        decompressor.decompress(stored, 2, out)
        seconds.append(time.perf_counter() - start)
    return _READER_SHARE * MAX_CHUNK_NBYTES / float(np.median(seconds))
