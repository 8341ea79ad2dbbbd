"""From a request to its sequences, and to what will answer it."""

from collections.abc import Callable

from offload.engine.sequence import Sequence
from offload.protocol.answers import Answer
from offload.protocol.memory import sequence_nbytes
from offload.protocol.requests import Request
from offload.runtime import Runtime


def take_in(
    runtime: Runtime, request: Request, model_name: str, reserve: Callable[[int], None]
) -> tuple[list[Sequence], Answer]:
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
    return sequences, Answer(request, prompt_ids, runtime.conventions.tokenizer, model_name)
