"""Access to raw memory from kernels, where an address is an int64."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from offload.backends.cpu.jit import native
from offload.backends.cpu.vectors import F32, I8, I32, Emitter, Value, emitted
from offload.ops.device import Array

LINE_NBYTES = 64  # a cache line

_EMPTY = np.empty(0, np.float32)


def or_empty(vector: Array | None) -> Array:
    """Replace None with an empty vector, so that numba needs no second version of the kernel."""
    return _EMPTY if vector is None else vector


@native
def address_of(array: Any) -> int:
    return types.int64(array.ctypes.data)  # type: ignore[no-any-return]


@emitted(types.CPointer(types.float32))
def float_pointer(e: Emitter, address: Value) -> Value:
    return address.wrap(address.pointer(F32))


@emitted(types.CPointer(types.int32))
def integer_pointer(e: Emitter, address: Value) -> Value:
    return address.wrap(address.pointer(I32))


@emitted()
def copy(e: Emitter, target: Value, source: Value, nbytes: Value) -> None:
    cgutils.raw_memcpy(e.builder, target.pointer(I8), source.pointer(I8), nbytes.raw, 1)


@emitted()
def clear(e: Emitter, target: Value, nbytes: Value) -> None:
    cgutils.memset(e.builder, target.pointer(I8), nbytes.raw, 0)


@emitted()
def prefetch_lines(e: Emitter, address: Value, count: Value) -> None:
    with e.loop(count) as line:
        (address + line * LINE_NBYTES).prefetch(level=2)


@emitted(types.int64)
def zero_padded(e: Emitter, source: Value, nbytes: Value, full_nbytes: Value, spare: Value) -> Value:
    """Return `source` if its `nbytes` reach `full_nbytes`, and otherwise a zero-padded copy in `spare`.

    Zero bytes decode to zero weights in every format, so no kernel needs code for a partial span.
    """
    short = nbytes.compare("<", full_nbytes)
    with e.when(short):
        cgutils.raw_memcpy(e.builder, spare.pointer(I8), source.pointer(I8), nbytes.raw, 1)
        cgutils.memset(e.builder, (spare + nbytes).pointer(I8), (full_nbytes - nbytes).raw, 0)
    return spare.where(short, source)
