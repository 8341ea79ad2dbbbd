"""Running seeded cases under caps on time and memory."""

import contextlib
import random
import re
import signal
import traceback
from pathlib import Path

import pytest

from offload.errors import OffloadError
from offload.sizes import KIB, MIB
from tests import sampling

resource = pytest.importorskip("resource")

_STATUS = Path("/proc/self/status")


class Overtime(BaseException):
    pass


@contextlib.contextmanager
def capped(seconds=10, nbytes=512 * MIB):
    """Of processor time and, on Linux, of further memory. A wait may last ten times as long."""
    timers = {signal.SIGPROF: (signal.ITIMER_PROF, 1), signal.SIGALRM: (signal.ITIMER_REAL, 10)}
    limits, expired = resource.getrlimit(resource.RLIMIT_DATA), []

    def expire(*_):
        expired.append(Overtime())
        raise expired[0]

    handlers = {number: signal.signal(number, expire) for number in timers}
    if _STATUS.exists():
        held = KIB * int(re.search(rb"VmData:\s*(\d+)", _STATUS.read_bytes())[1])
        resource.setrlimit(resource.RLIMIT_DATA, (held + nbytes, limits[1]))
    for timer, factor in timers.values():
        signal.setitimer(timer, factor * seconds)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        for number, (timer, _) in timers.items():
            signal.setitimer(timer, 0)
            signal.signal(number, handlers[number])
        if expired:  # even if it was caught
            raise expired[0]


def fuzz(attempt, count, **caps):
    """Given a generator, `attempt` must return or raise an OffloadError. Each other outcome is shown once."""
    failures, num_passed = {}, 0
    for seed in range(sampling.examples(count)):
        try:
            with capped(**caps):
                attempt(random.Random(seed))
            num_passed += 1
        except OffloadError:
            pass
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            error.add_note(f"With seed {seed}.")
            last = traceback.extract_tb(error.__traceback__)[-1]
            failures.setdefault((type(error), last.filename, last.lineno), error)
    if failures:
        raise BaseExceptionGroup("Not refused as they should be", list(failures.values()))
    assert num_passed, "Every case was refused, so none got far."
