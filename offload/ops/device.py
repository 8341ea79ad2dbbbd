"""The seam between the pipeline and the hardware that runs it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Protocol, TypeAlias

# A tier's own kind of array: numpy's in RAM, torch's on the GPU, a `FileSpan` on disk. Code outside the
# devices and their kernels only slices, reshapes, assigns, adds and multiplies in place, which numpy and
# torch spell alike.
Array: TypeAlias = Any


class QueueEvent(Protocol):
    """A point in a queue's work. One exists only as the result of `Queue.record`."""

    def query(self) -> bool:
        """Whether `synchronize` would return, or raise, at once."""

    def synchronize(self) -> None:
        """Block the calling thread until that work is done. Raises what the work met."""


class Queue(Protocol):
    """Work that may still be under way when the call that asked for it returns.

    Work is sure to follow only the events that its queue has waited for since the last `record`, and on a
    device's own queues, whatever was queued there before it.
    """

    def copy(self, target: Array, source: Array) -> None:
        """Both are contiguous and of one size."""

    def wait(self, event: QueueEvent) -> None:
        """May block the calling thread, if the queue cannot wait for that kind of event by itself."""

    def record(self) -> QueueEvent: ...

    def drain(self) -> None:
        """Return once the queue touches no memory. Work that has not begun may be dropped."""

    def traced(self, category: str, name: str) -> AbstractContextManager[object]:
        """Put the work that is queued meanwhile on the timeline."""


class Device(Protocol):
    @property
    def queue(self) -> Queue:
        """The one that its kernels run on."""

    def arena(self, nbytes: int) -> Array:
        """Aligned bytes, held until nothing refers to them."""

    def floats(self, span: Array) -> Array:
        """A span of an arena, viewed as float32."""

    def integers(self, span: Array) -> Array:
        """The same, as int32."""

    def longs(self, span: Array) -> Array:
        """The same, as int64."""


class Gpu(Device, Protocol):
    @property
    def uploads(self) -> Queue: ...

    @property
    def downloads(self) -> Queue: ...

    def attach(self, host_arena: Array) -> None:
        """Name the RAM that copies will come from and go to, so that it can be pinned."""

    def active(self) -> AbstractContextManager[object]:
        """Kernels may be launched only inside this. It turns the driver's errors into ours."""


class Storage(Protocol):
    """A file. Offsets, and the addresses and lengths of buffers, are multiples of `IO_ALIGNMENT`."""

    def read(self, offset: int, target: memoryview, nbytes: int) -> None:
        """At least `nbytes`: the file may end anywhere after those."""

    def write(self, offset: int, source: memoryview) -> None: ...


@dataclass(frozen=True, slots=True)
class FileSpan:
    """Bytes on disk. One that is read may end short of the last block of its target."""

    file: Storage
    offset: int
    nbytes: int
    name: str  # for the timeline

    def __len__(self) -> int:
        return self.nbytes

    def __getitem__(self, part: slice) -> "FileSpan":
        start, stop, _ = part.indices(self.nbytes)
        return replace(self, offset=self.offset + start, nbytes=stop - start)


class Tier(StrEnum):
    """Fastest first. The first two are also sites: places that compute."""

    GPU = "gpu"
    CPU = "cpu"
    DISK = "disk"
