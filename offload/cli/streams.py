"""Standard streams that are closed, full or unread. Lost output ends a command; lost notices do not."""

import io
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TextIO

from offload import system
from offload.errors import OffloadError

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
