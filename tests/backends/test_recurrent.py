"""The convolution and the delta rule against the torch reference."""

import numpy as np
import pytest

from offload.backends.reference.kernels import ReferenceKernels
from offload.ops.batch import Batch, Segment
from offload.ops.recurrent import DeltaRule, RecurrentLayout, RecurrentState, RuleWeights
from tests.backends.operands import randoms

TREE = [-1, 0, 0, -1, 2, 1, 4]


def schedules(layout):
    """Yield tables for prefill, then a chain and trees in micro-batches, their replays, and decode."""
    for segments, pages, replays in (
        ([Segment(0, 0, [0] * 23), Segment(1, 0, [0])], [(0, 1), (2, 3)], []),
        (
            [Segment(1, 1, [0] * 2), Segment(0, 23, TREE, parents=TREE), Segment(2, 0, TREE, parents=TREE)],
            [(3, 2), (1, 0), (4, 5)],
            [(23, [0, 2, 4, 6], (1, 0)), (23 + 4, [], (1, 0)), (0, [3], (4, 5))],
        ),
        ([Segment(0, 27, [0]), Segment(1, 3, [0]), Segment(2, 1, [0])], [(1, 0), (2, 3), (4, 5)], []),
    ):
        batch = Batch.pack(segments)
        for first in range(0, len(batch), 6):
            yield layout.schedule(batch, pages, range(len(batch))[first : first + 6])
        yield from (layout.replay(*replay) for replay in replays)


@pytest.mark.parametrize(
    ("shape", "dilation"),
    [((2, 4, 128, 128, False), 1), ((2, 6, 20, 384, True), 3), ((1, 1, 5, 12, False), 1)],
)
def test_a_layer_follows_chains_trees_and_replays(cpu, shape, dilation):
    spec = DeltaRule(*shape, None, None)
    width, results = spec.input_size - 2 * spec.num_heads, []
    layout = RecurrentLayout(width, 4, dilation, spec.input_size, spec.key_dim * spec.output_size, len(TREE))
    weights = RuleWeights(spec, -np.exp(randoms(spec.num_heads)) / 8, randoms(1, spec.num_heads)[0])
    taps = randoms(4, width)
    for kernels in (cpu, ReferenceKernels()):
        floats, outs = np.full(6 * layout.page_nbytes // 4, np.nan, np.float32), []
        for index, schedule in enumerate(schedules(layout)):
            recurrence, count = RecurrentState(floats, schedule, schedule), len(schedule.taps)
            x = randoms(index + 1, max(count, 1), spec.input_size)[0]
            x[0, -1] = 100  # softplus must not overflow
            convolved, out = np.zeros_like(x), np.zeros((len(x), spec.output_size), np.float32)
            if count:
                kernels.convolve(x, taps, recurrence, convolved)
            kernels.copy_state(x, width, floats, schedule.shifts, schedule.shifts)
            kernels.delta_rule(convolved, weights, recurrence, out)
            kernels.copy_state(convolved, spec.input_size, floats, schedule.logs, schedule.logs)
            outs += [convolved.ravel(), out.ravel()]
        assert np.isfinite(np.concatenate(outs)).all()
        results.append(np.concatenate([*outs, floats]))
    np.testing.assert_allclose(*results, rtol=1e-4, atol=2e-5)
