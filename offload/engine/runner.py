"""One sweep: from a batch to its logits."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from offload.checkpoint import Reader
from offload.device import Array, Device
from offload.kernels.interface import Kernels, Lease
from offload.models import Decoder
from offload.plan import Plan, chunk_tokens
from offload.spec.batch import Batch
from offload.spec.model import ModelSpec
from offload.store import Loader, RowStore, StateStore, WeightStore
from offload.trace import Trace


class Abandoned(Exception):
    """Nobody wants the rest of this sweep."""


class Runner:
    """Lays the plan out in one arena. Resident weights start loading at once."""

    def __init__(
        self, spec: ModelSpec, plan: Plan, device: Device, kernels: Kernels, reader: Reader, trace: Trace
    ) -> None:
        self.plan, self._trace = plan, trace
        self._token_s = (
            2 * sum(each.num_inputs * each.num_outputs for each in spec.linears) / kernels.peak_ops_per_s
        )
        arena = device.arena(plan.arena_nbytes)
        parts: dict[str, Array] = {name: arena[span] for name, span in plan.ledger.items()}
        floats = {name: device.floats(part) for name, part in parts.items()}
        kernels.use_scratch(parts["packed"])
        self._rows = RowStore(reader, kernels, parts["rows"])
        vectors = self._rows.load_vectors(spec.vectors, floats["vectors"])
        self._decoder = Decoder(
            spec, device, kernels, vectors, self._rows.fetch, floats, plan.micro_batch_tokens
        )
        self.state = StateStore(plan.layout, parts["shared"], plan.num_pages, kernels)
        self._loader = Loader(reader, device, trace)
        self._weights = WeightStore(spec, arena, vectors, self._loader, device, trace)
        self._placed = 0, plan.place(0)
        self._weights.arrange(self._placed[1])

    @property
    def nbytes_read(self) -> int:
        return self._loader.nbytes_read + self._rows.nbytes_read

    @property
    def chunk_tokens(self) -> int:
        return chunk_tokens(
            self.plan, self._weights.streamed_nbytes / self._loader.bytes_per_s, self._token_s
        )

    def prepare(self, timeout_s: float) -> tuple[int, int] | None:
        """Give the weights what the KV cache leaves. While they are loading, return bytes read and in all."""
        if self._placed[0] != self.state.nbytes:
            self._placed = self.state.nbytes, self.plan.place(self.state.nbytes)
        self._weights.arrange(self._placed[1])
        return self._weights.settle(timeout_s)

    def run(self, batch: Batch, abandoned: Callable[[], bool] = lambda: False) -> np.ndarray:
        """Logits, as [outputs, vocabulary]. The sequences' pages must be grown; nothing is committed."""
        while self.prepare(timeout_s=0.1):
            if abandoned():
                raise Abandoned
        start = time.perf_counter()
        logits = self._decoder.run(self.state.page(batch), self._leases(abandoned))
        self._trace.add("sweep", "sweep", start, tokens=len(batch))
        return logits

    def close(self) -> None:
        self._loader.close()

    def _leases(self, abandoned: Callable[[], bool]) -> Iterator[Lease]:
        for lease in self._weights.sweep():
            if abandoned():
                raise Abandoned
            start = time.perf_counter()
            yield lease
            self._trace.add("compute", lease.unit.name, start)
