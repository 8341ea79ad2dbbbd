"""Dequantizes weights by following the bit fields that `quant.blocks` describes."""

import functools

import numpy as np
import torch
from torch import Tensor

from offload.backends.reference.pointwise import TORCH_DTYPES, tensor
from offload.ops.device import Array
from offload.quant.blocks import LAYOUTS, Bits, Field
from offload.quant.formats import FP8, Format


class Dequantizer:
    """Dequantizes rows, and caches its lookup tables on each device. FP8's scales are left to the caller."""

    def __init__(self) -> None:
        self._fields = functools.cache(_field_table)
        self._numbers = functools.cache(lambda values, device: torch.tensor(values).float().to(device))
        self._entries = functools.cache(lambda grid, device: torch.from_numpy(grid.entries()).to(device))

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
            levels: Tensor = self._entries(layout.grid, blocks.device)[quants.long()].flatten(1).float()
            if layout.grid.signs is None:
                return levels
            return levels.mul_(self._signs(blocks, layout.grid.signs, format.block_size // 8).flatten(1))
        quants = self._read_field(blocks, layout.quant, format.block_size)
        if layout.codebook:
            quants = self._numbers(layout.codebook, blocks.device)[quants.long()]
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
        powers: Tensor = self._numbers(_powers(bias), blocks.device)
        return powers[stored.long()]

    def _read_field(self, blocks: Tensor, field: Field, count: int) -> Tensor:
        """Return a field's values as [blocks, count], in bytes if they fit and otherwise in 16 bits."""
        parts = self._fields(field, count, blocks.device)
        bits = ((blocks[:, offsets] >> shifts & masks) << tos for offsets, shifts, masks, tos in parts)
        return functools.reduce(torch.bitwise_or, bits)


@functools.cache
def _powers(bias: int) -> tuple[float, ...]:
    return tuple(2.0 ** (exponent - bias) for exponent in range(256))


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
