"""Runs a job's lines on one engine, whose policy is fitted to a sample of them."""

import contextlib
import itertools
import json
import logging
import math
import os
from collections.abc import Generator, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple, Protocol, Self

from offload import system
from offload.checkpoint.locate import open_checkpoint
from offload.config import EngineConfig
from offload.engine.input_processor import InputProcessor
from offload.engine.prefix_cache import MIN_SHARED_TOKENS
from offload.entrypoints.batch.identity import JobIdentity, version_1_sampling
from offload.entrypoints.batch.input import Line, PendingLines, RequestDefaults
from offload.entrypoints.batch.output import INVALID_REQUEST, LineError, LineResult
from offload.entrypoints.protocols import intake
from offload.entrypoints.protocols.builder import ChoiceEvent, ResponseBuilder
from offload.entrypoints.protocols.completions import CompletionsBuilder
from offload.entrypoints.protocols.errors import APIError, template_errors_as_usage
from offload.entrypoints.protocols.requests import ParsedRequest
from offload.entrypoints.request_memory import MemoryShare, RequestMemory
from offload.entrypoints.reserves import BATCH_NBYTES, MAX_REQUEST_NBYTES
from offload.errors import OffloadError
from offload.loader.loader import check_before_download
from offload.outputs import Logprobs, Progress
from offload.planner.policy import Policy
from offload.runtime import QueuedRequest, RequestQueue, Runtime
from offload.tokenizer.token_reuse import common_prefix_len

logger = logging.getLogger(__name__)

_TYPICAL_REPLY_TOKENS = 256  # Most replies end long before a larger `max_tokens`.
_MAX_SAMPLED_TOKENS = 1 << 15  # The sample is tokenized before there is a plan with room for longer prompts.


@dataclass(frozen=True)
class BatchJob:
    model: str | os.PathLike[str]
    model_name: str
    config: EngineConfig
    defaults: RequestDefaults

    def identity(self) -> JobIdentity:
        """This may download the model, and reads it whole if this machine has not seen its files before."""
        check_before_download(self.model, self.config)
        return JobIdentity.of(open_checkpoint(self.model), self.config)


class EngineInfo(NamedTuple):
    context: int
    has_chat_template: bool


class WorkerStats(NamedTuple):
    engine: EngineInfo
    max_running: int
    expected_line_tokens: float
    prompt_tokens: int  # computed or found in the cache
    generated_tokens: int
    peak_ram_nbytes: int


PoolUpdate = EngineInfo | LineResult | Progress | Sequence[WorkerStats]


class WorkerPool(Protocol):
    def identity(self) -> JobIdentity:
        """Return the identity of the model that the workers will load."""

    def run(self, lines: Iterator[Line], pending: PendingLines) -> Generator[PoolUpdate, None, None]:
        """Yield the first engine's info before taking a line, and then results and stats until closed."""


class LocalPool:
    """A pool of one worker, in this process."""

    def __init__(self, job: BatchJob) -> None:
        self._job = job

    def identity(self) -> JobIdentity:
        return self._job.identity()

    def run(self, lines: Iterator[Line], pending: PendingLines) -> Generator[PoolUpdate, None, None]:
        with contextlib.closing(BatchWorker(self._job, pending)) as worker:
            yield worker.stats.engine
            while True:
                yield from worker.step(lines)
                yield worker.queue.loading or [worker.stats]


class BatchWorker:
    def __init__(self, job: BatchJob, pending: PendingLines) -> None:
        def tune(policy: Policy, input_processor: InputProcessor, context: int) -> Policy:
            job.defaults.reply.check(input_processor)  # Otherwise every line would get an error record.
            self._average = AverageLine.from_sample(pending.sample, job.defaults, input_processor, context)
            return self._average.fit_policy(policy, pending.num_lines)

        config = replace(job.config, with_extras=True, reserved_nbytes=BATCH_NBYTES)
        self._job = job
        # This is read first, because the budget has no room for a second copy of a model's header.
        sampling = version_1_sampling(open_checkpoint(job.model)) if pending.began_in_version_1 else None
        self._runtime = runtime = Runtime(job.model, config, tune)
        if sampling is not None:
            runtime.input_processor = replace(runtime.input_processor, sampling_defaults=sampling)
        self.queue = RequestQueue[tuple[Line, ResponseBuilder]](self._runtime)
        logger.info("Up to %d sequences share each sweep.", self._runtime.engine.max_running)

    @property
    def stats(self) -> WorkerStats:
        status = self._runtime.engine.status
        return WorkerStats(
            engine=EngineInfo(
                self._runtime.context, self._runtime.input_processor.tokenizer.has_chat_template
            ),
            max_running=status.max_running,
            expected_line_tokens=self._average.num_tokens,
            prompt_tokens=status.computed_tokens + status.cached_tokens,
            generated_tokens=status.generated_tokens,
            peak_ram_nbytes=system.peak_resident_nbytes(),
        )

    def step(self, lines: Iterator[Line]) -> Iterator[LineResult]:
        """Queue as many lines as there is room for, and run a sweep. Raise if the machine or model fails."""
        while self.queue.has_room and (line := next(lines, None)):
            try:
                self.queue.add(_LineRequest(line, self._job, self._runtime))
            except Exception as error:  # Otherwise this line would end every run of the job.
                yield LineResult(line, _line_error(error))
        for queued in self.queue.step():
            line, builder = queued.tag
            if queued.error and (cause := self._runtime.engine.status.failure):  # The line is not at fault.
                raise queued.error if isinstance(queued.error, OffloadError) else OffloadError(cause)
            num_tokens = sum(sequence.num_tokens for sequence in queued.sequences)
            if queued.error:
                yield LineResult(line, _line_error(queued.error), num_tokens)
            else:
                yield LineResult(line, builder.full_response(queued.events), num_tokens, self._cut_at(queued))

    def close(self) -> None:
        self._runtime.close()

    def _cut_at(self, request: QueuedRequest[Any]) -> int | None:
        context = self._runtime.context
        for sequence in request.sequences:
            if sequence.stop_checker.finish_reason == "length" and sequence.max_total_tokens == context:
                return context
        return None


class _LineRequest(QueuedRequest[tuple[Line, ResponseBuilder]]):
    def __init__(self, line: Line, job: BatchJob, runtime: Runtime) -> None:
        # Each line has an allowance to itself, because the queue limits what they hold together.
        memory = RequestMemory(MAX_REQUEST_NBYTES, runtime.context)
        self._share = share = MemoryShare(memory)
        self._request = request = _parse_line(line, job.defaults, runtime.input_processor, share)
        with template_errors_as_usage():
            sequences = intake.create_sequences(runtime, request, share.reserve)
        prompt_ids = [sequence.prompt_ids for sequence in sequences]
        builder = CompletionsBuilder(request, job.model_name)
        builder.start(prompt_ids, runtime.input_processor.tokenizer)
        peak_nbytes = share.nbytes + len(sequences) * intake.max_logprobs_nbytes(request, runtime.context)
        super().__init__((line, builder), sequences, min(peak_nbytes, memory.max_request_nbytes))

    def deliver(self, events: list[ChoiceEvent]) -> None:
        for _, event in events:
            if isinstance(event, Logprobs):
                self._share.reserve(intake.event_nbytes(self._request, event))
        super().deliver(events)


def _body_nbytes(line: Line) -> int:
    return len(line.body) + intake.parsing_nbytes(line.body.encode(errors="replace"))


def _parse_line(
    line: Line, defaults: RequestDefaults, input_processor: InputProcessor, share: MemoryShare
) -> ParsedRequest:
    """The body stays reserved in `share`. The copies that parsing makes must fit there too."""
    share.reserve(_body_nbytes(line))
    copies_nbytes = 0 if line.problem else intake.translation_nbytes(json.loads(line.body))
    share.reserve(copies_nbytes)
    share.release(copies_nbytes)
    return defaults.request(line, input_processor.end_ids, input_processor.tokenizer.has_chat_template)


def _line_error(error: Exception) -> LineError:
    api_error = APIError.from_exception(error)
    code = api_error.code or ("server_error" if api_error.status >= 500 else INVALID_REQUEST)
    return LineError(code, str(api_error))


class AverageLine(NamedTuple):
    num_sequences: float
    prompt_tokens: float  # per sequence
    shared_tokens: int  # the prefix that all prompts have in common
    reply_tokens: float
    sequence_nbytes: float  # on the heap

    @classmethod
    def from_sample(
        cls, sample: list[Line], defaults: RequestDefaults, input_processor: InputProcessor, context: int
    ) -> Self:
        context = min(context, _MAX_SAMPLED_TOKENS)
        lines = []
        for line in sample:
            with contextlib.suppress(Exception):  # A bad line gets its error record when its turn comes.
                lines.append(list(_estimate_sequences(line, defaults, input_processor, context)))
        if not lines:  # Most likely, they are all too long.
            return cls(1, prompt_tokens=context, shared_tokens=0, reply_tokens=1, sequence_nbytes=0)
        prompts, reply_tokens, nbytes = zip(*itertools.chain(*lines), strict=True)
        shared_tokens = min((common_prefix_len(prompts[0], prompt) for prompt in prompts[1:]), default=0)
        return cls(
            num_sequences=len(prompts) / len(lines),
            prompt_tokens=fmean(map(len, prompts)),
            shared_tokens=shared_tokens if shared_tokens >= MIN_SHARED_TOKENS else 0,
            reply_tokens=fmean(reply_tokens),
            sequence_nbytes=fmean(nbytes),
        )

    @property
    def num_tokens(self) -> float:
        return self.num_sequences * (self.prompt_tokens + self.reply_tokens)

    def fit_policy(self, policy: Policy, num_lines: int) -> Policy:
        """Fill in the workload of a job with that many lines. Lengths that the policy states are kept."""
        count = math.ceil(num_lines * self.num_sequences)
        own_tokens = math.ceil(self.prompt_tokens - self.shared_tokens * (1 - 1 / count))
        policy = policy.with_workload(
            None, policy.prompt_tokens or own_tokens, policy.max_tokens or math.ceil(self.reply_tokens)
        )
        return replace(policy, num_requests=count, sequence_nbytes=math.ceil(self.sequence_nbytes))


def _estimate_sequences(
    line: Line, defaults: RequestDefaults, input_processor: InputProcessor, context: int
) -> Iterator[tuple[Sized, int, int]]:
    """Yield the prompt's ids, the reply's likely length and the heap bytes of each of a line's sequences."""
    share = MemoryShare(RequestMemory(MAX_REQUEST_NBYTES, context))
    request = _parse_line(line, defaults, input_processor, share)
    params = request.params
    num_sequences = request.count * len(request.prompts)
    typical = max(_TYPICAL_REPLY_TOKENS, params.get("min_tokens") or 0)
    expected = min(context if params.get("ignore_eos") else typical, params.get("max_tokens") or context)
    for prompt in request.prompts:
        token_ids = input_processor.encode(prompt, context, params, ()).transcript.token_ids
        reply_tokens = min(expected, context - len(token_ids))
        nbytes = intake.sequence_nbytes(request, len(token_ids))
        nbytes += intake.max_logprobs_nbytes(request, context) + _body_nbytes(line) // num_sequences
        nbytes = min(nbytes, MAX_REQUEST_NBYTES // num_sequences)
        yield from [(token_ids, reply_tokens, nbytes)] * request.count
