"""Chooses the self-test's cases, runs them on a backend and on the reference, and compares the results."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

import offload.backends.selftest.sparse_cases  # noqa: F401  It adds its cases to `CASES`.
from offload.backends.selftest.cases import CASES, Case, Harness, Put
from offload.backends.selftest.fused_cases import FUSED_CASES
from offload.layers.base import find, signature
from offload.layers.model import ModelSpec
from offload.layers.outline import outline
from offload.ops.device import Array, Device, Gpu, Tier
from offload.ops.kernels import Kernels
from offload.ops.linear import WeightKind
from offload.ops.program import Launch
from offload.quant.formats import F32, Format
from offload.sizes import MIB, round_up

BoundCase = Callable[[Kernels, Put], list[Array]]  # returns the arrays to compare

_ARENA_NBYTES = 48 * MIB
_SCRATCH_NBYTES = 4 * MIB
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 3e-2  # These are relative. A wrong kernel is off by about 1.


class KernelNeeds(NamedTuple):
    """One operand of each sort. A case keeps what chooses its kernel, and scales down the rest."""

    cache_format: Format
    operands: Sequence[object]
    bits: int | None = None  # set if the KV cache is compressed

    @classmethod
    def of(cls, spec: ModelSpec, cache_format: Format, bits: int | None = None) -> Self:
        """Collect the operands of everything that the model launches."""
        layouts = [mixer.kv_layout(cache_format, bits, 0) for mixer in spec.mixers]
        parts = outline(spec, layouts).ops, spec.mixers  # A convolution is launched with its arrays alone.
        types: dict[type[object], None] = dict.fromkeys(map(type, cls.all(cache_format).operands))
        distinct = {signature(part, shapes=False): part for kind in types for part in find(kind, parts)}
        describe = {method: case.describe for case in FUSED_CASES for method in case.methods if case.describe}
        on_gpu = outline(spec, layouts, Tier.GPU, Tier.GPU).ops
        launches = (op for op in on_gpu if isinstance(op, Launch) and op.kernel in describe)
        fused = dict.fromkeys(describe[op.kernel](*op.arguments, **op.keywords) for op in launches)
        return cls(cache_format, [*spec.kinds, *distinct.values(), *fused], bits)

    @classmethod
    def all(cls, cache_format: Format, bits: int | None = None) -> Self:
        return cls(cache_format, [sample for case in CASES for sample in case.samples], bits)

    @property
    def kinds(self) -> list[WeightKind]:
        return [operand for operand in self.operands if isinstance(operand, WeightKind)]

    def cases(self, *, on_cpu: bool) -> Iterator[tuple[str, BoundCase]]:
        """Yield each case with each operand of its type, after the name of the kernel that it tests."""
        for case in CASES:
            if case.cpu_only and not on_cpu:
                continue
            if not case.samples:
                yield case.name, partial(self._run, case, ())
            for operand in self.operands:
                if type(operand) in map(type, case.samples):
                    yield case.name.format(operand), partial(self._run, case, (operand,))

    def _run(self, case: Case, operands: tuple[object, ...], kernels: Kernels, put: Put) -> list[Array]:
        test = Harness(kernels, put, self.cache_format, self.bits)
        case.run(test, *operands)
        return test.results


def failed_kernels(
    kernels: Kernels, needs: KernelNeeds, cpu: Device, gpu: Gpu | None
) -> Iterator[tuple[str, str]]:
    """Yield the name of each kernel that is wrong or does not run, with the reason."""
    exact = needs.cache_format == F32 and not needs.bits
    tolerance = _EXACT_TOLERANCE if exact else _ROUNDED_TOLERANCE
    self_test = SelfTest(cpu, gpu)
    kernels.use_scratch(self_test.scratch)
    failed = set()
    for name, case in needs.cases(on_cpu=gpu is None):
        if name not in failed and (reason := _check(self_test, case, kernels, tolerance)):
            failed.add(name)
            yield name, reason


def _check(self_test: "SelfTest", case: BoundCase, kernels: Kernels, tolerance: float) -> str | None:
    from offload.backends.reference.kernels import ReferenceKernels  # Nothing else here needs torch.

    expected = case(ReferenceKernels(), np.copy)
    try:
        results = self_test.run(case, kernels)
    except Exception as error:  # The compilers' errors have no common base class.
        lines = str(error).strip().splitlines() or [""]  # A compiler quotes the source before its message.
        return f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1]:.200}"
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(results, expected, strict=True)]
    worst = np.max(errors, initial=0)  # Unlike `max`, this keeps a NaN.
    return None if worst <= tolerance else f"its result is off by {worst:.2%}"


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

    def run(self, case: BoundCase, kernels: Kernels) -> list[np.ndarray]:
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
