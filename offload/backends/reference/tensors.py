"""Turns arrays and encoded weights into tensors, with the helpers that all the reference kernels share."""

import functools

import numpy as np
import torch
from torch import Tensor

from offload.ops.device import Array
from offload.ops.linear import NormWeights
from offload.quant.blocks import LAYOUTS, Bits, Field
from offload.quant.formats import BF16, F16, F32, FP8, Format
from offload.sizes import ceil_div

TORCH_DTYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}

_CHUNK_SIZE = 4 << 20  # numbers in one temporary


def tensor(array: Array) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def chunks(num_rows: int, width: int, start: int = 0) -> list[slice]:
    """Cut the rows from `start` on into chunks whose temporaries have a bounded size."""
    step = ceil_div(_CHUNK_SIZE, width)
    return [slice(first, min(first + step, num_rows)) for first in range(start, num_rows, step)]


def downcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.clamp(-65504, 65504) if dtype is torch.float16 else x).to(dtype)


def normalized(x: Tensor, norm: NormWeights) -> Tensor:
    if norm.spec.centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + norm.spec.eps).rsqrt()
    if norm.weight is not None:
        x = x * tensor(norm.weight)
    return x if norm.bias is None else x + tensor(norm.bias)


class Dequantizer:
    """Dequantizes rows by the bit fields in `quant.blocks`. FP8's scales are left to the caller."""

    def __init__(self) -> None:
        # Each table is uploaded once, since an upload waits for the GPU.
        self._fields = functools.cache(_field_table)
        self._codebooks = functools.cache(lambda values, device: torch.tensor(values).float().to(device))
        self._grids = functools.cache(lambda grid, device: torch.from_numpy(grid.entries()).to(device))

    def __call__(self, data: Array, format: Format) -> Tensor:
        rows = tensor(data.copy() if isinstance(data, np.ndarray) else data)  # Rows in RAM may be unaligned.
        if format in TORCH_DTYPES:
            return rows.view(TORCH_DTYPES[format])
        if format == FP8:
            return rows.view(torch.float8_e4m3fn).float()
        layout = LAYOUTS[format]
        blocks = rows.view(-1, format.block_nbytes)
        num_groups = format.block_size // layout.group_size
        scales = self._factor(blocks, layout.factor, layout.exponent_bias) * layout.multiplier
        if layout.scale:
            stored = self._read_field(blocks, layout.scale, num_groups)
            scales = scales * (stored.to(torch.int8) - layout.scale_zero)
        weights: Tensor = self._levels(blocks, format).unflatten(1, (num_groups, -1))
        weights *= scales[..., None]
        if layout.min_factor:
            minimums = self._read_field(blocks, layout.minimum, num_groups) if layout.minimum else -1
            weights -= (self._factor(blocks, layout.min_factor) * minimums)[..., None]
        return weights.view(len(rows), -1)

    def _levels(self, blocks: Tensor, format: Format) -> Tensor:
        """Return the weights before they are scaled."""
        layout = LAYOUTS[format]
        if layout.grid:
            quants = self._read_field(blocks, layout.quant, format.block_size // layout.grid.run_size)
            levels: Tensor = self._grids(layout.grid, blocks.device)[quants.long()].flatten(1).float()
            if layout.grid.signs is None:
                return levels
            return levels.mul_(self._signs(blocks, layout.grid.signs, format.block_size // 8).flatten(1))
        quants = self._read_field(blocks, layout.quant, format.block_size)
        if layout.codebook:
            quants = self._codebooks(layout.codebook, blocks.device)[quants.long()]
        return (quants ^ 128 if layout.signed_quants else quants).float().sub_(layout.zero)

    def _signs(self, blocks: Tensor, field: Field, count: int) -> Tensor:
        places = torch.arange(8, dtype=torch.uint8, device=blocks.device)
        negated = self._read_field(blocks, field, count)[..., None] >> places & 1
        if sum(bits.width for bits in field(0)) == 7:  # The eighth sign is a parity bit.
            negated[..., 7] = negated.sum(-1, dtype=torch.uint8) & 1
        return 1 - 2 * negated.to(torch.int8)

    def _factor(self, blocks: Tensor, bits: tuple[Bits, ...], bias: int | None = None) -> Tensor:
        stored = self._read_field(blocks, _constant_field(bits), 1)
        if bias is None:
            return stored.view(torch.float16).float()
        return (stored.double() - bias).exp2().float()  # In float64 even the subnormal powers are exact.

    def _read_field(self, blocks: Tensor, field: Field, count: int) -> Tensor:
        """Return a field's values as [blocks, count], in bytes if they fit and otherwise in 16 bits."""
        parts = self._fields(field, count, blocks.device)
        bits = ((blocks[:, offsets] >> shifts & masks) << tos for offsets, shifts, masks, tos in parts)
        return functools.reduce(torch.bitwise_or, bits)


@functools.cache
def _constant_field(bits: tuple[Bits, ...]) -> Field:
    return lambda _: bits


def _field_table(field: Field, count: int, device: torch.device) -> list[tuple[Tensor, ...]]:
    """Return the offsets, shifts, masks and destinations of each run of bits in a field, by index."""
    fields = [field(index) for index in range(count)]
    table = []
    dtype = torch.uint8 if all(bits.mask < 256 for bits in fields[0]) else torch.int16
    for part in range(max(map(len, fields))):
        runs = [parts[part] if part < len(parts) else Bits(0, 0, 0) for parts in fields]
        columns = np.array([(b.offset, b.shift, 2**b.width - 1, b.to) for b in runs]).T.copy()
        offsets, *rest = torch.from_numpy(columns).to(device)
        table.append((offsets, *(column.to(dtype) for column in rest)))
    return table
