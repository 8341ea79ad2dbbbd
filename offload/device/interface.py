"""The seam between the pipeline and the hardware that runs it."""

from typing import Any, Protocol, TypeAlias

# A device's own kind of array: numpy's on the CPU. Code outside the device and its kernels only slices,
# reshapes and indexes one, which every array library spells alike.
Array: TypeAlias = Any


class Event(Protocol):
    """A point in a device's queue of work. One exists only as the result of `Device.record`."""


class Device(Protocol):
    def arena(self, nbytes: int) -> Array:
        """Page-aligned bytes. They take up memory once written, and until nothing refers to them."""

    def floats(self, span: Array) -> Array:
        """A span of an arena, viewed as float32."""

    def copy(self, target: Array, source: Array) -> None:
        """Queue a copy between arrays of one shape, either of which may be the host's."""

    def record(self) -> Event:
        """Mark the end of the work queued so far."""

    def wait(self, event: Event) -> None:
        """Block the calling thread until the work before `event` is done."""
