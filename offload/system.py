"""Every call that differs between Linux, macOS and Windows."""

import contextlib
import ctypes
import errno
import functools
import io
import mmap
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import IO

import platformdirs
import psutil

from offload import win32

# Direct reads need their file offset, length and address to be multiples of the drive's block size.
IO_ALIGNMENT = 4096

PAGE_NBYTES = mmap.PAGESIZE
HUGE_PAGE_NBYTES = 2 << 20
# Other systems page memory out where Linux kills, and their figures for free memory are too rough to follow.
CAN_FOLLOW_FREE_RAM = sys.platform == "linux"

_SPARE_DESCRIPTORS = 64  # for libraries, caches and a server's sockets
_MADV_WIPEONFORK = 18  # Linux's
_M_ARENA_MAX = -8
_MINCORE_NBYTES = 256 << 20  # It gives a byte for each page, so a large arena is counted in pieces.
_PLATFORM: str = sys.platform
IS_WINDOWS = _PLATFORM == "win32"
CUDA_LIBRARY = "nvcuda.dll" if IS_WINDOWS else "libcuda.so.1"
DELETED_PREFIX = ".offload-deleted-"  # of the name that a deleted file may have on Windows while it is open


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Make a path absolute and expand `~`. Links, and the `~name` of an unknown user, stay as they are."""
    with contextlib.suppress(ValueError):  # No user has a name with a null or a surrogate.
        path = os.path.expanduser(path)  # noqa: PTH111 (pathlib's would raise)
    return Path(path).absolute()


def cache_folder() -> Path:
    return expand_path(os.environ.get("OFFLOAD_CACHE") or platformdirs.user_cache_dir("offload"))


def open_direct(path: Path) -> io.FileIO:
    """Open a file so that reads bypass the page cache. Raise `OSError` where that is refused."""
    if IS_WINDOWS:
        return win32.open_unbuffered(path)
    if _PLATFORM == "darwin":
        with contextlib.ExitStack() as on_error:
            file = on_error.enter_context(io.FileIO(path))
            set_direct(file, True)
            on_error.pop_all()
        return file
    if not hasattr(os, "O_DIRECT"):
        raise OSError("this system has no direct I/O")
    return io.FileIO(os.open(path, os.O_RDONLY | os.O_DIRECT))


def set_direct(file: io.FileIO, direct: bool) -> None:
    """Make an open file bypass the page cache, or use it again. Raise `OSError` where that is refused."""
    if IS_WINDOWS or not (_PLATFORM == "darwin" or hasattr(os, "O_DIRECT")):
        raise OSError("this system cannot change how an open file is cached")
    import fcntl

    if _PLATFORM == "darwin":
        fcntl.fcntl(file, fcntl.F_NOCACHE, int(direct))  # type: ignore[attr-defined]
    else:
        flags = fcntl.fcntl(file, fcntl.F_GETFL) & ~os.O_DIRECT
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT if direct else flags)


def open_random_access(path: Path) -> io.FileIO:
    """Open a file for small reads at random places, which read-ahead would only slow.

    Only `read_at` may read it. It can be renamed or deleted while it is open.
    """
    if IS_WINDOWS:
        return win32.open_unbuffered(path)
    file = io.FileIO(path)
    _advise(file, [0], 0, "POSIX_FADV_RANDOM")
    return file


def unique_name() -> str:
    """Return a random file name. On Windows, `tempfile` retries for hours in a folder that denies access."""
    return f"offload-{os.urandom(8).hex()}"


def open_temporary(folder: Path) -> io.FileIO:
    """Create a file that the system deletes when it is closed, or when the process ends in any way."""
    if IS_WINDOWS:
        return win32.create_temporary(folder / unique_name())
    return tempfile.TemporaryFile(buffering=0, prefix="offload-", dir=folder)


def read_at(file: io.FileIO, offset: int, target: memoryview) -> int:
    """Read once, perhaps less than `target` holds, and return the count. Threads may share the file."""
    if IS_WINDOWS:
        return win32.read_at(file, offset, target)
    return os.preadv(file.fileno(), [target], offset)


def c_function(name: str) -> int:
    """Return the address of a function of the C library, or of kernel32 on Windows."""
    library = win32.kernel32() if IS_WINDOWS else _libc()
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def native_descriptor(file: io.FileIO) -> int:
    """Return the number by which the system's own calls know a file, which on Windows is its handle."""
    return win32.handle_of(file.fileno()) if IS_WINDOWS else file.fileno()


def linux_call(number: int, *words: int) -> int:
    """Make a system call that Python does not wrap. Raise `OSError` if it fails, or on another system."""
    if _PLATFORM != "linux":
        raise OSError(errno.ENOSYS, "this system is not Linux")
    if re.search(rb"^Seccomp:\s*[^0\s]", Path("/proc/self/status").read_bytes(), re.MULTILINE):
        raise OSError(errno.EPERM, "a seccomp filter might kill the process for an unusual call")
    result: int = _libc().syscall(*map(ctypes.c_long, (number, *words)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def write_at(file: io.FileIO, offset: int, source: memoryview) -> int:
    """Write once, perhaps less than `source` holds, and return the count. Threads may share the file."""
    if IS_WINDOWS:
        return win32.write_at(file, offset, source)
    return os.pwrite(file.fileno(), source, offset)


def delete_file(path: Path) -> None:
    """Delete a file and free its name at once, even if it is open through `open_random_access`."""
    if IS_WINDOWS:  # Except on NTFS since Windows 10 1903, a deleted file keeps its name until it is closed.
        path = path.rename(path.with_name(DELETED_PREFIX + os.urandom(8).hex()))
    path.unlink()


def change_time_ns(file: Path | int) -> int:
    """Return when a file last changed in any way. Unlike the time of its last write, no copy keeps this."""
    return win32.change_time_ns(file) if IS_WINDOWS else os.stat(file).st_ctime_ns  # noqa: PTH116


def sync(file: IO[bytes]) -> None:
    """Wait until what was written to the file would survive a power failure."""
    file.flush()
    os.fsync(file.fileno())
    if _PLATFORM == "darwin":  # there, fsync leaves the data in the drive's own cache
        import fcntl

        with contextlib.suppress(OSError):  # not every file system supports it
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined]


def sync_folder(folder: Path) -> None:
    """Wait until the folder's entries would survive a power failure."""
    with contextlib.suppress(OSError):  # not every system supports it, and Windows does not need it
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_broken_pipe(error: OSError) -> bool:
    """Return whether a write failed because its reader has gone."""
    return error.errno == errno.EPIPE or (IS_WINDOWS and error.errno == errno.EINVAL)


def mount_of(path: Path) -> tuple[str, str]:
    """Return the device that holds a path and the type of its file system, or empty strings if unknown."""
    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return (innermost.device, innermost.fstype) if innermost else ("", "")


def mount_points() -> set[Path]:
    """Return the folders at which file systems are mounted, without touching any of them."""
    return {Path(mount.mountpoint) for mount in psutil.disk_partitions(all=True)}


def is_in_ram(path: Path) -> bool:
    """Return whether files at a path would be kept in RAM, as on tmpfs."""
    return mount_of(path)[1] in ("tmpfs", "ramfs", "devtmpfs")


def prefetch_page_cache(file: io.FileIO, offsets: Iterable[int], nbytes: int) -> None:
    """Have the system start reading so many bytes at each offset, where it can."""
    _advise(file, offsets, nbytes, "POSIX_FADV_WILLNEED")


def drop_page_cache(file: io.FileIO, offset: int, nbytes: int) -> None:
    """Evict a range from the page cache, which a cyclic scan would fill with pages that it never reuses."""
    _advise(file, [offset], nbytes, "POSIX_FADV_DONTNEED")


def _advise(file: io.FileIO, offsets: Iterable[int], nbytes: int, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only a hint, and not every system takes it
        descriptor = file.fileno()
        for offset in offsets:
            os.posix_fadvise(descriptor, offset, nbytes, getattr(os, advice))


def map_memory(nbytes: int) -> mmap.mmap:
    """Map private memory, in huge pages if possible: direct reads into small pages run at half the speed."""
    if IS_WINDOWS:
        return mmap.mmap(-1, nbytes)
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        # With pages of 16 or 64 KiB, a huge one has 32 or 512 MiB, which is too coarse for a budget.
        memory.madvise(mmap.MADV_HUGEPAGE if PAGE_NBYTES == 4096 else mmap.MADV_NOHUGEPAGE)
    if _PLATFORM == "linux":
        # A forked child would keep each page that we give back or overwrite, and has no use for any.
        with contextlib.suppress(OSError):
            memory.madvise(_MADV_WIPEONFORK)
    return memory


def release_memory(address: int, nbytes: int) -> None:
    """Give the whole huge pages in a span of `map_memory` back to Linux. They then read as zeros."""
    start = address + -address % HUGE_PAGE_NBYTES  # The kernel would fill a part of one in again.
    stop = (address + nbytes) // HUGE_PAGE_NBYTES * HUGE_PAGE_NBYTES
    if start < stop:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


def count_resident(address: int, nbytes: int) -> int:
    """Return how many bytes of a mapping are in RAM, on Linux. Those that it does not tell of count."""
    num_absent = 0
    for start in range(0, nbytes, _MINCORE_NBYTES):
        size = min(_MINCORE_NBYTES, nbytes - start)
        pages = ctypes.create_string_buffer(-(-size // PAGE_NBYTES))
        if _libc().mincore(ctypes.c_void_p(address + start), ctypes.c_size_t(size), pages) == 0:
            num_absent += pages.raw.count(0)
    return max(nbytes - num_absent * PAGE_NBYTES, 0)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def map_shared(descriptor: int, offset: int, nbytes: int) -> mmap.mmap:
    return mmap.mmap(descriptor, nbytes, offset=offset)


def max_pinned_nbytes() -> int:
    """Return how much RAM may be pinned. Windows lends GPUs half, and other calls fail once that is gone."""
    is_windows = IS_WINDOWS or "microsoft" in platform.release().lower()
    return int(psutil.virtual_memory().total * (0.4 if is_windows else 1))


def trim_heap() -> None:
    """Give freed memory back to the system, which glibc does not do by itself."""
    if _PLATFORM == "linux":
        with contextlib.suppress(AttributeError, OSError):
            _libc().malloc_trim(0)


def use_one_heap() -> None:
    """Have new threads allocate from glibc's main arena, the only one that `trim_heap` can wholly trim."""
    if _PLATFORM == "linux":
        with contextlib.suppress(AttributeError, OSError):
            _libc().mallopt(_M_ARENA_MAX, 1)


def resident_nbytes() -> int:
    return _process(os.getpid()).memory_info().rss


@functools.lru_cache(maxsize=1)
def _process(process_id: int) -> psutil.Process:
    return psutil.Process(process_id)


def mapped_file_nbytes() -> int:
    """Return how much of the resident memory is pages of files, such as libraries. Only Linux says."""
    return int(getattr(_process(os.getpid()).memory_info(), "shared", 0))


def free_address_space() -> int | None:
    """Return how much more the process may map under `ulimit -v`, or None if there is no such limit."""
    if _PLATFORM != "linux":  # Other systems do not enforce it.
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return (
        None if limit == resource.RLIM_INFINITY else max(limit - _process(os.getpid()).memory_info().vms, 0)
    )


def room_for_files(count: int) -> int:
    """Return how many of `count` more files may be opened, raising the soft limit if that is in the way."""
    if IS_WINDOWS:
        return count
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = _process(os.getpid()).num_fds() + _SPARE_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or taken + count <= soft:
        return count
    wanted = max(soft, taken) + count  # The program keeps the room that it had.
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(OSError, ValueError):  # macOS has a maximum below its hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    return min(count, soft - taken)


def peak_resident_nbytes() -> int:
    if IS_WINDOWS:
        return int(psutil.Process().memory_info().peak_wset)  # type: ignore[attr-defined]
    # Linux's getrusage would include the peak of the process that started this one.
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if _PLATFORM == "darwin" else 1024)


def format_time(moment: datetime, format: str) -> str:
    """Format a time as glibc's `strftime` does, in which `%-d` is a day with no padding."""
    if IS_WINDOWS:
        format = re.sub(r"%[%-]", lambda match: match[0].replace("-", "#"), format)
    return moment.strftime(format)


def processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text("ascii", "replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def others_busy_s() -> float:
    """Return a clock that advances by 1 in each second in which other processes keep all processors busy."""
    times = psutil.cpu_times()
    return float(times.user + times.system - time.process_time()) / (os.cpu_count() or 1)


def usable_cores() -> int:
    """Count the physical cores that this process may use. Hyperthreads add nothing to the CPU kernels."""
    # A kernel ends when its slowest thread does, so Apple's efficiency cores are left out.
    if _PLATFORM == "darwin" and (num_fast := _sysctl("hw.perflevel0.physicalcpu")):
        return num_fast
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    return min(allowed, psutil.cpu_count(logical=False) or logical)


def arm_features() -> set[str]:
    """Return which of "dotprod" and "i8mm" this 64-bit ARM processor has."""
    if _PLATFORM == "darwin":
        found = _sysctl("hw.optional.arm.FEAT_DotProd"), _sysctl("hw.optional.arm.FEAT_I8MM")
    elif _PLATFORM == "win32":
        is_present = ctypes.WinDLL("kernel32").IsProcessorFeaturePresent  # type: ignore[attr-defined]
        found = is_present(43), is_present(66)  # PF_ARM_V82_DP_ and _I8MM_INSTRUCTIONS_AVAILABLE
    elif _PLATFORM == "linux":  # It lists only what every core has.
        hwcap, hwcap2 = _libc().getauxval(16), _libc().getauxval(26)  # AT_HWCAP and AT_HWCAP2
        found = hwcap & 1 << 20, hwcap2 & 1 << 13  # HWCAP_ASIMDDP and HWCAP2_I8MM
    else:
        return set()
    return {name for name, is_found in zip(("dotprod", "i8mm"), found, strict=True) if is_found}


def _sysctl(name: str) -> int:
    """Return one of macOS's integer settings, or 0 if it has none of that name."""
    value = ctypes.c_int(0)
    nbytes = ctypes.c_size_t(ctypes.sizeof(value))
    _libc().sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(nbytes), None, ctypes.c_size_t(0))
    return value.value
