"""One engine's part in a job: lines in, results out."""

import contextlib
import logging
import math
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, Protocol, Self

from offload import system
from offload.checkpoint.locate import open_checkpoint
from offload.config import EngineConfig
from offload.engine.input_processor import InputProcessor
from offload.engine.prefix_cache import MIN_SHARED_TOKENS
from offload.entrypoints.batch.input import CACHE_NBYTES, REQUEST_NBYTES, Defaults, Line, Survey
from offload.entrypoints.batch.output import INVALID, Failure, Result
from offload.entrypoints.protocols.errors import APIError, blaming_the_request
from offload.entrypoints.protocols.intake import (
    TOKEN_NBYTES,
    score_nbytes,
    scores_nbytes,
    sequence_nbytes,
    take_in,
)
from offload.entrypoints.protocols.responses import ResponseBuilder
from offload.errors import OffloadError, UsageError
from offload.feed import QueuedRequest, RequestQueue
from offload.loader.identity import model_identity
from offload.outputs import Progress
from offload.planner.policy import Policy
from offload.runtime import Runtime, check_early
from offload.tokenizer.token_reuse import Transcript, num_shared

# Fitting a policy to a job, from a sample of its lines.


_USUAL_REPLY_TOKENS = 256  # most end long before a larger limit
_MOST_TOKENS = 1 << 15  # that are tokenized before there is a plan with room for that


class _Sampled(NamedTuple):
    prompt: Transcript
    reply_tokens: int  # likely
    nbytes: int


class Average(NamedTuple):
    """Of a job's lines."""

    num_sequences: float
    prompt_tokens: float  # of a sequence
    shared_tokens: int  # of those, that all start with
    reply_tokens: float
    nbytes: float  # that a sequence holds on the heap

    @classmethod
    def of(
        cls, sample: list[Line], defaults: Defaults, input_processor: InputProcessor, context: int
    ) -> Self:
        context, found, num_lines = min(context, _MOST_TOKENS), list[_Sampled](), 0
        for line in sample:
            with contextlib.suppress(Exception):  # it gets its error record in its turn
                found += list(_sequences(line, defaults, input_processor, context))
                num_lines += 1
        if not found:  # most likely, all are too long
            return cls(1, context, 0, 1, 0)
        prompts = [each.prompt.token_ids for each in found]
        shared = min((num_shared(prompts[0], each) for each in prompts[1:]), default=0)
        return cls(
            len(found) / num_lines, fmean(map(len, prompts)), shared * (shared >= MIN_SHARED_TOKENS),
            fmean(each.reply_tokens for each in found), fmean(each.nbytes for each in found),
        )  # fmt: skip

    @property
    def line_tokens(self) -> float:
        return self.num_sequences * (self.prompt_tokens + self.reply_tokens)

    def fitted(self, policy: Policy, num_lines: int) -> Policy:
        """What the policy says stands."""
        count = math.ceil(num_lines * self.num_sequences)
        own_tokens = math.ceil(self.prompt_tokens - self.shared_tokens * (1 - 1 / count))
        policy = policy.with_workload(
            None, policy.prompt_tokens or own_tokens, policy.max_tokens or math.ceil(self.reply_tokens)
        )
        return replace(policy, num_requests=count, sequence_nbytes=math.ceil(self.nbytes))


def _sequences(
    line: Line, defaults: Defaults, input_processor: InputProcessor, context: int
) -> Iterator[_Sampled]:
    request = defaults.request(line, input_processor.end_ids, input_processor.tokenizer.has_chat_template)
    options, count = request.options, request.count * len(request.prompts)
    usual = context if options.get("ignore_eos") else max(_USUAL_REPLY_TOKENS, options.get("min_tokens") or 0)
    for prompt in request.prompts:
        transcript = input_processor.encode(prompt, context, options, ()).transcript
        length = min(usual, options.get("max_tokens") or context, context - len(transcript.token_ids))
        nbytes = sequence_nbytes(request, len(transcript.token_ids)) + scores_nbytes(request, context)
        nbytes = min(nbytes + len(line.body) // count, REQUEST_NBYTES // count)
        yield from [_Sampled(transcript, length, nbytes)] * request.count


logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchJob:
    model: str | os.PathLike[str]
    model_name: str
    settings: EngineConfig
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


class BatchWorker:
    def __init__(self, job: BatchJob, survey: Survey) -> None:
        def tune(policy: Policy, input_processor: InputProcessor, context: int) -> Policy:
            self._average = Average.of(survey.sample, job.defaults, input_processor, context)
            return self._average.fitted(policy, survey.num_lines)

        # One request may take the feed past its backlog.
        settings = replace(job.settings, with_extras=True, reserved_nbytes=REQUEST_NBYTES + CACHE_NBYTES)
        self._job, self._runtime = job, Runtime(job.model, settings, tune)
        self._feed = RequestQueue[tuple[Line, ResponseBuilder]](self._runtime)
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

    def _order(self, line: Line) -> QueuedRequest[tuple[Line, ResponseBuilder]]:
        runtime, input_processor, nbytes = self._runtime, self._runtime.input_processor, len(line.body)
        request = self._job.defaults.request(
            line, input_processor.end_ids, input_processor.tokenizer.has_chat_template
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
        return QueuedRequest(
            (line, answer), sequences, nbytes + room_nbytes, room_nbytes // score_nbytes(request)
        )


def _failure(error: Exception) -> Failure:
    refusal = APIError.of(error)
    return Failure(refusal.code or ("server_error" if refusal.status >= 500 else INVALID), str(refusal))


# Who does a job's work.


News = Result | Progress | Sequence[Tally]  # the last has each engine's


class WorkerPool(Protocol):
    def identity(self) -> bytes:
        """Of the model."""

    def answer(self, lines: Iterator[Line], survey: Survey) -> Generator[News, None, None]:
        """One result for each line, as they end. Tallies begin once an engine has started."""


class LocalPool:
    """One engine, in this process."""

    def __init__(self, job: BatchJob) -> None:
        self._job = job

    def identity(self) -> bytes:
        return self._job.identity()

    def answer(self, lines: Iterator[Line], survey: Survey) -> Generator[News, None, None]:
        num_left = survey.num_lines
        with closing(BatchWorker(self._job, survey)) as answerer:
            while num_left:
                for result in answerer.step(lines):
                    num_left -= 1
                    yield result
                yield answerer.loading or [answerer.tally]
