"""The one place that decides a reply's text, its end and its counts. Every token passes through, singly."""

import copy
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from offload.outputs import FinishReason, Logprob, Logprobs, Part, Reasoning, Text, ToolCall
from offload.parsers.parser import ReplyParser
from offload.tokenizer.detokenizer import Detokenizer

# Looking for many strings in text that arrives in pieces.


class StringMatcher(NamedTuple):
    """How far it has come. Offsets count characters from the start of the text."""

    strings: tuple[str, ...]  # sorted
    start: int = 0  # of the tail
    tail: str = ""  # the longest end of the text that may begin one of the strings
    found: int | None = None  # the start of the earliest string that the last piece completed

    @classmethod
    def of(cls, strings: Iterable[str]) -> "StringMatcher":
        return cls(tuple(sorted(set(strings))))

    def after(self, piece: str) -> "StringMatcher":
        text, num_old = self.tail + piece, len(self.tail)
        starts = [text.find(each, max(num_old - len(each) + 1, 0)) for each in self.strings if each in text]
        found = min((self.start + start for start in starts if start >= 0), default=None)
        num_safe = next((n for n in range(len(text)) if self._may_begin(text[n:])), len(text))
        return StringMatcher(self.strings, self.start + num_safe, text[num_safe:], found)

    def _may_begin(self, text: str) -> bool:
        index = bisect_left(self.strings, text)
        return index < len(self.strings) and self.strings[index].startswith(text)


def fold(text: str) -> str:
    """Without case, and with every character at its offset."""
    if len(folded := text.casefold()) == len(text):
        return folded
    return "".join(each.casefold() if len(each.casefold()) == 1 else each.lower()[0] for each in text)


# The end of a reply, which a stop string may yet cut off and a banned string may yet undo.


_MAX_RETRIES = 8  # at one position, since each wastes sweeps


class Mark(NamedTuple):
    """How things stand after a token."""

    detokenizer: Detokenizer
    stops: StringMatcher
    bans: StringMatcher
    text: str = ""  # that the token completed
    end: int = 0  # of the reply's text
    reach: int = 0  # the same, but counting an unfinished character if a string may begin with it


class HoldbackBuffer:
    """A token becomes *firm* when it cannot be taken back, and *settled* when its text is released too."""

    def __init__(self, detokenizer: Detokenizer, stops: Iterable[str], bans: Iterable[str]) -> None:
        self.text = ""  # not released yet
        self.num_firm = self.num_settled = 0
        self._num_released = 0  # characters
        self._marks = [
            Mark(detokenizer, StringMatcher.of(stops), StringMatcher.of(map(fold, bans)))
        ]  # from `num_settled`

    def read(self, token_id: int | None, *, is_last: bool, may_stop: bool) -> Mark:
        """What one more token would do; None is one without text. If there are bans, this changes nothing."""
        last = self._marks[-1]
        detokenizer = copy.deepcopy(last.detokenizer) if last.bans.strings else last.detokenizer
        text = "" if token_id is None else detokenizer.push(token_id)
        text += detokenizer.flush() if is_last else ""
        stops = last.stops.after(text)
        if not may_stop:
            stops = stops._replace(found=None)
        shown = text if stops.found is None else text[: max(stops.found - last.end, 0)]
        end = last.end + len(text)
        reach = end + bool(detokenizer.holding and (stops.strings or last.bans.strings))
        return Mark(detokenizer, stops, last.bans.after(fold(shown)), text, end, reach)

    def add(self, mark: Mark) -> None:
        self._marks.append(mark)
        self.text += mark.text

    def origin(self, offset: int) -> int:
        """The token in which the character at `offset` began, or if that is firm, the first that is not."""
        return max(self._num_before(offset), self.num_firm)

    def cut_back(self, num_tokens: int) -> None:
        del self._marks[num_tokens - self.num_settled + 1 :]
        self.text = self.text[: self._marks[-1].end - self._num_released]

    def release(self) -> str:
        """The text that nothing to come can change."""
        bans = self._marks[-1].bans
        self.num_firm = self.origin(bans.start) if bans.strings else self._num_tokens
        # The reply may go back to the firm tokens, and a stop string go on from there.
        return self._release(self._marks[self.num_firm - self.num_settled].stops.start)

    def finish(self) -> str:
        """All the rest, up to any stop string."""
        last, self.num_firm = self._marks[-1], self._num_tokens
        return self._release(last.reach if last.stops.found is None else last.stops.found)

    @property
    def reason(self) -> str | None:
        """Why something is held, if anything is."""
        if self.text and self._marks[-1].bans.tail:
            return "holding text that may begin a banned string"
        if self._marks[-1].detokenizer.holding:
            return "holding part of a character"
        return "holding text that may begin a stop string" if self.text else None

    @property
    def _num_tokens(self) -> int:
        return self.num_settled + len(self._marks) - 1

    def _num_before(self, offset: int) -> int:
        """How many tokens have all their text before `offset`."""
        return self.num_settled + bisect_right(self._marks, offset, lo=1, key=lambda mark: mark.reach) - 1

    def _release(self, end: int) -> str:
        count, self._num_released = end - self._num_released, end
        released, self.text = self.text[:count], self.text[count:]
        num_settled = min(self._num_before(end), self.num_firm)
        del self._marks[: num_settled - self.num_settled]
        self.num_settled = num_settled
        return released


class Retries:
    """Where a reply has gone back to, and which tokens led from there to a banned string."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._refused: dict[int, tuple[int, ...]] = {}

    def refused(self, position: int) -> tuple[int, ...]:
        return self._refused.get(position, ())

    def refuse(self, position: int, token_id: int) -> None:
        self._counts[position] += 1
        # What was refused further on followed this token.
        self._refused = {each: ids for each, ids in self._refused.items() if each <= position}
        self._refused[position] = (*self.refused(position), token_id)

    def first_open(self, start: int, token_ids: Sequence[int]) -> int:
        """The first position from `start` that is worth another try. The next to come always is."""
        for position in range(start, len(token_ids)):
            # A token that was taken although it had been refused has no alternative.
            if self._counts[position] < _MAX_RETRIES and token_ids[position] not in self.refused(position):
                return position
        return len(token_ids)


class ReplySoFar(str):
    """What `stop_when` is given: the text so far, which has a reply's `text` and `token_ids` too."""

    token_ids: list[int]

    @property
    def text(self) -> str:
        return str(self)


@dataclass(frozen=True)
class StopConditions:
    max_tokens: int  # the caller's limit or the rest of the context, whichever is less
    token_ids: frozenset[int] = frozenset()  # end tokens and stop ids
    strings: tuple[str, ...] = ()
    when: Callable[[ReplySoFar], object] | None = None
    min_tokens: int = 0  # among which is no end token, and no stop string counts


class StopChecker:
    def __init__(
        self,
        stopping: StopConditions,
        detokenizer: Detokenizer,
        parser: ReplyParser,
        banned: Collection[str] = (),
    ) -> None:
        self.stopping = stopping
        self.token_ids: list[int] = []
        self.text = ""  # released
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: FinishReason | None = None
        self._parser, self._has_bans = parser, bool(banned)
        self._holding, self._retries = HoldbackBuffer(detokenizer, stopping.strings, banned), Retries()
        self._scores: list[Logprob | None] = []  # of the tokens that may yet be taken back

    def admit(self, token_id: int, score: Logprob | None = None) -> list[Part | Logprobs]:
        """Take the next token and return what it releases. That may take back some of `token_ids`."""
        assert self.finish_reason is None
        holding, mark = self._holding, self._read(token_id)
        position = self._way_back(mark)
        self.token_ids.append(token_id)
        self._scores.append(score)
        if position is not None:
            self._take_back(position)
            return []
        holding.add(mark)
        num_firm, parts = holding.num_firm, []
        if token_id in self.stopping.token_ids or mark.stops.found is not None:
            self.finish_reason = "stop"
        else:
            parts = self._keep(self._parser.feed(holding.release()))
            self.finish_reason = self._judge()
        if self.finish_reason:
            parts += self._keep([*self._parser.feed(holding.finish()), *self._parser.finish()])
        scores = tuple(filter(None, self._scores[: holding.num_firm - num_firm]))
        del self._scores[: holding.num_firm - num_firm]
        return [Logprobs(False, scores), *parts] if scores else [*parts]

    def forbids(self, token_id: int) -> bool:
        """Whether `admit` would take back this token and no other, and so waste a sweep."""
        return self._has_bans and self._way_back(self._read(token_id)) == len(self.token_ids)

    @property
    def refused_ids(self) -> Collection[int]:
        """Tokens that have led from here to a banned string."""
        return self._retries.refused(len(self.token_ids))

    @property
    def premature_ids(self) -> Collection[int]:
        """Tokens that would end the reply before `min_tokens`."""
        return self.stopping.token_ids if len(self.token_ids) < self.stopping.min_tokens else ()

    @property
    def num_settled(self) -> int:
        """Of `token_ids`, those that can no longer be taken back, and whose text will be in the reply."""
        return self._holding.num_settled

    @property
    def why_silent(self) -> str:
        """Why the last token released nothing."""
        if self.refused_ids:
            return "took back a banned string"
        if reason := self._holding.reason:
            return reason
        return "holding a marker or a tool call" if self._parser.holding else "the token has no text"

    def _read(self, token_id: int) -> Mark:
        stopping, position = self.stopping, len(self.token_ids)
        is_end = token_id in stopping.token_ids
        return self._holding.read(
            None if is_end else token_id,
            is_last=is_end or position + 1 == stopping.max_tokens,
            may_stop=position >= stopping.min_tokens,
        )

    def _way_back(self, mark: Mark) -> int | None:
        """If the next token completes a banned string, the position at which to try again."""
        if mark.bans.found is None:
            return None
        return self._retries.first_open(self._holding.origin(mark.bans.found), self.token_ids)

    def _take_back(self, position: int) -> None:
        self._retries.refuse(position, self.token_ids[position])
        self._holding.cut_back(position)
        del self.token_ids[position:], self._scores[position - self._holding.num_firm :]

    def _keep(self, parts: list[Part]) -> list[Part]:
        for part in parts:
            if isinstance(part, Text):
                self.text += part.text
            elif isinstance(part, Reasoning):
                self.reasoning += part.text
            else:
                self.tool_calls.append(part)
        return parts

    def _judge(self) -> FinishReason | None:
        if self.stopping.when and self.stopping.when(self._reply_so_far()):
            return "stop"
        return "length" if len(self.token_ids) == self.stopping.max_tokens else None

    def _reply_so_far(self) -> ReplySoFar:
        is_reasoning = self.reasoning and not self.text  # and so, as far as can be told, is what is held
        reply = ReplySoFar("" if is_reasoning else self.text + self._holding.text)
        reply.token_ids = list(self.token_ids)
        return reply
