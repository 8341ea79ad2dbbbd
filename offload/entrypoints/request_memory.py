"""Accounts for the memory that a server's or a batch job's requests hold, so that `--ram` covers it too."""

import threading

from offload.engine.input_processor import TOKEN_NBYTES
from offload.entrypoints.protocols.errors import APIError


class RequestMemory:
    """An allowance of memory that requests share."""

    def __init__(self, nbytes: int, context: int, headroom_nbytes: int = 0) -> None:
        self.nbytes = nbytes
        self.headroom_nbytes = headroom_nbytes  # New requests leave this much for the replies under way.
        self.context = context
        self.held_nbytes = 0
        self.lock = threading.Lock()

    @property
    def max_request_nbytes(self) -> int:
        # The plan has room to tokenize a whole context. A request that is alone may keep its tokens there.
        return self.nbytes + 3 * TOKEN_NBYTES * self.context


class MemoryShare:
    """One request's part of the `RequestMemory`. Any thread may use it."""

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory
        self.nbytes = 0
        self._closed = False

    def reserve(self, nbytes: int, *, use_headroom: bool = False) -> None:
        memory = self._memory
        headroom = 0 if use_headroom else memory.headroom_nbytes
        with memory.lock:
            if self._closed:  # The request ended while a thread was still working for it.
                return
            if self.nbytes + nbytes > memory.max_request_nbytes - headroom:
                raise APIError(
                    413,
                    "The request needs more memory than is set aside for one. "
                    "Shorten it, ask for fewer prompts, replies or logprobs, or lower its max_tokens.",
                )
            is_alone = memory.held_nbytes == self.nbytes
            if not is_alone and memory.held_nbytes + nbytes > memory.nbytes - headroom:
                raise APIError(429, "Other requests hold the server's memory. Try again shortly.")
            self.nbytes += nbytes
            memory.held_nbytes += nbytes

    def release(self, nbytes: int) -> None:
        with self._memory.lock:
            nbytes = min(nbytes, self.nbytes)
            self.nbytes -= nbytes
            self._memory.held_nbytes -= nbytes

    def close(self) -> None:
        with self._memory.lock:
            self._closed = True
        self.release(self.nbytes)
