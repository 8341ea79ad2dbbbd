"""How far a job has come, and how fast."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from offload.entrypoints.batch.output import Failure, Result
from offload.entrypoints.batch.worker import Tally

_PRIOR_LINES = 8  # the sample's estimate counts for as much as so many results


@dataclass
class JobProgress:
    num_lines: int
    num_earlier: int  # that the output held
    num_failed: int  # with those of the earlier ones
    num_new: int = 0  # records of either kind
    prompt_tokens: int = 0  # these three are of the new results
    cached_tokens: int = 0
    completion_tokens: int = 0
    num_tokens: int = 0  # as tallies count them, with a prompt for each of its replies
    tallies: Sequence[Tally] = ()
    created_at: float = field(default_factory=time.perf_counter)
    started_at: float | None = None  # once the weights were loaded
    counted_at: float = 0.0

    def add(self, result: Result) -> None:
        self.num_new, self.num_tokens = self.num_new + 1, self.num_tokens + result.num_tokens
        self.counted_at = time.perf_counter()
        if isinstance(result.outcome, Failure):
            self.num_failed += 1
        else:
            usage = result.outcome["usage"]
            self.prompt_tokens += usage["prompt_tokens"]
            self.cached_tokens += usage["prompt_tokens_details"]["cached_tokens"]
            self.completion_tokens += usage["completion_tokens"]

    def count(self, tallies: Sequence[Tally]) -> None:
        self.tallies, self.counted_at = tallies, time.perf_counter()
        self.started_at = self.started_at or self.counted_at

    @property
    def num_done(self) -> int:
        return self.num_earlier + self.num_new

    @property
    def load_s(self) -> float:
        return (self.started_at or self.created_at) - self.created_at

    @property
    def run_s(self) -> float:
        return self.counted_at - self.started_at if self.started_at else 0.0

    @property
    def rates(self) -> tuple[float, float]:
        """Tokens a second, of prompts and of replies, with the requests under way."""
        seconds = self.run_s or float("inf")
        return (
            sum(each.prompt_tokens for each in self.tallies) / seconds,
            sum(each.generated_tokens for each in self.tallies) / seconds,
        )

    @property
    def left_s(self) -> float | None:
        """As if all tokens took the same time, which they do while compute is the limit."""
        if not (rate := sum(self.rates)):
            return None
        done = self.num_tokens
        each = (done + _PRIOR_LINES * self.tallies[0].line_tokens) / (self.num_new + _PRIOR_LINES)
        num_left, under_way = self.num_lines - self.num_done, max(rate * self.run_s - done, 0)
        return max(num_left * each - under_way, num_left) / rate
