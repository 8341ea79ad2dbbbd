"""Norms and activation functions, and the tensor helpers that all the reference kernels use."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from offload.ops.device import Array
from offload.ops.linear import CLAMP_LIMIT, CLAMP_SLOPE, ROOT_FLOOR, Activation, NormWeights
from offload.quant.formats import BF16, F16, F32
from offload.sizes import ceil_div

TORCH_DTYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}

_CHUNK_SIZE = 4 << 20  # numbers in one temporary
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.RELU: functional.relu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.SIGMOID: torch.sigmoid,
    Activation.ROOT_SIGMOID: lambda x: (x.abs().clamp(min=ROOT_FLOOR).sqrt() * x.sign()).sigmoid(),
}


def tensor(array: Array) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def chunks(num_rows: int, width: int, start: int = 0) -> list[slice]:
    """Cut the rows from `start` on into chunks whose temporaries have a bounded size."""
    step = ceil_div(_CHUNK_SIZE, width)
    return [slice(first, min(first + step, num_rows)) for first in range(start, num_rows, step)]


def downcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.clamp(-65504, 65504) if dtype is torch.float16 else x).to(dtype)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply into float32, since a sum may overflow float16."""
    if left.is_cuda and left.dtype is not torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def normalized(x: Tensor, norm: NormWeights) -> Tensor:
    if norm.spec.centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + norm.spec.eps).rsqrt()
    if norm.weight is not None:
        x = x * tensor(norm.weight)
    return x if norm.bias is None else x + tensor(norm.bias)


def activated(x: Tensor, activation: Activation, width: int) -> Tensor:
    if activation in _FUNCTIONS:
        gate = _FUNCTIONS[activation](x[:, :width])
        return gate * x[:, width:] if x.shape[1] > width else gate
    gate, up = (x[:, ::2], x[:, 1::2]) if activation is Activation.CLAMPED_PAIRS else x.split(width, dim=1)
    gate = gate.clamp(max=CLAMP_LIMIT)
    return gate * (CLAMP_SLOPE * gate).sigmoid() * (up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT) + 1)
