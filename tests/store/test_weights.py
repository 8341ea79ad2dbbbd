"""A buffer is used after a complete read, and reused after its last reader."""

import errno
import random
import threading
import time

import numpy as np
import pytest

from offload import OffloadError, system
from offload.checkpoint import Reader
from offload.device.cpu import CpuDevice
from offload.engine.runner import Abandoned
from offload.spec.batch import Batch, Segment
from offload.store import loader
from tests import tiny
from tests.rig import load_spec, logits_of, open_runner, run_logits, sweep

IDS = tiny.random_ids(24)


@pytest.fixture(scope="module")
def resident_logits(llama_folder):
    return run_logits(llama_folder, IDS)


@pytest.fixture
def slow_reads(monkeypatch):
    """Each read is in small pieces, which are first spoilt and then late."""
    read_direct, rng = Reader.read_direct, random.Random(0)

    def read(self, path, offset, target, nbytes):
        target[:] = b"\xff" * len(target)
        time.sleep(rng.choice([0, 0, 0.002]))
        read_direct(self, path, offset, target, nbytes)

    monkeypatch.setattr(Reader, "read_direct", read)
    monkeypatch.setattr(loader, "_READ_NBYTES", 8192)


@pytest.mark.parametrize("num_buffers", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "streamed", [[3], [0, 6], [0, 1, 4], [1, 2, 3, 5], [0, 2, 3, 4, 6], range(7)], ids=str
)
def test_placement_never_changes_the_logits(llama_folder, resident_logits, slow_reads, streamed, num_buffers):
    logits = run_logits(llama_folder, IDS, streamed=streamed, num_buffers=num_buffers)
    np.testing.assert_array_equal(logits, resident_logits)


def test_plain_reads_give_the_same_logits(llama_folder, resident_logits, monkeypatch):
    def refuse(path):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(system, "open_direct", refuse)
    np.testing.assert_array_equal(run_logits(llama_folder, IDS, streamed=range(7)), resident_logits)


def test_only_streamed_units_are_read_again_and_the_next_sweep_is_prefetched(llama_folder):
    streamed = [load_spec(llama_folder).units[index] for index in (1, 3, 5)]
    nbytes = sum(linear.weight.nbytes for linear in streamed[0].linears)
    with open_runner(llama_folder, streamed=[1, 3, 5]) as runner:
        assert runner.state.admit("a", 32)

        def read_so_far():
            for _, loads in runner._weights._ring:
                for load in loads.values():
                    load.wait()
            return runner._loader.nbytes_read

        sweep(runner, ("a", [1]))
        before = read_so_far()
        assert [list(loads) for _, loads in runner._weights._ring] == [
            [unit] for unit in runner._weights._spec.units[1:4:2]
        ]
        sweep(runner, ("a", [1]))
        assert 3 * nbytes <= read_so_far() - before <= 3 * (nbytes + 3 * 4096)


def test_a_buffer_is_not_refilled_until_the_device_has_finished_with_it(llama_folder):
    class LaggingDevice(CpuDevice):
        def __init__(self):
            self.caught_up = threading.Event()
            self.caught_up.set()

        def record(self):
            return self.caught_up

        def wait(self, event):
            assert event.wait(10)

    device = LaggingDevice()
    with open_runner(llama_folder, streamed=range(7), num_buffers=1, device=device) as runner:
        leases = runner._weights.sweep()
        next(leases)
        last = next(leases).matrices[0].data
        contents, device.caught_up = last.copy(), threading.Event()
        release = threading.Thread(target=next, args=(leases,))
        release.start()
        time.sleep(0.1)
        assert release.is_alive() and (last == contents).all()
        device.caught_up.set()
        release.join()
        assert (last != contents).any()


@pytest.mark.parametrize("num_units", range(7))
def test_an_abandoned_sweep_does_not_disturb_the_next(llama_folder, resident_logits, slow_reads, num_units):
    with open_runner(llama_folder, streamed=[0, 1, 2, 5, 6]) as runner:
        assert runner.state.admit("left", 32)
        runner.state.grow("left", 3)
        while runner.prepare(1):
            pass
        answers = iter([False] * num_units + [True])
        with pytest.raises(Abandoned):
            runner.run(Batch.pack([Segment("left", 0, [1, 2, 3])]), lambda: next(answers))
        np.testing.assert_array_equal(logits_of(runner, IDS), resident_logits)


@pytest.mark.parametrize("streamed", [None, range(7)])
def test_a_reader_threads_error_reaches_the_caller_and_passes(
    llama_folder, resident_logits, monkeypatch, streamed
):
    def fail(*_):
        raise OffloadError("the drive failed")

    monkeypatch.setattr(Reader, "read_direct", fail)
    with open_runner(llama_folder, streamed=streamed) as runner:
        with pytest.raises(OffloadError, match="the drive failed"):
            logits_of(runner, IDS)
        monkeypatch.undo()
        np.testing.assert_array_equal(logits_of(runner, IDS), resident_logits)
