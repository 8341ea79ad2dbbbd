"""The one place that decides a reply's text, its end and its counts. Every token passes through, singly."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from offload.engine.holding import Holding, Mark, Retries
from offload.events import FinishReason, Part, Reasoning, Score, Scores, Text, ToolCall
from offload.text import Detokenizer
from offload.text.replies import Parser


class ReplySoFar(str):
    """What `stop_when` is given: the text so far, which has a reply's `text` and `token_ids` too."""

    token_ids: list[int]

    @property
    def text(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Stopping:
    max_tokens: int  # the caller's limit or the rest of the context, whichever is less
    token_ids: frozenset[int] = frozenset()  # end tokens and stop ids
    strings: tuple[str, ...] = ()
    when: Callable[[ReplySoFar], object] | None = None
    min_tokens: int = 0  # among which is no end token, and no stop string counts


class Gate:
    def __init__(
        self, stopping: Stopping, detokenizer: Detokenizer, parser: Parser, banned: Collection[str] = ()
    ) -> None:
        self.stopping = stopping
        self.token_ids: list[int] = []
        self.text = ""  # released
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: FinishReason | None = None
        self._parser, self._has_bans = parser, bool(banned)
        self._holding, self._retries = Holding(detokenizer, stopping.strings, banned), Retries()
        self._scores: list[Score | None] = []  # of the tokens that may yet be taken back

    def admit(self, token_id: int, score: Score | None = None) -> list[Part | Scores]:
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
        return [Scores(False, scores), *parts] if scores else [*parts]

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
