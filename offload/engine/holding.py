"""The end of a reply, which a stop string may yet cut off and a banned string may yet undo."""

import copy
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from offload.engine.search import Search, fold
from offload.text import Detokenizer

_MAX_RETRIES = 8  # at one position, since each wastes sweeps


class Mark(NamedTuple):
    """How things stand after a token."""

    detokenizer: Detokenizer
    stops: Search
    bans: Search
    text: str = ""  # that the token completed
    end: int = 0  # of the reply's text
    reach: int = 0  # the same, but counting an unfinished character if a string may begin with it


class Holding:
    """A token becomes *firm* when it cannot be taken back, and *settled* when its text is released too."""

    def __init__(self, detokenizer: Detokenizer, stops: Iterable[str], bans: Iterable[str]) -> None:
        self.text = ""  # not released yet
        self.num_firm = self.num_settled = 0
        self._num_released = 0  # characters
        self._marks = [Mark(detokenizer, Search.of(stops), Search.of(map(fold, bans)))]  # from `num_settled`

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
