"""The places that compute, each with its kernels and its working memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from offload.ops.attention import Rope
from offload.ops.device import Array, Device, Queue, Tier
from offload.ops.kernels import Kernels
from offload.ops.linear import Norm, NormWeights, Vector
from offload.ops.recurrent import DeltaRule, RuleWeights
from offload.sizes import round_up

_ALIGNMENT = 16  # a kernel is compiled anew for each


class Staging:
    """Makes small arrays readable at a site. In RAM they already are."""

    def put(self, *arrays: np.ndarray) -> tuple[Array, ...]:
        return arrays

    def clear(self) -> None:
        """The site has finished with all that was put."""


class Uploads(Staging):
    """Packs them into `here`, in RAM, and sends them to `there` in one copy."""

    def __init__(self, gpu: Device, here: Array, there: Array) -> None:
        self._queue, self._here, self._there, self._used = gpu.queue, here, there, 0
        self._views = {"float32": gpu.floats, "int32": gpu.integers, "int64": gpu.longs}

    def put(self, *arrays: np.ndarray) -> tuple[Array, ...]:
        start, placed = self._used, []
        for array in arrays:
            span = slice(self._used, self._used + array.nbytes)
            self._here[span] = array.reshape(-1).view(np.uint8)
            placed.append(self._views[array.dtype.name](self._there[span]).reshape(array.shape))
            self._used = round_up(span.stop, _ALIGNMENT)
        self._queue.copy(self._there[start : self._used], self._here[start : self._used])
        return tuple(placed)

    def clear(self) -> None:
        self._used = 0


@dataclass(frozen=True, eq=False)
class DeviceContext:
    tier: Tier
    queue: Queue
    kernels: Kernels
    arena: Array
    as_floats: Callable[[Array], Array]
    floats: Mapping[str, Array]  # by their names in the ledger
    vectors: Mapping[Vector | Rope, Array]
    indices: Staging  # what lasts for a sweep
    routes: Staging  # and for one mixture
    _norms: dict[Norm, NormWeights] = field(default_factory=dict)

    def buffer(self, name: str, num_rows: int, width: int) -> Array:
        return self.floats[name][: num_rows * width].reshape(num_rows, width)

    def vector(self, key: Vector | Rope | None) -> Array | None:
        return key and self.vectors[key]

    def norm(self, norm: Norm) -> NormWeights:
        if norm not in self._norms:
            self._norms[norm] = NormWeights(norm, self.vector(norm.weight), self.vector(norm.bias))
        return self._norms[norm]

    def rule(self, rule: DeltaRule) -> RuleWeights:
        return RuleWeights(rule, self.vectors[rule.decay], self.vectors[rule.decay_bias])


class DeviceContexts(dict[Tier, DeviceContext]):
    def cross(self, target: Array, source: Array) -> None:
        """Copy from one site to the other, in step with the work of both. Afterwards the GPU is idle."""
        queue = self[Tier.GPU].queue
        queue.copy(target, source)
        self[Tier.CPU].queue.wait(queue.record())

    def bring(self, x: Array, source: DeviceContext, target: DeviceContext, name: str) -> Array:
        """`x`, or if the sites differ, its copy in the target's buffer of that name."""
        if source is target:
            return x
        there = target.buffer(name, *x.shape)
        self.cross(there, x)
        return there
