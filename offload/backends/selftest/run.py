"""Running the trials, and judging them."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from offload.backends.reference.kernels import ReferenceKernels
from offload.backends.selftest import cases
from offload.backends.selftest.needs import KernelNeeds
from offload.backends.selftest.operands import Put
from offload.ops.device import Array, Device, Gpu
from offload.ops.kernels import Kernels
from offload.quant.formats import F32
from offload.sizes import MIB, round_up

Trial = Callable[[Kernels, Put], list[Array]]

_ARENA_NBYTES, _SCRATCH_NBYTES = 48 * MIB, 4 * MIB
_EXACT_ERROR, _ROUNDED_ERROR = 1e-4, 3e-2  # relative; a wrong kernel is off by about 1


def failures(kernels: Kernels, needs: KernelNeeds, cpu: Device, gpu: Gpu | None) -> Iterator[tuple[str, str]]:
    """The name of each kernel that is wrong or does not run, and how."""
    exact = needs.cache_format == F32 and not needs.bits
    bench, tolerance = SelfTest(cpu, gpu), _EXACT_ERROR if exact else _ROUNDED_ERROR
    kernels.use_scratch(bench.scratch)
    failed = set()
    for name, trial in trials_of(needs, in_ram=gpu is None):
        if name not in failed and (how := _fault(bench, trial, kernels, tolerance)):
            failed.add(name)
            yield name, how


def trials_of(needs: KernelNeeds, *, in_ram: bool) -> Iterator[tuple[str, Trial]]:
    """Each with the name of the kernel that it tries."""
    cache = needs.cache_format, needs.bits
    yield from ((f"{kind} product", partial(cases.products, kind)) for kind in needs.kinds)
    yield from (("by-head product", partial(cases.products_by_head, each)) for each in needs.by_heads)
    yield from (("norm", partial(cases.norms, each)) for each in needs.norms)
    yield from (("activation", partial(cases.activations, each)) for each in needs.activations)
    yield from (("experts", partial(cases.experts, each)) for each in needs.experts)
    yield from (("attention", partial(cases.attention, each, *cache)) for each in needs.heads)
    yield from (("indexer", partial(cases.selection, each, *cache)) for each in needs.heads if each.indexer)
    yield from (("convolution", partial(cases.convolution, each)) for each in needs.convolutions)
    yield from (("delta rule", partial(cases.delta_rule, each)) for each in needs.rules)
    yield from (("routing", partial(cases.routing, each)) for each in needs.routings if in_ram)


def _fault(bench: "SelfTest", trial: Trial, kernels: Kernels, tolerance: float) -> str | None:
    expected = trial(ReferenceKernels(), np.copy)
    try:
        results = bench.run(trial, kernels)
    except Exception as error:  # a compiler's errors have no common class
        lines = str(error).strip().splitlines() or [""]  # a compiler quotes the source first
        return f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1]:.200}"
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(results, expected, strict=True)]
    return None if np.max(errors) <= tolerance else f"its result is off by {np.max(errors):.2%}"


class SelfTest:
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
        device, span = self._device, slice(self._used, self._used + array.nbytes)
        self._used = round_up(span.stop, 256)
        self._here[span] = np.frombuffer(array.tobytes(), np.uint8)
        if array.size:
            self._copy(self._there[span], self._here[span])
        views = {"float32": device.floats, "int32": device.integers, "int64": device.longs}
        return views.get(array.dtype.name, lambda data: data)(self._there[span]).reshape(array.shape)

    def _get(self, floats: Array) -> np.ndarray:
        result: np.ndarray = self._cpu.floats(self._here)[: math.prod(floats.shape)].reshape(floats.shape)
        self._copy(result, floats)
        return result.copy()

    def _copy(self, target: Array, source: Array) -> None:
        self._device.queue.copy(target, source)
        self._cpu.queue.wait(self._device.queue.record())
