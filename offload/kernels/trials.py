"""Trying each of a set of kernels on random operands, against the reference on the CPU."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offload.device import Array, Device, Gpu
from offload.kernels.blocks import LAYOUTS
from offload.kernels.interface import AttentionWeights, Kernels, Lookup, Matrix, NormWeights, PagedBatch
from offload.kernels.reference import ReferenceKernels
from offload.sizes import MIB, round_up
from offload.spec.batch import Batch, Segment
from offload.spec.model import Activation, Attention, Kind, Linear, ModelSpec, Norm
from offload.spec.pages import PageLayout, pages_for
from offload.spec.rope import Rope
from offload.spec.tensors import BF16, F16, F32, FORMATS, Format

Put = Callable[[np.ndarray], Array]  # copies an operand to where the kernels run
Trial = Callable[[Kernels, Put], list[Array]]

_ARENA_NBYTES, _SCRATCH_NBYTES = 48 * MIB, 4 * MIB
_EXACT_ERROR, _ROUNDED_ERROR = 1e-4, 3e-2  # relative; a wrong kernel is off by about 1
_TOKEN_COUNTS = (1, 5, 40, 100)  # one for each shape of tile


class Needs(NamedTuple):
    """The kernels to try."""

    kinds: Iterable[Kind]
    activations: Iterable[Activation]
    mixer: Attention
    cache_format: Format

    @classmethod
    def of(cls, spec: ModelSpec, cache_format: Format) -> "Needs":
        return cls(spec.kinds, {each.activation for _, each in spec.layers}, spec.layers[0][0], cache_format)

    @classmethod
    def all(cls, cache_format: Format) -> "Needs":
        mixer = replace(Attention.sample(4, 2, 128), rope=Rope(np.geomspace(1, 1e-4, 64, dtype=np.float32)))
        return cls([Kind(format) for format in FORMATS.values()], Activation, mixer, cache_format)


def failures(kernels: Kernels, needs: Needs, cpu: Device, gpu: Gpu | None) -> Iterator[tuple[str, str]]:
    """The name of each kernel that is wrong or does not run, and how."""
    trials: dict[str, Trial] = {f"{kind} product": functools.partial(_products, kind) for kind in needs.kinds}
    trials["norm"] = functools.partial(_norms, needs.mixer.norm)
    trials["activation"] = functools.partial(_activations, needs.activations)
    trials["attention"] = functools.partial(_attention, needs.mixer, needs.cache_format)
    bench, tolerance = _Bench(cpu, gpu), _EXACT_ERROR if needs.cache_format == F32 else _ROUNDED_ERROR
    kernels.use_scratch(bench.scratch)
    for name, trial in trials.items():
        expected = trial(ReferenceKernels(), np.copy)
        try:
            results = bench.run(trial, kernels)
        except Exception as error:  # a compiler's errors have no common class
            lines = str(error).strip().splitlines() or [""]  # a compiler quotes the source first
            yield name, f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1]:.200}"
            continue
        errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(results, expected, strict=True)]
        if not all(error <= tolerance for error in errors):
            yield name, f"its result is off by {np.max(errors):.2%}"


class _Bench:
    """An arena in RAM, and one laid out alike where the kernels run."""

    def __init__(self, cpu: Device, gpu: Gpu | None) -> None:
        self._cpu, self._device = cpu, gpu or cpu
        self._here, self._there = cpu.arena(_ARENA_NBYTES), self._device.arena(_ARENA_NBYTES)
        self.scratch, self._used = self._there[:_SCRATCH_NBYTES], _SCRATCH_NBYTES
        if gpu:
            gpu.attach(self._here)

    def run(self, trial: Trial, kernels: Kernels) -> list[np.ndarray]:
        self._used = _SCRATCH_NBYTES
        return [self._get(result) for result in trial(kernels, self._put)]

    def _put(self, array: np.ndarray) -> Array:
        span = slice(self._used, self._used + array.nbytes)
        self._used = round_up(span.stop, 256)
        self._here[span] = np.frombuffer(array.tobytes(), np.uint8)
        self._copy(self._there[span], self._here[span])
        view = {"f": self._device.floats, "i": self._device.integers}.get(array.dtype.kind, lambda data: data)
        return view(self._there[span]).reshape(array.shape)

    def _get(self, floats: Array) -> np.ndarray:
        result: np.ndarray = self._cpu.floats(self._here)[: len(floats) * floats.shape[1]].reshape(
            floats.shape
        )
        self._copy(result, floats)
        return result.copy()

    def _copy(self, target: Array, source: Array) -> None:
        self._device.queue.copy(target, source)
        self._cpu.queue.wait(self._device.queue.record())


def random_floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def random_weights(format: Format, num_rows: int, width: int) -> np.ndarray:
    """Encoded rows in which every bit varies, and no weight is far from 1."""
    if format in (F32, F16, BF16):
        floats = random_floats(num_rows, width)
        bits = {
            F32: floats,
            F16: floats.astype(np.float16),
            BF16: (floats.view(np.uint32) >> 16).astype(np.uint16),
        }
        return bits[format].view(np.uint8)
    rng, layout = np.random.default_rng(width), LAYOUTS[format]
    blocks = rng.integers(0, 256, (num_rows * width // format.block_size, format.block_nbytes), np.uint8)
    for offset in {
        layout.factor_offset,
        layout.min_factor_offset if layout.minimum else layout.factor_offset,
    }:
        factors = rng.uniform(1, 2, (len(blocks), 1)) / 2**layout.quant_width / (64 if layout.scale else 1)
        blocks[:, offset : offset + 2] = factors.astype(np.float16).view(np.uint8)
    return blocks.reshape(num_rows, -1)


def _products(kind: Kind, kernels: Kernels, put: Put) -> list[Array]:
    linear = Linear.sample(kind, 80, 768)
    matrix, outs = Matrix(linear, put(random_weights(kind.format, *linear.weight.shape)), None), []
    for count in _TOKEN_COUNTS:
        x = put(random_floats(count, linear.num_inputs))
        outs += [put(random_floats(count, 2 * linear.num_outputs))]
        kernels.linear(x, [matrix, matrix], outs[-1])
        outs += [put(random_floats(count, linear.num_outputs) * 20)]
        kernels.linear(x, [replace(matrix, bias=put(random_floats(80) * 20))], outs[-1], accumulate=True)
    return outs


def _bound(norm: Norm, size: int, put: Put) -> NormWeights:
    vectors = (
        put(1 + random_floats(n, size)[0] / 4) if t else None for n, t in ((1, norm.weight), (2, norm.bias))
    )
    return NormWeights(norm, *vectors)


def _norms(norm: Norm, kernels: Kernels, put: Put) -> list[Array]:
    x = put(random_floats(3, 1200) + 1)
    kernels.normalize(x, _bound(norm, 1200, put), x)
    return [x]


def _activations(activations: Iterable[Activation], kernels: Kernels, put: Put) -> list[Array]:
    outs = []
    for activation in activations:
        for width in (1200, 2400):
            outs.append(put(random_floats(3, 1200)))
            kernels.activate(put(random_floats(3, width) * 3), activation, outs[-1])
    return outs


def _attention(mixer: Attention, format: Format, kernels: Kernels, put: Put) -> list[Array]:
    """The model's own heads, but fewer: prompts and decoded tokens, early and late, and a tree."""
    group, dim = mixer.num_heads // mixer.num_kv_heads, mixer.head_dim
    mixer = replace(mixer, num_heads=2 * group, num_kv_heads=2, window=mixer.window and 280)
    layout, num_pages = PageLayout(1, 2, dim, format), pages_for(320)
    norms = (_bound(norm, dim, put) if norm else None for norm in (mixer.query_norm, mixer.key_norm))
    weights = AttentionWeights(mixer, mixer.rope and put(mixer.rope.frequencies), *norms)
    stored = random_weights(format, 2 * num_pages, layout.page_nbytes // format.block_nbytes)
    pages, outs = put(stored.reshape(-1, *layout.shape)), []
    tables = np.random.default_rng(0).permutation(2 * num_pages).astype(np.int32).reshape(2, -1)
    for segments in (
        [Segment(1, 9, [0] * 20)],
        [Segment(1, 29, [0])],
        [Segment(0, 270, [0] * 20)],
        [Segment(0, 290, [0])],
        [Segment(0, 291, [0] * 6, parents=[-1, 0, 0, -1, 2, 1]), Segment(1, 0, [0] * 3)],
    ):
        batch = Batch.pack(segments)
        lookup = Lookup.of(batch, tables[:, : pages_for(int(batch.slots.max()) + 1)])
        paged = PagedBatch(batch, layout, pages, Lookup(*map(put, lookup)))
        outs.append(put(random_floats(len(batch), mixer.num_heads * dim)))
        kernels.attend(
            put(random_floats(len(batch), (mixer.num_heads + 4) * dim)), weights, paged, 0, outs[-1]
        )
    return outs
