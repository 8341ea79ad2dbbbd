"""Runs the self-test's cases on a backend and on the reference, and compares the results."""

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

Case = Callable[[Kernels, Put], list[Array]]

_ARENA_NBYTES = 48 * MIB
_SCRATCH_NBYTES = 4 * MIB
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 3e-2  # These are relative. A wrong kernel is off by about 1.


def failed_kernels(
    kernels: Kernels, needs: KernelNeeds, cpu: Device, gpu: Gpu | None
) -> Iterator[tuple[str, str]]:
    """Yield the name of each kernel that is wrong or does not run, with the reason."""
    exact = needs.cache_format == F32 and not needs.bits
    tolerance = _EXACT_TOLERANCE if exact else _ROUNDED_TOLERANCE
    self_test = SelfTest(cpu, gpu)
    kernels.use_scratch(self_test.scratch)
    failed = set()
    for name, case in cases_for(needs, on_cpu=gpu is None):
        if name not in failed and (reason := _check(self_test, case, kernels, tolerance)):
            failed.add(name)
            yield name, reason


def cases_for(needs: KernelNeeds, *, on_cpu: bool) -> Iterator[tuple[str, Case]]:
    """Yield each case with the name of the kernel that it tests. Users see these names."""
    cache = needs.cache_format, needs.bits
    yield from ((f"{kind} product", partial(cases.matmul, kind)) for kind in needs.kinds)
    yield from (("by-head product", partial(cases.matmul_per_head, spec)) for spec in needs.by_heads)
    yield from (("norm", partial(cases.norms, spec)) for spec in needs.norms)
    yield from (("activation", partial(cases.activations, spec)) for spec in needs.activations)
    yield from (("experts", partial(cases.experts, spec)) for spec in needs.experts)
    yield from (("attention", partial(cases.attention, spec, *cache)) for spec in needs.heads)
    yield from (("indexer", partial(cases.indexer, spec, *cache)) for spec in needs.heads if spec.indexer)
    yield from (("convolution", partial(cases.convolution, spec)) for spec in needs.convolutions)
    yield from (("delta rule", partial(cases.delta_rule, spec)) for spec in needs.rules)
    yield from (("routing", partial(cases.routing, spec)) for spec in needs.routings if on_cpu)


def _check(self_test: "SelfTest", case: Case, kernels: Kernels, tolerance: float) -> str | None:
    expected = case(ReferenceKernels(), np.copy)
    try:
        results = self_test.run(case, kernels)
    except Exception as error:  # The compilers' errors have no common base class.
        lines = str(error).strip().splitlines() or [""]  # A compiler quotes the source before its message.
        return f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1]:.200}"
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(results, expected, strict=True)]
    return None if np.max(errors) <= tolerance else f"its result is off by {np.max(errors):.2%}"


class SelfTest:
    """Runs cases on a device, passing their operands and results through an arena in RAM."""

    def __init__(self, cpu: Device, gpu: Gpu | None) -> None:
        self._cpu = cpu
        self._device = gpu or cpu
        self._host_arena = cpu.arena(_ARENA_NBYTES)
        self._arena = self._device.arena(_ARENA_NBYTES)
        self.scratch = self._arena[:_SCRATCH_NBYTES]
        self._used = _SCRATCH_NBYTES
        if gpu:
            gpu.attach(self._host_arena)

    def run(self, case: Case, kernels: Kernels) -> list[np.ndarray]:
        self._used = _SCRATCH_NBYTES
        return [self._get(result) for result in case(kernels, self._put)]

    def _put(self, array: np.ndarray) -> Array:
        span = slice(self._used, self._used + array.nbytes)
        self._used = round_up(span.stop, 256)
        self._host_arena[span] = np.frombuffer(array.tobytes(), np.uint8)
        if array.size:
            self._copy(self._arena[span], self._host_arena[span])
        views = {"float32": self._device.floats, "int32": self._device.integers, "int64": self._device.longs}
        return views.get(array.dtype.name, lambda data: data)(self._arena[span]).reshape(array.shape)

    def _get(self, floats: Array) -> np.ndarray:
        staging: np.ndarray = self._cpu.floats(self._host_arena)
        result = staging[: math.prod(floats.shape)].reshape(floats.shape)
        self._copy(result, floats)
        return result.copy()

    def _copy(self, target: Array, source: Array) -> None:
        self._device.queue.copy(target, source)
        self._cpu.queue.wait(self._device.queue.record())
