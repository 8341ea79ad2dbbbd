"""The `Kernels` contract on a GPU: launching each kernel, or the torch form of one that failed."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton

from offload.device import Array
from offload.errors import OffloadError
from offload.kernels.blocks import LAYOUTS
from offload.kernels.cuda import paging, pointwise, products, recurrent
from offload.kernels.cuda.grids import grid_words
from offload.kernels.cuda.tiles import PLAIN_TILE, is_quantized, tile_for
from offload.kernels.interface import (
    AttentionWeights,
    ExpertWeights,
    IndexWeights,
    Matrix,
    NormWeights,
    PagedBatch,
    Recurrence,
    RuleWeights,
    Wave,
)
from offload.kernels.reference import TORCH_DTYPES, ReferenceKernels
from offload.sizes import ceil_div
from offload.spec.mixers import ByHead
from offload.spec.parts import SCALE_BLOCK, Activation
from offload.spec.recurrence import Table
from offload.spec.tensors import F32, Format

_RUN, _BAND_RUN = 1024, 2048  # numbers for one program
_STATE_COLUMNS, _STATE_WARPS = 4, 1


class TritonKernels(ReferenceKernels):
    """Products of more than a few tokens round their operands to `precision`.

    Triton uses no tensor cores before sm_80. There, large products go to cuBLAS, a decoded band at a time.
    """

    def __init__(self, precision: Format, *, tensor_cores: bool = True) -> None:
        super().__init__(precision)
        self.failed: set[str] = set()  # by their names in `trials`
        self._tensor_cores = tensor_cores and precision != F32
        self._has_selected = False
        self._scratch: Array = None
        # An upload waits for the GPU. Each happens in its format's trial at start-up, and so in no sweep.
        self._grids = functools.cache(lambda grid, device: torch.from_numpy(grid_words(grid)).to(device))

    @property
    def workspace_nbytes(self) -> int:
        """Only the torch forms need any. Which of those a model uses is known once its trials have run."""
        uses_torch = self.failed or self._has_selected or not self._tensor_cores
        return super().workspace_nbytes if uses_torch else 0

    def use_scratch(self, scratch: Array) -> None:
        self._scratch = scratch.view(torch.float32)

    def normalize(self, x: Array, norm: NormWeights, out: Array) -> None:
        if "norm" in self.failed:
            return super().normalize(x, norm, out)
        width = triton.next_power_of_2(x.shape[1])
        rows = ceil_div(_RUN, width)
        return self._launch(
            pointwise.normalize, (ceil_div(len(x), rows),), x, norm.weight, norm.bias, out, *x.shape,
            norm.spec.eps, CENTRED=norm.spec.centred, ROWS=rows, WIDTH=width,
            num_warps=min(rows * width // 512, 16),
        )  # fmt: skip

    def linear(self, x: Array, matrices: Sequence[Matrix], out: Array, *, accumulate: bool = False) -> None:
        failed = self.failed and any(f"{matrix.spec.kind} product" in self.failed for matrix in matrices)
        if failed or (len(x) > PLAIN_TILE.tokens and not self._tensor_cores):
            return super().linear(x, matrices, out, accumulate=accumulate)
        column = 0
        for matrix in matrices:
            assert x.shape[1] == matrix.spec.num_inputs and column + matrix.spec.num_outputs <= out.shape[1]
            self._multiply(x, matrix, out, accumulate, column)
            column += matrix.spec.num_outputs
        return None

    def linear_by_head(self, x: Array, spec: ByHead, stack: Matrix, out: Array) -> None:
        if "by-head product" in self.failed:
            return super().linear_by_head(x, spec, stack, out)
        num_heads, scales = x.shape[1], stack.scales
        if scales is not None:
            scales = scales[spec.first_row // SCALE_BLOCK * spec.linear.scales_shape[1] :]
        first = Matrix(spec.linear, stack.data[spec.first_row :], None, scales)
        return self._multiply(x, first, out, False, 0, num_heads, stack.data.numel() // num_heads)

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        if "activation" in self.failed:
            return super().activate(x, activation, out)
        return self._launch(
            pointwise.activate, (ceil_div(out.numel(), _RUN),), x, out, *out.shape,
            ACTIVATION=activation.name, GATED=x.shape[1] > out.shape[1], RUN=_RUN,
        )  # fmt: skip

    def store(self, kv: Array, weights: AttentionWeights, paged: PagedBatch, first: int) -> None:
        if "attention" in self.failed:
            return super().store(kv, weights, paged, first)
        return paging.store_tokens(self._launch, kv, 0, weights, paged, first)

    def attend(
        self,
        qkv: Array,
        weights: AttentionWeights,
        paged: PagedBatch,
        first: int,
        out: Array,
        chosen: Array | None = None,
    ) -> None:
        if "attention" in self.failed:
            return super().attend(qkv, weights, paged, first, out, chosen)
        paging.store_tokens(self._launch, qkv, weights.spec.num_heads, weights, paged, first)
        return paging.attend(
            self._launch, qkv, weights, paged, first, out, chosen, self._scratch, self.precision,
            tensor_cores=self._tensor_cores,
        )  # fmt: skip

    def select(self, x: Array, weights: IndexWeights, paged: PagedBatch, first: int, chosen: Array) -> None:
        self._has_selected = True
        super().select(x, weights, paged, first, chosen)

    def convolve(self, x: Array, taps: Array, recurrence: Recurrence, out: Array) -> None:
        if "convolution" in self.failed:
            return super().convolve(x, taps, recurrence, out)
        return self._launch(
            recurrent.convolve, (len(x), ceil_div(x.shape[1], _RUN)),
            x, recurrence.floats, taps, recurrence.placed.taps, out, x.shape[1], taps.shape[1],
            TAPS=len(taps), RUN=_RUN,
        )  # fmt: skip

    def keep(self, x: Array, width: int, floats: Array, moves: Table, placed: Array) -> None:
        if "convolution" in self.failed:
            super().keep(x, width, floats, moves, placed)
        elif len(moves):
            grid = (ceil_div(width, _RUN),)
            self._launch(recurrent.keep, grid, x, floats, placed, len(moves), x.shape[1], width, RUN=_RUN)

    def delta_rule(self, x: Array, weights: RuleWeights, recurrence: Recurrence, out: Array) -> None:
        if "delta rule" in self.failed:
            return super().delta_rule(x, weights, recurrence, out)
        spec, placed = weights.spec, recurrence.placed
        grid = ceil_div(spec.value_dim, _STATE_COLUMNS), spec.num_heads, len(placed.runs)
        return self._launch(
            recurrent.delta_rule, grid,
            x, recurrence.floats, weights.decay, weights.decay_bias, placed.runs, placed.steps, out,
            spec.num_key_heads, spec.num_heads, spec.input_size,
            TILED=spec.tiled, KEY_DIM=spec.key_dim, VALUE_DIM=spec.value_dim,
            KEYS=triton.next_power_of_2(spec.key_dim), COLUMNS=_STATE_COLUMNS, num_warps=_STATE_WARPS,
        )  # fmt: skip

    def experts(
        self, x: Array, weights: ExpertWeights, wave: Wave, inner: Array, mixed: Array, results: Array
    ) -> None:
        if "experts" in self.failed:
            return super().experts(x, weights, wave, inner, mixed, results)
        mlp, num_pairs = weights.spec.mlp, int(wave.groups[-1, 2])
        largest = int((wave.groups[:, 2] - wave.groups[:, 1]).max())
        # A tile for the largest group would be mostly empty in the others.
        usual = min(largest, 2 * num_pairs // len(wave.groups))

        def multiply(matrix: int, source: Array, target: Array, column: int) -> None:
            linear, bias = weights.spec.linears[matrix], weights.biases[matrix]
            tile = tile_for(usual, linear, tensor_cores=self._tensor_cores)
            table = self._table(linear.weight.format, weights.memory, weights.scales[matrix])
            self._launch(
                products.multiply_experts, (tile.num_programs(largest, linear), len(wave.groups)),
                source, weights.memory, table, target if bias is None else bias, target,
                int(bias is not None), wave.placed, wave.pairs, wave.groups.shape[1], matrix,
                int(matrix == len(mlp.inputs)), weights.num_chosen, ceil_div(largest, tile.tokens),
                linear.num_inputs, linear.num_outputs, target.shape[1], column,
                **tile.constants(linear, self.precision),
            )  # fmt: skip

        for matrix in range(len(mlp.inputs)):
            multiply(matrix, x, inner, matrix * mlp.inputs[0].num_outputs)
        self.activate(inner[:num_pairs], mlp.activation, mixed[:num_pairs])
        return multiply(len(mlp.inputs), mixed, results, 0)

    def combine(self, results: Array, shares: Array, out: Array) -> None:
        if "experts" in self.failed:
            return super().combine(results, shares, out)
        num_tokens, width = out.shape
        return self._launch(
            pointwise.combine, (num_tokens, ceil_div(width, _RUN)), results, shares, out, width,
            CHOSEN=shares.shape[1], RUN=_RUN,
        )  # fmt: skip

    def _multiply(
        self, x: Array, matrix: Matrix, out: Array, accumulate: bool, column: int, num_heads: int = 1,
        head_nbytes: int = 0,
    ) -> None:  # fmt: skip
        """An absent bias is a flag and any pointer, since `None` would be another kernel to compile."""
        linear, data, bias = matrix.spec, matrix.data, matrix.bias
        tile = tile_for(len(x), linear, tensor_cores=self._tensor_cores)
        self._launch(
            products.multiply, (tile.num_programs(len(x), linear), num_heads),
            x, data, self._table(linear.weight.format, data, matrix.scales),
            out if bias is None else bias, out, int(bias is not None), int(accumulate), len(x),
            linear.num_inputs, linear.num_outputs, out.shape[-1], column, head_nbytes,
            **tile.constants(linear, self.precision),
        )  # fmt: skip

    def _dequantize(self, data: Array, format: Format) -> torch.Tensor:
        if format in TORCH_DTYPES or f"{format} product" in self.failed:
            return super()._dequantize(data, format)
        width = data.shape[1] // format.block_nbytes * format.block_size
        out: torch.Tensor = data.new_empty((len(data), width), dtype=TORCH_DTYPES[self.precision])
        self._launch(
            products.dequantize, (ceil_div(out.numel(), _BAND_RUN),), data, self._table(format, data), out,
            out.numel(), FORMAT=format.name, QUANTIZED=is_quantized(format, width), RUN=_BAND_RUN,
        )  # fmt: skip
        return out

    def _table(self, format: Format, data: Array, scales: Array | None = None) -> Array | None:
        layout = LAYOUTS.get(format)
        return self._grids(layout.grid, data.device) if layout and layout.grid else scales

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        try:
            kernel[grid](*arguments, **constants)
        except triton.TritonError as error:  # a variant that the check at start-up did not meet
            cause = str(error).strip().rpartition("\n")[2]
            raise OffloadError(f"Triton cannot run {kernel.__name__} ({cause}). Use --device cpu.") from error
