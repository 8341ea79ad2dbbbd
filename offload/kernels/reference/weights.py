"""Decoding weights, from the bit fields in `blocks`."""

import functools

import numpy as np
import torch
from torch import Tensor

from offload.device import Array
from offload.kernels.blocks import LAYOUTS, Bits, Field
from offload.kernels.reference.basics import TORCH_DTYPES, tensor
from offload.spec.tensors import Format


class Dequantizer:
    """Keeps its tables on each device that it has met."""

    def __init__(self) -> None:
        self._fields = functools.cache(_field_table)
        self._numbers = functools.cache(lambda values, device: torch.tensor(values).float().to(device))

    def __call__(self, data: Array, format: Format) -> Tensor:
        rows = tensor(data.copy() if isinstance(data, np.ndarray) else data)  # RAM's are unaligned
        if format in TORCH_DTYPES:
            return rows.view(TORCH_DTYPES[format])
        layout, blocks = LAYOUTS[format], rows.view(-1, format.block_nbytes)

        def unsigned(field: Field, count: int) -> Tensor:
            parts = self._fields(field, count, blocks.device)
            bits = ((blocks[:, offsets] >> shifts & masks) << tos for offsets, shifts, masks, tos in parts)
            return functools.reduce(torch.bitwise_or, bits)

        def by_group(field: Field | None, offset: int, signed: bool) -> Tensor:
            if layout.exponent_bias is None:
                factor = blocks[:, offset : offset + 2].flatten().view(torch.float16).float()[:, None]
            else:
                factor = self._numbers(_powers(layout.exponent_bias), blocks.device)[
                    blocks[:, offset, None].long()
                ]
            if field is None:
                return factor[..., None]
            values = unsigned(field, format.block_size // layout.group_size)
            return (factor * (values.to(torch.int8) if signed else values))[..., None]

        quants = unsigned(layout.quant, format.block_size) ^ (128 if layout.signed_quants else 0)
        if layout.codebook:
            quants = self._numbers(layout.codebook, blocks.device)[quants.long()]
        weights: Tensor = quants.unflatten(1, (-1, layout.group_size)).float().sub_(layout.zero)
        weights *= by_group(layout.scale, layout.factor_offset, layout.signed_scales)
        if layout.minimum:
            weights -= by_group(layout.minimum, layout.min_factor_offset, False)
        return weights.view(len(rows), -1)


def joined(scales: Tensor, quants: Tensor) -> Tensor:
    codes = torch.stack([quants & 15, quants >> 4], dim=-1).view(-1, 32)
    return torch.cat([scales[:, None], codes[:, :16] | codes[:, 16:] << 4], dim=1).flatten()


@functools.cache
def _powers(bias: int) -> tuple[float, ...]:
    return tuple(2.0 ** (exponent - bias) for exponent in range(256))


def _field_table(field: Field, count: int, device: torch.device) -> list[tuple[Tensor, ...]]:
    """For each run of bits in a field: offsets, shifts, masks and destinations, by index."""
    fields, table = [field(index) for index in range(count)], []
    for part in range(max(map(len, fields))):
        runs = [each[part] if part < len(each) else Bits(0, 0, 0) for each in fields]
        columns = np.array([(b.offset, b.shift, 2**b.width - 1, b.to) for b in runs]).T.copy()
        offsets, *rest = torch.from_numpy(columns).to(device)
        table.append((offsets, *(column.to(torch.uint8) for column in rest)))
    return table
