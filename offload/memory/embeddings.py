"""Tensors that are read a row at a time and decoded: embeddings, on demand, and the small vectors."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offload.checkpoint.reader import Reader
from offload.errors import ModelError
from offload.layers.model import ModelSpec
from offload.layers.ngram_memory import NgramTable
from offload.ops.attention import Rope
from offload.ops.device import Array
from offload.ops.kernels import Kernels
from offload.ops.linear import Vector
from offload.quant.formats import TensorInfo


class EmbeddingReader:
    def __init__(self, reader: Reader, kernels: Kernels, staging: Array) -> None:
        self._reader, self._kernels, self._staging = reader, kernels, staging
        self._hashes: dict[NgramTable, list[np.ndarray]] = {}

    def fetch(self, tensor: TensorInfo, rows: Sequence[int], out: Array) -> None:
        """Decode those rows into `out`, which holds at most a micro-batch."""
        self._gather([(tensor, row) for row in rows], out)

    def fetch_ngrams(self, table: NgramTable, ngrams: np.ndarray, out: Array) -> None:
        """Each row of `ngrams` is a token, then those before it. Its rows of the table lie side by side."""
        if table not in self._hashes:
            self._hashes[table] = self._constants(table)
        multipliers, moduli, first_rows = self._hashes[table]
        hashes = np.bitwise_xor.accumulate(ngrams * multipliers, axis=1)[:, 1:]
        rows = hashes.repeat(table.num_rows // hashes.shape[1], axis=1) % moduli + first_rows
        starts = list(itertools.accumulate((shard.shape[0] for shard in table.shards), initial=0))
        indices = ((bisect.bisect(starts, row) - 1, row) for row in rows.ravel().tolist())
        self._gather([(table.shards[n], row - starts[n]) for n, row in indices], out.reshape(rows.size, -1))

    def load_vectors(self, spec: ModelSpec, floats: Array) -> None:
        """Fill `floats` as `spec.vector_spans` lays it out."""
        views = vector_views(spec, floats)
        for key, view in views.items():
            if isinstance(key, Vector):
                for tensor, part in zip(key.tensors, view.reshape(len(key.tensors), 1, -1), strict=True):
                    self.fetch(replace(tensor, shape=part.shape), [0], part)
                if key.adjust:
                    view[:] = key.adjust(view.reshape(key.tensor.shape)).ravel()
            else:
                view[:] = key.frequencies / views[key.divisors] if key.divisors else key.frequencies

    def _gather(self, rows: Sequence[tuple[TensorInfo, int]], out: Array) -> None:
        """The tensors have one width and format."""
        row_nbytes, format = rows[0][0].row_nbytes, rows[0][0].format
        data = self._staging[: len(rows) * row_nbytes].reshape(len(rows), row_nbytes)
        for (tensor, row), target in zip(rows, data, strict=True):
            self._reader.read(tensor.path, tensor.offset + row * row_nbytes, memoryview(target))
        self._kernels.dequantize(data, format, out)

    def _constants(self, table: NgramTable) -> list[np.ndarray]:
        _, moduli, first_rows = constants = [self._integers(each) for each in table.constants]
        room = sum(shard.shape[0] for shard in table.shards) - first_rows
        if not ((first_rows >= 0) & (moduli > 0) & (moduli <= room)).all():
            raise ModelError(
                "The model's n-gram hashes point outside its table. Get the model's files again."
            )
        return constants

    def _integers(self, source: TensorInfo | tuple[int, ...]) -> np.ndarray:
        if isinstance(source, tuple):
            return np.array(source, np.int64)
        values = np.empty(source.shape, "<i8")
        self._reader.read(source.path, source.offset, values.data.cast("B"))
        return values


def vector_views(spec: ModelSpec, floats: Array) -> dict[Vector | Rope, Array]:
    return {key: floats[span.start : span.stop] for key, span in spec.vector_spans.items()}
