"""From a request to its sequences, and to what will answer it."""

from collections.abc import Callable

from offload.engine.sequence import Sequence
from offload.entrypoints.protocols.requests import ParsedRequest
from offload.entrypoints.protocols.responses import ResponseBuilder
from offload.outputs import Event, Finished, Logprobs
from offload.runtime import Runtime
from offload.sizes import KIB, MIB

# What a request holds on the heap. Costs are those of CPython's objects.


MAX_BODY_NBYTES = 2 * MIB
TOKEN_NBYTES = 64

_MARK_NBYTES = {b",": 48, b'"': 32, b"[": 128, b"{": 128, b":": 128}  # each may stand for an object
_SEQUENCE_NBYTES, _GRAMMAR_NBYTES, _EVENT_NBYTES = 16 * KIB, 512 * KIB, 256
# A score, and each of its likeliest tokens: as an event, in the response's objects, and as JSON.
_SCORE_NBYTES, _CHAT_TOP_NBYTES, _TEXT_TOP_NBYTES = 1024, 640, 288


def parsing_nbytes(body: bytes | bytearray) -> int:
    """An upper bound. A character can take four bytes."""
    return 4 * len(body) + sum(nbytes * body.count(mark) for mark, nbytes in _MARK_NBYTES.items())


def tokens_nbytes(num_tokens: int) -> int:
    """Of a sequence that asks for nothing special."""
    return _SEQUENCE_NBYTES + TOKEN_NBYTES * num_tokens


def sequence_nbytes(request: ParsedRequest, num_tokens: int) -> int:
    options, extras = request.options, request.extras
    strings = [*(options.get("stop") or ()), *(options.get("banned_strings") or ())]
    num_ids = num_tokens + len([*(options.get("logit_bias") or ()), *(options.get("stop_token_ids") or ())])
    return (
        tokens_nbytes(num_ids)
        + _GRAMMAR_NBYTES * bool(extras.constraint)
        + sum(TOKEN_NBYTES + 4 * len(each) for each in strings)
        + score_nbytes(request) * num_tokens * extras.score_prompt
    )


def scores_nbytes(request: ParsedRequest, context: int) -> int:
    """Of one reply, at its longest."""
    if request.extras.num_top_logprobs is None:
        return 0
    return min(request.options.get("max_tokens") or context, context) * score_nbytes(request)


def event_nbytes(request: ParsedRequest, event: Event) -> int:
    match event:
        case Logprobs(of_prompt=False):  # the prompt's were counted with its sequence
            return len(event.scores) * score_nbytes(request)
        case Finished(reply):
            return len(reply.token_ids) * TOKEN_NBYTES
    return _EVENT_NBYTES


def score_nbytes(request: ParsedRequest) -> int:
    each = _CHAT_TOP_NBYTES if request.is_chat else _TEXT_TOP_NBYTES
    return _SCORE_NBYTES + each * (request.extras.num_top_logprobs or 0)


def take_in(
    runtime: Runtime, request: ParsedRequest, model_name: str, reserve: Callable[[int], None]
) -> tuple[list[Sequence], ResponseBuilder]:
    """`reserve` is told the bytes of each prompt's sequences, and may refuse them."""
    sequences: list[Sequence] = []
    for prompt in request.prompts:
        # One first, since only that tells how much they will all take.
        made = runtime.sequences(prompt, request.options, request.extras)
        reserve(request.count * sequence_nbytes(request, len(made[0].prompt_ids)))
        if request.count > 1:
            made = runtime.sequences(prompt, request.options, request.extras, request.count)
        sequences += made
    prompt_ids = [sequence.prompt_ids for sequence in sequences]
    return sequences, ResponseBuilder(request, prompt_ids, runtime.input_processor.tokenizer, model_name)
