"""Running a command cold and under a memory cap, and timing or throttling the drive. Linux only."""

import mmap
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

_READ_NBYTES = 8 << 20


class Killed(RuntimeError):
    """As a process is that passes its cap."""


@dataclass(frozen=True)
class Run:
    stdout: str
    stderr: str
    seconds: float
    peak_nbytes: int  # resident, as the kernel reports it to the parent


def run(
    command: Sequence[object],
    *,
    cap_nbytes: int | None = None,
    cold: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> Run:
    """Raises if the command fails or is killed. `cold` is first evicted from the page cache."""
    if cold:
        evict(cold)
    with (
        memory_cap(cap_nbytes) if cap_nbytes else nullcontext() as members,
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as stderr,
    ):
        joining = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', members] if members else []
        # A child's peak starts at its parent's, so ours is reset to what is resident now.
        Path("/proc/self/clear_refs").write_text("5")
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, [*joining, *command])),
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env={**os.environ, **(env or {})},
        )
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except BaseException:
            process.kill()
            process.wait()
            raise
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        said = stderr.read().decode(errors="replace")
        if process.returncode:
            kind = Killed if process.returncode == -signal.SIGKILL else RuntimeError
            raise kind(f"{command[0]} ended with status {process.returncode}:\n{said[-2000:]}")
        return Run(stdout.read().decode(), said, seconds, usage.ru_maxrss * 1024)


def evict(path: Path) -> None:
    for file in path.iterdir() if path.is_dir() else [path]:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def memory_cap(nbytes: int) -> Iterator[Path]:
    """A cgroup inside this process's own, in which the page cache counts. Yields its list of members."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in groups:
        parent = Path("/sys/fs/cgroup/memory" + groups["memory"])
        limit, no_swap = "memory.limit_in_bytes", "memory.swappiness"
    else:
        parent, limit, no_swap = Path("/sys/fs/cgroup" + groups[""]), "memory.max", "memory.swap.max"
    group = parent / f"offload-benchmark-{os.getpid()}"
    try:
        if "memory" not in groups:
            parent = _delegate_memory(parent)
            group = parent / group.name
        group.mkdir()
    except OSError as error:
        raise SystemExit(
            f"Cannot make a memory cgroup in {parent}: {error.strerror}. Run as root, or under "
            "`systemd-run --user --scope -p Delegate=yes`."
        ) from error
    try:
        (group / limit).write_text(str(nbytes))
        if (group / no_swap).exists():
            (group / no_swap).write_text("0")
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


def _delegate_memory(own: Path) -> Path:
    """In cgroup v2 a group with capped children may hold no process, so this one moves into a leaf."""
    leaf = "offload-harness"
    if own.name == leaf:
        return own.parent
    (own / leaf).mkdir(exist_ok=True)
    (own / leaf / "cgroup.procs").write_text(str(os.getpid()))
    (own / "cgroup.subtree_control").write_text("+memory")
    return own


@contextmanager
def throttled(bytes_per_s: int, *paths: Path) -> Iterator[None]:
    """Limits this process's reads, and its children's, from the drives of those paths. Needs cgroup v1."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "blkio" not in groups:
        raise SystemExit("Throttling reads needs the blkio controller of cgroup v1.")
    parent = Path("/sys/fs/cgroup/blkio" + groups["blkio"])
    (group := parent / f"offload-benchmark-{os.getpid()}").mkdir()
    try:
        for path in paths:
            number = path.stat().st_dev
            device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
            drive = (device.parent if (device / "partition").exists() else device) / "dev"
            limit = f"{drive.read_text().strip()} {bytes_per_s}"
            (group / "blkio.throttle.read_bps_device").write_text(limit)
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (parent / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()


def disk_bytes_per_s(path: Path) -> float:
    """The better of two and four threads reading all of `path` directly. A part might fit a drive's cache."""
    nbytes = path.stat().st_size
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def rate(num_threads: int) -> float:
        buffers = [mmap.mmap(-1, 2 * _READ_NBYTES, flags=mmap.MAP_PRIVATE) for _ in range(num_threads)]
        for buffer in buffers:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            buffer.write(bytes(len(buffer)))

        def read(thread: int) -> int:
            offsets = range(thread * _READ_NBYTES, nbytes, num_threads * _READ_NBYTES)
            target = memoryview(buffers[thread])[:_READ_NBYTES]
            return sum(os.preadv(descriptor, [target], offset) for offset in offsets)

        start = time.perf_counter()
        with ThreadPoolExecutor(num_threads) as threads:
            return sum(threads.map(read, range(num_threads))) / (time.perf_counter() - start)

    try:
        return max(rate(2), rate(4))
    finally:
        os.close(descriptor)
