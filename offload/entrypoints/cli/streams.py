"""Copes with standard streams that are closed, full or unread. Only lost stdout ends a command."""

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

logger = logging.getLogger(__name__)

MAX_NBYTES = 16 * MIB
_REMINDER_AFTER_S = 3
_CONTROL_ESCAPES = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"},  # pictures such as ␛
    **dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}"),
    ord("\r"): "",
}


def read_stdin() -> str:
    """Return all of standard input as text, or "" if it is a terminal or closed."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    reminder = threading.Timer(_REMINDER_AFTER_S, logger.warning, ["Waiting for standard input to end."])
    data = b""
    try:
        reminder.start()
        with binary_stdin() as stream:
            data = stream.read(MAX_NBYTES + 1)
    finally:
        reminder.cancel()
    if len(data) > MAX_NBYTES:
        raise UsageError(f"Standard input is over {format_size(MAX_NBYTES)}, more than any context holds.")
    return decode_text(data, "Standard input")


@contextlib.contextmanager
def binary_stdin() -> Iterator[BinaryIO]:
    """Yield standard input as bytes. If it is write-only, as under nohup, the block ends quietly."""
    with contextlib.suppress(AttributeError, OSError):  # Windows has no such mode, or only for pipes.
        os.set_blocking(sys.stdin.fileno(), True)  # Otherwise a pause would look like the end.
    try:
        yield sys.stdin.buffer
    except OSError as error:
        if error.errno != errno.EBADF:
            raise OffloadError(
                f"Standard input cannot be read: {error.strerror}. Check its source."
            ) from error


def escape_controls(text: str) -> str:
    """Replace control characters, so that no text can drive a terminal, however it is split into tokens."""
    return text.translate(_CONTROL_ESCAPES)


def guard_standard_streams() -> None:
    """Plug any closed standard stream, and replace stdout and stderr with writers that handle failure."""
    # The next file to be opened would get a closed stream's descriptor, and with it what libraries print.
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(descriptor)
    # A reply is any Unicode, whatever the locale says.
    sys.stdout = _text_stream(_UnbufferedWriter(sys.stdout, 1, _on_stdout_error), "utf-8", "replace")
    # Windows would give a pipe or a file a legacy code page, and `2>&1` would mix two encodings.
    encoding = "utf-8" if system.IS_WINDOWS else getattr(sys.stderr, "encoding", "utf-8")
    sys.stderr = _text_stream(_UnbufferedWriter(sys.stderr, 2), encoding, "backslashreplace")


class _UnbufferedWriter(io.RawIOBase):
    """Writes all the data or drops it, so that nothing is left to fail again as Python exits."""

    def __init__(
        self, stream: TextIO | None, descriptor: int, on_error: Callable[[OSError], None] | None = None
    ) -> None:
        binary = stream.buffer if stream else io.FileIO(descriptor, "w", closefd=False)
        self._raw: Any = getattr(binary, "raw", binary)  # A Windows console is not a plain file.
        self.name = descriptor
        self._on_error = on_error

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
                if count := self._raw.write(rest):
                    rest = rest[count:]
                else:  # Another program has made the stream non-blocking.
                    time.sleep(0.01)
        except OSError as error:
            on_error, self._on_error = self._on_error, None
            if on_error:
                on_error(error)
        return len(data)


def _text_stream(writer: _UnbufferedWriter, encoding: str, errors: str) -> TextIO:
    return io.TextIOWrapper(writer, encoding, errors, newline="\n", write_through=True)


def _on_stdout_error(error: OSError) -> None:
    if system.is_broken_pipe(error):  # The reader has had enough.
        raise SystemExit(1)
    raise OffloadError(f"Standard output cannot be written: {error.strerror}. Send it elsewhere.") from error
