"""Compiling kernels on first use, and caching them on disk."""

import contextlib
import functools
import hashlib
import logging
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.core.registry import cpu_target

from offload import system
from offload.backends.sources import source_digest
from offload.errors import OffloadError

logger = logging.getLogger(__name__)

# Sums may be reordered and fused, but NaN and infinity must survive to be reported.
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract"},
    "no_cfunc_wrapper": True,
}


def native(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled code calls.

    It cannot allocate, and so does not count references to its arrays, which threads would contend for.
    """
    return numba.njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function)


def cached(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and cache it on disk. Its qualified name must be unique."""
    folder = _cache_folder()
    if folder is None:
        return numba.njit(**_OPTIONS)(function)
    # numba reads the setting as it decorates; other users of numba keep their own.
    previous = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = previous


class _CompileNotice(event.Listener):  # type: ignore[misc]
    was_logged = False  # in this process

    def on_start(self, _: object) -> None:
        if not _CompileNotice.was_logged:
            _CompileNotice.was_logged = True
            logger.info("Compiling kernels for this processor. Later runs reuse them.")

    def on_end(self, _: object) -> None:
        pass


@contextlib.contextmanager
def report_compilation() -> Iterator[None]:
    """Log a notice if anything is compiled, and turn a failure of the cache into an `OffloadError`."""
    try:
        with event.install_listener("numba:compile", _CompileNotice()):
            yield
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise OffloadError(
            f"The kernel cache in {_cache_folder()} cannot be used ({error}). Make room on that disk, "
            "delete the folder, or set OFFLOAD_CACHE to another."
        ) from error


@functools.cache
def _cache_folder() -> Path | None:
    # The key covers every source that shapes a kernel: numba notices edits only in the function's own file.
    key = numba.__version__, cpu_target.target_context.codegen().magic_tuple(), source_digest()
    folder = system.cache_folder() / "kernels" / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        system.open_temporary(folder).close()
    except OSError as error:
        logger.warning(
            "Cannot write to %s (%s), so kernels are compiled at every start. "
            "Set OFFLOAD_CACHE to another folder.",
            folder,
            error.strerror,
        )
        return None
    return folder
