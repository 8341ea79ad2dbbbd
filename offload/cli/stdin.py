"""A prompt on standard input, as editors and shells save it."""

import logging
import sys
import threading

from offload.errors import UsageError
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
    reminder.start()
    try:
        data = sys.stdin.buffer.read(MAX_NBYTES + 1)
    except OSError:  # as under nohup, which leaves it open for writing only
        return ""
    finally:
        reminder.cancel()
    if len(data) > MAX_NBYTES:
        raise UsageError(f"Standard input is over {format_size(MAX_NBYTES)}, more than any context holds.")
    return decode_text(data, "Standard input")
