"""The `Kernels` contract on a GPU: choosing a kernel and its tile, or the torch form of one that failed."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from offload.device import Array
from offload.errors import OffloadError
from offload.kernels.cuda import attention, pointwise, products
from offload.kernels.interface import AttentionWeights, Matrix, NormWeights, PagedBatch
from offload.kernels.reference import TORCH_DTYPES, ReferenceKernels
from offload.sizes import ceil_div
from offload.spec.model import Activation
from offload.spec.pages import PAGE_TOKENS
from offload.spec.tensors import BF16, F16, F32, Format

_DTYPES = {F32: tl.float32, F16: tl.float16, BF16: tl.bfloat16}
_FEW_TOKENS = 4
_ROWS = {"ROWS": 8, "STEP": 512, "num_warps": 4}
# By the most tokens. None spills a register.
_TILES = {
    16: {"TOKENS": 16, "ROWS": 32, "STEP": 128, "num_warps": 4, "num_stages": 2},
    64: {"TOKENS": 64, "ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 2},
    1 << 30: {"TOKENS": 128, "ROWS": 128, "STEP": 32, "num_warps": 8, "num_stages": 3},
}
_PLAIN_TILE = {"TOKENS": 32, "ROWS": 32, "STEP": 32, "num_warps": 4, "num_stages": 2}
_ACTIVATION_RUN, _BAND_GROUPS = 1024, 64
_ENOUGH_PROGRAMS, _MAX_SHARES, _SHARE_PAGES = 512, 32, 4  # to keep every multiprocessor reading
_NO_WINDOW = 1 << 30


class TritonKernels(ReferenceKernels):
    """Products of more than a few tokens round their operands to `precision`.

    Triton uses no tensor cores before sm_80. There, large products go to cuBLAS, a decoded band at a time.
    """

    def __init__(self, precision: Format, *, tensor_cores: bool = True) -> None:
        super().__init__(precision)
        self.failed: set[str] = set()  # by their names in `trials`
        self._tensor_cores = tensor_cores and precision != F32
        self._scratch: Array = None

    @property
    def workspace_nbytes(self) -> int:
        return 0 if self._tensor_cores and not self.failed else super().workspace_nbytes

    def use_scratch(self, scratch: Array) -> None:
        self._scratch = scratch.view(torch.float32)

    def normalize(self, x: Array, norm: NormWeights, out: Array) -> None:
        if "norm" in self.failed:
            return super().normalize(x, norm, out)
        width = triton.next_power_of_2(x.shape[1])
        return self._launch(
            pointwise.normalize, (len(x),), x, norm.weight, norm.bias, out, x.shape[1], norm.spec.eps,
            CENTRED=norm.spec.centred, WIDTH=width, num_warps=min(max(width // 512, 1), 16),
        )  # fmt: skip

    def linear(self, x: Array, matrices: Sequence[Matrix], out: Array, *, accumulate: bool = False) -> None:
        failed = self.failed and any(f"{matrix.spec.kind} product" in self.failed for matrix in matrices)
        if failed or (len(x) > _PLAIN_TILE["TOKENS"] and not self._tensor_cores):
            return super().linear(x, matrices, out, accumulate=accumulate)
        (num_tokens, num_inputs), column = x.shape, 0
        for matrix in matrices:
            format, num_outputs = matrix.spec.weight.format, matrix.spec.num_outputs
            assert num_inputs == matrix.spec.num_inputs and column + num_outputs <= out.shape[1]
            kernel, tile = self._product(num_tokens, format)
            self._launch(
                kernel, (ceil_div(num_tokens, tile.get("TOKENS", 1)) * ceil_div(num_outputs, tile["ROWS"]),),
                x, matrix.data, matrix.bias, out, num_tokens, num_inputs, num_outputs, out.shape[1], column,
                FORMAT=format.name, QUANTIZED=format.block_size > 1, TRANSPOSED=matrix.spec.transposed,
                ACCUMULATE=accumulate, **tile,
            )  # fmt: skip
            column += num_outputs
        return None

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        if "activation" in self.failed:
            return super().activate(x, activation, out)
        num_tokens, width = out.shape
        return self._launch(
            pointwise.activate, (num_tokens, ceil_div(width, _ACTIVATION_RUN)), x, out, width,
            ACTIVATION=activation.name, GATED=x.shape[1] > width, RUN=_ACTIVATION_RUN,
        )  # fmt: skip

    def attend(
        self, qkv: Array, weights: AttentionWeights, paged: PagedBatch, first: int, out: Array
    ) -> None:
        if "attention" in self.failed:
            return super().attend(qkv, weights, paged, first, out)
        spec, lookup, format, rope = weights.spec, paged.lookup, paged.layout.format, weights.spec.rope
        query_norm, key_norm = weights.query_norm, weights.key_norm
        norms = (
            (query_norm.weight, key_norm.weight, key_norm.spec.eps)
            if query_norm and key_norm
            else (None, None, 0.0)
        )
        head = {"DIM": spec.head_dim, "WIDTH": max(triton.next_power_of_2(spec.head_dim), PAGE_TOKENS)}
        cache = paged.pages, lookup.tables, lookup.owners, lookup.positions, lookup.slots
        sizes = paged.layout.page_nbytes // spec.num_kv_heads, lookup.tables.shape[1], first
        self._launch(
            attention.store_tokens, (len(qkv), spec.num_heads + spec.num_kv_heads),
            qkv, *norms, weights.frequencies, float(rope.amplitude if rope else 1),
            *cache, spec.num_heads, spec.num_kv_heads, *sizes,
            FORMAT=format.name, INTERLEAVED=bool(rope and rope.interleaved), **head, num_warps=1,
        )  # fmt: skip

        # A tile takes its sequences in turn, so where most have one token, each token gets a tile.
        group, owners = spec.num_heads // spec.num_kv_heads, paged.batch.owners[first : first + len(qkv)]
        decoding = 2 * (owners[-1] - owners[0] + 1) > len(qkv)
        height = 16 if decoding or not self._tensor_cores or head["WIDTH"] > 128 else 64
        tile_queries = min(group, height) if decoding else height
        num_tiles, num_results = ceil_div(len(qkv) * group, tile_queries), len(qkv) * spec.num_heads
        most_shares = (
            _ENOUGH_PROGRAMS // (num_tiles * spec.num_kv_heads),
            lookup.tables.shape[1] // _SHARE_PAGES,
            len(self._scratch) // (num_results * (spec.head_dim + 2)),
        )
        num_shares = max(min(*most_shares, _MAX_SHARES), 1)
        self._launch(
            attention.attend, (num_tiles, spec.num_kv_heads, num_shares),
            qkv, out, self._scratch if num_shares > 1 else None,
            *cache, lookup.pasts, lookup.entries, lookup.exits,
            group, len(qkv) * group, tile_queries, spec.scale, spec.window or _NO_WINDOW, *sizes,
            FORMAT=format.name, DTYPE=self._dtype(format), **head, QUERIES=height,
            num_stages=1 + self._tensor_cores,
        )  # fmt: skip
        if num_shares > 1:
            self._launch(
                attention.combine, (num_results,), self._scratch, out, num_shares, **head, SHARES=_MAX_SHARES
            )
        return None

    def _product(self, num_tokens: int, format: Format) -> tuple[Any, dict[str, Any]]:
        if num_tokens <= _FEW_TOKENS:
            return products.multiply_rows, _ROWS
        tile = next(each for most, each in _TILES.items() if num_tokens <= most)
        tile = tile if self._tensor_cores else _PLAIN_TILE
        return products.multiply_tiles, {**tile, "DTYPE": self._dtype(format)}

    def _dequantize(self, data: Array, format: Format) -> torch.Tensor:
        if format.block_size == 1 or f"{format} product" in self.failed:
            return super()._dequantize(data, format)
        width = data.shape[1] // format.block_nbytes * format.block_size
        out: torch.Tensor = data.new_empty((len(data), width), dtype=TORCH_DTYPES[self.precision])
        num_groups = out.numel() // 32
        grid = (ceil_div(num_groups, _BAND_GROUPS),)
        self._launch(
            products.dequantize, grid, data, out, num_groups, FORMAT=format.name, GROUPS=_BAND_GROUPS
        )
        return out

    def _dtype(self, stored: Format) -> Any:
        """What is stored in float16 stays so: bfloat16 would only lose bits."""
        return _DTYPES[F16 if stored == F16 and self.precision != F32 else self.precision]

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        try:
            kernel[grid](*arguments, **constants)
        except triton.TritonError as error:  # a variant that the check at start-up did not meet
            cause = str(error).strip().rpartition("\n")[2]
            raise OffloadError(f"Triton cannot run {kernel.__name__} ({cause}). Use --device cpu.") from error
