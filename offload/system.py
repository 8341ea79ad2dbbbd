"""Every call that differs between Linux, macOS and Windows."""

import contextlib
import ctypes
import errno
import io
import mmap
import os
import platform
import re
import sys
import tempfile
import threading
import weakref
from datetime import datetime
from pathlib import Path
from typing import IO

import platformdirs
import psutil

# Direct reads need their file offset, length and address to be multiples of the drive's block size.
IO_ALIGNMENT = 4096

_PLATFORM: str = sys.platform
_SEEK_LOCKS: weakref.WeakKeyDictionary[io.FileIO, threading.Lock] = weakref.WeakKeyDictionary()


def expanded(path: str | os.PathLike[str]) -> Path:
    """Absolute, with `~` as the user's home. Links stay as they are, and so does an unknown user."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (pathlib's would raise)


def cache_folder() -> Path:
    return expanded(os.environ.get("OFFLOAD_CACHE") or platformdirs.user_cache_dir("offload"))


def open_direct(path: Path) -> io.FileIO:
    """Open a file so that reads bypass the page cache. Raises OSError where that is refused."""
    if _PLATFORM == "win32":
        return _open_direct_windows(path)
    if _PLATFORM == "darwin":
        return _open_direct_macos(path)
    if not hasattr(os, "O_DIRECT"):
        raise OSError("this system has no direct I/O")
    return io.FileIO(os.open(path, os.O_RDONLY | os.O_DIRECT))


def set_direct(file: io.FileIO, direct: bool) -> None:
    """Make an open file bypass the page cache, or use it again. Raises OSError where that is refused."""
    if _PLATFORM == "win32" or not (_PLATFORM == "darwin" or hasattr(os, "O_DIRECT")):
        raise OSError("this system cannot change how an open file is cached")
    import fcntl

    if _PLATFORM == "darwin":
        f_nocache = 48
        fcntl.fcntl(file, f_nocache, int(direct))
    else:
        flags = fcntl.fcntl(file, fcntl.F_GETFL) & ~os.O_DIRECT
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT if direct else flags)


def _open_direct_macos(path: Path) -> io.FileIO:
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(io.FileIO(path))
        set_direct(file, True)
        on_error.pop_all()
    return file


def _open_direct_windows(path: Path) -> io.FileIO:
    import msvcrt

    create_file = ctypes.WinDLL("kernel32").CreateFileW  # type: ignore[attr-defined]
    create_file.restype = ctypes.c_ssize_t
    generic_read, share_read, open_existing, no_buffering = ctypes.c_uint32(0x80000000), 1, 3, 0x20000000
    handle = create_file(str(path), generic_read, share_read, None, open_existing, no_buffering, None)
    if handle == -1:
        raise OSError("unbuffered reads are not allowed")
    return io.FileIO(msvcrt.open_osfhandle(handle, os.O_RDONLY))  # type: ignore[attr-defined]


def open_scattered(path: Path) -> io.FileIO:
    """Open a file for small reads at random places, which read-ahead would only slow."""
    file = io.FileIO(path)
    _advise(file, 0, 0, "POSIX_FADV_RANDOM")
    return file


def unique_name() -> str:
    """On Windows, `tempfile` takes a folder's refusal for a clash of names, and tries others for hours."""
    return f"offload-{os.urandom(8).hex()}"


def open_temporary(folder: Path) -> io.FileIO:
    """A new file, which the system deletes when it is closed, or when the process ends in any way."""
    if _PLATFORM != "win32":
        return tempfile.TemporaryFile(buffering=0, prefix="offload-", dir=folder)
    delete_on_close = os.O_TEMPORARY  # type: ignore[attr-defined]
    return io.FileIO(
        folder / unique_name(), "x+", opener=lambda name, flags: os.open(name, flags | delete_on_close, 0o600)
    )


def read_at(file: io.FileIO, offset: int, target: memoryview) -> int:
    """One read, which may be short. Threads may share the file."""
    if _PLATFORM != "win32" and hasattr(os, "preadv"):
        return os.preadv(file.fileno(), [target], offset)
    with _SEEK_LOCKS.setdefault(file, threading.Lock()):
        file.seek(offset)
        return file.readinto(target) or 0


def write_at(file: io.FileIO, offset: int, source: memoryview) -> int:
    """One write, which may be short. Threads may share the file."""
    if _PLATFORM != "win32":
        return os.pwrite(file.fileno(), source, offset)
    with _SEEK_LOCKS.setdefault(file, threading.Lock()):
        file.seek(offset)
        return file.write(source)


def sync(file: IO[bytes]) -> None:
    """Return once what was written would outlast a loss of power."""
    file.flush()
    os.fsync(file.fileno())
    if _PLATFORM == "darwin":  # whose fsync leaves it in the drive's own cache
        import fcntl

        f_fullfsync = 51
        with contextlib.suppress(OSError):  # not every file system can
            fcntl.fcntl(file, f_fullfsync)


def sync_folder(folder: Path) -> None:
    """The same for the names in it."""
    with contextlib.suppress(OSError):  # not every system can, and Windows need not
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write failed because nobody reads any more."""
    return error.errno == errno.EPIPE or (_PLATFORM == "win32" and error.errno == errno.EINVAL)


def mount_of(path: Path) -> tuple[str, str]:
    """The device that holds it, and the type of its file system. Empty if the system does not say."""
    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return (innermost.device, innermost.fstype) if innermost else ("", "")


def drop_cached(file: io.FileIO, offset: int, nbytes: int) -> None:
    """Keep a cyclic scan from filling the page cache with pages that would be evicted before their reuse."""
    _advise(file, offset, nbytes, "POSIX_FADV_DONTNEED")


def _advise(file: io.FileIO, offset: int, nbytes: int, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only a hint, and not every system takes it
        os.posix_fadvise(file.fileno(), offset, nbytes, getattr(os, advice))


def map_memory(nbytes: int) -> mmap.mmap:
    """Private memory, in huge pages if possible: direct reads into small pages run at half the speed."""
    if _PLATFORM == "win32":
        return mmap.mmap(-1, nbytes)
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def max_pinned_nbytes() -> int:
    """Windows shares half of its RAM with GPUs, and once all of that is pinned, fails other calls too."""
    is_windows = _PLATFORM == "win32" or "microsoft" in platform.release().lower()
    return int(psutil.virtual_memory().total * (0.4 if is_windows else 1))


def trim_heap() -> None:
    """Give freed memory back to the system, which glibc does not do by itself."""
    if _PLATFORM == "linux":
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)


def resident_nbytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_nbytes() -> int:
    if _PLATFORM == "win32":
        return int(psutil.Process().memory_info().peak_wset)  # type: ignore[attr-defined]
    # Linux's getrusage would include the peak of the process that started this one.
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if _PLATFORM == "darwin" else 1024)


def format_time(moment: datetime, format: str) -> str:
    """As glibc's `strftime`, in which `%-d` is a day with no padding."""
    if _PLATFORM == "win32":
        format = re.sub(r"%[%-]", lambda match: match[0].replace("-", "#"), format)
    return moment.strftime(format)


def processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text("ascii", "replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def usable_cores() -> int:
    """Physical cores that this process may run on. A core's second thread adds nothing to these kernels."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    return min(allowed, psutil.cpu_count(logical=False) or logical)
