"""Lists the NVIDIA GPUs through NVML, which is far cheaper than importing torch."""

import contextlib
import os
from typing import NamedTuple

import pynvml


class Card(NamedTuple):
    name: str
    total_nbytes: int
    free_nbytes: int


def nvidia_cards() -> dict[str, Card]:
    """Return the GPUs by UUID. There are none without a driver, or if CUDA_VISIBLE_DEVICES hides them all."""
    cards: dict[str, Card] = {}
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return cards
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        for index in range(pynvml.nvmlDeviceGetCount()):
            # The count includes cards that are forbidden or lost, and under WSL a name may not be text.
            with contextlib.suppress(pynvml.NVMLError, UnicodeDecodeError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                name = pynvml.nvmlDeviceGetName(handle)
                cards[pynvml.nvmlDeviceGetUUID(handle)] = Card(name, memory.total, memory.free)
    return cards
