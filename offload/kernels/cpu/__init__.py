"""numba kernels that work on weights as they lie in the file."""

from offload.kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels"]
