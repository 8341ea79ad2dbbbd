"""The one place that decides a reply's text, its end and its counts. Every token passes through, singly."""

from collections.abc import Callable
from dataclasses import dataclass

from offload.events import FinishReason, Part, Score, Scores, ToolCall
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


class Gate:
    def __init__(self, stopping: Stopping, detokenizer: Detokenizer, parser: Parser) -> None:
        self.stopping = stopping
        self.token_ids: list[int] = []
        self.text = ""  # released
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self._parser = parser
        self.finish_reason: FinishReason | None = None
        self._detokenizer = detokenizer
        self._held = ""  # could be the start of a stop string

    def admit(self, token_id: int, score: Score | None = None) -> list[Part | Scores]:
        """Take the next token and return what it releases. That may take back some of `token_ids`."""
        assert self.finish_reason is None
        self.token_ids.append(token_id)
        self.finish_reason = self._judge(token_id)
        count = len(self._held) if self.finish_reason else self._num_safe()
        released, self._held = self._held[:count], self._held[count:]
        self.text += released
        return [*self._parser.feed(released), *([Scores(False, (score,))] if score else [])]

    @property
    def num_settled(self) -> int:
        """Of `token_ids`, those that can no longer be taken back, and whose text will be in the reply."""
        return len(self.token_ids)

    @property
    def why_silent(self) -> str:
        """Why the last token released nothing."""
        if self._held:
            return "holding text that may begin a stop string"
        return "holding part of a character" if self._detokenizer.holding else "the token has no text"

    def _judge(self, token_id: int) -> FinishReason | None:
        reason: FinishReason
        if token_id in self.stopping.token_ids:
            reason = "stop"
        elif self._completes_stop(self._detokenizer.push(token_id)):
            return "stop"
        elif self.stopping.when and self.stopping.when(self._reply_so_far()):
            reason = "stop"
        elif len(self.token_ids) == self.stopping.max_tokens:
            reason = "length"
        else:
            return None
        return "stop" if self._completes_stop(self._detokenizer.flush()) else reason

    def _completes_stop(self, text: str) -> bool:
        """Add `text`. If a stop string appears, drop it and all that follows."""
        self._held += text
        starts = [start for stop in self.stopping.strings if (start := self._held.find(stop)) >= 0]
        if starts:
            self._held = self._held[: min(starts)]
        return bool(starts)

    def _num_safe(self) -> int:
        """How many held characters no stop string can begin among."""
        held, stops = self._held, self.stopping.strings
        return next(
            (n for n in range(len(held)) if any(stop.startswith(held[n:]) for stop in stops)), len(held)
        )

    def _reply_so_far(self) -> ReplySoFar:
        reply = ReplySoFar(self.text + self._held)
        reply.token_ids = list(self.token_ids)
        return reply
