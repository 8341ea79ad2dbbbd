"""This machine's CPU and GPU, open and with their kernels."""

import contextlib
import functools
from typing import TYPE_CHECKING

from offload import system
from offload.device.cpu import CpuDevice
from offload.device.limits import host_limits
from offload.plan.budget import ram_budget
from offload.startup.gpu import open_gpu
from offload.startup.settings import Settings
from offload.trace import Trace

if TYPE_CHECKING:
    from offload.kernels.cpu import CpuKernels


class Processors:
    def __init__(self, settings: Settings, trace: Trace, resources: contextlib.ExitStack) -> None:
        self.settings, self._resources = settings, resources
        limits = host_limits()
        self.num_threads = settings.threads or limits.num_cores
        self.ram_nbytes = ram_budget(settings.ram_nbytes, limits, system.resident_nbytes())
        self.cpu, self.gpu = CpuDevice(trace), open_gpu(settings, self.ram_nbytes, trace)
        if self.gpu:
            resources.callback(self.gpu.close)

    @functools.cached_property
    def cpu_kernels(self) -> "CpuKernels":
        """Importing numba takes longer than planning does."""
        from offload.kernels.cpu import CpuKernels

        kernels = CpuKernels(self.num_threads, exact=self.settings.exact)
        self._resources.callback(kernels.close)
        return kernels
