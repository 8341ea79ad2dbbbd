"""From a slice's bytes in the source to its bytes in a block format."""

import math

import numpy as np
from numpy.typing import NDArray

from offload.checkpoint import Reader
from offload.checkpoint.frames import Bytes
from offload.errors import ModelError
from offload.kernels.cpu import CpuKernels, jit
from offload.pack.quantize import Quantizer
from offload.pack.slices import Slice
from offload.spec.parts import Vector

Floats = NDArray[np.float32]


class Encoder:
    def __init__(self, reader: Reader, num_threads: int, floats: Floats) -> None:
        self._reader, self._floats = reader, floats
        self._kernels, self._quantizer = CpuKernels(num_threads, exact=True), Quantizer(num_threads)

    def encode(self, slice: Slice, data: Bytes, out: Bytes) -> Bytes:
        """Returns the part of `out` that it filled."""
        item, source = slice.item, slice.item.source
        floats = self._floats[: len(slice.weights)].reshape(-1, source.shape[-1])
        out = out[: item.format.nbytes(floats.size)]
        with jit.explained():
            self._kernels.decode(data.reshape(len(floats), -1), source.format, floats)
        importance = self._values(item.importance) if item.importance else None
        try:
            self._quantizer.encode(floats, item.format, out.reshape(len(floats), -1), importance)
        except ValueError as error:
            raise ModelError(
                f"{source.name} in {source.path} cannot be quantized: {error}. "
                "Get the model's files again, or use --compress zstd."
            ) from error
        return out

    def close(self) -> None:
        self._kernels.close()
        self._quantizer.close()

    def _values(self, vector: Vector) -> Floats:
        tensor = vector.tensor
        data, values = np.empty(tensor.nbytes, np.uint8), np.empty(math.prod(tensor.shape), np.float32)
        self._reader.read(tensor.path, tensor.offset, data.data)
        with jit.explained():
            self._kernels.decode(data.reshape(1, -1), tensor.format, values.reshape(1, -1))
        values = values.reshape(tensor.shape)
        return vector.adjust(values) if vector.adjust else values
