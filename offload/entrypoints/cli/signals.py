"""Ending on Ctrl-C and its like. The command unwinds, so that nothing half made is left, and says nothing.

Every such signal raises KeyboardInterrupt, the one exception that libraries both let pass and act on.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

Handler = Callable[[int, FrameType | None], object]

# Only Windows has SIGBREAK, and only it lacks SIGHUP.
ENDING: list[int] = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]
UNWINDING_S = 5.0

_statuses = {number: 128 + number for number in ENDING}
_received: int | None = None


@contextmanager
def ending() -> Iterator[None]:
    """Around all that the process does."""
    sys.unraisablehook = _on_unraisable
    _handle(ENDING, _unwind)
    try:
        yield
    finally:
        _handle(ENDING, lambda number, _: leave(_received or number))
        if _received:  # whatever the exception has been turned into on its way, such as an ImportError
            leave(_received)


def expect(number: int) -> None:
    """That signal is the usual way to end this command, so its status is 0."""
    _statuses[number] = 0


def leave(number: int) -> NoReturn:
    """Without waiting for download threads, which would hold up an ordinary exit."""
    os._exit(_statuses[number])


def _handle(numbers: Iterable[int], handler: Handler) -> None:
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, or in a shell's background job
            signal.signal(number, handler)


@contextmanager
def handled(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    with ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.getsignal(number))
            _handle([number], handler)
        yield


@contextmanager
def surviving_ctrl_c() -> Iterator[None]:
    """It ends only this block. The other signals still end the command."""
    with suppress(KeyboardInterrupt), handled([signal.SIGINT], signal.default_int_handler):
        yield
    if _received:
        raise KeyboardInterrupt


def _unwind(number: int, _: FrameType | None) -> None:
    global _received
    if not _received:  # another would break into the clearing up, and wrappers often send two
        _received, deadline = number, threading.Timer(UNWINDING_S, leave, [number])
        deadline.daemon = True
        deadline.start()
        raise KeyboardInterrupt


def _on_unraisable(unraisable: Any) -> None:
    """Python drops an interrupt that lands in a finalizer or a compiler's callback. The next call gets it."""

    def interrupt(frame: FrameType, *_: object) -> None:
        if frame.f_code is not _on_unraisable.__code__:
            raise KeyboardInterrupt  # which also removes this function

    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.setprofile(interrupt)
    elif not _received:  # what an interrupt left half made may fail in its finalizer
        sys.__unraisablehook__(unraisable)
