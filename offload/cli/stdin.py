"""A prompt on standard input, as editors and shells save it."""

import codecs
import logging
import sys
import threading

from offload.errors import UsageError
from offload.sizes import MIB, format_size

logger = logging.getLogger(__name__)

MAX_NBYTES = 16 * MIB
_PATIENCE_S = 3

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_stdin() -> str:
    """Empty if it is a terminal or closed. Line ends become `\\n`."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    reminder = threading.Timer(_PATIENCE_S, logger.warning, ["Waiting for standard input to end."])
    reminder.start()
    try:
        data = sys.stdin.buffer.read(MAX_NBYTES + 1)
    except OSError:  # as under nohup, which leaves it open for writing only
        return ""
    finally:
        reminder.cancel()
    if len(data) > MAX_NBYTES:
        raise UsageError(f"Standard input is over {format_size(MAX_NBYTES)}, more than any context holds.")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise UsageError(
            f"Standard input is not {error.encoding.upper()} text (at byte {error.start}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise UsageError("Standard input holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
