"""A file on the hub as a seekable stream, fetched by range requests."""

import io
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from offload.sizes import KIB, MIB

TIMEOUT_S = 30

_FIRST_NBYTES, _MAX_NBYTES = (
    128 * KIB,
    8 * MIB,
)  # a shard's header fits in the first; a vocabulary takes a few


class RemoteFile(io.RawIOBase):
    """`explained` turns the errors of a request into the caller's own."""

    def __init__(self, url: str, explained: Callable[[], AbstractContextManager[None]]) -> None:
        self._url, self._explained = url, explained
        self._position = self._start = 0
        self._window, self.nbytes = self._fetch(0, _FIRST_NBYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.nbytes)[whence]
        return self._position

    def readinto(self, target: Any) -> int:
        if not 0 <= self._position < self.nbytes:
            return 0
        if not 0 <= self._position - self._start < len(self._window):
            in_order = self._position == self._start + len(self._window)
            nbytes = min(4 * len(self._window), _MAX_NBYTES) if in_order else _FIRST_NBYTES
            self._start, (self._window, _) = self._position, self._fetch(self._position, nbytes)
        data = memoryview(self._window)[self._position - self._start :][: len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, start: int, nbytes: int) -> tuple[bytes, int]:
        """Up to that many bytes, and the size of the file."""
        from huggingface_hub import get_session, hf_raise_for_status, utils

        wanted = {"Range": f"bytes={start}-{start + nbytes - 1}", "Accept-Encoding": "identity"}
        headers = utils.build_hf_headers(library_name="offload", headers=wanted)  # type: ignore[attr-defined]
        with (
            self._explained(),
            get_session().stream("GET", self._url, headers=headers, timeout=TIMEOUT_S) as response,
        ):
            if response.status_code == 416:  # no first byte
                return b"", 0
            if response.is_error:
                response.read()
                hf_raise_for_status(response)
            # A mirror may ignore the range. Its answer is then read only as far as need be.
            whole = response.status_code != 206
            size = response.headers["Content-Length" if whole else "Content-Range"].rpartition("/")[2]
            data, position = bytearray(), 0 if whole else start
            for chunk in response.iter_bytes():
                data += chunk[max(start - position, 0) :]
                position += len(chunk)
                if len(data) >= nbytes and (whole or len(data) > nbytes):
                    break
            return bytes(data[:nbytes]), int(size)
