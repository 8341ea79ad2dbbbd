"""This machine's rates: each measured when it is first needed, and remembered."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from offload import system
from offload.kernels.sources import source_digest
from offload.plan import Curve, Hardware, Rates
from offload.sizes import MIB
from offload.spec.model import Kind
from offload.spec.placement import Tier
from offload.startup import memo, probes
from offload.startup.processors import Processors

logger = logging.getLogger(__name__)

_MIN_SAMPLE_NBYTES = 10 * MIB
_MIN_FILE_NBYTES, _OWN_FILE_NBYTES = 64 * MIB, 512 * MIB
_ASSUMED_BYTES_PER_S = 1e9  # of a drive with no file on it that is large enough to time


class Calibration:
    """Works in `room_nbytes` of RAM. Figures from a small sample give way once a larger one is possible."""

    def __init__(self, processors: Processors, room_nbytes: int, *, afresh: bool = False) -> None:
        self._processors, self._afresh = processors, afresh
        self._sample_nbytes = min(max(room_nbytes // MIB * MIB, _MIN_SAMPLE_NBYTES), probes.SAMPLE_NBYTES)
        self._probes: dict[Tier, probes.SiteProbe] = {}
        self._announced = False

    def hardware(self, kinds: Sequence[Kind], disk_bytes_per_s: float) -> Hardware:
        hardware = Hardware(system.processor_name(), disk_bytes_per_s, self._rates(Tier.CPU, kinds))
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

    def drive_of(self, paths: Iterable[Path]) -> float:
        """The rate of the drive that holds the largest of these files."""
        path = max(paths, key=lambda path: path.stat().st_size)
        key, nbytes = ("drive", system.mount_of(path)), min(path.stat().st_size, probes.DRIVE_NBYTES)
        nbytes = nbytes * self._sample_nbytes // probes.SAMPLE_NBYTES
        if path.stat().st_size < _MIN_FILE_NBYTES:
            return (memo.recall(key, 0) or [_ASSUMED_BYTES_PER_S])[0]
        arena = self._processors.cpu.arena
        return self._figures(
            key, nbytes, lambda: [probes.drive_bytes_per_s(path, arena(self._sample_nbytes))]
        )[0]

    def drive_at(self, folder: Path, free_nbytes: int) -> float:
        """The rate of that folder's drive. If none is remembered, a file is written there to time it."""
        if known := memo.recall(("drive", system.mount_of(folder)), _OWN_FILE_NBYTES * self._afresh * 2):
            return known[0]  # one from a model's file is better than any that could be made here
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(prefix="offload-", dir=folder) as own:
            with (path := Path(own) / "sample").open("wb") as file:
                block = os.urandom(MIB)  # a drive may compress zeros
                file.writelines(block for _ in range(min(_OWN_FILE_NBYTES, free_nbytes) // MIB))
                file.flush()
                os.fsync(file.fileno())
            return self.drive_of([path])
        return _ASSUMED_BYTES_PER_S

    def _rates(self, site: Tier, kinds: Sequence[Kind]) -> Rates:
        def curve(name: str, measure: Callable[[probes.SiteProbe], Curve]) -> Curve:
            figures = self._measured(
                site, name, lambda probe: [x for pair in zip(*measure(probe), strict=True) for x in pair]
            )
            return Curve(tuple(figures[::2]), tuple(figures[1::2]))

        format = self._processors.settings.cache_format
        memory, call_s = self._measured(
            site, "basics", lambda p: [p.memory_bytes_per_s(), p.call_s(kinds[0])]
        )
        products = {kind: curve(str(kind), lambda p, kind=kind: p.products(kind)) for kind in kinds}  # type: ignore[misc]
        return Rates(memory, call_s, curve(f"attention {format}", lambda p: p.attention(format)), products)

    def _measured(
        self, site: Tier, name: str, measure: Callable[[probes.SiteProbe], list[float]]
    ) -> list[float]:
        processors = self._processors
        gpu = processors.gpu if site is Tier.GPU else None
        nbytes = probes.SAMPLE_NBYTES if gpu else self._sample_nbytes

        def probe() -> probes.SiteProbe:
            if site not in self._probes:
                kernels, device = (gpu.kernels, gpu.device) if gpu else (processors.cpu_kernels, None)
                self._probes[site] = probes.SiteProbe(kernels, processors.cpu, device, nbytes)
            return self._probes[site]

        if gpu:
            identity: tuple[object, ...] = gpu.device.uuid, gpu.precision.name, sorted(gpu.fallbacks)
        else:
            target = [os.environ.get(f"NUMBA_CPU_{each}") for each in ("NAME", "FEATURES")]
            identity = system.processor_name(), target, processors.num_threads, processors.settings.exact
        return self._figures((name, identity, source_digest()), nbytes, lambda: measure(probe()))

    def _figures(self, key: object, nbytes: int, measure: Callable[[], list[float]]) -> list[float]:
        if not self._afresh and (known := memo.recall(key, nbytes // 2)):
            return known
        if not self._announced:
            self._announced = True
            logger.info("Measuring this machine. Later runs reuse the figures.")
        figures = measure()
        memo.remember(key, nbytes, figures)
        return figures

    def _release(self) -> None:
        """Kernels hold on to a sample through their scratch."""
        if self._probes.pop(Tier.CPU, None):
            self._processors.cpu_kernels.use_scratch(self._processors.cpu.arena(1))
        if self._probes.pop(Tier.GPU, None) and (gpu := self._processors.gpu):
            gpu.release()
