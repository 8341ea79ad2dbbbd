"""Sweeps that a stale address or a stale table would get wrong."""

import numpy as np

from offload.ops.batch import Batch, Segment
from tests import tiny
from tests.rig import sweep

TREES = [[-1, 0, 0, 2, 1, 3], [-1, 0, 1, 2, 0, 4], [-1, 0, 0, 0, 3, 3]]
PATHS = [[0, 2, 3, 5], [0, 4], [0, 3, 5]]
_LASTING = {"vectors", "shared", "draft", "aux"}


def poison(runner):
    """Fill every scratch buffer with NaN, or with -1 where it holds integers."""
    with runner.working():
        runner._stores.tiers.drain()
        for device in runner._stores.devices.values():
            for name in runner._parts[device.tier].keys() - _LASTING:
                runner._parts[device.tier][name][:] = 0xFF
        runner._stores.tiers.drain()


def play(runner, num_steps=70):
    """Decode past page boundaries and window edges, with trees, rollbacks and a passing second sequence."""
    manager = runner.kv_manager
    token_ids = iter(tiny.random_ids(2000))
    rows = []

    def step(*segments, paths=None):
        poison(runner)
        rows.extend(sweep(runner, *segments))
        for index, (sequence, tokens, *_) in enumerate(segments):
            if paths is None or paths[index]:
                runner.commit(sequence, range(len(tokens)) if paths is None else paths[index])

    def tokens(count):
        return [next(token_ids) for _ in range(count)]

    assert manager.admit("a", 256) and manager.admit("b", 256)
    for index in range(num_steps):
        step(("a", tokens(1)))
        if index % 10 == 3:
            step(("a", tokens(1)), paths=[None])  # It is never committed.
            step(("a", tokens(6), TREES[index // 10 % 3]), paths=[PATHS[index // 10 % 3]])
        if 20 <= index < 40:
            step(("a", tokens(1)), ("b", tokens(1)))
        if index == 30:  # The KV cache grows, which may evict weights and experts.
            manager.allocate("b", 256)
        if index == 40:
            manager.release("b")
            manager.compact()
        if index == 50 and (count := manager["a"].resumable_length(60)):
            assert manager.rewind("a", count)
    rows += extend_tree(runner, "a", tokens(9))
    manager.release("a")
    return np.concatenate(rows)


def extend_tree(runner, sequence, token_ids, run=None):
    """Grow a tree by two tokens a pass, as drafters do."""
    run = run or (lambda segment, num_done: runner.execute(Batch.pack([segment]), num_done=num_done))
    num_past = runner.kv_manager[sequence].num_tokens
    runner.kv_manager.copy_on_write(sequence)
    runner.kv_manager.allocate(sequence, num_past + len(token_ids))
    parents = [-1, 0, 0, 1, 2, 4, 3, 6, 6]
    rows = []
    for num_done, count in ((0, 1), (1, 3), (3, 5), (5, 7), (7, 9)):
        poison(runner)
        segment = Segment(sequence, num_past, token_ids[:count], range(count), parents[:count])
        rows.append(np.array(list(run(segment, num_done))))
    return rows
