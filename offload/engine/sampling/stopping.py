"""The one place that decides a reply's text, finish reason and counts. Tokens pass through one at a time.

Text that may begin a stop string or a banned string is held back. When a banned string is completed, the
reply rolls back to the token in which it began, and that token is rejected at its position.
"""

import copy
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from offload.outputs import FinishReason, Logprob, Logprobs, Reasoning, ReplyPart, Text, ToolCall
from offload.parsers.parser import ReplyParser
from offload.tokenizer.tokenizer import Detokenizer

_MAX_RETRIES = 8  # at one position, since every rollback wastes sweeps


class ReplySoFar(str):
    """The argument of `stop_when`: the text so far, which also has a reply's `text` and `token_ids`."""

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
    min_tokens: int = 0  # Before this many, end tokens are masked and stop strings do not count.


class StopChecker:
    def __init__(
        self,
        conditions: StopConditions,
        detokenizer: Detokenizer,
        parser: ReplyParser,
        banned_strings: Collection[str] = (),
    ) -> None:
        self.conditions = conditions
        self.token_ids: list[int] = []
        self.text = ""  # released so far
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: FinishReason | None = None
        self._parser = parser
        self._has_bans = bool(banned_strings)
        self._holdback = HoldbackBuffer(detokenizer, conditions.strings, banned_strings)
        self._num_retries: Counter[int] = Counter()  # rollbacks to each position
        self._rejected: dict[int, tuple[int, ...]] = {}  # by position
        self._logprobs: list[Logprob | None] = []  # of the tokens that may yet be rolled back

    def add_token(self, token_id: int, logprob: Logprob | None = None) -> list[ReplyPart | Logprobs]:
        """Append a token and return the events that it releases. A banned string shortens `token_ids`."""
        assert self.finish_reason is None
        holdback = self._holdback
        state = self._state_after(token_id)
        position = self._rollback_position(state)
        self.token_ids.append(token_id)
        self._logprobs.append(logprob)
        if position is not None:
            self._roll_back(position)
            return []
        holdback.append(state)
        num_final_before = holdback.num_final
        parts = []
        if token_id in self.conditions.token_ids or state.stops.match_start is not None:
            self.finish_reason = "stop"
        else:
            parts = self._record(self._parser.feed(holdback.release()))
            self.finish_reason = self._check_limits()
        if self.finish_reason:
            parts += self._record([*self._parser.feed(holdback.finish()), *self._parser.finish()])
        num_newly_final = holdback.num_final - num_final_before
        logprobs = tuple(filter(None, self._logprobs[:num_newly_final]))
        del self._logprobs[:num_newly_final]
        return [Logprobs(False, logprobs), *parts] if logprobs else [*parts]

    def forbids(self, token_id: int) -> bool:
        """Return whether adding this token would roll back only itself, and so waste a sweep."""
        return self._has_bans and self._rollback_position(self._state_after(token_id)) == len(self.token_ids)

    @property
    def rejected_ids(self) -> Collection[int]:
        """The tokens that have led from this position to a banned string."""
        return self._rejected.get(len(self.token_ids), ())

    @property
    def premature_ids(self) -> Collection[int]:
        """The tokens that would end the reply before `min_tokens`."""
        return self.conditions.token_ids if len(self.token_ids) < self.conditions.min_tokens else ()

    @property
    def num_settled(self) -> int:
        """How many of `token_ids` can neither be rolled back nor be cut off by a stop string."""
        return self._holdback.num_settled

    @property
    def holdback_reason(self) -> str:
        """Why the last token released no text, in words for the user."""
        if self.rejected_ids:
            return "took back a banned string"
        if reason := self._holdback.reason:
            return reason
        return "holding a marker or a tool call" if self._parser.holding else "the token has no text"

    def _state_after(self, token_id: int) -> "_TextState":
        position = len(self.token_ids)
        is_end = token_id in self.conditions.token_ids
        return self._holdback.state_after(
            None if is_end else token_id,
            is_last=is_end or position + 1 == self.conditions.max_tokens,
            may_stop=position >= self.conditions.min_tokens,
        )

    def _rollback_position(self, state: "_TextState") -> int | None:
        """Return the position at which to sample again, if the next token completes a banned string."""
        if state.bans.match_start is None:
            return None
        for position in range(self._holdback.token_at(state.bans.match_start), len(self.token_ids)):
            # A token that was sampled although it had been rejected has no alternative.
            is_forced = self.token_ids[position] in self._rejected.get(position, ())
            if self._num_retries[position] < _MAX_RETRIES and not is_forced:
                return position
        return len(self.token_ids)  # The new token's own position is always worth another try.

    def _roll_back(self, position: int) -> None:
        self._num_retries[position] += 1
        # Rejections at later positions depended on this token, so they no longer hold.
        self._rejected = {earlier: ids for earlier, ids in self._rejected.items() if earlier <= position}
        self._rejected[position] = (*self._rejected.get(position, ()), self.token_ids[position])
        self._holdback.truncate(position)
        del self.token_ids[position:], self._logprobs[position - self._holdback.num_final :]

    def _record(self, parts: list[ReplyPart]) -> list[ReplyPart]:
        for part in parts:
            if isinstance(part, Text):
                self.text += part.text
            elif isinstance(part, Reasoning):
                self.reasoning += part.text
            else:
                self.tool_calls.append(part)
        return parts

    def _check_limits(self) -> FinishReason | None:
        if self.conditions.when:
            is_reasoning = self.reasoning and not self.text  # Then the held text is probably reasoning too.
            reply = ReplySoFar("" if is_reasoning else self.text + self._holdback.text)
            reply.token_ids = list(self.token_ids)
            if self.conditions.when(reply):
                return "stop"
        return "length" if len(self.token_ids) == self.conditions.max_tokens else None


class StringMatcher(NamedTuple):
    """An immutable search for many strings in text that arrives in pieces. Offsets count characters."""

    strings: Sequence[str]  # sorted
    tail_start: int = 0
    tail: str = ""  # the longest suffix of the text that may begin one of the strings
    match_start: int | None = None  # of the earliest string that the last piece completed

    def after(self, piece: str) -> "StringMatcher":
        text = self.tail + piece
        # A match must end in the new piece. Those within the tail have been reported already.
        starts = [text.find(s, max(len(self.tail) - len(s) + 1, 0)) for s in self.strings if s in text]
        match_start = min((self.tail_start + start for start in starts if start >= 0), default=None)
        num_safe = next((n for n in range(len(text)) if self._is_prefix(text[n:])), len(text))
        return StringMatcher(self.strings, self.tail_start + num_safe, text[num_safe:], match_start)

    def _is_prefix(self, text: str) -> bool:
        index = bisect_left(self.strings, text)
        return index < len(self.strings) and self.strings[index].startswith(text)


class _TextState(NamedTuple):
    """The state of a reply's text after one token, to which the reply can roll back."""

    detokenizer: Detokenizer
    stops: StringMatcher
    bans: StringMatcher
    text: str = ""  # the characters that the token completed
    end: int = 0  # the length of the reply's text
    partial_end: int = 0  # the same, but counting an unfinished character if a string may begin with it


class HoldbackBuffer:
    """The end of a reply, which a stop string may yet cut off and a banned string may yet roll back.

    A token is *final* once it cannot be rolled back, and *settled* once its text has been released too.
    """

    def __init__(self, detokenizer: Detokenizer, stops: Iterable[str], bans: Iterable[str]) -> None:
        self.text = ""  # not released yet
        self.num_final = self.num_settled = 0
        self._num_released = 0  # characters
        initial = _TextState(
            detokenizer, StringMatcher(sorted(stops)), StringMatcher(sorted(map(_casefold, bans)))
        )
        self._states = [initial]  # after the settled tokens, and then after each later token

    def state_after(self, token_id: int | None, *, is_last: bool, may_stop: bool) -> _TextState:
        """Return the state after one more token, where None is a token without text.

        Only with banned strings is the detokenizer copied. Without them, the result must be appended.
        """
        last = self._states[-1]
        stops, bans = last.stops, last.bans
        detokenizer = copy.deepcopy(last.detokenizer) if bans.strings else last.detokenizer
        text = "" if token_id is None else detokenizer.push(token_id)
        if is_last:
            text += detokenizer.flush()
        if stops.strings:
            stops = stops.after(text) if may_stop else stops.after(text)._replace(match_start=None)
        if bans.strings:
            shown = text if stops.match_start is None else text[: max(stops.match_start - last.end, 0)]
            bans = bans.after(_casefold(shown))
        end = last.end + len(text)
        partial_end = end + 1 if (stops.strings or bans.strings) and detokenizer.holding else end
        return _TextState(detokenizer, stops, bans, text, end, partial_end)

    def append(self, state: _TextState) -> None:
        self._states.append(state)
        self.text += state.text

    def token_at(self, offset: int) -> int:
        """Return the position of the first token that is not final and has text at or after `offset`."""
        return max(self._num_tokens_before(offset), self.num_final)

    def truncate(self, num_tokens: int) -> None:
        del self._states[num_tokens - self.num_settled + 1 :]
        self.text = self.text[: self._states[-1].end - self._num_released]

    def release(self) -> str:
        """Remove and return the text that no later token can change."""
        bans = self._states[-1].bans
        self.num_final = self.token_at(bans.tail_start) if bans.strings else self._num_tokens
        # The reply may roll back to the final tokens, and complete a stop string from there.
        final = self._states[self.num_final - self.num_settled]
        return self._release_until(final.end - len(final.stops.tail))

    def finish(self) -> str:
        """Remove and return the rest of the text, up to the stop string if there is one."""
        self.num_final = self._num_tokens
        last = self._states[-1]
        stop_start = last.stops.match_start
        return self._release_until(last.partial_end if stop_start is None else stop_start)

    @property
    def reason(self) -> str | None:
        if self.text and self._states[-1].bans.tail:
            return "holding text that may begin a banned string"
        if self._states[-1].detokenizer.holding:
            return "holding part of a character"
        return "holding text that may begin a stop string" if self.text else None

    @property
    def _num_tokens(self) -> int:
        return self.num_settled + len(self._states) - 1

    def _num_tokens_before(self, offset: int) -> int:
        index = bisect_right(self._states, offset, lo=1, key=lambda state: state.partial_end)
        return self.num_settled + index - 1

    def _release_until(self, end: int) -> str:
        count = end - self._num_released
        released, self.text = self.text[:count], self.text[count:]
        self._num_released = end
        num_settled = min(self._num_tokens_before(end), self.num_final)
        del self._states[: num_settled - self.num_settled]
        self.num_settled = num_settled
        return released


def _casefold(text: str) -> str:
    """Fold the case without changing any character's offset."""
    if len(folded := text.casefold()) == len(text):
        return folded
    return "".join(char.casefold() if len(char.casefold()) == 1 else char.lower()[0] for char in text)
