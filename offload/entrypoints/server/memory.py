"""Accounts for the memory that requests hold, so that `--ram` covers them too."""

import threading

from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.intake import TOKEN_NBYTES
from offload.sizes import KIB, MIB

MAX_CONNECTIONS = 256
CONNECTION_NBYTES = 16 * KIB  # for a request's headers, and later for its write buffer
ALLOWANCE_NBYTES = 32 * MIB  # for all requests together
RESERVED_NBYTES = ALLOWANCE_NBYTES + MAX_CONNECTIONS * CONNECTION_NBYTES

_HEADROOM_NBYTES = 4 * MIB  # New requests leave this much for the replies that are being generated.


class RequestMemory:
    def __init__(self, context: int) -> None:
        self.lock = threading.Lock()
        self.held_nbytes = 0
        # The plan has room to tokenize a whole context. A request that is alone may keep its tokens there.
        self.max_request_nbytes = ALLOWANCE_NBYTES + 3 * TOKEN_NBYTES * context


class MemoryShare:
    """One request's part of the `RequestMemory`. Any thread may use it."""

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory
        self._nbytes = 0
        self._closed = False

    def reserve(self, nbytes: int, *, use_headroom: bool = False) -> None:
        memory = self._memory
        headroom = 0 if use_headroom else _HEADROOM_NBYTES
        with memory.lock:
            if self._closed:  # The request ended while a thread was still working for it.
                return
            if self._nbytes + nbytes > memory.max_request_nbytes - headroom:
                raise APIError(
                    413,
                    "The request needs more memory than the server sets aside for one. "
                    "Ask for fewer prompts, replies or logprobs at a time, or stream the reply.",
                )
            is_alone = memory.held_nbytes == self._nbytes
            if not is_alone and memory.held_nbytes + nbytes > ALLOWANCE_NBYTES - headroom:
                raise APIError(429, "Other requests hold the server's memory. Try again shortly.")
            self._nbytes += nbytes
            memory.held_nbytes += nbytes

    def release(self, nbytes: int) -> None:
        with self._memory.lock:
            nbytes = min(nbytes, self._nbytes)
            self._nbytes -= nbytes
            self._memory.held_nbytes -= nbytes

    def close(self) -> None:
        with self._memory.lock:
            self._closed = True
        self.release(self._nbytes)
