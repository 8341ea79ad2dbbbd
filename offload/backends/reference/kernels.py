"""The class that implements `Kernels`, with its matmuls and MoE layers."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from offload.backends.reference import attention, recurrent
from offload.backends.reference.dequantize import Dequantizer
from offload.backends.reference.pointwise import (
    TORCH_DTYPES,
    activated,
    chunks,
    downcast,
    matmul,
    normalized,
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


class ReferenceKernels:
    """The kernels in plain torch. Matmuls round their operands to `precision`."""

    def __init__(self, precision: Format = F32) -> None:
        self.precision = precision
        self._dequantizer = Dequantizer()

    @property
    def workspace_nbytes(self) -> int:
        """Return the most that torch's temporaries and cuBLAS's workspace take together."""
        return 320 * MIB

    def use_scratch(self, scratch: Array) -> None:
        """Ignore it, since torch allocates its own temporaries."""

    def dequantize(self, data: Array, format: Format, out: Array) -> None:
        tensor(out).copy_(self._dequantize(data, format))

    def copy(self, out: Array, x: Array | float) -> None:
        if isinstance(x, float):
            tensor(out).fill_(x)
        else:
            tensor(out).copy_(tensor(x))

    def add(self, out: Array, x: Array) -> None:
        tensor(out).add_(tensor(x))

    def multiply(self, out: Array, x: Array | float) -> None:
        tensor(out).mul_(x if isinstance(x, float) else tensor(x))

    def sum_rows(self, x: Array, out: Array) -> None:
        tensor(out).copy_(tensor(x).sum(-1))

    def normalize(self, x: Array, norm: NormWeights, out: Array) -> None:
        for rows in chunks(len(x), x.shape[1]):
            tensor(out)[rows].copy_(normalized(tensor(x)[rows], norm))

    def linear(self, x: Array, matrices: Sequence[Matrix], out: Array, *, accumulate: bool = False) -> None:
        self._linear(tensor(x), matrices, tensor(out), accumulate=accumulate)

    def linear_per_head(self, x: Array, spec: PerHeadLinear, stack: Matrix, out: Array) -> None:
        rows_per_head = len(stack.data) // x.shape[1]
        for head in range(x.shape[1]):
            first = head * rows_per_head + spec.first_row
            data = stack.data[first : first + spec.shape[0]]
            scales = stack.scales
            if scales is not None:
                scales = scales[first // SCALE_BLOCK * ceil_div(spec.shape[1], SCALE_BLOCK) :]
            self._linear(tensor(x)[:, head], [Matrix(spec.linear, data, None, scales)], tensor(out)[:, head])

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        for rows in chunks(len(x), x.shape[1]):
            tensor(out)[rows].copy_(activated(tensor(x)[rows], activation, out.shape[1]))

    def write_kv(self, kv: Array, weights: AttentionWeights, paged: PagedBatch, first: int) -> None:
        attention.write_kv(tensor(kv), weights, paged, first)

    def attend(
        self, qkv: Array, weights: AttentionWeights, paged: PagedBatch, first: int, out: Array,
        chosen: Array | None = None,
    ) -> None:  # fmt: skip
        attention.attend(tensor(qkv), weights, paged, first, tensor(out), tensor(chosen))

    def select_tokens(
        self, x: Array, weights: IndexWeights, paged: PagedBatch, first: int, chosen: Array
    ) -> None:
        attention.select_tokens(tensor(x), weights, paged, first, tensor(chosen))

    def move_slot(self, layout: PageLayout, pages: Array, source: int, target: int) -> None:
        for part in PageViews.of(layout, tensor(pages)):
            if part.numel():
                part[divmod(target, PAGE_TOKENS)].copy_(part[divmod(source, PAGE_TOKENS)])

    def convolve(self, x: Array, taps: Array, recurrence: RecurrentState, out: Array) -> None:
        recurrent.convolve(tensor(x), tensor(taps), recurrence, tensor(out))

    def copy_state(self, x: Array, width: int, floats: Array, moves: IntTable, placed: Array) -> None:
        recurrent.copy_state(tensor(x), width, tensor(floats), moves)

    def delta_rule(self, x: Array, weights: RuleWeights, recurrence: RecurrentState, out: Array) -> None:
        recurrent.delta_rule(tensor(x), weights, recurrence, tensor(out))

    def route(self, scores: Array, weights: RoutingWeights, choices: Array, shares: Array) -> None:
        spec = weights.spec
        probs = tensor(scores).sigmoid() if spec.sigmoid else tensor(scores).softmax(-1)
        ranks = probs if weights.bias is None else probs + tensor(weights.bias)
        if spec.num_groups > 1:
            groups = ranks.unflatten(1, (spec.num_groups, -1))
            best_groups = groups.topk(2).values.sum(-1).topk(spec.top_k_groups).indices
            excluded = torch.ones(groups.shape[:2], dtype=torch.bool).scatter(1, best_groups, False)
            ranks = groups.masked_fill(excluded[..., None], -torch.inf).flatten(1)
        best = ranks.topk(spec.top_k).indices
        probs = probs.gather(1, best)
        if spec.normalized:
            probs = probs / (probs.sum(-1, keepdim=True) + 1e-20)
        tensor(choices).copy_(best)
        tensor(shares).copy_(
            probs * spec.gain * (1 if weights.gains is None else tensor(weights.gains)[best])
        )

    def experts(
        self, x: Array, weights: ExpertWeights, expert_batch: ExpertBatch, inner: Array, mixed: Array,
        results: Array,
    ) -> None:  # fmt: skip
        x, inner, results = tensor(x), tensor(inner), tensor(results)
        for expert, first, stop, *offsets in expert_batch.groups.tolist():
            *inputs, output = _expert_matrices(weights, expert, offsets)
            pairs = tensor(expert_batch.pairs)[first:stop].long()
            self._linear(x[pairs // weights.top_k], inputs, inner[: len(pairs)])
            hidden = activated(inner[: len(pairs)], weights.spec.mlp.activation, mixed.shape[1])
            out = x.new_empty((len(pairs), results.shape[1]))
            self._linear(hidden, [output], out)
            results[pairs] = out

    def combine(self, results: Array, shares: Array, out: Array) -> None:
        results = tensor(results).unflatten(0, shares.shape)
        shares = tensor(shares)[..., None]
        for rows in chunks(len(out), results[0].numel()):
            tensor(out)[rows].copy_((results[rows].masked_fill(shares[rows] == 0, 0) * shares[rows]).sum(1))

    def join_mxfp4(self, scales: Array, quants: Array, out: Array) -> None:
        codes = torch.stack([tensor(quants) & 15, tensor(quants) >> 4], dim=-1).view(-1, 32)
        blocks = torch.cat([tensor(scales)[:, None], codes[:, :16] | codes[:, 16:] << 4], dim=1)
        tensor(out).copy_(blocks.flatten())

    def _linear(
        self, x: Tensor, matrices: Sequence[Matrix], out: Tensor, *, accumulate: bool = False
    ) -> None:
        x = downcast(x, TORCH_DTYPES[self.precision])
        column = 0
        for matrix in matrices:
            target = out[:, column : column + matrix.spec.num_outputs]
            column += matrix.spec.num_outputs
            if not accumulate:
                target.zero_()
            for chunk in chunks(len(matrix.data), max(matrix.spec.weight.shape[1], len(x))):
                weight = self._dequantize(matrix.data[chunk], matrix.spec.weight.format)
                weight = (weight if matrix.scales is None else weight * _scales(matrix, chunk)).to(x.dtype)
                if matrix.spec.transposed:
                    target.add_(matmul(x[:, chunk], weight))
                else:
                    target[:, chunk].add_(matmul(x, weight.T))
            if matrix.bias is not None:
                target.add_(tensor(matrix.bias))

    def _dequantize(self, data: Array, format: Format) -> torch.Tensor:
        return self._dequantizer(data, format)


def _expert_matrices(weights: ExpertWeights, expert: int, offsets: Sequence[int]) -> Iterator[Matrix]:
    by_matrix = zip(weights.spec.linears, offsets, weights.biases, weights.scales, strict=False)
    for linear, offset, biases, scales in by_matrix:
        data = weights.memory[offset : offset + linear.weight.nbytes].reshape(linear.weight.shape[0], -1)
        bias = None if biases is None else biases.reshape(-1, linear.num_outputs)[expert]
        first_scale = expert * math.prod(linear.scales_shape)
        yield Matrix(linear, data, bias, None if scales is None else scales[first_scale:])


def _scales(matrix: Matrix, chunk: slice) -> Tensor:
    """Return FP8's scale for each weight in a chunk of the stored rows."""
    height, width = matrix.spec.scales_shape
    scales = tensor(matrix.scales)
    rows = torch.arange(chunk.start, chunk.stop, device=scales.device) // SCALE_BLOCK
    by_row = scales[: height * width].view(height, width)[rows]
    return by_row.repeat_interleave(SCALE_BLOCK, dim=1)[:, : matrix.spec.weight.shape[1]]
