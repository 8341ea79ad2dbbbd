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
    free_nbytes: int  # beyond what the process holds now
    num_cores: int


def host_limits(root: Path = Path("/")) -> HostLimits:
    memory = psutil.virtual_memory()
    total, free, cores = memory.total, memory.available, system.usable_cores()
    for group in _groups(root, "memory"):
        for limit in _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
            words = _words(group / "memory.stat")
            stats = dict(zip(words[::2], words[1::2], strict=False))
            reclaimable = int(stats.get("total_inactive_file", stats.get("inactive_file", 0)))
            total, free = min(total, limit), min(free, max(limit - used + reclaimable, 0))
    for group in _groups(root, "cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:  # with no quota, only the period is a number
                cores = min(cores, math.ceil(quota / period))
    return HostLimits(total, free, cores)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The process's own group and its parents, in cgroup v1 and v2. Not all of them need exist."""
    for line in _words(root / "proc/self/cgroup", separator="\n"):
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            # In a container the mount's root is the group itself, whatever the name says.
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Leaves out "max" and -1, which both mean no limit."""
    return [int(word) for name in names for word in _words(group / name) if word.isdigit()]


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in path.read_text("utf-8", "surrogateescape").split(separator) if word]
    except OSError:
        return []
