"""The `Kernels` contract in plain torch and float32: slow, and the standard that the others are held to."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from offload.device import Array
from offload.kernels.blocks import LAYOUTS, Field
from offload.kernels.interface import AttentionWeights, Matrix, NormWeights, PagedBatch
from offload.spec.model import Activation
from offload.spec.pages import PAGE_TOKENS, PageLayout
from offload.spec.tensors import BF16, F16, F32, Format

_DTYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.RELU: functional.relu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
}


class ReferenceKernels:
    peak_ops_per_s = 100e9

    def use_scratch(self, scratch: Array) -> None:
        """Unused: torch allocates its own."""

    def decode(self, data: Array, format: Format, out: Array) -> None:
        torch.as_tensor(out).copy_(_dequantize(data, format))

    def normalize(self, x: Array, norm: NormWeights, out: Array) -> None:
        torch.as_tensor(out).copy_(_normalize(torch.as_tensor(x), norm))

    def linear(
        self, x: Array, matrices: Sequence[Matrix], out: Array, *, column: int = 0, accumulate: bool = False
    ) -> None:
        for matrix in matrices:
            weight = _dequantize(matrix.data, matrix.spec.weight.format)
            result = torch.as_tensor(x) @ (weight if matrix.spec.transposed else weight.T)
            if matrix.bias is not None:
                result += torch.as_tensor(matrix.bias)
            target = torch.as_tensor(out)[:, column : column + result.shape[1]]
            target.copy_(target + result if accumulate else result)
            column += result.shape[1]

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        gate, *up = torch.as_tensor(x).split(out.shape[1], dim=1)
        torch.as_tensor(out).copy_(_ACTIVATIONS[activation](gate) * (up[0] if up else 1))

    def attend(
        self, qkv: Array, weights: AttentionWeights, paged: PagedBatch, first: int, out: Array
    ) -> None:
        spec, batch = weights.spec, paged.batch
        keys, values = _cache(paged.layout, paged.pages)
        for token, row in enumerate(torch.as_tensor(qkv), first):
            q, k, v = row.view(-1, spec.head_dim).split(
                [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
            )
            if weights.query_norm and weights.key_norm:
                q, k = _normalize(q, weights.query_norm), _normalize(k, weights.key_norm)
            q, k = (_rotate(x, weights, int(batch.positions[token])) for x in (q, k))

            lineage = [token]
            while batch.parents[lineage[0]] >= 0:
                lineage.insert(0, batch.parents[lineage[0]])
            seen = [*range(batch.positions[lineage[0]]), *batch.slots[lineage].tolist()]
            slots = torch.tensor(seen[-spec.window :] if spec.window else seen)
            page = torch.as_tensor(paged.tables[batch.owners[token]]).long()[slots // PAGE_TOKENS]
            index = slots % PAGE_TOKENS

            keys[page[-1], index[-1], spec.layer] = k.to(keys.dtype)
            panels = functional.pad(v, (0, -spec.head_dim % PAGE_TOKENS)).unflatten(1, (-1, PAGE_TOKENS))
            values[page[-1], index[-1], spec.layer] = panels.to(values.dtype)
            k, v = keys[page, index, spec.layer].float(), values[page, index, spec.layer].flatten(2).float()
            scores = (
                torch.einsum("hgc,thc->hgt", q.view(spec.num_kv_heads, -1, spec.head_dim), k) * spec.scale
            )
            mixed = torch.einsum("hgt,thc->hgc", scores.softmax(-1), v[..., : spec.head_dim])
            torch.as_tensor(out)[token - first] = mixed.flatten()

    def move_slot(self, layout: PageLayout, pages: Array, source: int, target: int) -> None:
        for part in _cache(layout, pages):
            part[divmod(target, PAGE_TOKENS)] = part[divmod(source, PAGE_TOKENS)]


def _dequantize(data: Array, format: Format) -> Tensor:
    rows = torch.as_tensor(data).clone()  # a file's tensors need not be aligned
    if format in _DTYPES:
        return rows.view(_DTYPES[format]).float()
    layout, blocks = LAYOUTS[format], rows.view(-1, format.block_nbytes)

    def unsigned(field: Field, count: int) -> Tensor:
        columns = [
            sum((blocks[:, b.offset].int() >> b.shift & 2**b.width - 1) << b.to for b in field(index))
            for index in range(count)
        ]
        return torch.stack([torch.as_tensor(column) for column in columns], dim=1)

    def by_group(field: Field | None, factor_offset: int, signed: bool) -> Tensor:
        factor = blocks[:, factor_offset : factor_offset + 2].flatten().view(torch.float16).float()[:, None]
        if field is None:
            return factor
        values = unsigned(field, format.block_size // layout.group_size)
        return (factor * (values.to(torch.int8) if signed else values)).repeat_interleave(
            layout.group_size, dim=1
        )

    quants = unsigned(layout.quant, format.block_size) ^ (128 if layout.signed_quants else 0)
    weights = by_group(layout.scale, layout.factor_offset, layout.signed_scales) * (quants - layout.zero)
    if layout.minimum:
        weights -= by_group(layout.minimum, layout.min_factor_offset, False)
    return weights.view(len(rows), -1)


def _normalize(x: Tensor, norm: NormWeights) -> Tensor:
    if norm.spec.centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + norm.spec.eps).rsqrt()
    if norm.weight is not None:
        x = x * torch.as_tensor(norm.weight)
    return x if norm.bias is None else x + torch.as_tensor(norm.bias)


def _rotate(x: Tensor, weights: AttentionWeights, position: int) -> Tensor:
    if (rope := weights.spec.rope) is None:
        return x
    angles = position * torch.as_tensor(weights.frequencies)
    cos, sin = angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
    axis = -1 if rope.interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if rope.interleaved else (2, -1)).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=axis).flatten(-2)


def _cache(layout: PageLayout, pages: Array) -> tuple[Tensor, Tensor]:
    """Views: keys as [page, token, layer, head, channel], and values with their channels in panels."""
    rows = torch.as_tensor(pages).view(_DTYPES[layout.format])
    keys, values = rows[..., : layout.head_dim, :], rows[..., layout.head_dim :, :]
    return keys.movedim(-1, 1), values.unflatten(3, (-1, PAGE_TOKENS)).movedim(4, 1)
