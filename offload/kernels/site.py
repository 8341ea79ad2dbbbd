"""The places that compute, each with its kernels and its working memory."""

from collections.abc import Mapping
from dataclasses import dataclass

from offload.device import Array, Queue
from offload.kernels.interface import Kernels
from offload.spec.placement import Tier
from offload.spec.rope import Rope
from offload.spec.tensors import TensorInfo


@dataclass(frozen=True)
class Site:
    tier: Tier
    queue: Queue
    kernels: Kernels
    floats: Mapping[str, Array]  # by their names in the ledger
    vectors: Mapping[TensorInfo | Rope, Array]

    def buffer(self, name: str, num_rows: int, width: int) -> Array:
        return self.floats[name][: num_rows * width].reshape(num_rows, width)


class Sites(dict[Tier, Site]):
    def cross(self, target: Array, source: Array) -> None:
        """Copy from one site to the other, in step with the work of both. Afterwards the GPU is idle."""
        queue = self[Tier.GPU].queue
        queue.copy(target, source)
        self[Tier.CPU].queue.wait(queue.record())
