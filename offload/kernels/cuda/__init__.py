"""Triton kernels that work on weights as they lie in the file."""

from offload.kernels.cuda.kernels import TritonKernels

__all__ = ["TritonKernels"]
