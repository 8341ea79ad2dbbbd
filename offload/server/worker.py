"""The thread that steps the engine."""

import threading

from offload import system
from offload.engine.engine import Engine
from offload.protocol import Refusal
from offload.protocol.errors import without_folders
from offload.server.jobs import Job, reported

_TRIM_AFTER_S = 1.0  # of idleness


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs: set[Job] = set()
        self._called = threading.Event()
        self._ended: str | None = None  # why no more jobs are taken
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def trouble(self) -> str | None:
        failure = self._engine.status.failure
        return self._ended or (failure and without_folders(failure))

    def submit(self, job: Job) -> None:
        self._jobs.add(job)  # first, so that an end at this very moment cannot miss it
        if self._ended:
            raise Refusal(503, self._ended)
        for sequence in job.sequences:
            self._engine.submit(sequence)
        self._called.set()

    def withdraw(self, job: Job) -> None:
        """The one way out, whether the job is finished or not."""
        self._jobs.discard(job)
        self._cancel(job)

    def stop(self, reason: str = "The server is shutting down.") -> None:
        """End every job. A sweep stops at its next unit."""
        self._ended = self._ended or reason
        for job in self._jobs.copy():
            job.fail(Refusal(503, self._ended))
            self._cancel(job)
        self._called.set()

    def join(self) -> None:
        self._thread.join()

    def _cancel(self, job: Job) -> None:
        for sequence in job.sequences:
            self._engine.cancel(sequence)

    def _run(self) -> None:
        try:
            while not self._ended:
                if self._engine.idle:
                    self._rest()
                else:
                    self._step()
        except Exception as error:
            self.stop(f"The engine has stopped, and the server must be restarted: {reported(error)}")

    def _step(self) -> None:
        self._engine.step()
        for job in self._jobs.copy():
            job.collect()
            if job.failure:  # its own task may be stuck behind a client that does not read
                self.withdraw(job)

    def _rest(self) -> None:
        if not self._called.wait(_TRIM_AFTER_S):
            system.trim_heap()  # each thread has a malloc arena, which would keep its own peak
            self._called.wait()
        self._called.clear()
