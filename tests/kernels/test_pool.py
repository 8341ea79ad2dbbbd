import contextlib
import threading
import time

import numpy as np
import pytest

from offload.kernels.cpu.pool import Pool, kernel


@kernel
def count_visits():
    def body(start, stop, workspace, visits, workspaces):
        for task in range(start, stop):
            visits[task] += 1
            workspaces[task] = workspace

    return body


@pytest.mark.parametrize("num_threads", [1, 2, 7])
def test_every_task_runs_once_before_run_returns(num_threads):
    rng, before, seen = np.random.default_rng(0), threading.active_count(), set()
    with contextlib.closing(Pool(num_threads)) as pool:
        for round in range(3000):
            num_tasks = int(rng.integers(0, 50_000 if round % 10 == 0 else 50))
            visits, workspaces = np.zeros((2, num_tasks), np.int64)
            pool.run(count_visits(), num_tasks, int(rng.integers(1, 9)), visits, workspaces)
            assert (visits == 1).all()
            seen.update(np.unique(workspaces).tolist())
            if round % 500 == 0:
                time.sleep(0.01)  # the helpers fall asleep
    assert min(num_threads, 2) <= len(seen) <= num_threads
    assert threading.active_count() == before


def test_idle_helpers_do_not_spin():
    with contextlib.closing(Pool(3)) as pool:
        pool.run(count_visits(), 1000, 1, *np.zeros((2, 1000), np.int64))
        deadline = time.monotonic() + 10
        while len(pool._sleepers) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(pool._sleepers) == 2
