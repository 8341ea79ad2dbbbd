"""Making MXFP4 blocks from the two tensors that safetensors keeps them in."""

import functools
from typing import Any

from offload.device import Array
from offload.kernels.cpu.jit import cached
from offload.kernels.cpu.memory import address_of
from offload.kernels.cpu.vectors import I8, Emitter, Value, emitted


@functools.cache
def joiner() -> Any:
    """Not the pool's: blocks must be made in order, each behind the quants that are still to be read."""
    return cached(_join)


def _join(scales: Array, quants: Array, out: Array) -> None:
    _make_blocks(address_of(scales), address_of(quants), address_of(out), len(scales))


@emitted()
def _make_blocks(e: Emitter, scales: Value, quants: Value, out: Value, count: Value) -> None:
    with e.loop(count) as block:
        neighbours = (quants + block * 16).load(I8, 16)
        even, odd = neighbours & 15, neighbours >> 4
        low, high = (even.pick((first + n // 2 + n % 2 * 16 for n in range(16)), odd) for first in (0, 8))
        (out + block * 17).store((scales + block).load(I8))
        (out + block * 17 + 1).store(low | high << 4)
