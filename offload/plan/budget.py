"""From what the user asked for and what the machine has, to the memory that a plan may use."""

import logging

from offload.device.limits import Limits
from offload.sizes import GIB, MIB, format_size

logger = logging.getLogger(__name__)

_MARGIN_SHARE, _MAX_MARGIN_NBYTES = 0.1, 2 * GIB  # of the free memory, left for other programs
_DESKTOP_SHARE, _MIN_DESKTOP_NBYTES, _MAX_DESKTOP_NBYTES = (
    0.05,
    512 * MIB,
    GIB,
)  # of a card's, for new windows


def ram_budget(asked_nbytes: int | None, limits: Limits, process_nbytes: int) -> int:
    """A ceiling on the whole process, which holds `process_nbytes` already."""
    if asked_nbytes is None:
        return (
            process_nbytes
            + limits.free_nbytes
            - min(int(limits.free_nbytes * _MARGIN_SHARE), _MAX_MARGIN_NBYTES)
        )
    if asked_nbytes <= limits.total_nbytes:
        return asked_nbytes
    budget = ram_budget(None, limits, process_nbytes)
    logger.warning(
        "--ram is more than the %s that this process can have; using at most %s.",
        format_size(limits.total_nbytes),
        format_size(budget),
    )
    return budget


def vram_budget(asked_nbytes: int | None, free_nbytes: int, process_nbytes: int) -> int:
    """The same for a GPU, which has no swap: more than is free can never be had."""
    margin = min(max(int(free_nbytes * _DESKTOP_SHARE), _MIN_DESKTOP_NBYTES), _MAX_DESKTOP_NBYTES)
    budget = max(process_nbytes + free_nbytes - margin, 0)
    if asked_nbytes is None:
        return budget
    if asked_nbytes <= process_nbytes + free_nbytes:
        return asked_nbytes
    logger.warning(
        "--vram is more than the %s that is free on the GPU; using at most %s.",
        format_size(process_nbytes + free_nbytes),
        format_size(budget),
    )
    return budget
