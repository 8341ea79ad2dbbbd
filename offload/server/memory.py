"""What requests may hold at once, so that `--ram` covers them too. Costs are those of CPython's objects."""

import threading

from offload.events import Event, Finished, Scores
from offload.protocol import Refusal, Request
from offload.sizes import KIB, MIB

MAX_BODY_NBYTES = 2 * MIB
MAX_CONNECTIONS = 256
CONNECTION_NBYTES = 16 * KIB  # for a request's head, and then for what the socket has not taken
ALLOWANCE_NBYTES = 32 * MIB
RESERVED_NBYTES = ALLOWANCE_NBYTES + MAX_CONNECTIONS * CONNECTION_NBYTES
TOKEN_NBYTES = 64

_GROWTH_NBYTES = 4 * MIB  # new requests leave this to the replies that are under way
_MARK_NBYTES = {b",": 48, b'"': 32, b"[": 128, b"{": 128, b":": 128}  # each may stand for an object
_SEQUENCE_NBYTES, _GRAMMAR_NBYTES, _EVENT_NBYTES = 16 * KIB, 512 * KIB, 256
# A score, and each of its likeliest tokens: as an event, in the response's objects, and as JSON.
_SCORE_NBYTES, _CHAT_TOP_NBYTES, _TEXT_TOP_NBYTES = 1024, 640, 288


def parsing_nbytes(body: bytes | bytearray) -> int:
    """An upper bound. A character can take four bytes."""
    return 4 * len(body) + sum(nbytes * body.count(mark) for mark, nbytes in _MARK_NBYTES.items())


def sequence_nbytes(request: Request, num_tokens: int) -> int:
    options, extras = request.options, request.extras
    strings = [*(options.get("stop") or ()), *(options.get("banned_strings") or ())]
    num_ids = num_tokens + len([*(options.get("logit_bias") or ()), *(options.get("stop_token_ids") or ())])
    return (
        _SEQUENCE_NBYTES
        + _GRAMMAR_NBYTES * bool(extras.constraint)
        + sum(TOKEN_NBYTES + 4 * len(each) for each in strings)
        + TOKEN_NBYTES * num_ids
        + _score_nbytes(request) * num_tokens * extras.score_prompt
    )


def event_nbytes(request: Request, event: Event) -> int:
    match event:
        case Scores(of_prompt=False):  # the prompt's were counted with its sequence
            return len(event.scores) * _score_nbytes(request)
        case Finished(reply):
            return len(reply.token_ids) * TOKEN_NBYTES
    return _EVENT_NBYTES


def _score_nbytes(request: Request) -> int:
    each = _CHAT_TOP_NBYTES if request.is_chat else _TEXT_TOP_NBYTES
    return _SCORE_NBYTES + each * (request.extras.num_top_logprobs or 0)


class Allowance:
    def __init__(self, context: int) -> None:
        self.lock = threading.Lock()
        self.held_nbytes = 0
        # The plan has room to tokenize a whole context. A request that is alone may keep its tokens there.
        self.alone_nbytes = ALLOWANCE_NBYTES + 3 * TOKEN_NBYTES * context


class Share:
    """One request's part of the allowance. Any thread may use it."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._nbytes, self._closed = allowance, 0, False

    def take(self, nbytes: int, *, under_way: bool = False) -> None:
        allowance, spared = self._allowance, 0 if under_way else _GROWTH_NBYTES
        with allowance.lock:
            if self._closed:  # a thread was still at work for it
                return
            if self._nbytes + nbytes > allowance.alone_nbytes - spared:
                raise Refusal(
                    413,
                    "The request needs more memory than the server sets aside for one. "
                    "Ask for fewer prompts, replies or logprobs at a time, or stream the reply.",
                )
            is_alone = allowance.held_nbytes == self._nbytes
            if not is_alone and allowance.held_nbytes + nbytes > ALLOWANCE_NBYTES - spared:
                raise Refusal(429, "Other requests hold the server's memory. Try again shortly.")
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
