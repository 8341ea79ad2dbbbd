"""Giving text that the model generated the ids that it had, when a client sends it back."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from offload.tokenizer.tokenizer import Tokenizer

# Matching generated tokens with a prompt's by their text, as the client saw it.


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


# Matching a generated reply with a chat's turn that the template wrote a little differently.


Meaning = Callable[[Sequence[int], Sequence[int]], object]  # of a reply, after a prompt

# Every family's markers look like this, whether or not they are single tokens.
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_EMPTY_BLOCK = re.compile(r"<(\w+)>\s*</\1>|\[([A-Z]+)\]\s*\[/\2\]|<\|channel>thought\s*<channel\|>")
# A turn that is longer than this holds more than the reply, and is not worth reading.
_MAX_GROWTH, _MAX_ADDED = 4, 64


class SameMeaning:
    def __init__(
        self, prompt: NDArray[np.int32], tokenizer: Tokenizer, end_ids: Collection[int], meaning: Meaning
    ) -> None:
        self._prompt, self._tokenizer, self._meaning = prompt, tokenizer, meaning
        self._turn_ends = np.append(np.flatnonzero(np.isin(prompt, list(end_ids))), len(prompt))

    def whole_reply(
        self, known: NDArray[np.int32], start: Point, reply_start: int, stops: Sequence[int]
    ) -> Point | None:
        """The end of the turn, if the client sent back what `known` has up to one of the `stops`.

        `start` is before the reply where the text that led up to it forms a token with the reply's.
        """
        end = int(self._turn_ends[np.searchsorted(self._turn_ends, start.prompt)])
        for stop in stops:
            if not 0 < end - start.prompt <= _MAX_GROWTH * (stop - start.known) + _MAX_ADDED:
                break
            reply, turn = known[start.known : stop].tolist(), self._prompt[start.prompt : end].tolist()
            before = known.data[: start.known]
            if not self._leads(reply[: max(0, reply_start - start.known)], turn):
                break
            meant = self._meaning(before, turn)
            if self._meaning(before, reply) != meant:
                continue
            reply_text, turn_text = self._spelled(reply), self._spelled(turn)
            if end == len(self._prompt) and not _end_alike(reply_text, turn_text):
                continue
            ours, theirs = _markers(reply_text), _markers(turn_text)
            # A parser forgives a block that is left open, and may skip another speaker's turn.
            if Counter(theirs) <= Counter(ours) and all(
                (stray := self._tokenizer.control_id(marker)) is not None
                and self._meaning(before, [stray, *turn]) == meant
                for marker in _after_the_last(theirs, ours)
            ):
                return Point(stop, end)
        return None

    def allows(self, known: NDArray[np.int32], start: Point, end: Point) -> bool:
        """Whether the control tokens that only `known` has between two points change nothing."""
        ours, theirs = (
            known[start.known : end.known].tolist(),
            self._prompt[start.prompt : end.prompt].tolist(),
        )
        is_control, before = self._tokenizer.control_ids.__contains__, known.data[: start.known]
        if sum(map(is_control, ours)) == sum(map(is_control, theirs)):
            return True
        return self._meaning(before, ours) == self._meaning(before, theirs)

    def _leads(self, lead: list[int], turn: list[int]) -> bool:
        """Whether the turn starts with the text of the earlier prompt's last tokens."""
        if not self._tokenizer.control_ids.isdisjoint(lead):
            return False
        text = b"".join(map(self._tokenizer.token_bytes, lead))
        return b"".join(map(self._tokenizer.token_bytes, turn[: len(text)])).startswith(text)

    def _spelled(self, token_ids: list[int]) -> str:
        return b"".join(map(self._tokenizer.spelling, token_ids)).decode(errors="replace")


def _markers(text: str) -> list[str]:
    """An empty block, which templates add or drop, is well-formed wherever it is."""
    return _MARKER.findall(_EMPTY_BLOCK.sub("", text))


def _after_the_last(theirs: list[str], ours: list[str]) -> set[str]:
    """Our markers that follow the one which ends theirs."""
    return set(ours[len(ours) - ours[::-1].index(theirs[-1]) :] if theirs else ours)


def _end_alike(first: str, second: str) -> bool:
    """A message that is being continued must end just as the client's does, and in a whole character."""
    ending, other = (text[max(0, len(text.rstrip()) - 1) :] for text in (first, second))
    return ending == other and not ending.endswith("\ufffd")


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
