"""The pipeline below the public API, wired so that a test can choose the placement and see logits."""

import contextlib
import dataclasses

import numpy as np

from offload.checkpoint import Reader, open_checkpoint
from offload.device.cpu import CpuDevice
from offload.engine.runner import Runner
from offload.kernels.cpu import CpuKernels
from offload.plan import Request, make_plan
from offload.sizes import GIB
from offload.spec.batch import Batch, Segment
from offload.spec.families import build_spec
from offload.spec.pages import PageLayout
from offload.spec.placement import Placement, footprint
from offload.spec.tensors import F16, F32
from offload.trace import Trace


def load_spec(model):
    checkpoint = open_checkpoint(model)
    return build_spec(checkpoint.config, checkpoint.tensors, is_gguf=checkpoint.is_gguf)


@dataclasses.dataclass
class Forced:
    """In place of a plan's residency: streams the units with these indices through that many buffers."""

    spec: object
    streamed: object
    num_buffers: int

    def __post_init__(self):
        self.buffer_nbytes = max(footprint(*stage) for stage in self.spec.stages)

    def place(self, start, stop):
        homes = {}
        for index, unit in enumerate(self.spec.units):
            if index not in self.streamed:
                homes[unit] = stop = stop - footprint(unit)
        buffers = tuple(stop - (n + 1) * self.buffer_nbytes for n in range(self.num_buffers))
        assert buffers[-1] >= start
        return Placement(homes, buffers)


@contextlib.contextmanager
def open_runner(
    model, *, exact=True, streamed=None, num_buffers=2, kernels=None, device=None, micro_batch=None
):
    spec = load_spec(model)
    with contextlib.ExitStack() as stack:
        cpu = stack.enter_context(contextlib.closing(CpuKernels(2, exact=exact)))
        layout = PageLayout.of(spec, F32 if exact else F16)
        request = Request(
            4 * GIB, 0, layout, lambda n: cpu.scratch_nbytes(spec.linears, n), 512, max_outputs=512
        )
        plan = make_plan(spec, request)
        if streamed is not None:
            plan = dataclasses.replace(plan, residency=Forced(spec, streamed, num_buffers))
        if micro_batch:
            plan = dataclasses.replace(plan, micro_batch_tokens=micro_batch)
        reader = stack.enter_context(contextlib.closing(Reader(spec.paths)))
        runner = Runner(spec, plan, device or CpuDevice(), kernels or cpu, reader, Trace())
        yield stack.enter_context(contextlib.closing(runner))


def sweep(runner, *segments):
    """Every token's logits, by segment. Each is (sequence, token ids) or (sequence, token ids, parents)."""
    packed = []
    for sequence, token_ids, *parents in segments:
        num_past = runner.state.num_tokens(sequence)
        runner.state.grow(sequence, num_past + len(token_ids))
        packed.append(Segment(sequence, num_past, token_ids, range(len(token_ids)), *parents))
    logits = runner.run(Batch.pack(packed)).copy()
    return np.split(logits, np.cumsum([len(segment.token_ids) for segment in packed])[:-1])


def logits_of(runner, token_ids, num_decoded=4):
    """Two chunks of prefill, then the last tokens one at a time."""
    sequence, end = object(), len(token_ids) - num_decoded
    assert runner.state.admit(sequence, len(token_ids))
    rows = []
    for chunk in (token_ids[: end // 3], token_ids[end // 3 : end], *([each] for each in token_ids[end:])):
        rows += sweep(runner, (sequence, chunk))
        runner.state.commit(sequence, range(len(chunk)))
    runner.state.release(sequence)
    return np.concatenate(rows)


def run_logits(model, token_ids, **options):
    with open_runner(model, **options) as runner:
        return logits_of(runner, token_ids)


def assert_close(logits, expected):
    """As near as two float32 implementations come. Logits here have a spread of about 1."""
    np.testing.assert_allclose(logits, expected, atol=2e-4, rtol=0)
