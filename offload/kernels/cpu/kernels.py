"""The `Kernels` contract on the CPU: choosing a kernel, and checking that it stays inside its buffers."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from offload.device import Array
from offload.kernels.blocks import LAYOUTS
from offload.kernels.cpu import attention, pointwise, rows, tiles
from offload.kernels.cpu.arithmetic import Arithmetic, BFloat16, Float32, Int8, ScaledInt8
from offload.kernels.cpu.pool import WORKSPACE_NBYTES, Kernel, Pool
from offload.kernels.cpu.target import target
from offload.kernels.interface import AttentionWeights, Matrix, NormWeights, PagedBatch
from offload.sizes import KIB, ceil_div, round_up
from offload.spec.batch import MAX_CPU_TOKENS
from offload.spec.model import Activation, Linear
from offload.spec.pages import PAGE_TOKENS, PageLayout
from offload.spec.tensors import BF16, Format

_FEW_TOKENS = 3  # up to here, decoding a row again for each token costs less than building a tile
_GRAIN_NBYTES = 32 * KIB  # less work than this is not worth handing to another thread
_ABSENT = np.empty(0, np.float32)
_NO_WINDOW = 1 << 30


class _Product(NamedTuple):
    """How one matrix is multiplied by one number of tokens."""

    pack: Kernel
    packed_shape: tuple[int, int, int]
    multiply: Kernel
    num_tasks: int
    grain: int
    num_inputs: int
    num_outputs: int
    data_shape: tuple[int, int]


class CpuKernels:
    """If `exact`, everything is float32. Otherwise activations are rounded to suit the weights' format."""

    def __init__(self, num_threads: int, *, exact: bool) -> None:
        self.target = target()
        self.workspace_nbytes = num_threads * WORKSPACE_NBYTES
        self._exact = exact
        self._pool = Pool(num_threads)
        self._scratch: Array = np.empty(0, np.uint8)
        self._product = functools.lru_cache(maxsize=4096)(self._choose_product)

    def scratch_nbytes(self, linears: Iterable[Linear], num_tokens: int) -> int:
        """What `use_scratch` must be given for products of up to `num_tokens` tokens."""
        counts = min(num_tokens, _FEW_TOKENS), num_tokens
        return max(math.prod(self._packed_shape(linear, count)) for linear in linears for count in counts)

    def use_scratch(self, scratch: Array) -> None:
        self._scratch = scratch

    def close(self) -> None:
        self._pool.close()
        self._product.cache_clear()
        self._scratch = np.empty(0, np.uint8)

    def decode(self, data: Array, format: Format, out: Array) -> None:
        assert data.shape == (len(out), format.nbytes(out.shape[1]))
        self._pool.run(rows.decode_rows(format), len(out), _grain(out), data, out)

    def normalize(self, x: Array, norm: NormWeights, out: Array) -> None:
        assert x.shape == out.shape
        vectors = _or_absent(norm.weight), _or_absent(norm.bias)
        self._pool.run(
            pointwise.normalize(), len(x), _grain(x), x, *vectors, norm.spec.eps, norm.spec.centred, out
        )

    def linear(self, x: Array, matrices: Sequence[Matrix], out: Array, *, accumulate: bool = False) -> None:
        run, packed_by, column = self._pool.run, None, 0
        for matrix in matrices:
            product = self._product(matrix.spec, len(x))
            assert x.shape == (len(out), product.num_inputs) and matrix.data.shape == product.data_shape
            assert column + product.num_outputs <= out.shape[1]
            if product.pack is not packed_by:
                packed, packed_by = np.ndarray(product.packed_shape, np.uint8, self._scratch), product.pack
                run(product.pack, len(packed), len(packed) * _GRAIN_NBYTES // x.nbytes + 1, x, packed)
            operands = matrix.data, packed, _or_absent(matrix.bias), out, column, accumulate
            run(product.multiply, product.num_tasks, product.grain, *operands)
            column += product.num_outputs

    def activate(self, x: Array, activation: Activation, out: Array) -> None:
        num_tokens, width = out.shape
        assert x.shape in (out.shape, (num_tokens, 2 * width))
        num_tasks = num_tokens * ceil_div(width, pointwise.ACTIVATION_RUN)
        self._pool.run(pointwise.activate(activation), num_tasks, 4, x, out)

    def attend(
        self, qkv: Array, weights: AttentionWeights, paged: PagedBatch, first: int, out: Array
    ) -> None:
        spec, lookup, format, rope = weights.spec, paged.lookup, paged.layout.format, weights.spec.rope
        assert qkv.shape == (len(out), (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
        assert out.shape[1] == spec.num_heads * spec.head_dim and first + len(out) <= len(paged.batch)
        query_norm, key_norm = weights.query_norm, weights.key_norm
        norms = (
            (query_norm.weight, key_norm.weight, key_norm.spec.eps)
            if query_norm and key_norm
            else (_ABSENT, _ABSENT, 0.0)
        )
        rotation = (weights.frequencies, rope.amplitude, rope.interleaved) if rope else (_ABSENT, 1.0, False)
        cache = paged.pages, lookup.tables, lookup.owners
        # One range a thread: each range works out every token's sines again.
        grain = ceil_div(spec.num_kv_heads, self._pool.num_threads)
        self._pool.run(
            attention.store_tokens(format), spec.num_kv_heads, grain,
            qkv, spec.head_dim, *norms, *rotation, *cache, lookup.positions, lookup.slots, first,
        )  # fmt: skip
        num_tiles = ceil_div(len(qkv) * spec.num_heads // spec.num_kv_heads, attention.TILE_QUERIES)
        self._pool.run(
            attention.attend(format), spec.num_kv_heads * num_tiles, 1,
            qkv, spec.head_dim, spec.scale, spec.window or _NO_WINDOW,
            *cache, lookup.parents, lookup.positions, lookup.slots, first, out,
        )  # fmt: skip

    def move_slot(self, layout: PageLayout, pages: Array, source: int, target: int) -> None:
        values = pages.view(f"V{layout.format.nbytes(1)}")
        (source_page, i), (target_page, j) = divmod(source, PAGE_TOKENS), divmod(target, PAGE_TOKENS)
        keys, panels = values[:, :, : layout.head_dim], values[:, :, layout.head_dim :]
        keys[target_page, ..., j] = keys[source_page, ..., i]
        width = round_up(layout.head_dim, PAGE_TOKENS)
        panels[target_page, :, j:width:PAGE_TOKENS] = panels[source_page, :, i:width:PAGE_TOKENS]

    def _choose_product(self, linear: Linear, num_tokens: int) -> _Product:
        assert num_tokens <= MAX_CPU_TOKENS
        arithmetic, weight = self._arithmetic(linear, num_tokens), linear.weight
        if _uses_tiles(linear, num_tokens):
            multiply = tiles.multiply_tiles(arithmetic, linear.transposed)
            num_tasks, grain = ceil_div(linear.num_outputs, tiles.band_size(arithmetic)), 1
        else:
            multiply = rows.multiply_rows(arithmetic)
            num_tasks, grain = linear.num_outputs, ceil_div(_GRAIN_NBYTES, weight.row_nbytes)
        return _Product(
            rows.pack_activations(arithmetic),
            self._packed_shape(linear, num_tokens),
            multiply,
            num_tasks,
            grain,
            linear.num_inputs,
            linear.num_outputs,
            (weight.shape[0], weight.row_nbytes),
        )

    def _arithmetic(self, linear: Linear, num_tokens: int) -> Arithmetic:
        format = linear.weight.format
        if self._exact or linear.transposed:
            return Float32(format)
        if format in LAYOUTS:
            scaled = self.target.name == "avx2" and LAYOUTS[format].scale and num_tokens > _FEW_TOKENS
            return ScaledInt8(format) if scaled else Int8(format)
        has_pairs = self.target.lanes == 16 and "avx512bf16" in self.target.features
        return (
            BFloat16(format) if format == BF16 and has_pairs and num_tokens > _FEW_TOKENS else Float32(format)
        )

    def _packed_shape(self, linear: Linear, num_tokens: int) -> tuple[int, int, int]:
        arithmetic = self._arithmetic(linear, num_tokens)
        num_slots = (
            round_up(num_tokens, arithmetic.tile_shape[0]) if _uses_tiles(linear, num_tokens) else num_tokens
        )
        return ceil_div(linear.num_inputs, arithmetic.span_size), num_slots, arithmetic.packed_nbytes


def _uses_tiles(linear: Linear, num_tokens: int) -> bool:
    return linear.transposed or num_tokens > _FEW_TOKENS


def _grain(floats: Array) -> int:
    return _GRAIN_NBYTES // (4 * int(floats.shape[1])) + 1


def _or_absent(vector: Array | None) -> Array:
    return _ABSENT if vector is None else vector
