"""Standard streams that are closed, full or unread. Lost output ends a command; lost notices do not."""

import contextlib
import errno
import io
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TextIO

from offload import system
from offload.errors import OffloadError, UsageError
from offload.inputs import decode_text
from offload.sizes import MIB, format_size

# A prompt on standard input, as editors and shells save it.


logger = logging.getLogger(__name__)

MAX_NBYTES = 16 * MIB
_PATIENCE_S = 3


def read_stdin() -> str:
    """Empty if it is a terminal or closed."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    reminder = threading.Timer(_PATIENCE_S, logger.warning, ["Waiting for standard input to end."])
    data = b""
    try:
        reminder.start()
        with piped() as stream:
            data = stream.read(MAX_NBYTES + 1)
    finally:
        reminder.cancel()
    if len(data) > MAX_NBYTES:
        raise UsageError(f"Standard input is over {format_size(MAX_NBYTES)}, more than any context holds.")
    return decode_text(data, "Standard input")


@contextlib.contextmanager
def piped() -> Iterator[BinaryIO]:
    """The block ends quietly if it is open for writing only, as under nohup."""
    with contextlib.suppress(AttributeError, OSError):  # Windows has no such mode, or only for pipes
        os.set_blocking(sys.stdin.fileno(), True)  # or a pause would pass for its end
    try:
        yield sys.stdin.buffer
    except OSError as error:
        if error.errno != errno.EBADF:
            raise OffloadError(
                f"Standard input cannot be read: {error.strerror}. Check its source."
            ) from error


_DEFUSED = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"},  # their pictures: ␛
    **dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}"),
    ord("\r"): "",
}


def defused(text: str) -> str:
    """Without its control characters, no text can drive a terminal, however it is split into tokens."""
    return text.translate(_DEFUSED)


def guard() -> None:
    # A closed one's number would go to the next file to be opened, and what libraries print would land there.
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(descriptor)
    # A reply is any Unicode, whatever the locale says.
    sys.stdout = _text(_Outlet(sys.stdout, 1, _lose_output), "utf-8", "replace")
    sys.stderr = _text(_Outlet(sys.stderr, 2), getattr(sys.stderr, "encoding", "utf-8"), "backslashreplace")


class _Outlet(io.RawIOBase):
    """Writes all or drops it, so that nothing is left to fail again as Python exits."""

    def __init__(
        self, stream: TextIO | None, descriptor: int, fail: Callable[[OSError], None] | None = None
    ) -> None:
        binary = stream.buffer if stream else io.FileIO(descriptor, "w", closefd=False)
        self._raw: Any = getattr(binary, "raw", binary)  # a Windows console's is no plain file
        self.name, self._fail = descriptor, fail

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.name

    def isatty(self) -> bool:
        return bool(self._raw.isatty())

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest:
                if not (count := self._raw.write(rest)):  # another program has made it non-blocking
                    time.sleep(0.01)
                rest = rest[count or 0 :]
        except OSError as error:
            fail, self._fail = self._fail, None
            if fail:
                fail(error)
        return len(data)


def _text(outlet: _Outlet, encoding: str, errors: str) -> TextIO:
    return io.TextIOWrapper(outlet, encoding, errors, newline="\n", write_through=True)


def _lose_output(error: OSError) -> None:
    if system.is_broken_pipe(error):  # the reader has had enough
        raise SystemExit(1)
    raise OffloadError(f"Standard output cannot be written: {error.strerror}. Send it elsewhere.") from error
