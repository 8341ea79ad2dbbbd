"""Gets small arrays, such as block tables, into a device's memory."""

import numpy as np

from offload.ops.device import Array, Device
from offload.sizes import round_up

_ALIGNMENT = 16  # Triton compiles a kernel anew for each alignment of its pointers.


class Staging:
    """The CPU's staging has nothing to do, since the arrays are in RAM already."""

    def put(self, *arrays: np.ndarray) -> tuple[Array, ...]:
        return arrays

    def clear(self) -> None:
        """Declare that the device has finished with everything that was put."""


class Uploads(Staging):
    """Packs arrays into pinned RAM, and sends them to the GPU in one copy.

    After `clear`, arrays of the same shapes get the same addresses again.
    """

    def __init__(self, gpu: Device, in_ram: Array, on_gpu: Array) -> None:
        self._queue = gpu.queue
        self._in_ram = in_ram
        self._on_gpu = on_gpu
        self._used = 0
        self._views = {"float32": gpu.floats, "int32": gpu.integers, "int64": gpu.longs}

    def put(self, *arrays: np.ndarray) -> tuple[Array, ...]:
        start = self._used
        placed = []
        for array in arrays:
            span = slice(self._used, self._used + array.nbytes)
            self._in_ram[span] = array.reshape(-1).view(np.uint8)
            placed.append(self._views[array.dtype.name](self._on_gpu[span]).reshape(array.shape))
            self._used = round_up(span.stop, _ALIGNMENT)
        self._queue.copy(self._on_gpu[start : self._used], self._in_ram[start : self._used])
        return tuple(placed)

    def clear(self) -> None:
        self._used = 0
