"""The one decoder: units outside, micro-batches inside."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from offload.device import Array, Device
from offload.kernels.interface import AttentionWeights, Kernels, Lease, Matrix, NormWeights, PagedBatch
from offload.sizes import ceil_div
from offload.spec.batch import Batch
from offload.spec.model import Attention, FeedForward, HeadBlock, ModelSpec, Norm, Residual
from offload.spec.tensors import TensorInfo

FetchRows = Callable[[TensorInfo, Sequence[int], Array], None]


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        device: Device,
        kernels: Kernels,
        vectors: Mapping[TensorInfo, Array],
        fetch_rows: FetchRows,
        buffers: Mapping[str, Array],  # float32, by their names in the ledger
        micro_batch_tokens: int,
    ) -> None:
        self._spec, self._device, self._kernels = spec, device, kernels
        self._fetch_rows, self._buffers, self._micro_batch_tokens = fetch_rows, buffers, micro_batch_tokens

        def bind(norm: Norm) -> NormWeights:
            return NormWeights(norm, norm.weight and vectors[norm.weight], norm.bias and vectors[norm.bias])

        self._final_norm = bind(spec.final_norm) if spec.final_norm else None
        self._norms: dict[Residual, NormWeights] = {
            unit: bind(unit.norm) for layer in spec.layers for unit in layer
        }
        self._mixers: dict[Attention, AttentionWeights] = {}
        for mixer, _ in spec.layers:
            frequencies = mixer.rope.frequencies if mixer.rope else None
            if mixer.rope and mixer.rope.divisors:
                frequencies = frequencies / vectors[mixer.rope.divisors]
            query_norm, key_norm = (
                bind(norm) if norm else None for norm in (mixer.query_norm, mixer.key_norm)
            )
            self._mixers[mixer] = AttentionWeights(mixer, frequencies, query_norm, key_norm)

    def run(self, paged: PagedBatch, leases: Iterable[Lease]) -> np.ndarray:
        """Logits, as [outputs of the batch, vocabulary], valid until the next sweep."""
        spec, batch = self._spec, paged.batch
        hidden, embedded = self._embed(batch)
        last = spec.layers[-1][1]
        logits = self._buffer("logits", len(batch.outputs), spec.vocab_size)
        for unit, matrices in leases:
            if unit is last:  # from here on, only the tokens whose logits are wanted matter
                hidden = self._gather(hidden, batch)
            if isinstance(unit, Residual):
                for first, x in self._micro_batches(hidden):
                    self._residual(unit, matrices, x, paged, first)
                if unit is last and self._final_norm:
                    self._kernels.normalize(hidden, self._final_norm, hidden)
            elif isinstance(unit, HeadBlock):
                self._project(hidden, matrices, logits, column=unit.first_token_id)
            elif unit is spec.project_in:
                self._project(embedded, matrices, hidden, accumulate=True)
            else:
                projected = self._buffer("projected", len(hidden), embedded.shape[1])
                self._project(hidden, matrices, projected)
                hidden = projected
        self._device.wait(self._device.record())
        return logits  # type: ignore[no-any-return]

    def _embed(self, batch: Batch) -> tuple[Array, Array]:
        """The hidden state, and the tokens' embeddings, which `project_in` has yet to add if there is one."""
        spec = self._spec
        hidden = embedded = self._buffer("hidden", len(batch), spec.hidden_size)
        if spec.project_in:
            embedded = self._buffer("embedded", len(batch), spec.token_embedding.shape[1])
            hidden[:] = 0
        for first, x in self._micro_batches(embedded):
            self._fetch_rows(spec.token_embedding, batch.token_ids[first : first + len(x)].tolist(), x)
        if spec.position_embedding:
            for first, x in self._micro_batches(hidden):
                rows = self._buffer("normed", *x.shape)
                self._fetch_rows(
                    spec.position_embedding, batch.positions[first : first + len(x)].tolist(), rows
                )
                x += rows
        return hidden, embedded

    def _residual(
        self, unit: Residual, matrices: Sequence[Matrix], x: Array, paged: PagedBatch, first: int
    ) -> None:
        kernels, normed = self._kernels, x
        if not unit.post_norm:
            normed = self._buffer("normed", *x.shape)
            kernels.normalize(x, self._norms[unit], normed)
        inner = self._buffer("inner", len(x), unit.inner_size)
        mixed = self._buffer("mixed", len(x), unit.output.num_inputs)
        kernels.linear(normed, matrices[:-1], inner)
        if isinstance(unit, Attention):
            kernels.attend(inner, self._mixers[unit], paged, first, mixed)
        else:
            assert isinstance(unit, FeedForward)
            kernels.activate(inner, unit.activation, mixed)
        kernels.linear(mixed, matrices[-1:], x, accumulate=True)
        if unit.post_norm:
            kernels.normalize(x, self._norms[unit], x)

    def _gather(self, hidden: Array, batch: Batch) -> Array:
        final = self._buffer("final", len(batch.outputs), self._spec.hidden_size)
        for row, token in enumerate(batch.outputs.tolist()):
            self._device.copy(final[row], hidden[token])
        return final

    def _project(
        self, x: Array, matrices: Sequence[Matrix], out: Array, *, column: int = 0, accumulate: bool = False
    ) -> None:
        for first, part in self._micro_batches(x):
            self._kernels.linear(
                part, matrices, out[first : first + len(part)], column=column, accumulate=accumulate
            )

    def _micro_batches(self, x: Array) -> Iterator[tuple[int, Array]]:
        """Of even sizes: a remainder of a few tokens would cost a whole pass over the unit."""
        count = ceil_div(len(x), self._micro_batch_tokens)
        for index in range(count):
            first = len(x) * index // count
            yield first, x[first : len(x) * (index + 1) // count]

    def _buffer(self, name: str, num_rows: int, width: int) -> Array:
        return self._buffers[name][: num_rows * width].reshape(num_rows, width)
