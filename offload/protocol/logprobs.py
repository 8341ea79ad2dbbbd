"""Scores in the two shapes that OpenAI has for them."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from offload.events import Score
from offload.text import Tokenizer

_LEAST_LOGPROB = -9999.0  # OpenAI's for minus infinity, which JSON lacks


def chat_logprobs(tokenizer: Tokenizer, scores: Iterable[Score]) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        spelling = tokenizer.spelling(token_id)
        return {"token": _name(spelling), "logprob": _finite(logprob), "bytes": list(spelling)}

    content = [
        entry(token_id, logprob) | {"top_logprobs": [entry(*each) for each in top]}
        for token_id, logprob, top in scores
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """The columns of one completion, a run of tokens at a time. Offsets count into the choice's text."""

    def __init__(self, tokenizer: Tokenizer, echoed_text: str, echoed_ids: Sequence[int]) -> None:
        self._tokenizer, self._echoed_text, self._echoed_ids = tokenizer, echoed_text, echoed_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._num_tokens = self._offset = 0

    def columns(self, scores: Iterable[Score]) -> dict[str, list[Any]]:
        rows = (
            [] if self._num_tokens or not self._echoed_ids else [self._row(self._echoed_ids[0], None, None)]
        )
        for token_id, logprob, top in scores:
            likeliest: dict[str, float] = {}
            for each, value in (*top, (token_id, logprob)):
                likeliest.setdefault(_name(self._tokenizer.spelling(each)), _finite(value))
            rows.append(self._row(token_id, _finite(logprob), likeliest))
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _row(self, token_id: int, logprob: float | None, top: dict[str, float] | None) -> tuple[Any, ...]:
        spelling, offset = self._tokenizer.spelling(token_id), self._offset
        self._num_tokens += 1
        if self._num_tokens > len(self._echoed_ids):
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        elif self._num_tokens == len(self._echoed_ids):
            self._offset = len(self._echoed_text)
            self._decoder.reset()
        else:  # the text lacks what the tokenizer added: BOS, or a first space
            piece = self._decoder.decode(spelling)
            found = (each for each in (piece, piece[1:]) if self._echoed_text.startswith(each, offset))
            self._offset += len(next(found, ""))
        return _name(spelling), logprob, top, offset


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
