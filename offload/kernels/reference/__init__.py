"""The `Kernels` contract in plain torch: the standard that the others are held to, and a GPU's last resort.

So it works in bounded pieces, and never reads a result back to the host.
"""

from offload.kernels.reference.basics import TORCH_DTYPES
from offload.kernels.reference.kernels import ReferenceKernels

__all__ = ["TORCH_DTYPES", "ReferenceKernels"]
