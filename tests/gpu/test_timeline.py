"""Sweeps of a 32B model on the simulator's clock, at the rates of a datasheet. No real clock is read."""

import contextlib

import pytest

from benchmarks import shaped
from offload.backends.cpu.device import CpuDevice
from offload.checkpoint.reader import Reader
from offload.executor.machine import Machine
from offload.executor.runner import Runner
from offload.memory.kv_layout import KVLayout
from offload.memory.placement import Split
from offload.ops.batch import Batch, Segment
from offload.ops.device import Tier
from offload.planner.hardware import load_machine
from offload.planner.ledger import Budget, PlanRequest
from offload.planner.policy import Policy
from offload.planner.search import make_plan
from offload.planner.work import BatchShape
from offload.quant.formats import F16
from offload.sizes import GIB
from offload.trace import Trace
from tests.rig import load_spec
from tests.simulator.timed import TimedKernels

pytestmark = pytest.mark.usefixtures("simulated")

GPU, CPU = (360e9, 25.5e12), (51.2e9, 1.5e12)  # bytes and operations a second, of rtx-3060-12g
HARDWARE = load_machine("rtx-3060-12g").hardware
UPLOADED = {"weights_device": Tier.GPU}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return load_spec(
        shaped.write_hollow_gguf(shaped.QWEN3_32B, tmp_path_factory.mktemp("hollow") / "32B.gguf")
    )


@pytest.mark.parametrize(
    ("ram_gib", "policy", "sequences", "past", "tokens", "limit"),
    [
        pytest.param(16, {}, 1, 100, 1, "compute", id="decode on CPU and GPU"),
        pytest.param(6, {}, 1, 100, 1, "disk", id="decode from disk"),
        pytest.param(16, UPLOADED, 1, 100, 1, "up", id="decode by uploads"),
        pytest.param(
            6, UPLOADED, 1, 100, 1, "disk", id="decode from disk by uploads", marks=pytest.mark.full
        ),
        pytest.param(16, {}, 1, 0, 128, "up", id="short prefill", marks=pytest.mark.full),
        pytest.param(16, {"sweep_tokens": 256}, 1, 0, 256, "compute", id="prefill, bus and GPU near even"),
        pytest.param(
            6,
            {"sweep_tokens": 896},
            1,
            0,
            896,
            "disk",
            id="prefill, disk and GPU near even",
            marks=pytest.mark.full,
        ),
        pytest.param(
            16,
            {
                "kv_cache": Split(0, 1),
                "activations": Split(0, 1),
                "micro_batch_tokens": 256,
                "sweep_tokens": 1024,
            },
            1,
            4000,
            1024,
            "compute",
            id="cache and activations in RAM",
            marks=pytest.mark.full,
        ),
        pytest.param(
            16,
            {
                "kv_cache": Split(0, 0),
                "activations": Split(0, 0),
                "micro_batch_tokens": 256,
                "sweep_tokens": 1024,
            },
            1,
            4000,
            1024,
            "compute",
            id="cache and activations on disk",
        ),
        pytest.param(
            16,
            {"kv_cache": Split(0, 0), "num_sequences": 32},
            32,
            500,
            1,
            "disk",
            id="batch with its cache on disk",
        ),
    ],
)
def test_a_sweep_takes_little_more_than_its_longest_part(
    open_gpu, spec, ram_gib, policy, sequences, past, tokens, limit
):
    budgets = {Tier.GPU: Budget(8 * GIB, GIB // 2), Tier.CPU: Budget(ram_gib * GIB, 2 * GIB)}
    plan = make_plan(
        PlanRequest(spec, KVLayout.of(spec, F16), False, budgets, 99 * GIB, Policy(**policy), 8192), HARDWARE
    )
    rates = {"disk_rate": 3.5e9, "bus_rate": 31.5e9, "launch_s": 20e-6}
    with (
        open_gpu(values=False, **rates) as ((device, _), simulator),
        contextlib.closing(Reader(spec.paths)) as reader,
    ):
        kernels = {Tier.GPU: TimedKernels(simulator, *GPU), Tier.CPU: TimedKernels(simulator, *CPU)}
        drives = [simulator.drive() for _ in range(3)]
        runner = Runner(
            plan, HARDWARE, Machine(CpuDevice(Trace()), device, kernels, reader, "spill", *drives, Trace())
        )
        for sequence in range(sequences):
            assert runner.kv_manager.admit(sequence, past + tokens)
            runner.kv_manager.allocate(sequence, past + tokens)
        while runner.prepare(1):
            pass
        for sequence in range(sequences):
            runner.kv_manager[sequence].num_tokens = past
        batch, timeline = (
            Batch.pack([Segment(n, past, [0] * tokens, [0]) for n in range(sequences)]),
            simulator.timeline,
        )
        runner.execute(batch)  # the next sweep starts as any later one would
        start, busy_before = timeline.host.now.time, timeline.busy_s.copy()
        simulator.uploaded.clear()
        runner.execute(batch)
        seconds, busy = timeline.host.now.time - start, timeline.busy_s - busy_before

    parts = {"disk": busy["disk"], "up": busy["up"], "compute": busy["cpu"] + busy["gpu"]}
    assert max(parts, key=parts.get) == limit and seconds <= 1.15 * parts[limit]
    weights = sum(simulator.uploaded[unit.name] for unit in spec.units)
    assert weights == runner.costs.cost(BatchShape.of(batch)).uploaded_nbytes
    assert (weights > 10e9) == (tokens * sequences > 1 or policy == UPLOADED)
