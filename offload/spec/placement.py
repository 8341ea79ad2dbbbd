"""Where the units are in memory, and how much of it each one takes."""

from collections.abc import Mapping
from dataclasses import dataclass

from offload.sizes import round_up
from offload.spec.model import Unit
from offload.spec.tensors import TensorInfo
from offload.system import IO_ALIGNMENT


@dataclass(frozen=True)
class Placement:
    """Offsets in the arena. A unit with no home is streamed; a buffer holds such units of one stage."""

    homes: Mapping[Unit, int]
    buffers: tuple[int, ...]


def extent(tensor: TensorInfo) -> range:
    """The whole blocks of its file that a tensor touches, which is what a direct read must fetch."""
    return range(
        tensor.offset // IO_ALIGNMENT * IO_ALIGNMENT, round_up(tensor.offset + tensor.nbytes, IO_ALIGNMENT)
    )


def footprint(*units: Unit) -> int:
    return sum(len(extent(linear.weight)) for unit in units for linear in unit.linears)
