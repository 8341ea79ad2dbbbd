"""The `Kernels` contract on a GPU: launching each kernel, or the torch form of one that failed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from offload.backends.cuda import attention, kv_pages, matmul, pointwise, recurrent
from offload.backends.cuda.dequantize import grid_words
from offload.backends.cuda.matmul import PLAIN_TILE, is_quantized, operand_dtype, tile_for
from offload.backends.reference.kernels import ReferenceKernels
from offload.backends.reference.pointwise import TORCH_DTYPES
from offload.errors import OffloadError
from offload.ops.attention import AttentionWeights, IndexWeights
from offload.ops.device import Array
from offload.ops.linear import SCALE_BLOCK, Activation, Matrix, NormWeights, PerHeadLinear
from offload.ops.moe import ExpertBatch, ExpertWeights
from offload.ops.pages import PAGE_TOKENS, PagedBatch, PageLayout, pages_for
from offload.ops.recurrent import IntTable, RecurrentState, RuleWeights
from offload.quant.blocks import LAYOUTS
from offload.quant.formats import F32, Format
from offload.sizes import ceil_div

# The launches that make up attention.


Launch = Callable[..., None]

_ENOUGH_PROGRAMS, _MAX_SHARES, _SHARE_PAGES = 512, 32, 4  # to keep every multiprocessor reading
_NO_WINDOW = 1 << 30
_SPREAD_RUN = 128  # the longest transform, in one warp


def store_tokens(
    launch: Launch, qkv: Array, num_queries: int, weights: AttentionWeights, paged: PagedBatch, first: int
) -> None:
    spec, metadata, layout, rope = weights.spec, paged.metadata, paged.layout, weights.spec.rope
    query, key, width = weights.query_norm, weights.key_norm, _padded(spec.head_dim)
    norms = (query.weight, key.weight, key.spec.eps) if query and key else (None, None, 0.0)
    rotation = (
        (float(rope.amplitude), float(rope.query_growth), rope.growth_tokens) if rope else (1.0, 0.0, 1)
    )
    launch(
        attention.store_tokens, (len(qkv), num_queries + spec.num_kv_heads),
        qkv, *norms, weights.frequencies, *rotation, paged.pages, metadata.tables, metadata.seq_ids,
        metadata.positions, metadata.slots, num_queries, spec.num_kv_heads, *_sizes(paged), first,
        FORMAT=layout.format.name, BITS=layout.bits, SPREAD_STEPS=_spread_steps(layout),
        HAS_VALUES=not spec.keys_are_values, NORMALIZES_VALUES=spec.normalizes_values,
        PAIRS=len(rope.frequencies) if rope else 0, INTERLEAVED=bool(rope and rope.interleaved),
        DIM=spec.head_dim, WIDTH=width, num_warps=ceil_div(width, 64 if layout.bits == 4 else 256),
    )  # fmt: skip


def attend(
    launch: Launch, qkv: Array, weights: AttentionWeights, paged: PagedBatch, first: int, out: Array,
    chosen: Array | None, scratch: Array, precision: Format, *, tensor_cores: bool,
) -> None:  # fmt: skip
    spec, metadata, layout = weights.spec, paged.unmasked or paged.metadata, paged.layout
    width = min(_padded(spec.head_dim), 256 if tensor_cores else 128)  # what shared memory holds of a page
    num_slices, window = ceil_div(spec.head_dim, width), spec.window or _NO_WINDOW
    # A tile takes its sequences in turn, so where most have one token, each token gets a tile.
    group, seq_ids = spec.num_heads // spec.num_kv_heads, paged.batch.seq_ids[first : first + len(qkv)]
    decoding = 2 * (seq_ids[-1] - seq_ids[0] + 1) > len(qkv)
    height = 16 if decoding or not tensor_cores or width > 128 else 64
    tile_queries = min(group, height) if decoding else height
    num_tiles, num_results = ceil_div(len(qkv) * group, tile_queries), len(qkv) * spec.num_heads
    most_shares = (
        _ENOUGH_PROGRAMS // (num_tiles * spec.num_kv_heads * num_slices),
        min(metadata.tables.shape[1], pages_for(window)) // _SHARE_PAGES,
        len(scratch) // (num_results * (spec.head_dim + 2)),
    )
    num_shares = max(min(*most_shares, _MAX_SHARES), 1)
    launch(
        attention.attend, (num_tiles, spec.num_kv_heads * num_slices, num_shares),
        qkv, out, scratch if num_shares > 1 else None, weights.sinks, chosen,
        0 if chosen is None else chosen.shape[1], paged.pages, metadata.tables, metadata.seq_ids,
        metadata.positions, metadata.slots, metadata.context_lens, metadata.entries, metadata.exits,
        group, len(qkv) * group, tile_queries,
        float(spec.scale), window, *_sizes(paged), first,
        FORMAT=layout.format.name, BITS=layout.bits, DTYPE=operand_dtype(layout.format, precision),
        HAS_VALUES=not spec.keys_are_values, GROUP_TOKENS=spec.indexer.group_tokens if spec.indexer else 1,
        DIM=spec.head_dim, WIDTH=width, QUERIES=height, num_stages=1 + tensor_cores,
    )  # fmt: skip
    if num_shares > 1:
        launch(
            attention.join_shares, (num_results, num_slices), scratch, out, num_shares,
            SPREAD_STEPS=_spread_steps(layout), DIM=spec.head_dim, WIDTH=width, SHARES=_MAX_SHARES,
        )  # fmt: skip
    elif layout.bits:
        launch(
            kv_pages.spread_in_place, (ceil_div(out.numel(), _SPREAD_RUN),), out, out.numel(),
            STEPS=_spread_steps(layout), RUN=_SPREAD_RUN, num_warps=1,
        )  # fmt: skip


def _spread_steps(layout: PageLayout) -> int:
    return layout.hadamard_order if layout.bits else 0


def _padded(head_dim: int) -> int:
    return max(int(triton.next_power_of_2(head_dim)), PAGE_TOKENS)


def _sizes(paged: PagedBatch) -> tuple[int, int, int]:
    """The bytes of a page and of one head's part, and the width of the page tables."""
    return paged.layout.page_nbytes, paged.layout.head_nbytes, paged.metadata.tables.shape[1]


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

    def linear_per_head(self, x: Array, spec: PerHeadLinear, stack: Matrix, out: Array) -> None:
        if "by-head product" in self.failed:
            return super().linear_per_head(x, spec, stack, out)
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

    def write_kv(self, kv: Array, weights: AttentionWeights, paged: PagedBatch, first: int) -> None:
        if "attention" in self.failed:
            return super().write_kv(kv, weights, paged, first)
        return store_tokens(self._launch, kv, 0, weights, paged, first)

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
        store_tokens(self._launch, qkv, weights.spec.num_heads, weights, paged, first)
        return attend(
            self._launch, qkv, weights, paged, first, out, chosen, self._scratch, self.precision,
            tensor_cores=self._tensor_cores,
        )  # fmt: skip

    def select_tokens(
        self, x: Array, weights: IndexWeights, paged: PagedBatch, first: int, chosen: Array
    ) -> None:
        self._has_selected = True
        super().select_tokens(x, weights, paged, first, chosen)

    def convolve(self, x: Array, taps: Array, recurrence: RecurrentState, out: Array) -> None:
        if "convolution" in self.failed:
            return super().convolve(x, taps, recurrence, out)
        return self._launch(
            recurrent.convolve, (len(x), ceil_div(x.shape[1], _RUN)),
            x, recurrence.floats, taps, recurrence.placed.taps, out, x.shape[1], taps.shape[1],
            TAPS=len(taps), RUN=_RUN,
        )  # fmt: skip

    def copy_state(self, x: Array, width: int, floats: Array, moves: IntTable, placed: Array) -> None:
        if "convolution" in self.failed:
            super().copy_state(x, width, floats, moves, placed)
        elif len(moves):
            grid = (ceil_div(width, _RUN),)
            self._launch(recurrent.keep, grid, x, floats, placed, len(moves), x.shape[1], width, RUN=_RUN)

    def delta_rule(self, x: Array, weights: RuleWeights, recurrence: RecurrentState, out: Array) -> None:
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
        self,
        x: Array,
        weights: ExpertWeights,
        expert_batch: ExpertBatch,
        inner: Array,
        mixed: Array,
        results: Array,
    ) -> None:
        if "experts" in self.failed:
            return super().experts(x, weights, expert_batch, inner, mixed, results)
        mlp, num_pairs = weights.spec.mlp, int(expert_batch.groups[-1, 2])
        largest = int((expert_batch.groups[:, 2] - expert_batch.groups[:, 1]).max())
        # A tile for the largest group would be mostly empty in the others.
        usual = min(largest, 2 * num_pairs // len(expert_batch.groups))

        def multiply(matrix: int, source: Array, target: Array, column: int) -> None:
            linear, bias = weights.spec.linears[matrix], weights.biases[matrix]
            tile = tile_for(usual, linear, tensor_cores=self._tensor_cores)
            table = self._table(linear.weight.format, weights.memory, weights.scales[matrix])
            self._launch(
                matmul.multiply_experts, (tile.num_programs(largest, linear), len(expert_batch.groups)),
                source, weights.memory, table, target if bias is None else bias, target,
                int(bias is not None), expert_batch.placed, expert_batch.pairs, expert_batch.groups.shape[1],
                matrix, int(matrix == len(mlp.inputs)), weights.top_k, ceil_div(largest, tile.tokens),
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
            matmul.multiply, (tile.num_programs(len(x), linear), num_heads),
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
            matmul.dequantize, (ceil_div(out.numel(), _BAND_RUN),), data, self._table(format, data), out,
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
