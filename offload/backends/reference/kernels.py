"""The contract's methods."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from offload.backends.reference import attention, recurrent
from offload.backends.reference.dequantize import Dequantizer, joined
from offload.backends.reference.pointwise import (
    TORCH_DTYPES,
    activated,
    multiply,
    narrow,
    normalized,
    pieces,
    tensor,
)
from offload.ops.attention import AttentionWeights, IndexWeights
from offload.ops.device import Array
from offload.ops.linear import SCALE_BLOCK, Activation, Matrix, NormWeights, PerHeadLinear
from offload.ops.moe import ExpertBatch, ExpertWeights, RoutingWeights
from offload.ops.pages import PAGE_TOKENS, PagedBatch, PageLayout, PageViews
from offload.ops.recurrent import IntTable, RecurrentState, RuleWeights
from offload.quant.formats import F32, Format
from offload.sizes import MIB, ceil_div

# Choosing experts.


def route(scores: Tensor, weights: RoutingWeights) -> tuple[Tensor, Tensor]:
    spec = weights.spec
    shares = scores.sigmoid() if spec.sigmoid else scores.softmax(-1)
    ranks = shares if weights.bias is None else shares + tensor(weights.bias)
    if spec.num_groups > 1:
        groups = ranks.unflatten(1, (spec.num_groups, -1))
        best = groups.topk(2).values.sum(-1).topk(spec.top_k_groups).indices
        shut = torch.ones(groups.shape[:2], dtype=torch.bool).scatter(1, best, False)
        ranks = groups.masked_fill(shut[..., None], -torch.inf).flatten(1)
    choices = ranks.topk(spec.top_k).indices
    shares = shares.gather(1, choices)
    if spec.normalized:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return choices, shares * spec.gain * (1 if weights.gains is None else tensor(weights.gains)[choices])


class ReferenceKernels:
    """Products round their operands to `precision`."""

    def __init__(self, precision: Format = F32) -> None:
        self.precision = precision
        self._dequantizer = Dequantizer()

    @property
    def workspace_nbytes(self) -> int:
        """What the temporaries come to, with cuBLAS's own."""
        return 320 * MIB

    def use_scratch(self, scratch: Array) -> None:
        """Unused: torch allocates its own."""

    def dequantize(self, data: Array, format: Format, out: Array) -> None:
        tensor(out).copy_(self._dequantize(data, format))

    def normalize(self, x: Array, norm: NormWeights, out: Array) -> None:
        for rows in pieces(len(x), x.shape[1]):
            tensor(out)[rows].copy_(normalized(tensor(x)[rows], norm))

    def linear(self, x: Array, matrices: Sequence[Matrix], out: Array, *, accumulate: bool = False) -> None:
        self._linear(tensor(x), matrices, tensor(out), accumulate=accumulate)

    def linear_per_head(self, x: Array, spec: PerHeadLinear, stack: Matrix, out: Array) -> None:
        share = len(stack.data) // x.shape[1]
        for head in range(x.shape[1]):
            first, scales = head * share + spec.first_row, stack.scales
            data = stack.data[first : first + spec.shape[0]]
            if scales is not None:
                scales = scales[first // SCALE_BLOCK * ceil_div(spec.shape[1], SCALE_BLOCK) :]
            self._linear(tensor(x)[:, head], [Matrix(spec.linear, data, None, scales)], tensor(out)[:, head])

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        for rows in pieces(len(x), x.shape[1]):
            tensor(out)[rows].copy_(activated(tensor(x)[rows], activation, out.shape[1]))

    def write_kv(self, kv: Array, weights: AttentionWeights, paged: PagedBatch, first: int) -> None:
        attention.store(tensor(kv), weights, paged, first)

    def attend(
        self,
        qkv: Array,
        weights: AttentionWeights,
        paged: PagedBatch,
        first: int,
        out: Array,
        chosen: Array | None = None,
    ) -> None:
        attention.attend(tensor(qkv), weights, paged, first, tensor(out), tensor(chosen))

    def select_tokens(
        self, x: Array, weights: IndexWeights, paged: PagedBatch, first: int, chosen: Array
    ) -> None:
        attention.select(tensor(x), weights, paged, first, tensor(chosen))

    def move_slot(self, layout: PageLayout, pages: Array, source: int, target: int) -> None:
        for part in PageViews.of(layout, tensor(pages)):
            if part.numel():
                part[divmod(target, PAGE_TOKENS)].copy_(part[divmod(source, PAGE_TOKENS)])

    def convolve(self, x: Array, taps: Array, recurrence: RecurrentState, out: Array) -> None:
        recurrent.convolve(tensor(x), tensor(taps), recurrence, tensor(out))

    def copy_state(self, x: Array, width: int, floats: Array, moves: IntTable, placed: Array) -> None:
        recurrent.keep(tensor(x), width, tensor(floats), moves)

    def delta_rule(self, x: Array, weights: RuleWeights, recurrence: RecurrentState, out: Array) -> None:
        recurrent.delta_rule(tensor(x), weights, recurrence, tensor(out))

    def route(self, scores: Array, weights: RoutingWeights, choices: Array, shares: Array) -> None:
        for target, values in zip((choices, shares), route(tensor(scores), weights), strict=True):
            tensor(target).copy_(values)

    def experts(
        self,
        x: Array,
        weights: ExpertWeights,
        expert_batch: ExpertBatch,
        inner: Array,
        mixed: Array,
        results: Array,
    ) -> None:
        spec, x, inner, results = weights.spec, tensor(x), tensor(inner), tensor(results)
        for expert, first, stop, *offsets in expert_batch.groups.tolist():
            *inputs, output = (
                Matrix(
                    linear,
                    weights.memory[offset : offset + linear.weight.nbytes].reshape(
                        linear.weight.shape[0], -1
                    ),
                    None if bias is None else bias.reshape(-1, linear.num_outputs)[expert],
                    None if scales is None else scales[expert * math.prod(linear.scales_shape) :],
                )
                for linear, offset, bias, scales in zip(
                    spec.linears, offsets, weights.biases, weights.scales, strict=False
                )
            )
            pairs, own = (
                tensor(expert_batch.pairs)[first:stop].long(),
                x.new_empty((stop - first, results.shape[1])),
            )
            self._linear(x[pairs // weights.top_k], inputs, inner[: len(pairs)])
            self._linear(activated(inner[: len(pairs)], spec.mlp.activation, mixed.shape[1]), [output], own)
            results[pairs] = own

    def combine(self, results: Array, shares: Array, out: Array) -> None:
        results, shares = tensor(results).unflatten(0, shares.shape), tensor(shares)[..., None]
        for rows in pieces(len(out), results[0].numel()):
            tensor(out)[rows].copy_((results[rows].masked_fill(shares[rows] == 0, 0) * shares[rows]).sum(1))

    def join_mxfp4(self, scales: Array, quants: Array, out: Array) -> None:
        tensor(out).copy_(joined(tensor(scales), tensor(quants)))

    def _linear(
        self, x: Tensor, matrices: Sequence[Matrix], out: Tensor, *, accumulate: bool = False
    ) -> None:
        x, column = narrow(x, TORCH_DTYPES[self.precision]), 0
        for matrix in matrices:
            target = out[:, column : column + matrix.spec.num_outputs]
            column += matrix.spec.num_outputs
            if not accumulate:
                target.zero_()
            for band in pieces(len(matrix.data), max(matrix.spec.weight.shape[1], len(x))):
                weight = self._dequantize(matrix.data[band], matrix.spec.weight.format)
                weight = (weight if matrix.scales is None else weight * _scales(matrix, band)).to(x.dtype)
                if matrix.spec.transposed:
                    target.add_(multiply(x[:, band], weight))
                else:
                    target[:, band].add_(multiply(x, weight.T))
            if matrix.bias is not None:
                target.add_(tensor(matrix.bias))

    def _dequantize(self, data: Array, format: Format) -> torch.Tensor:
        return self._dequantizer(data, format)


def _scales(matrix: Matrix, band: slice) -> Tensor:
    """One for each weight of those stored rows."""
    (height, width), scales = matrix.spec.scales_shape, tensor(matrix.scales)
    rows = torch.arange(band.start, band.stop, device=scales.device) // SCALE_BLOCK
    by_row = scales[: height * width].view(height, width)[rows]
    return by_row.repeat_interleave(SCALE_BLOCK, dim=1)[:, : matrix.spec.weight.shape[1]]
