"""Giving text that the model generated the ids that it had, when a client sends it back."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from offload.text.same_meaning import Meaning, SameMeaning
from offload.text.same_text import Point, same_text
from offload.text.tokenizer import Tokenizer

# A prompt's last few tokens may be cut otherwise once the reply's text follows them.
_MAX_LEAD = 16


@dataclass(frozen=True, eq=False)
class Transcript:
    token_ids: NDArray[np.int32]
    replies: tuple[range, ...] = ()  # the runs that the model generated, in order

    @classmethod
    def of(cls, token_ids: Sequence[int]) -> Self:
        return cls(np.array(token_ids, np.int32))

    def continued(self, reply_ids: Sequence[int]) -> "Transcript":
        if not reply_ids:
            return self
        token_ids = np.append(self.token_ids, np.array(reply_ids, np.int32))
        return Transcript(token_ids, (*self.replies, range(len(self.token_ids), len(token_ids))))


def num_shared(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """How many tokens both start with."""
    count, start = min(len(first), len(second)), 0
    while start < count:  # in growing steps, so that the time goes with the result
        stop = min(count, 4 * start + 1024)
        if len(differing := np.flatnonzero(first[start:stop] != second[start:stop])):
            return start + int(differing[0])
        start = stop
    return count


def adopt(
    token_ids: Sequence[int],
    known: Iterable[Transcript],
    tokenizer: Tokenizer,
    end_ids: Collection[int],
    meaning: Meaning | None,
) -> Transcript:
    """The prompt, with generated ids wherever that lengthens what it shares with a known transcript.

    `meaning` is None for a raw prompt.
    """
    prompt = Transcript.of(token_ids).token_ids
    chat = meaning and SameMeaning(prompt, tokenizer, end_ids, meaning)
    best = _Walk(Transcript.of(()), prompt, tokenizer, end_ids, chat)
    for transcript in known:
        walk = _Walk(transcript, prompt, tokenizer, end_ids, chat)
        walk.run(after=best)
        best = max(best, walk, key=_Walk.merit)
    return best.result()


class _Walk:
    """Goes along a known transcript and the prompt, for as long as they say the same."""

    def __init__(
        self,
        known: Transcript,
        prompt: NDArray[np.int32],
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        chat: SameMeaning | None,
    ) -> None:
        self._known, self._prompt = known, prompt
        self._tokenizer, self._end_ids, self._chat = tokenizer, end_ids, chat
        self._trail = [Point(0, 0)]  # where it stood before each reply, and after the last
        self._end = Point(0, 0)

    def run(self, after: "_Walk") -> None:
        """Swipes and branches have the same history, which an earlier walk need not repeat."""
        ids, replies = self._known.token_ids, self._known.replies
        alike = num_shared(ids, after._known.token_ids)
        for ours, theirs, point in zip(replies, after._known.replies, after._trail[1:], strict=False):
            if ours != theirs or not ours.stop - 1 <= point.known < alike:
                break
            self._trail.append(point)
        for index in range(len(self._trail) - 1, len(replies)):
            self._trail.append(self._cross(index, self._trail[-1]))
            if self._trail[-1].known < self._body_stop(replies[index]):
                break
        self._end = self._pass_equal(self._trail[-1], len(ids))

    def merit(self) -> tuple[int, int]:
        return self._end.known, sum(map(len, self._inherited()))

    def result(self) -> Transcript:
        parts = self._known.token_ids[: self._end.known], self._prompt[self._end.prompt :]
        return Transcript(np.concatenate(parts), self._inherited())

    def _inherited(self) -> tuple[range, ...]:
        replies, stop = self._known.replies, self._end.known
        return tuple(range(reply.start, min(reply.stop, stop)) for reply in replies if reply.start < stop)

    def _cross(self, index: int, origin: Point) -> Point:
        """As far as possible through a reply."""
        ids, reply = self._known.token_ids, self._known.replies[index]
        stop = self._body_stop(reply)
        parting = self._pass_equal(origin, stop)
        if not reply.start - _MAX_LEAD <= parting.known < stop:
            return parting
        body = range(reply.start, stop)
        start = parting.moved(min(0, max(reply.start, origin.known) - parting.known))
        if self._chat and (end := self._chat.whole_reply(ids, start, reply.start, self._stops(index))):
            return end
        end = same_text(ids.data, self._prompt.data, parting, body, self._unseen, self._tokenizer)
        if self._chat and not self._chat.allows(ids, start, end):
            # A control token that opens reasoning, say, is not one that merely printed nothing.
            return same_text(ids.data, self._prompt.data, parting, body, (), self._tokenizer)
        return end

    def _pass_equal(self, point: Point, stop: int) -> Point:
        ahead = self._known.token_ids[point.known : stop]
        return point.moved(num_shared(ahead, self._prompt[point.prompt :]))

    def _body_stop(self, reply: range) -> int:
        return reply.stop - (int(self._known.token_ids[reply.stop - 1]) in self._end_ids)

    def _stops(self, index: int) -> list[int]:
        """Where a message that starts with this reply may end, the furthest first: it may be continued."""
        ids, replies = self._known.token_ids, self._known.replies
        stops = [self._body_stop(replies[index])]
        while index + 1 < len(replies) and replies[index + 1].start == stops[-1]:
            index += 1
            stops.append(self._body_stop(replies[index]))
        if stops[-1] < len(ids) and int(ids[stops[-1]]) not in self._end_ids:
            stops.pop()  # only the start of a reply, whose rest the client had changed
        return stops[::-1]

    @cached_property
    def _unseen(self) -> frozenset[int]:
        """The places of the generated control tokens, but not of those that ended a reply."""
        ids = self._known.token_ids
        generated = np.zeros(len(ids), bool)
        for reply in self._known.replies:
            generated[reply.start : self._body_stop(reply)] = True
        controls = np.isin(ids, np.fromiter(self._tokenizer.control_ids, np.int32))
        return frozenset(np.flatnonzero(generated & controls).tolist())
