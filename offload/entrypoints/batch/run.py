"""Runs a job from start to end, and keeps count of how far it has come."""

import logging
import math
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path

from offload.entrypoints.batch.input import Endpoint, RequestDefaults, Worklist, read_lines
from offload.entrypoints.batch.output import LineError, LineResult, OutputFile, encode_record
from offload.entrypoints.batch.records import JobRecords, RecordCounts, began_in_version_1
from offload.entrypoints.batch.worker import BatchJob, EngineInfo, WorkerPool, WorkerStats
from offload.errors import UsageError
from offload.outputs import Progress

logger = logging.getLogger(__name__)

_MAX_REPORTED_PROBLEMS = 5
_PRIOR_LINES = 8  # The sample's estimate of a line's tokens weighs as much as this many results.


def run_job(
    job: BatchJob, source: Path, target: Path, open_pool: Callable[[], AbstractContextManager[WorkerPool]]
) -> Generator["JobProgress | Progress", None, None]:
    """Yield one `JobProgress` at the start and whenever it changes, and `Progress` while the model loads.

    The pool is opened only after the input and output files have been checked.
    """
    with OutputFile(target) as output, Worklist() as worklist:
        summary = _fill_worklist(source, job.defaults, worklist)
        if not next(output.records(), None):  # This refuses another program's file before any download.
            _check_flags_apply(job, summary.endpoints)  # A job that has begun must keep its flags.
        with open_pool() as pool:
            identity = pool.identity()
            if is_older := began_in_version_1(output, identity):
                if job.config.chat_template is not None:  # Version 1 recorded no template, and had no flag.
                    raise UsageError(
                        f"{target} was begun without --chat-template. Leave it out, or use another output."
                    )
                identity = identity.continued_from_version_1()
            records = JobRecords(output, worklist, job.defaults, identity)
            progress = JobProgress(summary.num_lines, records.resume())
            yield progress
            # Without --context, only an engine can tell whether replies that were cut short have more room.
            pending = worklist.sample_pending(job.config.context or math.inf)
            if not pending.num_lines:
                return
            pending = pending._replace(began_in_version_1=is_older)
            with closing(pool.run(worklist.pending(), pending)) as updates:
                for update in updates:
                    if isinstance(update, Progress):
                        yield update
                        continue
                    if isinstance(update, EngineInfo):
                        if worklist.has_cut_below(update.context):
                            progress.counts = records.resume(update.context)
                        _log_start(progress, update, summary.raw_prompt_line)
                    elif isinstance(update, LineResult):
                        output.append(encode_record(update, identity, job.defaults.digest(update.line)))
                        progress.add_result(update)
                    else:
                        progress.set_worker_stats(update)
                        if progress.num_done == progress.num_lines:
                            break
                    yield progress
            records.verify(progress.counts)
            yield progress


@dataclass
class _InputSummary:
    num_lines: int = 0
    endpoints: set[Endpoint] = field(default_factory=set)  # of the good lines
    raw_prompt_line: int | None = None  # the first whose `prompt` is a string, unless --raw asks for that


def _check_flags_apply(job: BatchJob, endpoints: set[Endpoint]) -> None:
    defaults = job.defaults
    for_chats = {
        "--system": defaults.system,
        "--think": defaults.reply.think,
        "--think-budget": defaults.reply.think_budget,
        "--chat-template": job.config.chat_template,
    }
    for flag, value in for_chats.items():
        if value is not None and endpoints == {"completion"}:
            raise UsageError(
                f'{flag} applies to chats, but every line has a raw "prompt". Give the lines "messages", '
                "or leave it out."
            )
    if defaults.raw and endpoints == {"chat"}:
        raise UsageError('--raw applies to text, but every line has "messages". Leave it out.')


def _log_start(progress: "JobProgress", engine: EngineInfo, raw_prompt_line: int | None) -> None:
    if progress.num_resumed:
        logger.info("Resuming: %d of %d requests are done.", progress.num_resumed, progress.num_lines)
    if raw_prompt_line and engine.has_chat_template:
        logger.warning(
            'A "prompt", as in line %d, is a raw prompt, which this chat model continues and may not answer. '
            'To ask it something, write {"messages": [{"role": "user", "content": "..."}]}.',
            raw_prompt_line,
        )


def _fill_worklist(source: Path, defaults: RequestDefaults, worklist: Worklist) -> _InputSummary:
    """Add every line, and warn of the problems that show without a model."""
    summary = _InputSummary()
    num_bad = 0
    problems = []
    for line in read_lines(source):
        try:
            request = defaults.request(line)
        except UsageError as error:
            num_bad += 1
            if num_bad <= _MAX_REPORTED_PROBLEMS:
                problems.append(f"Line {line.number}: {error}")
        else:
            summary.endpoints.add(line.endpoint)
            if line.endpoint == "completion" and isinstance(request.prompts[0], str) and not defaults.raw:
                summary.raw_prompt_line = summary.raw_prompt_line or line.number
        worklist.add(line, defaults.digest(line))
        summary.num_lines += 1
    if num_bad == summary.num_lines:
        detail = problems[0] if problems else "Write one on each line."
        raise UsageError(f"{source} holds no request. {detail}")
    for problem in problems:
        logger.warning("%s", problem)
    if num_bad > len(problems):
        logger.warning("And %d more bad lines. Each gets an error record.", num_bad - len(problems))
    return summary


@dataclass
class JobProgress:
    num_lines: int
    counts: RecordCounts  # of the whole output
    num_new: int = 0  # results and error records of this run
    prompt_tokens: int = 0  # The token counts cover this run only.
    cached_tokens: int = 0
    completion_tokens: int = 0
    num_tokens: int = 0  # As in `WorkerStats`, a prompt counts once for each of its replies.
    worker_stats: Sequence[WorkerStats] = ()
    created_at: float = field(default_factory=time.perf_counter)
    started_at: float | None = None  # when the weights were loaded
    updated_at: float = 0.0

    def add_result(self, result: LineResult) -> None:
        self.num_new += 1
        self.num_tokens += result.num_tokens
        self.updated_at = time.perf_counter()
        self.counts.add(has_failed=isinstance(result.outcome, LineError), cut_at=result.cut_at)
        if not isinstance(result.outcome, LineError):
            usage = result.outcome["usage"]
            self.prompt_tokens += usage["prompt_tokens"]
            self.cached_tokens += usage["prompt_tokens_details"]["cached_tokens"]
            self.completion_tokens += usage["completion_tokens"]

    def set_worker_stats(self, worker_stats: Sequence[WorkerStats]) -> None:
        self.worker_stats = worker_stats
        self.updated_at = time.perf_counter()
        self.started_at = self.started_at or self.updated_at

    @property
    def num_done(self) -> int:
        return self.counts.num_done

    @property
    def num_failed(self) -> int:
        return self.counts.num_failed

    @property
    def num_resumed(self) -> int:
        return self.num_done - self.num_new

    @property
    def load_s(self) -> float:
        return (self.started_at or self.created_at) - self.created_at

    @property
    def run_s(self) -> float:
        return self.updated_at - self.started_at if self.started_at else 0.0

    @property
    def peak_ram_nbytes(self) -> int:
        return max((stats.peak_ram_nbytes for stats in self.worker_stats), default=0)

    @property
    def tokens_per_s(self) -> tuple[float, float]:
        """Return the rates of prompt tokens and of generated tokens, counting requests in flight."""
        seconds = self.run_s or float("inf")
        prompt_tokens = sum(stats.prompt_tokens for stats in self.worker_stats)
        generated_tokens = sum(stats.generated_tokens for stats in self.worker_stats)
        return prompt_tokens / seconds, generated_tokens / seconds

    @property
    def remaining_s(self) -> float | None:
        """Estimate the time left as if all tokens took equally long, as they do when compute is the limit."""
        rate = sum(self.tokens_per_s)
        if not rate:
            return None
        prior_tokens = _PRIOR_LINES * self.worker_stats[0].expected_line_tokens
        tokens_per_line = (self.num_tokens + prior_tokens) / (self.num_new + _PRIOR_LINES)
        tokens_in_flight = max(rate * self.run_s - self.num_tokens, 0)
        num_left = self.num_lines - self.num_done
        return max(num_left * tokens_per_line - tokens_in_flight, num_left) / rate
