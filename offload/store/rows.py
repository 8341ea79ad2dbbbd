"""Tensors that are read a row at a time and decoded: embeddings, on demand, and the small vectors."""

from collections.abc import Sequence

from offload.checkpoint import Reader
from offload.device import Array
from offload.kernels.interface import Kernels
from offload.spec.model import ModelSpec
from offload.spec.rope import Rope
from offload.spec.tensors import TensorInfo


class RowStore:
    def __init__(self, reader: Reader, kernels: Kernels, staging: Array) -> None:
        self.nbytes_read = 0
        self._reader, self._kernels, self._staging = reader, kernels, staging

    def fetch(self, tensor: TensorInfo, rows: Sequence[int], out: Array) -> None:
        """Decode those rows into `out`, which holds at most a micro-batch."""
        row_nbytes = tensor.row_nbytes
        data = self._staging[: len(rows) * row_nbytes].reshape(len(rows), row_nbytes)
        for row, target in zip(rows, data, strict=True):
            self._reader.read(tensor.path, tensor.offset + row * row_nbytes, memoryview(target))
        self.nbytes_read += data.nbytes
        self._kernels.decode(data, tensor.format, out)

    def load_vectors(self, spec: ModelSpec, floats: Array) -> None:
        """Fill `floats` as `spec.vector_spans` lays it out."""
        views = vector_views(spec, floats)
        for key, view in views.items():
            if isinstance(key, TensorInfo):
                self.fetch(key, [0], view.reshape(1, -1))
            else:
                view[:] = key.frequencies / views[key.divisors] if key.divisors else key.frequencies


def vector_views(spec: ModelSpec, floats: Array) -> dict[TensorInfo | Rope, Array]:
    return {key: floats[span.start : span.stop] for key, span in spec.vector_spans.items()}
