"""Checking every kernel on this machine, and measuring it anew."""

import contextlib
from typing import NamedTuple

from offload import system
from offload.kernels.trials import Needs, failures
from offload.plan import Budget, Hardware
from offload.spec.placement import Tier
from offload.startup.calibration import Calibration
from offload.startup.processors import Processors
from offload.startup.settings import Settings
from offload.trace import Trace


class Checkup(NamedTuple):
    hardware: Hardware
    names: dict[Tier, str]
    budget_nbytes: dict[Tier, int]
    faults: dict[Tier, dict[str, str]]  # by kernel


def checkup(settings: Settings) -> Checkup:
    from offload.kernels.cpu import jit

    with contextlib.ExitStack() as resources, jit.explained():
        processors = Processors(settings, Trace(), resources)
        needs = Needs.all(settings.cache_format, settings.cache_bits)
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
    return Checkup(hardware, names, {tier: budget.nbytes for tier, budget in budgets.items()}, faults)
