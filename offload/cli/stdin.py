"""A prompt on standard input, as editors and shells save it."""

import contextlib
import errno
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import BinaryIO

from offload.errors import OffloadError, UsageError
from offload.inputs import decode_text
from offload.sizes import MIB, format_size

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
