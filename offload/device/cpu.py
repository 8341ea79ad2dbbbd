"""The CPU as a device. Its work is done when a call returns, so every event has already happened."""

import numpy as np

from offload import system
from offload.device.interface import Array, Event
from offload.errors import BudgetError
from offload.sizes import format_size


class CpuDevice:
    def arena(self, nbytes: int) -> Array:
        try:
            return np.frombuffer(system.map_memory(nbytes), np.uint8)
        except OSError as error:
            raise BudgetError(
                f"The system refused {format_size(nbytes)} of memory ({error.strerror}). Lower --ram."
            ) from error

    def floats(self, span: Array) -> Array:
        return span.view(np.float32)

    def copy(self, target: Array, source: Array) -> None:
        np.copyto(target, source)

    def record(self) -> Event:
        return object()

    def wait(self, event: Event) -> None:
        pass
