"""`offload doctor`: self-tests every kernel on this machine, and measures the machine anew."""

import contextlib
from typing import NamedTuple

from offload import system
from offload.backends.selftest.needs import KernelNeeds
from offload.backends.selftest.run import failed_kernels
from offload.config import EngineConfig
from offload.loader.calibration import Calibration
from offload.loader.devices import Devices
from offload.ops.device import Tier
from offload.planner.hardware import Hardware
from offload.trace import Trace


class DoctorReport(NamedTuple):
    hardware: Hardware
    names: dict[Tier, str]
    budget_nbytes: dict[Tier, int]
    failed_kernels: dict[Tier, dict[str, str]]  # how each kernel failed, by its name


def run_doctor(config: EngineConfig) -> DoctorReport:
    from offload.backends.cpu import jit

    with contextlib.ExitStack() as resources, jit.report_compilation():
        devices = Devices(config, Trace(), resources)
        needs = KernelNeeds.all(config.cache_format, config.cache_bits)
        kernels = devices.cpu_kernels
        names = {Tier.CPU: f"{system.processor_name()}, {devices.num_threads} threads, {kernels.target.name}"}
        failed = {Tier.CPU: dict(failed_kernels(kernels, needs, devices.cpu, None))}
        budget_nbytes = {Tier.CPU: devices.ram_nbytes}
        if gpu := devices.gpu:
            gpu.check(needs, devices.cpu)
            names[Tier.GPU] = f"{gpu.device.name}, {gpu.precision}"
            failed[Tier.GPU] = gpu.fallbacks
            budget_nbytes[Tier.GPU] = gpu.budget().nbytes
        calibration = Calibration(devices, devices.ram_nbytes - system.resident_nbytes(), ignore_cache=True)
        disk = calibration.disk_of_folder(config.spill_folder, config.spill_nbytes)
        hardware = calibration.hardware(list(needs.kinds), disk)
    return DoctorReport(hardware, names, budget_nbytes, failed)
