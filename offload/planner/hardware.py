"""How fast a machine is: measured, or derived from its datasheets."""

import bisect
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from offload.errors import UsageError
from offload.inputs import Rule, is_number
from offload.ops.linear import WeightKind
from offload.planner.toml_file import read_settings
from offload.quant.formats import FORMATS
from offload.sizes import is_size, parse_size

# Of a datasheet's peaks, what real transfers and kernels are assumed to reach.
_LINK_SHARE, _BANDWIDTH_SHARE, _ARITHMETIC_SHARE, _ATTENTION_SHARE = 0.8, 0.7, 0.5, 0.25
_CPU_CALL_S, _GPU_CALL_S, _CROSSING_S = 10e-6, 30e-6, 50e-6  # from Python

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_SIZE = Rule(
    'a size in quotes, such as "12G", of up to 1024T',
    lambda value: is_size(value) and 0 < parse_size(value) <= 1 << 50,
)
_RATE = Rule("a number from 0.001 to 100000", lambda value: is_number(value, 1e5) and value >= 1e-3)
_PROCESSOR = {"memory": _SIZE, "memory_gb_per_s": _RATE, "tflops": _RATE}
RULES = {
    "name": Rule("one line of text", lambda value: isinstance(value, str) and not _CONTROLS.search(value)),
    **{f"{site}.{key}": rule for site in ("cpu", "gpu") for key, rule in _PROCESSOR.items()},
    "gpu.bus_gb_per_s": _RATE,
    "disk.read_gb_per_s": _RATE,
}


class Curve(NamedTuple):
    """Seconds by a count: straight between its points, and in proportion after the last."""

    counts: tuple[float, ...]
    seconds: tuple[float, ...]

    def at(self, count: float) -> float:
        index = bisect.bisect_left(self.counts, count)
        if index == len(self.counts):
            return self.seconds[-1] * count / self.counts[-1]
        if index == 0:
            return self.seconds[0]
        (low, high), (start, stop) = self.counts[index - 1 : index + 1], self.seconds[index - 1 : index + 1]
        return start + (stop - start) * (count - low) / (high - low)


@dataclass(frozen=True)
class Rates:
    """Of one site."""

    memory_bytes_per_s: float
    call_s: float  # of a kernel with nothing to do
    attention: Curve  # for each cached number, by the queries that share it
    products: Mapping[WeightKind, Curve]  # for each weight, by tokens


class Disk(NamedTuple):
    bytes_per_s: float
    # Reading and other work on RAM slow each other: this share of the shorter is not hidden by the longer.
    contention: float = 0.1


class Unpacking(NamedTuple):
    """Of weights that are stored with zstd. Its bytes are the plain ones."""

    stored_share: float
    core_bytes_per_s: float
    num_cores: int
    num_threads: int  # that can be at it together


@dataclass(frozen=True)
class Hardware:
    name: str
    disk: Disk
    cpu: Rates
    gpu: Rates | None = None
    bus_bytes_per_s: float = float("inf")
    crossing_s: float = 0.0  # of a small copy between the sites, waited for
    unpacking: Unpacking | None = None


class MachineDescription(NamedTuple):
    hardware: Hardware
    ram_nbytes: int
    vram_nbytes: int


def load_description(source: str | os.PathLike[str]) -> MachineDescription:
    """One of the machines that come with offload, or a file."""
    values = read_settings(source, "hardware", "hardware", RULES)
    has_gpu = any(key.startswith("gpu.") for key in values)
    for key in RULES:
        if key not in values and key != "name" and (has_gpu or not key.startswith("gpu.")):
            raise UsageError(f"The hardware file {source} lacks {key}. Add it.")
    name, disk = values.get("name") or str(source), Disk(values["disk.read_gb_per_s"] * 1e9 * _LINK_SHARE)
    cpu, ram_nbytes = _rates(values, "cpu", _CPU_CALL_S), parse_size(values["cpu.memory"])
    if not has_gpu:
        return MachineDescription(Hardware(name, disk, cpu), ram_nbytes, 0)
    gpu, bus = _rates(values, "gpu", _GPU_CALL_S), values["gpu.bus_gb_per_s"] * 1e9 * _LINK_SHARE
    return MachineDescription(
        Hardware(name, disk, cpu, gpu, bus, _CROSSING_S), ram_nbytes, parse_size(values["gpu.memory"])
    )


def _rates(values: Mapping[str, Any], site: str, call_s: float) -> Rates:
    bytes_per_s, ops_per_s = (
        values[f"{site}.memory_gb_per_s"] * 1e9 * _BANDWIDTH_SHARE,
        values[f"{site}.tflops"] * 1e12,
    )

    def curve(nbytes: float, share: float) -> Curve:
        """Reading and arithmetic are taken not to overlap."""
        counts = 1, 4096
        return Curve(counts, tuple(nbytes / bytes_per_s + 2 * n / (ops_per_s * share) for n in counts))

    products = {
        WeightKind(format, transposed): curve(format.block_nbytes / format.block_size, _ARITHMETIC_SHARE)
        for format in FORMATS.values()
        for transposed in (False, True)
    }
    return Rates(bytes_per_s, call_s, curve(2, _ATTENTION_SHARE), products)
