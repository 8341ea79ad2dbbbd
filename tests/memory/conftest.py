import random
import time

import pytest

from offload.checkpoint.reader import Reader
from offload.memory import disk


@pytest.fixture
def slow_reads(monkeypatch):
    """Each read is in small pieces, which are first spoilt and then late."""
    read_direct, rng = Reader.read_direct, random.Random(0)

    def read(self, path, offset, target, nbytes):
        target[:] = b"\xff" * len(target)
        time.sleep(rng.choice([0, 0, 0.002]))
        read_direct(self, path, offset, target, nbytes)

    monkeypatch.setattr(Reader, "read_direct", read)
    monkeypatch.setattr(disk, "_PIECE_NBYTES", 8192)
