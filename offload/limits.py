"""The memory and cores that this process may use, under any control group that it is in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from offload import system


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
