"""What requests may hold at once, so that `--ram` covers them too."""

import threading

from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.intake import TOKEN_NBYTES
from offload.sizes import KIB, MIB

MAX_CONNECTIONS = 256
CONNECTION_NBYTES = 16 * KIB  # for a request's head, and then for what the socket has not taken
ALLOWANCE_NBYTES = 32 * MIB
RESERVED_NBYTES = ALLOWANCE_NBYTES + MAX_CONNECTIONS * CONNECTION_NBYTES

_GROWTH_NBYTES = 4 * MIB  # new requests leave this to the replies that are under way


class RequestMemory:
    def __init__(self, context: int) -> None:
        self.lock = threading.Lock()
        self.held_nbytes = 0
        # The plan has room to tokenize a whole context. A request that is alone may keep its tokens there.
        self.alone_nbytes = ALLOWANCE_NBYTES + 3 * TOKEN_NBYTES * context


class MemoryShare:
    """One request's part of the allowance. Any thread may use it."""

    def __init__(self, allowance: RequestMemory) -> None:
        self._allowance, self._nbytes, self._closed = allowance, 0, False

    def take(self, nbytes: int, *, under_way: bool = False) -> None:
        allowance, spared = self._allowance, 0 if under_way else _GROWTH_NBYTES
        with allowance.lock:
            if self._closed:  # a thread was still at work for it
                return
            if self._nbytes + nbytes > allowance.alone_nbytes - spared:
                raise APIError(
                    413,
                    "The request needs more memory than the server sets aside for one. "
                    "Ask for fewer prompts, replies or logprobs at a time, or stream the reply.",
                )
            is_alone = allowance.held_nbytes == self._nbytes
            if not is_alone and allowance.held_nbytes + nbytes > ALLOWANCE_NBYTES - spared:
                raise APIError(429, "Other requests hold the server's memory. Try again shortly.")
            self._nbytes += nbytes
            allowance.held_nbytes += nbytes

    def give_back(self, nbytes: int) -> None:
        with self._allowance.lock:
            nbytes = min(nbytes, self._nbytes)
            self._nbytes -= nbytes
            self._allowance.held_nbytes -= nbytes

    def close(self) -> None:
        with self._allowance.lock:
            self._closed = True
        self.give_back(self._nbytes)
