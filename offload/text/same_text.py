"""Matching generated tokens with a prompt's by their text, as the client saw it."""

import unicodedata
from collections.abc import Container, Sequence
from typing import NamedTuple

from offload.text.tokenizer import Tokenizer


class Point(NamedTuple):
    """Places in a known transcript and in a prompt, up to which both say the same."""

    known: int
    prompt: int

    def moved(self, count: int) -> "Point":
        return Point(self.known + count, self.prompt + count)


def same_text(
    known: Sequence[int],
    prompt: Sequence[int],
    start: Point,
    reply: range,
    unseen: Container[int],
    tokenizer: Tokenizer,
) -> Point:
    """The furthest point that the reply leads to, or `start` if none of it is in the prompt.

    Control tokens match only themselves, but those at the `unseen` places of `known` may be passed over.
    """
    i, j = start
    while i < reply.stop and j < len(prompt):
        if known[i] == prompt[j]:
            i, j = i + 1, j + 1
            continue
        meeting = _next_meeting(known, prompt, Point(i, j), unseen, tokenizer)
        if meeting is None or meeting.known < reply.start:
            break
        i, j = meeting
    return Point(i, j) if i > reply.start else start


def _next_meeting(
    known: Sequence[int], prompt: Sequence[int], start: Point, unseen: Container[int], tokenizer: Tokenizer
) -> Point | None:
    """Where both next end a token and a character, after the same text."""
    i, j = start
    known_decoder, prompt_decoder = tokenizer.detokenizer(known[:i]), tokenizer.detokenizer(prompt[:j])
    known_ahead = prompt_ahead = ""  # the text that one has beyond the other
    matched = False

    def comparable(text: str) -> str:
        # Unlike composing, decomposing can be done a piece at a time.
        return unicodedata.normalize("NFD", text) if tokenizer.composes_accents else text

    while True:
        even = not (known_ahead or prompt_ahead or known_decoder.holding or prompt_decoder.holding)
        if even and matched:
            return Point(i, j)
        if known_ahead:
            if j == len(prompt) or prompt[j] in tokenizer.control_ids:
                return None
            prompt_ahead = comparable(prompt_decoder.push(prompt[j]))
            j += 1
        elif i == len(known):
            return None
        elif known[i] not in tokenizer.control_ids:
            known_ahead = comparable(known_decoder.push(known[i]))
            i += 1
        elif even and known[i] == prompt[j]:
            return Point(i + 1, j + 1)
        elif i in unseen:
            i += 1
        else:
            return None
        if count := min(len(known_ahead), len(prompt_ahead)):
            if known_ahead[:count] != prompt_ahead[:count]:
                return None
            known_ahead, prompt_ahead, matched = known_ahead[count:], prompt_ahead[count:], True
