"""One engine's part in a job: lines in, results out."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from offload import system
from offload.batch.defaults import Defaults
from offload.batch.lines import REQUEST_NBYTES, Line
from offload.batch.records import INVALID, Failure, Result
from offload.batch.worklist import CACHE_NBYTES, Survey
from offload.batch.workload import Average
from offload.checkpoint import open_checkpoint
from offload.engine.conventions import Conventions
from offload.errors import OffloadError, UsageError
from offload.events import Progress
from offload.feed import Feed, Order
from offload.plan import Policy
from offload.protocol import Answer, Refusal
from offload.protocol.errors import blaming_the_request
from offload.protocol.intake import take_in
from offload.protocol.memory import TOKEN_NBYTES, score_nbytes, scores_nbytes
from offload.runtime import Runtime, check_early
from offload.startup.identity import model_identity
from offload.startup.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    model: str | os.PathLike[str]
    model_name: str
    settings: Settings
    defaults: Defaults

    def identity(self) -> bytes:
        """Downloads the model if need be, but reads next to none of it."""
        check_early(self.model, self.settings)
        return model_identity(open_checkpoint(self.model), self.settings.compression)


class Tally(NamedTuple):
    """Of one engine, so far."""

    max_running: int
    line_tokens: float  # expected
    prompt_tokens: int  # read or found in the cache
    generated_tokens: int
    peak_ram_nbytes: int


class Answerer:
    def __init__(self, job: Job, survey: Survey) -> None:
        def tune(policy: Policy, conventions: Conventions, context: int) -> Policy:
            self._average = Average.of(survey.sample, job.defaults, conventions, context)
            return self._average.fitted(policy, survey.num_lines)

        # One request may take the feed past its backlog.
        settings = replace(job.settings, with_extras=True, reserved_nbytes=REQUEST_NBYTES + CACHE_NBYTES)
        self._job, self._runtime = job, Runtime(job.model, settings, tune)
        self._feed = Feed[tuple[Line, Answer]](self._runtime)
        logger.info("Up to %d sequences share each sweep.", self._runtime.engine.max_running)

    @property
    def loading(self) -> Progress | None:
        return self._feed.loading

    @property
    def tally(self) -> Tally:
        status = self._runtime.engine.status
        return Tally(
            status.max_running, self._average.line_tokens, status.computed_tokens + status.cached_tokens,
            status.generated_tokens, system.peak_resident_nbytes(),
        )  # fmt: skip

    def step(self, lines: Iterator[Line]) -> Iterator[Result]:
        """Take as many as there is room for, and do a sweep. Raises if the machine or the model fails."""
        while self._feed.has_room and (line := next(lines, None)):
            try:
                self._feed.add(self._order(line))
            except Exception as error:  # or this line would end every run of the job
                yield Result(line, _failure(error))
        for order in self._feed.step():
            line, answer = order.tag
            if order.error and (cause := self._runtime.engine.status.failure):  # no fault of this line's
                raise order.error if isinstance(order.error, OffloadError) else OffloadError(cause)
            outcome = _failure(order.error) if order.error else answer.whole(order.events)
            yield Result(line, outcome, sum(sequence.num_tokens for sequence in order.sequences))

    def close(self) -> None:
        self._runtime.close()

    def _order(self, line: Line) -> Order[tuple[Line, Answer]]:
        runtime, conventions, nbytes = self._runtime, self._runtime.conventions, len(line.body)
        request = self._job.defaults.request(
            line, conventions.end_ids, conventions.tokenizer.has_chat_template
        )
        # The plan has room to tokenize a whole context. One request may keep its tokens there.
        most_nbytes = REQUEST_NBYTES + 3 * TOKEN_NBYTES * runtime.context

        def reserve(more_nbytes: int) -> None:
            nonlocal nbytes
            if (nbytes := nbytes + more_nbytes) > most_nbytes:
                raise UsageError(
                    "It takes too much memory. Ask for fewer prompts, replies or logprobs in it."
                )

        with blaming_the_request():
            sequences, answer = take_in(runtime, request, self._job.model_name, reserve)
        room_nbytes = min(len(sequences) * scores_nbytes(request, runtime.context), most_nbytes - nbytes)
        return Order((line, answer), sequences, nbytes + room_nbytes, room_nbytes // score_nbytes(request))


def _failure(error: Exception) -> Failure:
    refusal = Refusal.of(error)
    return Failure(refusal.code or ("server_error" if refusal.status >= 500 else INVALID), str(refusal))
