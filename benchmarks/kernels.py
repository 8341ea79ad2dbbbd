"""The speed of the CPU's products in some formats, beside llama.cpp's on the same bytes, and beside Q4_K."""

import contextlib
import multiprocessing
import os
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.bench import AVX2_ENV, Bench
from benchmarks.ggml import Ggml
from benchmarks.rows import Row
from offload.backends.cpu.kernels import CpuKernels
from offload.backends.selftest.cases import random_floats, random_weights
from offload.ops.batch import MAX_CPU_TOKENS
from offload.ops.linear import Linear, Matrix, WeightKind
from offload.quant import formats
from offload.quant.formats import Format
from offload.quant.packings import JOIN_SCRATCH_NBYTES, Order, Packing, Slab
from offload.sizes import MIB, ceil_div

_SIZE = 4096  # of a square matrix
_DECODE_NBYTES = 256 * MIB  # more than a processor's cache holds, as a model is
_PROMPT_MATRICES = 4
_ROUNDS = {1: 7, 32: 21}  # by the number of tokens
_MUST_KEEP_UP = (
    formats.Q2_K,
    formats.Q3_K,
    formats.Q4_K,
    formats.Q5_K,
    formats.Q6_K,
    formats.IQ4_NL,
    formats.IQ4_XS,
)
_AS_8_BITS = formats.Q8_0, formats.IQ4_NL, formats.IQ4_XS  # AVX2 multiplies all of these as bytes.
_HELD_TO_Q4_K: dict[str, Iterable[Format]] = {
    "Q1_0": [formats.Q1_0],
    "Q2_0": [formats.Q2_0],
    "FP8": formats.FP8_FORMATS,
    "NVFP4": [formats.NVFP4],
    "MXFP4": [formats.MXFP4],
    "4-bit integers": [formats.Q4_0_BF16, formats.INT4_G32, formats.INT4_G64, formats.INT4_G128],
}
_BYTE_ROUNDS = 15
_JOINS = {
    "MXFP4": Packing(formats.MXFP4),
    "NVFP4": Packing(formats.NVFP4),
    "compressed-tensors in groups of 32": Packing(formats.Q4_0_BF16),
    "GPTQ": Packing(formats.INT4_G128, Order.GPTQ, formats.F16, has_zeros=True, zeros_less_one=True),
    "AWQ": Packing(formats.INT4_G128, Order.AWQ, formats.F16, has_zeros=True),
}
_SLAB_SHAPE = _SIZE, _SIZE // 4  # This has as many quants as the readers join at once.


def kernels(bench: Bench) -> Iterator[Row]:
    """GEMV in the K-quants and IQ4, beside llama.cpp's."""
    folder = bench.peer.tool("llama-bench").parent
    yield from _beside_ggml(folder, bench.peer.num_threads, _MUST_KEEP_UP, num_tokens=1, least_ratio=0.7)


def format_bytes(bench: Bench) -> Iterator[Row]:
    """The bytes that GEMV goes through in a second in the newer formats, and the speed of joining them."""
    yield from _against_q4_k(bench.peer.num_threads)
    yield from _joins()


def kernels_avx2(bench: Bench) -> Iterator[Row]:
    """8-bit GEMM beside llama.cpp's, and the newer formats' GEMV, all limited to AVX2."""
    env = AVX2_ENV | bench.peer.avx2_env()
    # numba and the dynamic linker read their settings when a process starts.
    with (
        mock.patch.dict(os.environ, env),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        rows = pool.submit(_avx2_rows, Path(env["LD_LIBRARY_PATH"]), bench.peer.num_threads).result()
    yield from rows


def _avx2_rows(folder: Path, num_threads: int) -> list[Row]:
    return [
        *_beside_ggml(folder, num_threads, _AS_8_BITS, num_tokens=32, least_ratio=2),
        *_against_q4_k(num_threads),
    ]


def _against_q4_k(num_threads: int) -> Iterator[Row]:
    """Time each format in turn with Q4_K, and report the slowest format of each group."""
    x = random_floats(1, _SIZE)
    baseline = _decode_matrices(formats.Q4_K)

    def share(format: Format) -> float:
        sides = {format: _decode_matrices(format), formats.Q4_K: baseline}
        rates: dict[Format, list[float]] = {each: [] for each in sides}
        for _ in range(_BYTE_ROUNDS):
            for each, matrices in sides.items():
                seconds = timeit.timeit(_multiplier(ours, each, matrices, x), number=1)
                rates[each].append(len(matrices) * matrices[0].nbytes / seconds)
        return statistics.median(rates[format]) / statistics.median(rates[formats.Q4_K])

    with contextlib.closing(CpuKernels(num_threads, exact=False)) as ours:
        for name, group in _HELD_TO_Q4_K.items():
            yield Row(f"{name}, 1 token", "of Q4_K's bytes/s", min(map(share, group)), target=(0.7, None))


def _joins() -> Iterator[Row]:
    """Join slabs on one thread, from memory into memory, beside a plain copy of the quants."""
    height, width = _SLAB_SHAPE
    sources = np.ones((_DECODE_NBYTES // (height * width), height * width // 2 + MIB), np.uint8)
    targets, scratch = np.ones_like(sources), np.empty(JOIN_SCRATCH_NBYTES, np.uint8)
    with contextlib.closing(CpuKernels(1, exact=False)) as ours:
        for name, packing in _JOINS.items():
            num_blocks = width // packing.format.block_size
            num_rows = {Order.ROWS: height, Order.GPTQ: width // 8, Order.AWQ: width}[packing.order]
            scale_rows = height if packing.order is Order.ROWS else num_blocks
            join_s = copy_s = 0.0
            for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
                quants, rest = np.split(source, [height * width // 2])
                scales = rest[: height * num_blocks * packing.scale_nbytes].reshape(scale_rows, -1)
                out = target[: packing.format.nbytes(height * width)].reshape(height, -1)
                slab = Slab(quants.reshape(num_rows, -1), scales, zeros=scales)
                seconds = timeit.timeit(partial(ours.join_blocks, packing, slab, out, scratch), number=1)
                join_s += seconds if index else 0  # The first may compile.
            for source, target in zip(sources[1:], targets[1:], strict=True):
                copy_s += timeit.timeit(partial(np.copyto, target[:-MIB], source[:-MIB]), number=1)
            gigabytes = (len(sources) - 1) * height * width / 2e9
            yield Row(f"Joining {name}", "GB/s", gigabytes / join_s, "a copy", gigabytes / copy_s)


def _beside_ggml(
    folder: Path, num_threads: int, measured: Iterable[Format], num_tokens: int, least_ratio: float
) -> Iterator[Row]:
    peer = Ggml(folder, num_threads)
    with contextlib.closing(CpuKernels(num_threads, exact=False)) as ours:
        for format in measured:
            matrices = _decode_matrices(format)
            if num_tokens > 1:
                matrices = matrices[:_PROMPT_MATRICES]
            mine, theirs = _rates(ours, peer, format, matrices, num_tokens)
            name = f"{format}, {num_tokens} token{'s' if num_tokens > 1 else ''}"
            yield Row(name, "G/s", mine, "llama.cpp", theirs, (least_ratio, None))


def products_per_s(format: Format, num_threads: int) -> float:
    """Weights times tokens, for a whole micro-batch: the best of some rounds."""
    data, x = np.tile(random_weights(format, _SIZE // 8, _SIZE), (8, 1)), random_floats(MAX_CPU_TOKENS, _SIZE)
    with contextlib.closing(CpuKernels(num_threads, exact=False)) as ours:
        multiply = _multiplier(ours, format, [data.copy() for _ in range(_PROMPT_MATRICES)], x)
        return _PROMPT_MATRICES * _SIZE**2 * len(x) / min(timeit.repeat(multiply, number=4, repeat=6)) * 4


def _decode_matrices(format: Format) -> list[np.ndarray]:
    data = np.tile(random_weights(format, _SIZE // 8, _SIZE), (8, 1))
    return [data.copy() for _ in range(ceil_div(_DECODE_NBYTES, data.nbytes))]


def _multiplier(
    ours: CpuKernels, format: Format, matrices: list[np.ndarray], x: np.ndarray
) -> Callable[[], np.ndarray]:
    linear, out = Linear.sample(WeightKind(format), _SIZE, _SIZE), np.empty_like(x)
    ours.use_scratch(np.zeros(ours.scratch_nbytes([linear], len(x)), np.uint8))
    scales = np.ones(linear.scales_shape, np.float32).ravel() if format.scale_block else None

    def multiply() -> np.ndarray:
        for data in matrices:
            ours.linear(x, [Matrix(linear, data, None, scales)], out)
        return out

    return multiply


def _rates(
    ours: CpuKernels, peer: Ggml, format: Format, matrices: list[np.ndarray], num_tokens: int
) -> list[float]:
    """Billions of weights times tokens in a second: the best of some rounds, taken in turn."""
    x = random_floats(num_tokens, _SIZE)
    multiply = _multiplier(ours, format, matrices, x)
    with peer.products(format, matrices, x) as multiply_theirs:
        error = np.linalg.norm((out := multiply()) - multiply_theirs()) / np.linalg.norm(out)
        assert error < 0.05, f"the two sides' products in {format} differ by {error:.0%}"
        seconds: list[list[float]] = [[], []]
        for _ in range(_ROUNDS[num_tokens]):
            for side, times in zip((multiply, multiply_theirs), seconds, strict=True):
                time.sleep(0.05)  # until the other side's threads have stopped spinning
                began = time.perf_counter()
                side()
                times.append(time.perf_counter() - began)
    return [len(matrices) * _SIZE**2 * num_tokens / min(times) / 1e9 for times in seconds]
