"""The `Kernels` contract in plain torch: the standard that the others are held to, and a GPU's last resort.

So it works in bounded pieces, and never reads a result back to the host.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from offload.device import Array
from offload.kernels.blocks import LAYOUTS, Bits, Field
from offload.kernels.interface import AttentionWeights, Lookup, Matrix, NormWeights, PagedBatch
from offload.sizes import MIB, ceil_div
from offload.spec.model import Activation, Attention
from offload.spec.pages import PAGE_TOKENS, PageLayout
from offload.spec.tensors import BF16, F16, F32, Format

_PIECE = 4 << 20  # numbers in a temporary
_QUERY_TOKENS = 128
_NO_SCORE = -1e30
TORCH_DTYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.RELU: functional.relu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
}


class ReferenceKernels:
    """Products round their operands to `precision`."""

    def __init__(self, precision: Format = F32) -> None:
        self.precision = precision
        self._fields = functools.cache(_field_table)

    @property
    def workspace_nbytes(self) -> int:
        """What the temporaries come to, with cuBLAS's own."""
        return 320 * MIB

    def use_scratch(self, scratch: Array) -> None:
        """Unused: torch allocates its own."""

    def decode(self, data: Array, format: Format, out: Array) -> None:
        _tensor(out).copy_(self._dequantize(data, format))

    def normalize(self, x: Array, norm: NormWeights, out: Array) -> None:
        for rows in _pieces(len(x), x.shape[1]):
            _tensor(out)[rows].copy_(_normalize(_tensor(x)[rows], norm))

    def linear(self, x: Array, matrices: Sequence[Matrix], out: Array, *, accumulate: bool = False) -> None:
        x, column = _narrow(_tensor(x), TORCH_DTYPES[self.precision]), 0
        for matrix in matrices:
            target = _tensor(out)[:, column : column + matrix.spec.num_outputs]
            column += matrix.spec.num_outputs
            if not accumulate:
                target.zero_()
            for band in _pieces(len(matrix.data), max(matrix.spec.weight.shape[1], len(x))):
                weight = self._dequantize(matrix.data[band], matrix.spec.weight.format).to(x.dtype)
                if matrix.spec.transposed:
                    target.add_(_multiply(x[:, band], weight))
                else:
                    target[:, band].add_(_multiply(x, weight.T))
            if matrix.bias is not None:
                target.add_(_tensor(matrix.bias))

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        for rows in _pieces(len(x), x.shape[1]):
            gate, *up = _tensor(x)[rows].split(out.shape[1], dim=1)
            _tensor(out)[rows].copy_(_ACTIVATIONS[activation](gate) * (up[0] if up else 1))

    def attend(
        self, qkv: Array, weights: AttentionWeights, paged: PagedBatch, first: int, out: Array
    ) -> None:
        spec, batch, lookup = weights.spec, paged.batch, Lookup(*map(_tensor, paged.lookup))
        keys, values = _cache(paged.layout, paged.pages)
        start = first
        while start < first + len(qkv):
            owner = int(batch.owners[start])
            stop = min(
                int(batch.owners.searchsorted(owner, "right")), start + _QUERY_TOKENS, first + len(qkv)
            )
            tokens, rows = slice(start, stop), slice(start - first, stop - first)
            heads = _tensor(qkv)[rows].unflatten(1, (-1, spec.head_dim))
            q, k, v = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
            if weights.query_norm and weights.key_norm:
                q, k = _normalize(q, weights.query_norm), _normalize(k, weights.key_norm)
            q, k = (_rotate(x, weights, lookup.positions[tokens]) for x in (q, k))
            places = _places(lookup.tables[owner], lookup.slots[tokens])
            panels = functional.pad(v, (0, -spec.head_dim % PAGE_TOKENS)).unflatten(2, (-1, PAGE_TOKENS))
            keys[places], values[places] = _narrow(k, keys.dtype), _narrow(panels, keys.dtype)
            _tensor(out)[rows].copy_(_mix(q, spec, paged._replace(lookup=lookup), tokens).flatten(1))
            start = stop

    def move_slot(self, layout: PageLayout, pages: Array, source: int, target: int) -> None:
        for part in _cache(layout, pages):
            part[divmod(target, PAGE_TOKENS)].copy_(part[divmod(source, PAGE_TOKENS)])

    def _dequantize(self, data: Array, format: Format) -> Tensor:
        rows = _tensor(data.copy() if isinstance(data, np.ndarray) else data)  # RAM's are unaligned
        if format in TORCH_DTYPES:
            return rows.view(TORCH_DTYPES[format])
        layout, blocks = LAYOUTS[format], rows.view(-1, format.block_nbytes)

        def unsigned(field: Field, count: int) -> Tensor:
            parts = self._fields(field, count, blocks.device)
            bits = ((blocks[:, offsets] >> shifts & masks) << tos for offsets, shifts, masks, tos in parts)
            return functools.reduce(torch.bitwise_or, bits)

        def by_group(field: Field | None, factor_offset: int, signed: bool) -> Tensor:
            factor = (
                blocks[:, factor_offset : factor_offset + 2].flatten().view(torch.float16).float()[:, None]
            )
            if field is None:
                return factor[..., None]
            values = unsigned(field, format.block_size // layout.group_size)
            return (factor * (values.to(torch.int8) if signed else values))[..., None]

        quants = unsigned(layout.quant, format.block_size) ^ (128 if layout.signed_quants else 0)
        weights: Tensor = quants.unflatten(1, (-1, layout.group_size)).float().sub_(layout.zero)
        weights *= by_group(layout.scale, layout.factor_offset, layout.signed_scales)
        if layout.minimum:
            weights -= by_group(layout.minimum, layout.min_factor_offset, False)
        return weights.view(len(rows), -1)


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def _pieces(num_rows: int, width: int) -> list[slice]:
    step = ceil_div(_PIECE, width)
    return [slice(start, start + step) for start in range(0, num_rows, step)]


def _field_table(field: Field, count: int, device: torch.device) -> list[tuple[Tensor, ...]]:
    """For each run of bits in a field: offsets, shifts, masks and destinations, by index."""
    fields, table = [field(index) for index in range(count)], []
    for part in range(max(map(len, fields))):
        runs = [each[part] if part < len(each) else Bits(0, 0, 0) for each in fields]
        columns = np.array([(b.offset, b.shift, 2**b.width - 1, b.to) for b in runs]).T.copy()
        offsets, *rest = torch.from_numpy(columns).to(device)
        table.append((offsets, *(column.to(torch.uint8) for column in rest)))
    return table


def _normalize(x: Tensor, norm: NormWeights) -> Tensor:
    if norm.spec.centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + norm.spec.eps).rsqrt()
    if norm.weight is not None:
        x = x * _tensor(norm.weight)
    return x if norm.bias is None else x + _tensor(norm.bias)


def _rotate(x: Tensor, weights: AttentionWeights, positions: Tensor) -> Tensor:
    if (rope := weights.spec.rope) is None:
        return x
    angles = positions[:, None, None] * _tensor(weights.frequencies)
    cos, sin = angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
    axis = -1 if rope.interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if rope.interleaved else (2, -1)).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=axis).flatten(-2)


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.clamp(-65504, 65504) if dtype is torch.float16 else x).to(dtype)


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """Into float32, since a sum may overflow float16."""
    if left.is_cuda and left.dtype is not torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def _mix(q: Tensor, spec: Attention, paged: PagedBatch, tokens: slice) -> Tensor:
    """Attention for some tokens of one sequence, with a running softmax over runs of its slots."""
    batch, lookup, (keys, values) = paged.batch, paged.lookup, _cache(paged.layout, paged.pages)
    table, past = lookup.tables[int(batch.owners[tokens.start])], int(batch.pasts[tokens.start])
    origin, stop = tokens.start - int(batch.slots[tokens.start]), int(batch.slots[tokens.stop - 1]) + 1
    entries, positions = lookup.entries[tokens, None], lookup.positions[tokens, None]
    q = q.unflatten(1, (spec.num_kv_heads, -1))  # [token, KV head, member, channel]
    peak, total, sums = (
        q.new_full((*q.shape[:3], 1), _NO_SCORE),
        q.new_zeros((*q.shape[:3], 1)),
        torch.zeros_like(q),
    )
    for run in _pieces(stop, max(len(q) * spec.num_heads, spec.num_kv_heads * spec.head_dim)):
        slots = torch.arange(run.start, min(run.stop, stop), device=q.device)
        others = (origin + slots).clamp(min=0)  # in the batch, for the slots after the past
        seen = (slots < past) | ((lookup.entries[others] <= entries) & (entries < lookup.exits[others]))
        if spec.window:
            seen &= positions - torch.where(slots < past, slots, lookup.positions[others]) < spec.window
        places = _places(table, slots)
        scores = torch.einsum("qhgc,khc->qhgk", q, keys[places].float()) * spec.scale
        scores = scores.masked_fill_(~seen[:, None, None], _NO_SCORE)
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        shares, decay, peak = scores.sub_(new_peak).exp_(), (peak - new_peak).exp(), new_peak
        total = total * decay + shares.sum(-1, keepdim=True)
        v = values[places].flatten(2)[..., : spec.head_dim].float()
        sums = sums * decay + torch.einsum("qhgk,khc->qhgc", shares, v)
    return sums / total


def _places(table: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    return table[slots.long() // PAGE_TOKENS].long(), slots.long() % PAGE_TOKENS


def _cache(layout: PageLayout, pages: Array) -> tuple[Tensor, Tensor]:
    """Views: keys as [page, token, head, channel], and values with their channels in panels."""
    rows, num_panels = (
        _tensor(pages).view(TORCH_DTYPES[layout.format]),
        ceil_div(layout.head_dim, PAGE_TOKENS),
    )
    keys, values = (
        rows[:, :, : layout.head_dim],
        rows[:, :, layout.head_dim :][:, :, : num_panels * PAGE_TOKENS],
    )
    return keys.movedim(-1, 1), values.unflatten(2, (num_panels, PAGE_TOKENS)).movedim(3, 1)
