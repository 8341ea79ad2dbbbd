import contextlib
import threading
import time

import numpy as np
import pytest

from offload.backends.cpu import atomics
from offload.backends.cpu.pool import _SLEEPERS, ThreadPool, kernel


@kernel
def count_visits():
    def body(start, stop, workspace, visits, workspaces):
        for task in range(start, stop):
            visits[task] += 1
            workspaces[task] = workspace

    return body


@kernel
def meet():
    """Each task waits, for some seconds at most, until all have begun."""

    def body(start, stop, workspace, arrived, seen):
        atomics.add(arrived.ctypes.data, 1)
        for _ in range(500_000_000):
            seen[start] = atomics.read(arrived.ctypes.data)
            if seen[start] == len(seen):
                break
            atomics.pause()

    return body


@pytest.mark.parametrize("num_threads", [1, 2, 7])
def test_every_task_runs_once_before_run_returns(num_threads):
    rng, before, seen = np.random.default_rng(0), threading.active_count(), set()
    with contextlib.closing(ThreadPool(num_threads)) as pool:
        for round in range(3000):
            num_tasks = int(rng.integers(0, 50_000 if round % 10 == 0 else 50))
            visits, workspaces = np.zeros((2, num_tasks), np.int64)
            pool.run(count_visits(), num_tasks, int(rng.integers(1, 9)), visits, workspaces)
            assert (visits == 1).all()
            seen.update(np.unique(workspaces).tolist())
            if round % 500 == 0:
                time.sleep(0.01)  # the workers fall asleep
    assert min(num_threads, 2) <= len(seen) <= num_threads
    assert threading.active_count() == before


def test_idle_workers_sleep_and_are_all_woken_by_one_kernel():
    def await_sleep():
        deadline = time.monotonic() + 10
        while np.count_nonzero(pool.control[_SLEEPERS:]) < 5:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with contextlib.closing(ThreadPool(6)) as pool:
        for _ in range(3):
            arrived, seen = np.zeros(1, np.int64), np.zeros(6, np.int64)
            pool.run(meet(), 6, 1, arrived, seen)
            assert (seen == 6).all()
            await_sleep()


def test_a_pool_closes_at_any_moment():
    before = threading.active_count()
    for round in range(200):
        with contextlib.closing(ThreadPool(3)) as pool:
            for _ in range(round % 3):
                pool.run(count_visits(), 100, 1, *np.zeros((2, 100), np.int64))
            time.sleep(round * 1e-5)
    assert threading.active_count() == before
