"""Exits quietly on Ctrl-C and similar signals. The command unwinds first, so nothing half made is left.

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
EXIT_SIGNALS: list[int] = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]
UNWIND_TIMEOUT_S = 5.0  # After this long, the process exits even if it is still unwinding.

_exit_statuses = {number: 128 + number for number in EXIT_SIGNALS}
_received: int | None = None


@contextmanager
def exit_on_signal() -> Iterator[None]:
    """Make the exit signals unwind this block and then end the process. It wraps the whole command."""
    sys.unraisablehook = _on_unraisable
    _install(EXIT_SIGNALS, _unwind)
    try:
        yield
    finally:
        _install(EXIT_SIGNALS, lambda number, _: exit_now(_received or number))
        if _received:  # The KeyboardInterrupt may have become another exception, such as an ImportError.
            exit_now(_received)


def treat_as_success(number: int) -> None:
    """Exit with status 0 on this signal, because it is the usual way to end the command."""
    _exit_statuses[number] = 0


def exit_now(number: int) -> NoReturn:
    """Exit without waiting for download threads, which would hold up an ordinary exit."""
    os._exit(_exit_statuses[number])


@contextmanager
def handling(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    with ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.getsignal(number))
            _install([number], handler)
        yield


@contextmanager
def suppress_ctrl_c() -> Iterator[None]:
    """Let Ctrl-C end only this block. The other signals still end the command."""
    with suppress(KeyboardInterrupt), handling([signal.SIGINT], signal.default_int_handler):
        yield
    if _received:
        raise KeyboardInterrupt


def _install(numbers: Iterable[int], handler: Handler) -> None:
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup and background jobs ignore some signals.
            signal.signal(number, handler)


def _unwind(number: int, _: FrameType | None) -> None:
    global _received
    if not _received:  # A second signal would interrupt the cleanup, and wrappers often send two.
        _received = number
        deadline = threading.Timer(UNWIND_TIMEOUT_S, exit_now, [number])
        deadline.daemon = True
        deadline.start()
        raise KeyboardInterrupt


def _on_unraisable(unraisable: Any) -> None:
    """Raise again, at the next call, an interrupt that Python dropped in a finalizer or a callback.

    Signalling again would not do: `_thread.interrupt_main` takes effect inside this hook, where the interrupt
    is dropped once more, and a timer would let the command run on. A profile function fires just after it.
    """

    def interrupt(frame: FrameType, *_: object) -> None:
        if frame.f_code is not _on_unraisable.__code__:
            raise KeyboardInterrupt  # Raising also removes this profile function.

    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.setprofile(interrupt)
    elif not _received:  # After an interrupt, half-made objects may fail in their finalizers.
        sys.__unraisablehook__(unraisable)
