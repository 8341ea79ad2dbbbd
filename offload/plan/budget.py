"""From what the user asked for and what the machine has, to the memory that a plan may use."""

import logging

from offload.device.limits import Limits
from offload.sizes import GIB, format_size

logger = logging.getLogger(__name__)

_MARGIN_SHARE, _MAX_MARGIN_NBYTES = 0.1, 2 * GIB  # of the free memory, left for other programs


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
