"""A program is the flat list of operations that one sweep performs, on fixed addresses.

Layers emit it once for each placement and batch shape. Whatever differs between two such sweeps, such as
positions and block tables, lies in buffers that are refilled before the program runs again.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from offload.ops.device import Array, Tier
from offload.ops.moe import ExpertWeights, ResidentExperts


class Launch(NamedTuple):
    """Call a method of `Kernels` on a device."""

    device: Tier
    kernel: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]


class Copy(NamedTuple):
    """Queue a copy over the bus, in order with the GPU's kernels."""

    target: Array
    source: Array


class Wait(NamedTuple):
    """Block the host until the GPU has finished everything that is queued on it."""


class RunExperts(NamedTuple):
    """Resolve the router's choices to where the experts lie, run them, and sum each token's results."""

    device: Tier
    layer: Hashable  # the MoE unit
    weights: ExpertWeights
    x: Array  # [tokens, hidden]
    topk_ids: Array  # [tokens, top_k], in RAM
    topk_weights: Array  # the same
    inner: Array  # scratch, with a row for each pair of a micro-batch
    mixed: Array  # the same
    results: Array  # scratch, with a row for each pair of the sweep
    out: Array  # [tokens, hidden]
    # The next MoE layer, and the experts that its router would choose for this layer's input.
    prefetch: tuple[Hashable, Array] | None
    resident: ResidentExperts | None  # If all are in RAM, a compiled program needs no help from Python.


class Call(NamedTuple):
    """Return to Python, for example to wait for the disk. `action` is given the sweep that is running."""

    action: Callable[[Any], object]


class Poll(NamedTuple):
    """Stop here if the sweep was cancelled. Each unit begins with one."""

    work: int  # the unit's multiplications, by which an executor may skip polls that are close together


Op = Launch | Copy | Wait | RunExperts | Call | Poll
Program = Sequence[Op]


@runtime_checkable
class ProgramCompiler(Protocol):
    def compile(self, program: Program) -> Program:
        """Return an equivalent program in which each run of launches is one `Call` into native code."""


class Recorder:
    """Stands in for a device's `Kernels`, and appends each call to a program instead of making it."""

    def __init__(self, device: Tier, program: list[Op]) -> None:
        self._device = device
        self._program = program

    def __getattr__(self, kernel: str) -> Callable[..., None]:
        def record(*arguments: Any, **keywords: Any) -> None:
            self._program.append(Launch(self._device, kernel, arguments, keywords))

        return record
