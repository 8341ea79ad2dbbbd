"""Checking every kernel on this machine, and measuring it anew."""

import contextlib
from typing import NamedTuple

from offload import system
from offload.backends.selftest.needs import KernelNeeds
from offload.backends.selftest.run import failures
from offload.config import EngineConfig
from offload.loader.calibration import Calibration
from offload.loader.devices import Devices
from offload.ops.device import Tier
from offload.planner.hardware import Hardware
from offload.planner.request import Budget
from offload.trace import Trace


class DoctorReport(NamedTuple):
    hardware: Hardware
    names: dict[Tier, str]
    budget_nbytes: dict[Tier, int]
    faults: dict[Tier, dict[str, str]]  # by kernel


def checkup(settings: EngineConfig) -> DoctorReport:
    from offload.backends.cpu import jit

    with contextlib.ExitStack() as resources, jit.explained():
        processors = Devices(settings, Trace(), resources)
        needs = KernelNeeds.all(settings.cache_format, settings.cache_bits)
        kernels = processors.cpu_kernels
        names = {
            Tier.CPU: f"{system.processor_name()}, {processors.num_threads} threads, {kernels.target.name}"
        }
        faults = {Tier.CPU: dict(failures(kernels, needs, processors.cpu, None))}
        budgets = {Tier.CPU: Budget(processors.ram_nbytes, system.resident_nbytes())}
        if gpu := processors.gpu:
            gpu.check(needs, processors.cpu)
            names[Tier.GPU] = f"{gpu.device.name}, {gpu.precision}"
            faults[Tier.GPU], budgets[Tier.GPU] = gpu.fallbacks, gpu.budget()
        calibration = Calibration(processors, processors.ram_nbytes - system.resident_nbytes(), afresh=True)
        disk = calibration.drive_at(settings.spill_folder, settings.spill_nbytes)
        hardware = calibration.hardware(list(needs.kinds), disk)
    return DoctorReport(hardware, names, {tier: budget.nbytes for tier, budget in budgets.items()}, faults)
