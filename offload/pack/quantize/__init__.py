"""Encoding floats in the block formats."""

import functools
import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offload.kernels.cpu.jit import explained
from offload.kernels.cpu.memory import address_of
from offload.kernels.cpu.pool import Body, Pool, kernel
from offload.kernels.cpu.target import target
from offload.kernels.cpu.vectors import Emitter, Value, emitted
from offload.pack.quantize.search import TRIALS, Search, largest_weight
from offload.pack.quantize.tile import Tile, pieces_of
from offload.sizes import ceil_div
from offload.spec.tensors import Format

Floats = NDArray[np.float32]

_LEAST_COST = 0.1  # of a column, beside a mean of 1: a small gain may be there to tame a large input


class Quantizer:
    """One thread at a time may call `encode`."""

    def __init__(self, num_threads: int) -> None:
        self._pool = Pool(num_threads)

    def encode(
        self, floats: Floats, format: Format, out: NDArray[np.uint8], importance: Floats | None = None
    ) -> None:
        """From [rows, width] to [rows, format.nbytes(width)]. A row's bytes depend on no other row.

        `importance` is what each column's input was multiplied by, such as the weights of a norm.
        Raises `ValueError` for weights that the format cannot hold.
        """
        num_rows, width = floats.shape
        if format not in TRIALS or width % format.block_size:
            raise ValueError(f"rows of {width} weights cannot be quantized to {format}")
        _check_array(floats, np.float32, (num_rows, width))
        _check_array(out, np.uint8, (num_rows, format.nbytes(width)))
        _check_range(floats, format)
        arrays = floats.ctypes.data, out.ctypes.data, _costs(importance, width), pieces_of(format)
        with explained():
            encoder = _encoder(format, _source_digest())
            self._pool.run(encoder, ceil_div(num_rows, target().lanes), 1, *arrays, num_rows, width)

    def close(self) -> None:
        self._pool.close()


def _check_array(array: np.ndarray, dtype: type[np.generic], shape: tuple[int, ...]) -> None:
    if array.dtype != dtype or array.shape != shape or not array.flags.c_contiguous:
        raise TypeError(f"Expected contiguous {dtype.__name__} {shape}, not {array.dtype} {array.shape}.")


def _check_range(floats: Floats, format: Format) -> None:
    size = np.maximum(floats.max(initial=0), -floats.min(initial=0))
    if not np.isfinite(size):
        raise ValueError("some weights are NaN or infinite")
    if size > largest_weight(format):
        raise ValueError(f"a weight of size {size:.3g} is too large for {format}")


def _costs(importance: Floats | None, width: int) -> Floats:
    """Of a squared error in each column.

    An input's power goes with the square of its gain. The cube does better, because the channels with the
    largest gains tend to be large before the norm too.
    """
    if importance is None:
        return np.ones(width, np.float32)
    cubes = np.abs(importance.reshape(width), dtype=np.float64) ** 3
    if not np.isfinite(cubes).all():
        raise ValueError("some weights of the norm before it are NaN or infinite")
    return np.asarray(cubes / (cubes.mean() or 1) + _LEAST_COST, np.float32)


@functools.cache
def _source_digest() -> str:
    """Part of a kernel's name, since the key of their cache covers only `offload.kernels`."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:8]


@kernel
def _encoder(format: Format, _digest: str) -> Body:
    """A task is as many rows as a vector has lanes."""
    lanes = target().lanes

    @emitted()
    def encode_blocks(
        e: Emitter,
        workspace: Value,
        floats: Value,
        out: Value,
        costs: Value,
        pieces: Value,
        num_rows: Value,
        width: Value,
    ) -> None:
        tile, num_blocks = Tile(e, format, workspace), width // format.block_size
        with e.loop(num_blocks) as block:
            offset = block * (4 * format.block_size)
            tile.load(floats + offset, width * 4, num_rows)
            Search(e, tile, costs + offset).run()
            tile.store(out + block * format.block_nbytes, num_blocks * format.block_nbytes, num_rows, pieces)

    block_size, block_nbytes = format.block_size, format.block_nbytes

    def body(
        start: int,
        stop: int,
        workspace: int,
        floats: int,
        out: int,
        costs: Floats,
        pieces: NDArray[np.int32],
        num_rows: int,
        width: int,
    ) -> None:
        for row in range(start * lanes, stop * lanes, lanes):
            rows = floats + row * width * 4, out + row * (width // block_size) * block_nbytes
            count = min(num_rows - row, lanes)
            encode_blocks(workspace, *rows, address_of(costs), address_of(pieces), count, width)

    return body
