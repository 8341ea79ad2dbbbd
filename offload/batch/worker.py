"""An engine as a Ray actor. Each line is one call, and the calls that are open share sweeps."""

import asyncio
import functools
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from offload import system
from offload.batch.answerer import Answerer, Job, Tally
from offload.batch.lines import Line
from offload.batch.records import Result
from offload.batch.worklist import Survey
from offload.startup.settings import spill_place

_REPORT_INTERVAL_S = 1.0


class Worker:
    def __init__(self, job: Job, survey: Survey, offload_dir: Path | None, num_cpus: int) -> None:
        self._job, self._survey, self._offload_dir, self._num_cpus = job, survey, offload_dir, num_cpus
        self._thread = ThreadPoolExecutor(1, "engine")
        self._waiting, self._open = deque[Line](), dict[int, asyncio.Future[Result]]()
        self._working: asyncio.Task[None] | None = None

    async def report(self) -> Tally:
        """The first waits for the engine to start."""
        await asyncio.gather(asyncio.sleep(_REPORT_INTERVAL_S), self._starting)
        return self._starting.result().tally

    async def answer(self, line: Line) -> Result:
        if line.number not in self._open:  # Ray repeats a call whose connection broke
            self._open[line.number] = asyncio.get_running_loop().create_future()
            self._waiting.append(line)
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())
        return await self._open[line.number]

    @functools.cached_property
    def _starting(self) -> asyncio.Future[Answerer]:
        """Not in the constructor, whose errors Ray would turn into text."""
        return asyncio.wrap_future(self._thread.submit(self._start))

    def _start(self) -> Answerer:
        settings, (folder, nbytes) = self._job.settings, spill_place(self._offload_dir)
        threads = settings.threads or max(min(self._num_cpus, system.usable_cores()), 1)
        settings = replace(settings, spill_folder=folder, spill_nbytes=nbytes, threads=threads)
        return Answerer(replace(self._job, settings=settings), self._survey)

    async def _work(self) -> None:
        try:
            answerer = await self._starting
            while self._open:
                for result in await asyncio.wrap_future(self._thread.submit(self._step, answerer)):
                    self._open.pop(result.line.number).set_result(result)
        except Exception as error:
            self._waiting.clear()
            while self._open:
                self._open.popitem()[1].set_exception(error)

    def _step(self, answerer: Answerer) -> list[Result]:
        return list(answerer.step(self._waiting.popleft() for _ in range(len(self._waiting))))
