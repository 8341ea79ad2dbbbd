"""A crew on a Ray cluster: one engine for each GPU, or if there is none, for each node.

Ray restarts an engine that dies and repeats its calls. If it cannot, the others take over its lines.
"""

import asyncio
import contextlib
import functools
import logging
import os
import re
import socket
import sys
from collections import Counter, deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from offload import system
from offload.config import spill_place
from offload.entrypoints.batch.input import Line, Survey
from offload.entrypoints.batch.output import Result
from offload.entrypoints.batch.worker import BatchJob, BatchWorker, News, Tally
from offload.errors import ModelError, OffloadError, UsageError
from offload.planner.policy import MAX_SEQUENCES
from offload.sizes import ceil_div

# An engine as a Ray actor. Each line is one call, and the calls that are open share sweeps.


_REPORT_INTERVAL_S = 1.0


class RayWorker:
    def __init__(self, job: BatchJob, survey: Survey, offload_dir: Path | None, num_cpus: int) -> None:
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
    def _starting(self) -> asyncio.Future[BatchWorker]:
        """Not in the constructor, whose errors Ray would turn into text."""
        return asyncio.wrap_future(self._thread.submit(self._start))

    def _start(self) -> BatchWorker:
        settings, (folder, nbytes) = self._job.settings, spill_place(self._offload_dir)
        threads = settings.threads or max(min(self._num_cpus, system.usable_cores()), 1)
        settings = replace(settings, spill_folder=folder, spill_nbytes=nbytes, threads=threads)
        return BatchWorker(replace(self._job, settings=settings), self._survey)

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

    def _step(self, answerer: BatchWorker) -> list[Result]:
        return list(answerer.step(self._waiting.popleft() for _ in range(len(self._waiting))))


logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S, _PATIENCE_S = 10, 30
_ACTOR = {"max_restarts": 3, "max_task_retries": -1, "max_concurrency": 2 * MAX_SEQUENCES}
_SPARE_SHARE = 1.25  # an engine has more lines than it runs, so that none waits for the network


class _Seat(NamedTuple):
    """One engine's part of a node."""

    node_id: str
    num_cpus: float
    num_gpus: int
    memory_nbytes: int

    @property
    def on_node(self) -> Any:
        return NodeAffinitySchedulingStrategy(self.node_id, soft=False)


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    try:
        if (os.environ.get("RAY_ADDRESS") if address == "auto" else address) == "local":
            # Its dashboard would ask cloud providers' metadata servers where it is, even with statistics off.
            raise ValueError("local would start one, and offload only joins")
        if found := re.fullmatch(r"\[?([^/]+?)\]?:([0-9]+)", address):  # Ray itself would try for minutes
            socket.create_connection((found[1], int(found[2])), _CONNECT_TIMEOUT_S).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, OverflowError, ImportError) as error:
        raise UsageError(
            f"No Ray cluster can be joined at {address}: {error}. Start one with `ray start --head`."
        ) from error
    with contextlib.redirect_stdout(sys.stderr):  # where Ray prints its warnings, the last as it shuts down
        try:
            yield
        finally:
            ray.shutdown()  # which ends the engines


class RayPool:
    def __init__(self, job: BatchJob, offload_dir: Path | None) -> None:
        self._job, self._offload_dir, self._seats = job, offload_dir, list(_seats(job.settings.device))
        if not self._seats:
            kind = "GPU" if job.settings.device == "cuda" else "CPU"
            raise UsageError(f"No node of the Ray cluster has a {kind}. Add one that has.")

    def identity(self) -> bytes:
        task, nodes = ray.remote(num_cpus=0, max_calls=1)(_identity), {s.node_id: s for s in self._seats}
        calls = [task.options(scheduling_strategy=seat.on_node).remote(self._job) for seat in nodes.values()]
        try:
            first, *others = set(ray.get(calls))
        except RayError as error:
            raise _ours(error) from None
        if others:
            raise ModelError(f"The nodes have different models at {self._job.model}. Copy one to all.")
        return bytes(first)

    def answer(self, lines: Iterator[Line], survey: Survey) -> Generator[News, None, None]:
        seats, num_left = self._seats[: survey.num_lines], survey.num_lines
        logger.info("Starting %d engine%s.", len(seats), "s" * (len(seats) > 1))
        own = survey._replace(num_lines=ceil_div(num_left, len(seats)))
        workers = [self._start(seat, own) for seat in seats]
        calls: dict[Any, tuple[Any, Line | None]] = {each.report.remote(): (each, None) for each in workers}
        tallies, loads, orphans = dict[Any, Tally](), Counter[Any](), deque[Line]()
        while num_left:
            for worker in filter(tallies.__contains__, workers):
                most = min(
                    int(_SPARE_SHARE * tallies[worker].max_running) + 1,
                    ceil_div(survey.num_lines, len(workers)),
                )
                while loads[worker] < most and (line := orphans.popleft() if orphans else next(lines, None)):
                    calls[worker.answer.remote(line)] = worker, line
                    loads[worker] += 1
            worker, line = calls.pop(call := _next_ready(list(calls)))
            try:
                value = ray.get(call)
            except RayError as error:
                orphans += [line] if line else []
                _give_up(worker, workers, error)
                continue
            if line:
                loads[worker], num_left = loads[worker] - 1, num_left - 1
                yield value
            else:
                tallies[worker], calls[worker.report.remote()] = value, (worker, None)
                yield list(tallies.values())

    def _start(self, seat: _Seat, survey: Survey) -> Any:
        settings = self._job.settings
        settings = replace(
            settings,
            # All that is free would be too much: Ray ends workers when a node is nearly full.
            ram_nbytes=settings.ram_nbytes or seat.memory_nbytes,
            device=settings.device if seat.num_gpus else "cpu",
        )
        job, room = (
            replace(self._job, settings=settings),
            {"num_cpus": seat.num_cpus, "num_gpus": seat.num_gpus},
        )
        actor = ray.remote(**_ACTOR, **room, scheduling_strategy=seat.on_node)(RayWorker)
        return actor.remote(job, survey, self._offload_dir, int(seat.num_cpus))


def _seats(device: str) -> Iterator[_Seat]:
    """Beside GPUs, a node without one would only hold up the job's end."""
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    on_gpus = device == "cuda" or (
        device == "auto" and any(each.get("GPU", 0) >= 1 for each in nodes.values())
    )
    for node_id, has in nodes.items():
        if count := int(has.get("GPU", 0) if on_gpus else has.get("CPU", 0) > 0):
            yield from [
                _Seat(node_id, has.get("CPU", 0) // count, int(on_gpus), int(has["memory"]) // count)
            ] * count


def _next_ready(calls: list[Any]) -> Any:
    """An engine that runs reports every second."""
    if not (ready := ray.wait(calls, timeout=_PATIENCE_S)[0]):
        logger.info(
            "No engine is running yet. Each needs its node's CPUs to be free, and then loads the model."
        )
        ready = ray.wait(calls)[0]
    return ready[0]


def _identity(job: BatchJob) -> bytes:
    return job.identity()


def _give_up(worker: Any, workers: list[Any], error: Exception) -> None:
    if worker in workers:
        workers.remove(worker)
        ray.kill(worker)
        if not workers:
            raise _ours(error) from None
        logger.warning("An engine is lost, and the others take its requests. %s", _ours(error))


def _ours(error: Exception) -> OffloadError:
    cause = getattr(error, "cause", None)
    return cause if isinstance(cause, OffloadError) else OffloadError(f"Ray reports: {cause or error}")
