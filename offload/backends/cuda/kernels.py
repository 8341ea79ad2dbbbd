"""The `Kernels` protocol on a GPU. What has no Triton kernel, or a failed one, runs in plain torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from offload.backends.cuda import attention, matmul, rowwise
from offload.backends.cuda.formats import grid_words
from offload.backends.cuda.matmul import NO_TENSOR_CORE_TILE, is_quantized, operand_dtype, tile_for
from offload.backends.reference.kernels import ReferenceKernels
from offload.backends.reference.tensors import TORCH_DTYPES
from offload.backends.selftest.cases import kernel_name
from offload.errors import OffloadError
from offload.ops.attention import AttentionWeights, IndexWeights
from offload.ops.device import Array
from offload.ops.linear import SCALE_BLOCK, Activation, Matrix, NormWeights, PerHeadLinear, WeightKind
from offload.ops.moe import ExpertBatch, ExpertWeights
from offload.ops.pages import PAGE_TOKENS, PagedBatch, PageLayout, pages_for
from offload.ops.recurrent import IntTable, RecurrentState, RuleWeights
from offload.quant.blocks import LAYOUTS
from offload.quant.formats import F32, Format
from offload.sizes import ceil_div

# The numbers that one program takes.
_BLOCK = 1024
_DEQUANTIZE_BLOCK = 2048
_HADAMARD_BLOCK = 128  # the longest transform, in one warp
_STATE_COLUMNS = 4

# Attention splits a long context among programs, to keep every multiprocessor reading.
_ENOUGH_PROGRAMS = 512
_MAX_SPLITS = 32
_MIN_SPLIT_PAGES = 4
_NO_WINDOW = 1 << 30


def _falls_back(method: Callable[..., None]) -> Callable[..., None]:
    """Have a method give way to its torch form once the self-test's case for it has failed."""
    name = kernel_name(method.__name__)
    torch_form = getattr(ReferenceKernels, method.__name__)

    @functools.wraps(method)
    def dispatch(self: "TritonKernels", *arguments: Any, **keywords: Any) -> None:
        (torch_form if name in self.failed else method)(self, *arguments, **keywords)

    return dispatch


class TritonKernels(ReferenceKernels):
    """The GPU's kernels. Matmuls of more than a few tokens round their operands to `precision`.

    Triton uses no tensor cores before sm_80, so there large matmuls go to cuBLAS, in dequantized chunks.
    """

    def __init__(self, precision: Format, *, tensor_cores: bool = True) -> None:
        super().__init__(precision)
        self.failed: set[str] = set()  # the kernels that fall back to torch, as the self-test names them
        self._tensor_cores = tensor_cores and precision != F32
        self._uses_indexer = False
        self._scratch: Array = None
        # An upload waits for the GPU. A grid's happens in its format's self-test, and so never in a sweep.
        self._grids = functools.cache(lambda grid, device: torch.from_numpy(grid_words(grid)).to(device))

    @property
    def workspace_nbytes(self) -> int:
        """Only the torch fallbacks need a workspace, so this is known once the self-test has run."""
        uses_torch = self.failed or self._uses_indexer or not self._tensor_cores
        return super().workspace_nbytes if uses_torch else 0

    def use_scratch(self, scratch: Array) -> None:
        self._scratch = scratch.view(torch.float32)

    @_falls_back
    def normalize(self, x: Array, norm: NormWeights, out: Array) -> None:
        width = triton.next_power_of_2(x.shape[1])
        rows = ceil_div(_BLOCK, width)
        self._launch(
            rowwise.normalize, (ceil_div(len(x), rows),), x, norm.weight, norm.bias, out, *x.shape,
            norm.spec.eps, CENTRED=norm.spec.centred, ROWS=rows, WIDTH=width,
            num_warps=min(rows * width // 512, 16),
        )  # fmt: skip

    def linear(self, x: Array, matrices: Sequence[Matrix], out: Array, *, accumulate: bool = False) -> None:
        failed = self.failed and any(self._matmul_failed(matrix.spec.kind) for matrix in matrices)
        if failed or (len(x) > NO_TENSOR_CORE_TILE.tokens and not self._tensor_cores):
            super().linear(x, matrices, out, accumulate=accumulate)
            return
        column = 0
        for matrix in matrices:
            assert x.shape[1] == matrix.spec.num_inputs and column + matrix.spec.num_outputs <= out.shape[1]
            self._matmul(x, matrix, out, accumulate=accumulate, column=column)
            column += matrix.spec.num_outputs

    @_falls_back
    def linear_per_head(self, x: Array, spec: PerHeadLinear, stack: Matrix, out: Array) -> None:
        scales = stack.scales
        if scales is not None:
            scales = scales[spec.first_row // SCALE_BLOCK * spec.linear.scales_shape[1] :]
        first_head = Matrix(spec.linear, stack.data[spec.first_row :], None, scales)
        num_heads = x.shape[1]
        self._matmul(x, first_head, out, num_heads=num_heads, head_nbytes=stack.data.numel() // num_heads)

    @_falls_back
    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        self._launch(
            rowwise.activate, (ceil_div(out.numel(), _BLOCK),), x, out, *out.shape,
            ACTIVATION=activation.name, GATED=x.shape[1] > out.shape[1], BLOCK=_BLOCK,
        )  # fmt: skip

    @_falls_back
    def write_kv(self, kv: Array, weights: AttentionWeights, paged: PagedBatch, first: int) -> None:
        """`attend` passes rows that begin with queries, and those get their norm and RoPE in place."""
        spec, rope = weights.spec, weights.spec.rope
        metadata, layout = paged.metadata, paged.layout
        query, key = weights.query_norm, weights.key_norm
        norms = (query.weight, key.weight, key.spec.eps) if query and key else (None, None, 0.0)
        rope_scaling = 1.0, 0.0, 1
        if rope:
            rope_scaling = float(rope.amplitude), float(rope.query_growth), rope.growth_tokens
        num_query_heads = spec.num_heads if kv.shape[1] == spec.input_size else 0
        width = _padded(spec.head_dim)
        self._launch(
            attention.write_kv, (len(kv), num_query_heads + spec.num_kv_heads),
            kv, *norms, weights.frequencies, *rope_scaling, paged.pages, metadata.tables, metadata.seq_ids,
            metadata.positions, metadata.slots, num_query_heads, spec.num_kv_heads,
            layout.page_nbytes, layout.head_nbytes, metadata.tables.shape[1], first,
            FORMAT=layout.format.name, BITS=layout.bits, HADAMARD_STEPS=_hadamard_steps(layout),
            HAS_VALUES=not spec.keys_are_values, NORMALIZES_VALUES=spec.normalizes_values,
            ROPE_PAIRS=len(rope.frequencies) if rope else 0, INTERLEAVED=bool(rope and rope.interleaved),
            DIM=spec.head_dim, WIDTH=width, num_warps=ceil_div(width, 64 if layout.bits == 4 else 256),
        )  # fmt: skip

    @_falls_back
    def attend(
        self, qkv: Array, weights: AttentionWeights, paged: PagedBatch, first: int, out: Array,
        chosen: Array | None = None,
    ) -> None:  # fmt: skip
        self.write_kv(qkv, weights, paged, first)
        spec, layout = weights.spec, paged.layout
        metadata = paged.unmasked or paged.metadata
        window = spec.window or _NO_WINDOW
        gqa = spec.num_heads // spec.num_kv_heads
        width = min(_padded(spec.head_dim), 256 if self._tensor_cores else 128)  # what shared memory holds
        num_slices = ceil_div(spec.head_dim, width)

        # A tile takes its sequences in turn, so if most of them have one token, each token gets a tile.
        seq_ids = paged.batch.seq_ids[first : first + len(qkv)]
        decoding = 2 * (seq_ids[-1] - seq_ids[0] + 1) > len(qkv)
        height = 16 if decoding or not self._tensor_cores or width > 128 else 64
        tile_queries = min(gqa, height) if decoding else height
        num_tiles = ceil_div(len(qkv) * gqa, tile_queries)
        num_results = len(qkv) * spec.num_heads
        split_limits = (
            _ENOUGH_PROGRAMS // (num_tiles * spec.num_kv_heads * num_slices),
            min(metadata.tables.shape[1], pages_for(window)) // _MIN_SPLIT_PAGES,
            len(self._scratch) // (num_results * (spec.head_dim + 2)),
        )
        num_splits = max(min(*split_limits, _MAX_SPLITS), 1)
        self._launch(
            attention.attend, (num_tiles, spec.num_kv_heads * num_slices, num_splits),
            qkv, out, self._scratch if num_splits > 1 else None, weights.sinks, chosen,
            0 if chosen is None else chosen.shape[1], paged.pages, metadata.tables, metadata.seq_ids,
            metadata.positions, metadata.slots, metadata.context_lens, metadata.entries, metadata.exits,
            gqa, len(qkv) * gqa, tile_queries, float(spec.scale), window,
            layout.page_nbytes, layout.head_nbytes, metadata.tables.shape[1], first,
            FORMAT=layout.format.name, BITS=layout.bits, DTYPE=operand_dtype(layout.format, self.precision),
            HAS_VALUES=not spec.keys_are_values, DIM=spec.head_dim, WIDTH=width, QUERIES=height,
            GROUP_TOKENS=spec.indexer.group_tokens if spec.indexer else 1,
            num_stages=2 if self._tensor_cores else 1,
        )  # fmt: skip
        if num_splits > 1:
            self._launch(
                attention.merge_splits, (num_results, num_slices), self._scratch, out, num_splits,
                HADAMARD_STEPS=_hadamard_steps(layout), DIM=spec.head_dim, WIDTH=width, SPLITS=_MAX_SPLITS,
            )  # fmt: skip
        elif layout.bits:
            self._launch(
                attention.hadamard_in_place, (ceil_div(out.numel(), _HADAMARD_BLOCK),), out, out.numel(),
                STEPS=_hadamard_steps(layout), BLOCK=_HADAMARD_BLOCK, num_warps=1,
            )  # fmt: skip

    def select_tokens(
        self, x: Array, weights: IndexWeights, paged: PagedBatch, first: int, chosen: Array
    ) -> None:
        self._uses_indexer = True
        super().select_tokens(x, weights, paged, first, chosen)

    @_falls_back
    def convolve(self, x: Array, taps: Array, recurrence: RecurrentState, out: Array) -> None:
        self._launch(
            rowwise.convolve, (len(x), ceil_div(x.shape[1], _BLOCK)),
            x, recurrence.floats, taps, recurrence.placed.taps, out, x.shape[1], taps.shape[1],
            TAPS=len(taps), BLOCK=_BLOCK,
        )  # fmt: skip

    @_falls_back
    def copy_state(self, x: Array, width: int, floats: Array, moves: IntTable, placed: Array) -> None:
        if len(moves):
            self._launch(
                rowwise.copy_state, (ceil_div(width, _BLOCK),),
                x, floats, placed, len(moves), x.shape[1], width, BLOCK=_BLOCK,
            )  # fmt: skip

    @_falls_back
    def delta_rule(self, x: Array, weights: RuleWeights, recurrence: RecurrentState, out: Array) -> None:
        spec, tables = weights.spec, recurrence.placed
        grid = ceil_div(spec.value_dim, _STATE_COLUMNS), spec.num_heads, len(tables.runs)
        self._launch(
            rowwise.delta_rule, grid,
            x, recurrence.floats, weights.decay, weights.decay_bias, tables.runs, tables.steps, out,
            spec.num_key_heads, spec.num_heads, spec.input_size,
            TILED=spec.tiled, KEY_DIM=spec.key_dim, VALUE_DIM=spec.value_dim,
            KEYS=triton.next_power_of_2(spec.key_dim), COLUMNS=_STATE_COLUMNS, num_warps=1,
        )  # fmt: skip

    @_falls_back
    def experts(
        self, x: Array, weights: ExpertWeights, batch: ExpertBatch, inner: Array, mixed: Array, results: Array
    ) -> None:
        mlp, groups = weights.spec.mlp, batch.groups
        num_pairs = int(groups[-1, 2])
        largest_group = int((groups[:, 2] - groups[:, 1]).max())
        # A tile that fits the largest group would be mostly empty in the others.
        typical_group = min(largest_group, 2 * num_pairs // len(groups))

        def expert_matmul(index: int, source: Array, target: Array, column: int) -> None:
            linear, bias = weights.spec.linears[index], weights.biases[index]
            tile = tile_for(typical_group, linear, tensor_cores=self._tensor_cores)
            table = self._table(linear.weight.format, weights.memory, weights.scales[index])
            self._launch(
                matmul.expert_matmul, (tile.num_programs(largest_group, linear), len(groups)),
                source, weights.memory, table, target if bias is None else bias, target,
                int(bias is not None), batch.placed, batch.pairs, groups.shape[1],
                index, int(index == len(mlp.inputs)), weights.top_k, ceil_div(largest_group, tile.tokens),
                linear.num_inputs, linear.num_outputs, target.shape[1], column,
                **tile.constants(linear, self.precision),
            )  # fmt: skip

        for index in range(len(mlp.inputs)):
            expert_matmul(index, x, inner, column=index * mlp.inputs[0].num_outputs)
        self.activate(inner[:num_pairs], mlp.activation, mixed[:num_pairs])
        expert_matmul(len(mlp.inputs), mixed, results, column=0)

    @_falls_back
    def combine(self, results: Array, topk_weights: Array, out: Array) -> None:
        num_tokens, width = out.shape
        self._launch(
            rowwise.combine, (num_tokens, ceil_div(width, _BLOCK)), results, topk_weights, out, width,
            TOP_K=topk_weights.shape[1], BLOCK=_BLOCK,
        )  # fmt: skip

    def _matmul(
        self, x: Array, matrix: Matrix, out: Array, *, accumulate: bool = False, column: int = 0,
        num_heads: int = 1, head_nbytes: int = 0,
    ) -> None:  # fmt: skip
        linear, bias = matrix.spec, matrix.bias
        tile = tile_for(len(x), linear, tensor_cores=self._tensor_cores)
        # A missing bias is passed as a flag and a dummy pointer, since `None` would compile another variant.
        self._launch(
            matmul.dense_matmul, (tile.num_programs(len(x), linear), num_heads),
            x, matrix.data, self._table(linear.weight.format, matrix.data, matrix.scales),
            out if bias is None else bias, out, int(bias is not None), int(accumulate), len(x),
            linear.num_inputs, linear.num_outputs, out.shape[-1], column, head_nbytes,
            **tile.constants(linear, self.precision),
        )  # fmt: skip

    def _dequantize(self, data: Array, format: Format) -> torch.Tensor:
        if format in TORCH_DTYPES or self._matmul_failed(WeightKind(format)):
            return super()._dequantize(data, format)
        width = data.shape[1] // format.block_nbytes * format.block_size
        out: torch.Tensor = data.new_empty((len(data), width), dtype=TORCH_DTYPES[self.precision])
        self._launch(
            matmul.dequantize, (ceil_div(out.numel(), _DEQUANTIZE_BLOCK),),
            data, self._table(format, data), out, out.numel(),
            FORMAT=format.name, QUANTIZED=is_quantized(format, width), BLOCK=_DEQUANTIZE_BLOCK,
        )  # fmt: skip
        return out

    def _matmul_failed(self, kind: WeightKind) -> bool:
        """Each kind of weight has a matmul of its own, which falls back without the others."""
        return kernel_name("linear", kind) in self.failed

    def _table(self, format: Format, data: Array, scales: Array | None = None) -> Array | None:
        """Return what a format keeps outside its rows: the grid of IQ1 to IQ3, or FP8's scales."""
        layout = LAYOUTS.get(format)
        return self._grids(layout.grid, data.device) if layout and layout.grid else scales

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        try:
            kernel[grid](*arguments, **constants)
        except triton.TritonError as error:  # This is a variant that the self-test did not cover.
            cause = str(error).strip().rpartition("\n")[2]
            raise OffloadError(f"Triton cannot run {kernel.__name__} ({cause}). Use --device cpu.") from error


def _hadamard_steps(layout: PageLayout) -> int:
    return layout.hadamard_order if layout.bits else 0


def _padded(head_dim: int) -> int:
    return max(int(triton.next_power_of_2(head_dim)), PAGE_TOKENS)
