"""From a slice's bytes in the source to its bytes in a block format."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from offload.backends.cpu import jit
from offload.backends.cpu.kernels import CpuKernels
from offload.checkpoint.pack_reader import Bytes
from offload.checkpoint.reader import Reader
from offload.errors import ModelError
from offload.ops.linear import SCALE_BLOCK
from offload.pack.contents import Slice
from offload.pack.quantize import Quantizer
from offload.quant.formats import TensorInfo
from offload.sizes import ceil_div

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
            self._kernels.dequantize(data.reshape(len(floats), -1), source.format, floats)
        if item.scales:
            self._apply_scales(floats, item.scales, slice.weights.start // source.shape[-1], source.shape[-2])
        importance = None
        if vector := item.importance:
            importance = self._values(vector.tensor)
            importance = vector.adjust(importance) if vector.adjust else importance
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

    def _apply_scales(self, floats: Floats, scales: TensorInfo, first_row: int, height: int) -> None:
        """`floats` are rows of a stack of matrices of that height."""
        bands = ceil_div(height, SCALE_BLOCK)
        matrices, rows = np.divmod(np.arange(first_row, first_row + len(floats)), height)
        indices = matrices * bands + rows // SCALE_BLOCK
        width = ceil_div(floats.shape[1], SCALE_BLOCK)
        by_band = replace(scales, shape=(math.prod(scales.shape) // width, width))
        values = self._values(by_band.rows(int(indices[0]), int(indices[-1]) + 1))[indices - indices[0]]
        for column in range(width):
            floats[:, column * SCALE_BLOCK : (column + 1) * SCALE_BLOCK] *= values[:, column, None]

    def _values(self, tensor: TensorInfo) -> Floats:
        data, values = np.empty(tensor.nbytes, np.uint8), np.empty(math.prod(tensor.shape), np.float32)
        self._reader.read(tensor.path, tensor.offset, data.data)
        with jit.explained():
            self._kernels.dequantize(data.reshape(1, -1), tensor.format, values.reshape(1, -1))
        return values.reshape(tensor.shape)
