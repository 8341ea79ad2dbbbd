"""Who does a job's work."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Protocol

from offload.batch.answerer import Answerer, Job, Tally
from offload.batch.lines import Line
from offload.batch.records import Result
from offload.batch.worklist import Survey
from offload.events import Progress

News = Result | Progress | Sequence[Tally]  # the last has each engine's


class Crew(Protocol):
    def identity(self) -> bytes:
        """Of the model."""

    def answer(self, lines: Iterator[Line], survey: Survey) -> Generator[News, None, None]:
        """One result for each line, as they end. Tallies begin once an engine has started."""


class Local:
    """One engine, in this process."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def identity(self) -> bytes:
        return self._job.identity()

    def answer(self, lines: Iterator[Line], survey: Survey) -> Generator[News, None, None]:
        num_left = survey.num_lines
        with closing(Answerer(self._job, survey)) as answerer:
            while num_left:
                for result in answerer.step(lines):
                    num_left -= 1
                    yield result
                yield answerer.loading or [answerer.tally]
