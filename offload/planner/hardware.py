"""How fast a machine is: measured, or derived from its datasheets."""

import bisect
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from offload.errors import UsageError
from offload.inputs import Validator, is_number
from offload.ops.linear import WeightKind
from offload.planner.toml_file import read_settings
from offload.quant.formats import KERNEL_FORMATS
from offload.sizes import is_size, parse_size

# The shares of a datasheet's peaks that real transfers and kernels are assumed to reach.
_LINK_SHARE = 0.8
_BANDWIDTH_SHARE = 0.7
_ARITHMETIC_SHARE = 0.5
_ATTENTION_SHARE = 0.25
_CPU_CALL_S = 1e-6
# This and the latency are from Python. A dense 32B's 841 launches took 24 to 57 ms over a stand-in driver.
_GPU_CALL_S = 45e-6
_BUS_LATENCY_S = 50e-6
_GPU_KERNEL_S = 3e-6
_ASSUMED_CORES = 6  # of a machine from a hardware file

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_SIZE = Validator(
    'a size in quotes, such as "12G", of up to 1024T',
    lambda value: is_size(value) and 0 < parse_size(value) <= 1 << 50,
)
_RATE = Validator("a number from 0.001 to 100000", lambda value: is_number(value, 1e5) and value >= 1e-3)
_DEVICE_RULES = {"memory": _SIZE, "memory_gb_per_s": _RATE, "tflops": _RATE}
RULES = {
    "name": Validator(
        "one line of text", lambda value: isinstance(value, str) and not _CONTROLS.search(value)
    ),
    **{f"{device}.{key}": rule for device in ("cpu", "gpu") for key, rule in _DEVICE_RULES.items()},
    "gpu.bus_gb_per_s": _RATE,
    "gpu.native_loop": Validator("true or false", lambda value: isinstance(value, bool)),
    "disk.read_gb_per_s": _RATE,
}
_OPTIONAL_KEYS = {"name", "gpu.native_loop"}


class Curve(NamedTuple):
    """Time as a function of a count: linear between its points, and proportional after the last."""

    counts: tuple[float, ...]
    seconds: tuple[float, ...]

    def at(self, count: float) -> float:
        index = bisect.bisect_left(self.counts, count)
        if index == len(self.counts):
            return self.seconds[-1] * count / self.counts[-1]
        if index == 0:
            return self.seconds[0]
        low, high = self.counts[index - 1 : index + 1]
        start, stop = self.seconds[index - 1 : index + 1]
        return start + (stop - start) * (count - low) / (high - low)


@dataclass(frozen=True)
class DeviceRates:
    memory_bytes_per_s: float
    call_s: float  # the time of a kernel with nothing to do, which for the GPU is Python's time to launch it
    attention: Curve  # seconds for each cached number, by the queries that share it
    matmuls: Mapping[WeightKind, Curve]  # seconds for each weight, by the number of tokens
    kernel_s: float = 0.0  # for the GPU, its own time for a kernel with nothing to do


@dataclass(frozen=True)
class DriverRates:
    """What the native loop pays the GPU's driver. These are assumptions, which nothing measures yet."""

    call_s: float = 3e-6  # the host's time to queue a launch, a copy or an event
    wait_s: float = 20e-6  # from the GPU's last kernel before a wait to its first one after


class Disk(NamedTuple):
    bytes_per_s: float
    # Reads and other work on RAM slow each other: this share of the shorter is not hidden by the longer.
    contention: float = 0.1


class Decompression(NamedTuple):
    """How fast weights that are stored with zstd are decompressed."""

    stored_share: float  # compressed bytes over decompressed bytes
    core_bytes_per_s: float  # decompressed bytes
    num_threads: int  # the most that decompress at once


@dataclass(frozen=True)
class Hardware:
    name: str
    disk: Disk
    cpu: DeviceRates
    gpu: DeviceRates | None = None
    bus_bytes_per_s: float = float("inf")
    bus_latency_s: float = 0.0  # the time of a small copy between the devices, and a wait for it, from Python
    num_cores: int = _ASSUMED_CORES
    decompression: Decompression | None = None
    is_native: bool = True  # whether the native loop drives the GPU in decode sweeps, and not Python
    driver: DriverRates = field(default_factory=DriverRates)


def with_estimated_kinds(hardware: Hardware, kinds: Sequence[WeightKind]) -> Hardware:
    """Estimate each missing format from the nearest in size, since measuring it means compiling kernels."""
    gpu = _with_kinds(hardware.gpu, kinds) if hardware.gpu else None
    return replace(hardware, cpu=_with_kinds(hardware.cpu, kinds), gpu=gpu)


def _with_kinds(rates: DeviceRates, kinds: Sequence[WeightKind]) -> DeviceRates:
    def size(kind: WeightKind) -> float:
        return kind.format.block_nbytes / kind.format.block_size

    def estimate(kind: WeightKind) -> Curve:
        nearest = min(rates.matmuls, key=lambda known: abs(size(known) - size(kind)))
        counts, seconds = rates.matmuls[nearest]
        extra_s = min(seconds) * (size(kind) / size(nearest) - 1)  # One token's time is that of reading.
        return Curve(counts, tuple(each + extra_s for each in seconds))

    return replace(rates, matmuls={kind: rates.matmuls.get(kind) or estimate(kind) for kind in kinds})


class MachineDescription(NamedTuple):
    hardware: Hardware
    ram_nbytes: int
    vram_nbytes: int


def load_machine(source: str | os.PathLike[str]) -> MachineDescription:
    """Load a machine that ships with offload by its name, or a hardware file by its path."""
    values = read_settings(source, RULES, kind="hardware", presets_folder="hardware")
    has_gpu = any(key.startswith("gpu.") for key in values)
    for key in RULES:
        if key not in values and key not in _OPTIONAL_KEYS and (has_gpu or not key.startswith("gpu.")):
            raise UsageError(f"The hardware file {source} lacks {key}. Add it.")
    disk = Disk(values["disk.read_gb_per_s"] * 1e9 * _LINK_SHARE)
    hardware = Hardware(values.get("name") or str(source), disk, _rates(values, "cpu", _CPU_CALL_S))
    if has_gpu:
        hardware = replace(
            hardware,
            gpu=replace(_rates(values, "gpu", _GPU_CALL_S), kernel_s=_GPU_KERNEL_S),
            bus_bytes_per_s=values["gpu.bus_gb_per_s"] * 1e9 * _LINK_SHARE,
            bus_latency_s=_BUS_LATENCY_S,
            is_native=values.get("gpu.native_loop", True),
        )
    vram_nbytes = parse_size(values["gpu.memory"]) if has_gpu else 0
    return MachineDescription(hardware, parse_size(values["cpu.memory"]), vram_nbytes)


def _rates(values: Mapping[str, Any], device: str, call_s: float) -> DeviceRates:
    bytes_per_s = values[f"{device}.memory_gb_per_s"] * 1e9 * _BANDWIDTH_SHARE
    ops_per_s = values[f"{device}.tflops"] * 1e12

    def curve(nbytes: float, share: float) -> Curve:
        counts = 1, 4096  # Reading and arithmetic are taken not to overlap, so two points are enough.
        return Curve(counts, tuple(nbytes / bytes_per_s + 2 * n / (ops_per_s * share) for n in counts))

    matmuls = {
        WeightKind(format, transposed): curve(format.block_nbytes / format.block_size, _ARITHMETIC_SHARE)
        for format in KERNEL_FORMATS.values()
        for transposed in (False, True)
    }
    return DeviceRates(bytes_per_s, call_s, curve(2, _ATTENTION_SHARE), matmuls)
