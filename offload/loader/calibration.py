"""Measures this machine's rates, each when it is first needed, and caches them for later runs."""

import contextlib
import functools
import logging
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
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
from offload.loader.probes import DeviceProbe, DriveProbe
from offload.ops.device import Tier
from offload.ops.linear import WeightKind
from offload.planner.hardware import Curve, Decompression, DeviceRates, Disk, Hardware
from offload.sizes import MIB

logger = logging.getLogger(__name__)

_MIN_SAMPLE_NBYTES, _MIN_GPU_SAMPLE_NBYTES = 10 * MIB, 56 * MIB  # Every plan has this much in reserve.
_MIN_FILE_NBYTES, _OWN_FILE_NBYTES = 64 * MIB, 512 * MIB  # the smallest file worth timing, and one we write
_ASSUMED_DISK = Disk(1e9)  # for a drive with no file on it that is large enough to time

_ZSTD_ROUNDS = 16
_ZSTD_READER_SHARE = 0.55  # System calls, checksums and thread switches leave this much of zstd's bare rate.
_ASSUMED_ZSTD_BYTES_PER_S, _ASSUMED_CORES = 1.2e9, 6  # for a machine that is known only by a hardware file
_CLEAR_SPEEDUP = 0.05


class Calibration:
    """Measures within `room_nbytes` of RAM. A figure from a small sample is redone once a larger one fits."""

    def __init__(self, devices: Devices, room_nbytes: int, *, ignore_cache: bool = False) -> None:
        self._devices, self._ignore_cache = devices, ignore_cache
        self._sample_nbytes = _sample_nbytes(room_nbytes, _MIN_SAMPLE_NBYTES)
        gpu_room_nbytes = devices.gpu.budget().free_nbytes if devices.gpu else 0
        self._gpu_sample_nbytes = _sample_nbytes(gpu_room_nbytes, _MIN_GPU_SAMPLE_NBYTES)
        self._probes: dict[Tier, DeviceProbe] = {}
        self._announced = False

    def hardware(self, kinds: Sequence[WeightKind], disk: Disk) -> Hardware:
        cpu_rates = self._rates(Tier.CPU, kinds)
        self._release_probes()
        if not (gpu := self._devices.gpu):
            return Hardware(system.processor_name(), disk, cpu_rates)
        with gpu.device.active():
            gpu_rates = self._rates(Tier.GPU, kinds)
            bus, latency = self._probed(Tier.GPU, "bus", lambda p: [p.bus_bytes_per_s(), p.bus_latency_s()])
            self._release_probes()
        name = f"{gpu.device.name}, {system.processor_name()}"
        return Hardware(name, disk, cpu_rates, gpu_rates, bus_bytes_per_s=bus, bus_latency_s=latency)

    def disk_of_files(self, paths: Iterable[Path]) -> Disk:
        """Return the speed of the drive that holds the largest of these files."""
        file_nbytes, path = max((_file_nbytes(path), path) for path in paths)
        if file_nbytes < _MIN_FILE_NBYTES:
            return self._cached_disk(path) or _ASSUMED_DISK

        def measure() -> list[float]:
            probe = DriveProbe(path, self._devices.cpu_kernels, self._devices.cpu, self._sample_nbytes)
            disk = probe.measure()
            return [disk.bytes_per_s, max(disk.contention, 1e-3)]  # The cache takes only positive figures.

        nbytes = min(file_nbytes, probes.DRIVE_NBYTES) * self._sample_nbytes // probes.SAMPLE_NBYTES
        return Disk(*self._cached(self._disk_key(path), nbytes, measure))

    def disk_of_folder(self, folder: Path, free_nbytes: int) -> Disk:
        """Return the speed of a folder's drive. If it has not been timed, write a file there to time it."""
        if not self._ignore_cache and (known := self._cached_disk(folder)):
            return known
        path = folder / system.unique_name()
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            cleanup.callback(path.unlink, missing_ok=True)
            with path.open("xb") as file:
                block = os.urandom(MIB)  # A drive may compress zeros.
                file.writelines(block for _ in range(min(_OWN_FILE_NBYTES, free_nbytes) // MIB))
                system.sync(file)
            if _file_nbytes(path) >= _MIN_FILE_NBYTES:
                return self.disk_of_files([path])
        message = "There is no room in %s to time a drive, so 1 GB/s is assumed. Use --offload-dir."
        logger.warning(message, folder)
        return _ASSUMED_DISK

    def _cached_disk(self, path: Path) -> Disk | None:
        figures = calibration_cache.load(self._disk_key(path), 0)
        return Disk(*figures) if figures else None

    def _disk_key(self, path: Path) -> object:
        return "drive", system.mount_of(path), self._devices.num_threads

    def _rates(self, tier: Tier, kinds: Sequence[WeightKind]) -> DeviceRates:
        def curve(name: str, measure: Callable[..., Curve], *arguments: object) -> Curve:
            def flattened(probe: DeviceProbe) -> list[float]:
                return [figure for point in zip(*measure(probe, *arguments), strict=True) for figure in point]

            figures = self._probed(tier, name, flattened)
            return Curve(tuple(figures[::2]), tuple(figures[1::2]))

        format, bits = self._devices.config.cache_format, self._devices.config.cache_bits
        memory, call_s = self._probed(tier, "basics", lambda p: [p.memory_bytes_per_s(), p.call_s(kinds[0])])
        matmuls = {kind: curve(str(kind), DeviceProbe.matmul, kind) for kind in kinds}
        attention = curve(f"attention {bits or format}", DeviceProbe.attention, format, bits)
        return DeviceRates(memory, call_s, attention, matmuls)

    def _probed(self, tier: Tier, name: str, measure: Callable[[DeviceProbe], list[float]]) -> list[float]:
        """Return a device's figures, making a probe for it only if they are not cached."""
        devices = self._devices
        gpu = devices.gpu if tier is Tier.GPU else None
        nbytes = self._gpu_sample_nbytes if gpu else self._sample_nbytes

        def probe() -> DeviceProbe:
            if tier not in self._probes:
                kernels, device = (gpu.kernels, gpu.device) if gpu else (devices.cpu_kernels, None)
                self._probes[tier] = DeviceProbe(kernels, devices.cpu, device, nbytes)
            return self._probes[tier]

        if gpu:
            identity: tuple[object, ...] = gpu.device.uuid, gpu.precision.name, sorted(gpu.fallbacks)
        else:
            target = [os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")]
            identity = system.processor_name(), target, devices.num_threads, devices.config.exact
        return self._cached((name, identity, source_digest()), nbytes, lambda: measure(probe()))

    def _cached(self, key: object, nbytes: int, measure: Callable[[], list[float]]) -> list[float]:
        """Return the cached figures if their sample was at least half of `nbytes`, or else measure them."""
        if not self._ignore_cache and (known := calibration_cache.load(key, nbytes // 2)):
            return known
        if not self._announced:
            self._announced = True
            logger.info("Measuring this machine. Later runs reuse the figures.")
        from offload.backends.cpu import jit

        with jit.report_compilation():
            figures = measure()
        calibration_cache.save(key, nbytes, figures)
        return figures

    def _release_probes(self) -> None:
        """Free the probes' samples, which the kernels would otherwise keep alive as their scratch."""
        if self._probes.pop(Tier.CPU, None):
            self._devices.cpu_kernels.use_scratch(self._devices.cpu.arena(1))
        if self._probes.pop(Tier.GPU, None) and (gpu := self._devices.gpu):
            gpu.release()


def measured_decompression(stored_share: float) -> Decompression:
    key = "zstd", system.processor_name(), zstandard.ZSTD_VERSION
    figures = calibration_cache.load(key, 0)
    if not figures:
        figures = [_measure_zstd()]
        calibration_cache.save(key, MAX_CHUNK_NBYTES, figures)
    num_cores = host_limits().num_cores
    return Decompression(stored_share, figures[0], num_cores, min(num_cores, NUM_DECOMPRESSORS))


def assumed_decompression(stored_share: float) -> Decompression:
    return Decompression(stored_share, _ASSUMED_ZSTD_BYTES_PER_S, _ASSUMED_CORES, _ASSUMED_CORES)


def describe_zstd_speedup(speedup: float) -> str:
    """Say whether zstd pays, given how many times faster it makes decoding."""
    if speedup > 1 + _CLEAR_SPEEDUP:
        return f"zstd helps on this drive: decoding should be {speedup:.2f} times as fast as without it"
    if speedup < 1 - _CLEAR_SPEEDUP:
        return (
            f"zstd hurts on this drive, which is too fast for it: decoding should be {1 / speedup:.2f} times "
            "as fast without it"
        )
    return "zstd saves disk space here, but neither helps nor hurts the speed of decoding"


def _measure_zstd() -> float:
    """Return the bytes of normally distributed bfloat16 that one core decompresses in a second."""
    floats = np.random.default_rng(0).standard_normal(MAX_CHUNK_NBYTES // 2, np.float32)
    frame = pack_reader.compress((floats.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8), 2)
    # The buffers rotate so that, as in a sweep, none is still in the core's caches. They take less memory
    # than the reader's workspaces, which are not in use yet.
    memory = np.frombuffer(system.map_memory(NUM_DECOMPRESSORS * 4 * MAX_CHUNK_NBYTES), np.uint8)
    runs = []
    for buffers in memory.reshape(NUM_DECOMPRESSORS, 4, -1):
        stored = buffers[0, : len(frame)].data
        stored[:] = frame
        decompressor = pack_reader.Decompressor(buffers[2:].ravel())
        runs.append(functools.partial(decompressor.decompress, stored, 2, buffers[1]))
    return _ZSTD_READER_SHARE * MAX_CHUNK_NBYTES / statistics.median(map(probes.timed, runs * _ZSTD_ROUNDS))


def _sample_nbytes(room_nbytes: int, min_nbytes: int) -> int:
    return min(max(room_nbytes // MIB * MIB, min_nbytes), probes.SAMPLE_NBYTES)


def _file_nbytes(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # A model's file may be deleted once it is open.
        return 0
