"""The memory and cores that this process may use under its control groups, and the budgets that follow."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from offload import system
from offload.sizes import GIB, MIB, format_size

logger = logging.getLogger(__name__)

# A default budget leaves this share of the free memory, within these bounds, to other programs.
_RAM_MARGIN_SHARE = 0.1
_MAX_RAM_MARGIN = 2 * GIB
_VRAM_MARGIN_SHARE = 0.05
_MIN_VRAM_MARGIN = 512 * MIB
_MAX_VRAM_MARGIN = GIB


@dataclass(frozen=True)
class HostLimits:
    total_nbytes: int
    free_nbytes: int  # in addition to what the process holds now
    num_cores: int


def host_limits(root: Path = Path("/")) -> HostLimits:
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for group in _groups(root, "memory"):
        for limit in _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
            words = _words(group / "memory.stat")
            stats = dict(zip(words[::2], words[1::2], strict=False))
            reclaimable = int(stats.get("total_inactive_file", stats.get("inactive_file", 0)))
            total = min(total, limit)
            free = min(free, max(limit - used + reclaimable, 0))
    cores = system.usable_cores()
    for group in _groups(root, "cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:  # With no quota, only the period is a number.
                cores = min(cores, math.ceil(quota / period))
    return HostLimits(total, free, cores)


def ram_budget(asked_nbytes: int | None, limits: HostLimits, process_nbytes: int) -> int:
    """Return the ceiling on the RAM of the whole process, which already holds `process_nbytes`."""
    if asked_nbytes is not None and asked_nbytes <= limits.total_nbytes:
        return asked_nbytes
    margin = min(int(limits.free_nbytes * _RAM_MARGIN_SHARE), _MAX_RAM_MARGIN)
    budget = process_nbytes + limits.free_nbytes - margin
    if asked_nbytes is not None:
        message = "--ram is more than the %s that this process can have; using at most %s."
        logger.warning(message, format_size(limits.total_nbytes), format_size(budget))
    return budget


def vram_budget(asked_nbytes: int | None, free_nbytes: int, process_nbytes: int) -> int:
    """Return the ceiling on the process's VRAM. A GPU has no swap, so no more than is free can be had."""
    available = process_nbytes + free_nbytes
    if asked_nbytes is not None and asked_nbytes <= available:
        return asked_nbytes
    margin = min(max(int(free_nbytes * _VRAM_MARGIN_SHARE), _MIN_VRAM_MARGIN), _MAX_VRAM_MARGIN)
    budget = max(available - margin, 0)
    if asked_nbytes is not None:
        message = "--vram is more than the %s that is free on the GPU; using at most %s."
        logger.warning(message, format_size(available), format_size(budget))
    return budget


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of the process's cgroup and its parents, in v1 and v2. Some may not exist."""
    for line in _words(root / "proc/self/cgroup", separator="\n"):
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            # In a container the mount's root is the group itself, whatever the name says.
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Return the numbers in a cgroup's files, leaving out "max" and -1, which both mean no limit."""
    return [int(word) for name in names for word in _words(group / name) if word.isdigit()]


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in path.read_text("utf-8", "surrogateescape").split(separator) if word]
    except OSError:
        return []
