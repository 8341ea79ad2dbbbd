"""llama.cpp's own `/completion`, which continues a raw prompt."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from offload.entrypoints.protocols.bodies import MAX_N, Flag, NumLogprobs, RequestBody
from offload.entrypoints.protocols.builder import (
    ChoiceEvent,
    Chunk,
    PrefillReporter,
    ResponseBuilder,
    timings_of,
)
from offload.entrypoints.protocols.completions import token_logprob
from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.requests import ParsedRequest, completion_request
from offload.inputs import InvalidValueError
from offload.outputs import Event, Finished, Logprob, Logprobs, Reply, Text

# These fields are not implemented. Each does nothing while it is 0, -1, false or empty.
_UNSUPPORTED = (
    "n_indent",
    "t_max_predict_ms",
    "post_sampling_probs",
    "preserved_tokens",
    "response_fields",
    "echo",
)
_RANDOM_SEED = 0xFFFFFFFF  # llama.cpp's -1, as its replies spell it


class LlamaCppBody(RequestBody):
    """The fields that `/v1/completions` lacks. The others are in `model_extra`."""

    n_probs: NumLogprobs = 0
    n_cmpl: int | None = Field(None, ge=1, le=MAX_N, description=f"a whole number from 1 to {MAX_N}")
    return_tokens: Flag = False


@dataclass(frozen=True, kw_only=True)
class LlamaCppRequest(ParsedRequest):
    return_tokens: bool


def llama_cpp_request(data: object, end_ids: Iterable[int]) -> LlamaCppRequest:
    body = LlamaCppBody.parse(data)
    fields = dict(body.model_extra or {})
    for name in _UNSUPPORTED:
        if fields.get(name, 0) not in (0, -1, []):
            raise InvalidValueError(f"{name} is not supported here. Turn it off, or leave it out.", name)
    if body.n_probs:
        fields["logprobs"] = body.n_probs
    if body.n_cmpl and fields.setdefault("n", body.n_cmpl) != body.n_cmpl:
        raise InvalidValueError("n and n_cmpl differ, but they are one option. Send one.", "n_cmpl")
    if fields.get("n_predict") == 0:
        fields["max_tokens"] = fields.pop("n_predict")
    if fields.get("seed") == _RANDOM_SEED:
        del fields["seed"]
    request = completion_request(fields, end_ids)
    return LlamaCppRequest(**vars(request), return_tokens=body.return_tokens or request.stream)


class LlamaCppBuilder(ResponseBuilder):
    _request: LlamaCppRequest

    def __init__(self, request: LlamaCppRequest, model: str) -> None:
        super().__init__(request, model)
        self._prefill = PrefillReporter(every_step=request.return_progress)  # It follows the first choice.
        self._pending_logprobs = defaultdict[int, list[Logprob]](list)  # by choice

    def first_chunks(self) -> list[Chunk]:
        return [self.keep_alive_chunk()]

    def keep_alive_chunk(self) -> Chunk:
        return self._result(self._replies.index(None), "")

    def chunks(self, events: Iterable[ChoiceEvent]) -> Iterator[Chunk]:
        for index, event in events:
            self._record(index, event)
            if reply := self._replies[index]:
                yield self._result(index, "") | self._ending(reply)
            elif isinstance(event, Text) and not self._request.prompt_only:
                yield self._result(index, event.text)
            elif index == 0 and (progress := self._prefill.update(event).get("prompt_progress")):
                yield self._result(index, "") | {"prompt_progress": progress}

    def error_chunks(self, error: APIError) -> list[Chunk]:
        return [error.llama_cpp_body]

    def full_response(self, events: Iterable[ChoiceEvent]) -> Chunk | list[Chunk]:
        for index, event in events:
            self._record(index, event)
        results = [
            self._result(index, reply.text) | self._ending(reply)
            for index, reply in enumerate(filter(None, self._replies))
        ]
        return results[0] if len(results) == 1 else results

    def _record(self, index: int, event: Event) -> None:
        if isinstance(event, Logprobs) and not self._request.prompt_only:
            self._pending_logprobs[index] += event.logprobs
        elif isinstance(event, Finished):
            self._finish(index, event)

    def _result(self, index: int, text: str) -> Chunk:
        result: Chunk = {"index": index, "content": text, "tokens": [], "stop": False}
        if logprobs := self._pending_logprobs[index]:
            result["completion_probabilities"] = [
                self._token(token_id, logprob) | {"top_logprobs": [self._token(*pair) for pair in top]}
                for token_id, logprob, top in logprobs
            ]
            logprobs.clear()
        return result

    def _token(self, token_id: int, logprob: float) -> dict[str, Any]:
        return {"id": token_id, **token_logprob(self._tokenizer, token_id, logprob)}

    def _ending(self, reply: Reply) -> Chunk:
        stop_string = self._stop_string(reply)
        stop_type = "word" if stop_string else "eos"
        return {
            "stop": True,
            "model": self._model,
            "tokens": reply.token_ids if self._request.return_tokens else [],
            "stop_type": "limit" if reply.finish_reason == "length" else stop_type,
            "stopping_word": stop_string or "",
            "truncated": self._has_filled_context(reply),
            "tokens_evaluated": reply.usage.prompt_tokens,
            "tokens_predicted": reply.usage.completion_tokens,
            "tokens_cached": reply.usage.cached_tokens,
            "timings": timings_of([reply], reply.usage),
        }
