"""Converting a slice of a tensor from the source's format to a block format, by way of float32."""

import math
from dataclasses import replace

import numpy as np

from offload.backends.cpu import jit
from offload.backends.cpu.kernels import CpuKernels
from offload.checkpoint.pack_reader import Bytes
from offload.checkpoint.reader import Reader
from offload.errors import ModelError
from offload.ops.linear import SCALE_BLOCK
from offload.pack.contents import TensorSlice
from offload.pack.quantize import Floats, Quantizer
from offload.quant.formats import TensorInfo
from offload.sizes import ceil_div


class SliceEncoder:
    def __init__(self, reader: Reader, num_threads: int, floats: Floats) -> None:
        self._reader = reader
        self._floats = floats
        self._kernels = CpuKernels(num_threads, exact=True)
        self._quantizer = Quantizer(num_threads)

    def encode(self, slice: TensorSlice, data: Bytes, out: Bytes) -> Bytes:
        """Quantize `data` into `out`, and return the part of `out` that was filled."""
        item, source = slice.item, slice.item.source
        floats = self._floats[: len(slice.weights)].reshape(-1, source.shape[-1])
        out = out[: item.format.nbytes(floats.size)]
        with jit.report_compilation():
            self._kernels.dequantize(data.reshape(len(floats), -1), source.format, floats)
        if item.scales:
            self._apply_scales(floats, item.scales, slice.weights.start // source.shape[-1], source.shape[-2])
        importance = None
        if vector := item.importance:
            importance = self._read_floats(vector.tensor)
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
        """Multiply by FP8 block scales. `floats` are rows of a stack of matrices, each `height` rows tall."""
        bands_per_matrix = ceil_div(height, SCALE_BLOCK)
        matrices, rows = np.divmod(np.arange(first_row, first_row + len(floats)), height)
        indices = matrices * bands_per_matrix + rows // SCALE_BLOCK
        width = ceil_div(floats.shape[1], SCALE_BLOCK)
        by_band = replace(scales, shape=(math.prod(scales.shape) // width, width))
        values = self._read_floats(by_band.rows(int(indices[0]), int(indices[-1]) + 1))[indices - indices[0]]
        for column in range(width):
            floats[:, column * SCALE_BLOCK : (column + 1) * SCALE_BLOCK] *= values[:, column, None]

    def _read_floats(self, tensor: TensorInfo) -> Floats:
        data = np.empty(tensor.nbytes, np.uint8)
        values = np.empty(math.prod(tensor.shape), np.float32)
        self._reader.read(tensor.path, tensor.offset, data.data)
        with jit.report_compilation():
            self._kernels.dequantize(data.reshape(1, -1), tensor.format, values.reshape(1, -1))
        return values.reshape(tensor.shape)
