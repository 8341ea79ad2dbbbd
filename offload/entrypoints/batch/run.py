"""A job from start to end."""

import logging
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from pathlib import Path

from offload.entrypoints.batch.input import Defaults, Worklist, read_lines
from offload.entrypoints.batch.output import OutputFile, Result, model_digest, record_of, resume
from offload.entrypoints.batch.progress import JobProgress
from offload.entrypoints.batch.worker import BatchJob, WorkerPool
from offload.errors import UsageError
from offload.outputs import Progress

logger = logging.getLogger(__name__)

_NAMED_FAULTS = 5


def run_job(
    job: BatchJob, source: Path, target: Path, hire: Callable[[], AbstractContextManager[WorkerPool]]
) -> Generator[JobProgress | Progress, None, None]:
    """The same figures each time that they change, and at least once. No crew is hired for a bad input."""
    with OutputFile(target) as output, Worklist() as worklist:
        num_lines = _check(source, job.defaults, worklist)
        next(output.stamps(), None)  # another program's file is refused before any download
        with hire() as crew:
            model = model_digest(crew.identity())
            earlier = resume(output, worklist, model)
            yield (figures := JobProgress(num_lines, sum(earlier), earlier.num_failed))
            if not (survey := worklist.survey()).num_lines:
                return
            if figures.num_earlier:
                logger.info("Resuming: %d of %d requests are done.", figures.num_earlier, num_lines)
            with closing(crew.answer(worklist.pending(), survey)) as answering:
                for news in answering:
                    if isinstance(news, Result):
                        output.append(record_of(news, model, job.defaults.digest(news.line)))
                        figures.add(news)
                    elif not isinstance(news, Progress):
                        figures.count(news)
                    yield news if isinstance(news, Progress) else figures


def _check(source: Path, defaults: Defaults, worklist: Worklist) -> int:
    """Fill the list, and report the faults that show without a model. Returns the number of lines."""
    num_lines, num_bad, faults = 0, 0, list[str]()
    for line in read_lines(source):
        try:
            defaults.request(line)
        except UsageError as error:
            num_bad += 1
            faults += [f"Line {line.number}: {error}"] * (num_bad <= _NAMED_FAULTS)
        worklist.add(line, defaults.digest(line))
        num_lines += 1
    if num_bad == num_lines:
        raise UsageError(f"{source} holds no request. {faults[0] if faults else 'Write one on each line.'}")
    for fault in faults:
        logger.warning("%s", fault)
    if num_bad > _NAMED_FAULTS:
        logger.warning("And %d more bad lines. Each gets an error record.", num_bad - _NAMED_FAULTS)
    return num_lines
