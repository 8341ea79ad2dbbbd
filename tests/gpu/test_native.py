"""The native loop on its first card: the trial, what is remembered of it, and failures of the driver."""

import contextlib
import itertools
import re
import shutil
import weakref

import numpy as np
import pytest

from offload import LLM, OffloadError
from offload.backends.cuda import device as cuda
from offload.backends.cuda import driver, timing
from offload.backends.cuda.native import DriverRecording, NativeLoop
from offload.backends.reference.kernels import ReferenceKernels
from offload.config import EngineConfig
from offload.entrypoints.cli import doctor
from offload.executor.sweep import SweepCancelled
from offload.loader.calibration import Calibration
from offload.loader.devices import Devices, OpenGpu
from offload.memory.placement import Split
from offload.ops.batch import Batch, Segment
from offload.ops.device import Tier
from offload.ops.program import Call
from offload.planner.cost import CostModel
from offload.planner.work import ONE_TOKEN
from offload.trace import Trace
from tests import tiny
from tests.rig import HARDWARE, open_runner, sweep
from tests.simulator import Recordable

pytestmark = pytest.mark.usefixtures("simulated")

PROMPT = tiny.random_ids(40)
_POLLING = cuda._CudaEvent.synchronize


@pytest.fixture(scope="module")
def model(tiny_model):
    folder = tiny_model("mixtral")[0]
    with LLM(folder, dtype="float32", device="cpu") as llm:
        return folder, llm.generate(PROMPT, max_tokens=5, temperature=0).token_ids


@pytest.fixture
def start(card, model, monkeypatch, tmp_path):
    """Gives a function that loads the model, checks a reply, and returns how many sweeps ran natively."""
    walk = NativeLoop.walk
    walks = []
    monkeypatch.setattr(NativeLoop, "walk", lambda *arguments: walks.append(walk(*arguments)))
    monkeypatch.setattr("offload.cache_records.records_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(Calibration, "hardware", lambda *_: HARDWARE)
    monkeypatch.setattr(OpenGpu, "kernels", Recordable(ReferenceKernels(), card))
    monkeypatch.setattr(OpenGpu, "check", lambda *_: None)
    monkeypatch.setattr(NativeLoop, "call_directly", lambda *_: None)  # Only programs then use the driver.

    def started():
        walks.clear()
        with LLM(model[0], policy=_policy(tmp_path), dtype="float32", draft="none") as llm:
            assert llm.generate(PROMPT, max_tokens=5, temperature=0).token_ids == model[1]
        return len(walks)

    return started


def _policy(folder):
    path = folder / "policy.toml"
    path.write_text('[weights]\ngpu = 50\ncpu = 50\ncompute = "cpu"')
    return path


def test_the_first_start_compares_a_token_and_later_ones_need_not(start, monkeypatch, caplog):
    assert start() == 4  # Its first run repeats the plain launcher's.
    monkeypatch.setattr(NativeLoop, "try_out", None)
    assert start() == 4 and "native loop" not in caplog.text


def test_a_loop_that_drops_work_is_found_out_and_stays_off(start, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        launch, count = DriverRecording.launch, itertools.count()
        patch.setattr(DriverRecording, "launch", lambda *arguments: next(count) == 3 or launch(*arguments))
        assert start() == 1
    assert start() == 0
    assert caplog.text.count("its results differed") == 2 and "offload doctor" in caplog.text


def test_a_loop_that_does_nothing_is_found_out(start, monkeypatch, caplog):
    monkeypatch.setattr(NativeLoop, "walk", lambda *_: None)
    start()
    assert "its results differed" in caplog.text


@pytest.mark.parametrize(
    "function", sorted(set(driver._LOOP_FUNCTIONS) - {"cuStreamWaitEvent", "cuCtxSetCurrent"})
)
def test_any_call_that_fails_in_the_trial_leaves_the_reply_right(start, card, caplog, function):
    card.library.statuses[function] = 1
    assert start() == 0
    assert f"CUDA_ERROR_1 in {function}" in caplog.text


def test_a_triton_whose_insides_have_changed(start, monkeypatch, caplog):
    monkeypatch.setattr(DriverRecording, "launch", lambda *_: None.function)
    assert start() == 0 and "AttributeError" in caplog.text


def test_a_start_after_a_crash_falls_back(start, monkeypatch, tmp_path, caplog):
    cache, at_crash = tmp_path / "cache", tmp_path / "at crash"
    with monkeypatch.context() as patch:
        compile = NativeLoop.compile

        def copy_cache(*arguments):
            shutil.copytree(cache, at_crash, dirs_exist_ok=True)
            return compile(*arguments)

        patch.setattr(NativeLoop, "compile", copy_cache)
        start()
    shutil.copytree(at_crash, cache, dirs_exist_ok=True)
    assert start() == 0 and "crashed or hung" in caplog.text


def test_an_interrupted_trial_is_no_verdict(start, monkeypatch, caplog):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(NativeLoop, "walk", interrupt)
        start()
    assert start() == 4 and "native loop" not in caplog.text


def test_an_error_that_torch_hears_of_first_also_counts(start, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with monkeypatch.context() as patch:
        patch.setattr(NativeLoop, "walk", fail)
        start()
    assert start() == 0 and "illegal memory access" in caplog.text


def test_a_failure_after_the_trial_is_an_error_and_is_excused_once(start, card):
    for _ in range(2):
        assert start() == 4
        card.library.statuses["cuLaunchKernel"] = 700
        with pytest.raises(OffloadError, match=r"The GPU failed \(CUDA_ERROR_700 in cuLaunchKernel\)"):
            start()
        card.library.statuses.clear()
    assert start() == 0


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_doctor_tries_it_again_and_times_both_executors(start, card, monkeypatch, is_broken):
    monkeypatch.setattr(timing, "_NUM_ROUNDS", 1)
    monkeypatch.setattr(timing, "_NUM_LAYERS", 2)
    card.library.statuses["cuEventRecord"] = 1
    assert start() == 0
    if not is_broken:
        card.library.statuses.clear()
    with contextlib.ExitStack() as resources:
        devices = Devices(EngineConfig.from_keywords(), Trace(), resources)
        report = doctor._executor_report(devices.gpu, devices)
    text = "\n".join(doctor._executor_lines(report))
    assert report["name"] == ("plain" if is_broken else "native")
    assert set(report["seconds"]) == {"plain", report["name"]}
    assert "had failed before: CUDA_ERROR_1 in cuEventRecord" in text and "driver for CUDA 13.0" in text
    assert re.search(rf"{report['name']}: a launch [\d.]+ us, a wait [\d.]+ us, a step [\d.]+ ms", text)
    assert start() == (0 if is_broken else 4)


def test_a_wait_of_the_native_loop_has_a_deadline(start, card, monkeypatch, caplog):
    monkeypatch.setattr(driver, "WAIT_DEADLINE_S", 0.01)
    card.library.statuses["cuEventQuery"] = driver.NOT_READY
    start()
    assert "no answer within" in caplog.text


def test_which_is_longer_for_a_long_sweep(open_gpu, llama_folder, monkeypatch):
    with open_gpu() as (gpu, _), open_runner(llama_folder, gpu=gpu) as runner:
        cost = runner.costs.cost(ONE_TOKEN)._replace(seconds=100.0)
        monkeypatch.setattr(CostModel, "rounded_cost", lambda *_: cost)
        assert gpu[0].deadline_s == 300 and runner.kv_manager.admit("a", 32)
        sweep(runner, ("a", [5]))
        assert gpu[0].deadline_s == 1300


def test_and_can_be_cancelled(open_gpu, llama_folder):
    with open_gpu() as (gpu, simulator), open_runner(llama_folder, gpu=gpu) as runner:
        assert runner.kv_manager.admit("a", 32)
        (expected,) = sweep(runner, ("a", [5]))
        simulator.library.statuses["cuEventQuery"] = driver.NOT_READY
        answers = iter([False, False, True])
        with pytest.raises(SweepCancelled):
            runner.execute(Batch.pack([Segment("a", 0, [6], [0])]), lambda: next(answers))
        simulator.library.statuses.clear()
        np.testing.assert_array_equal(sweep(runner, ("a", [5]))[0], expected)


def test_a_wait_in_python_has_a_deadline_that_is_not_waited_out_twice(open_gpu, monkeypatch):
    with open_gpu() as ((device, _), _):
        event = device.queue.record()
        event.event.query = lambda: False
        for deadline in (0.01, 999):
            monkeypatch.setattr(driver, "WAIT_DEADLINE_S", deadline)
            with pytest.raises(OffloadError, match="no answer within"):
                _POLLING(event)


def test_an_arena_that_a_hung_gpu_leaves_pinned_stays_mapped(open_gpu, monkeypatch):
    def hang(_):
        raise driver.gpu_failure("no answer")

    monkeypatch.setattr(cuda, "_arenas_left_pinned", [])
    with open_gpu() as ((device, _), _):
        arena = np.zeros(4096, np.uint8)
        device.attach(arena)
        device.uploads.pin(arena)
        with monkeypatch.context() as patch, pytest.raises(OffloadError, match="no answer"):
            patch.setattr(cuda._CudaEvent, "synchronize", hang)
            device.attach(np.empty(0, np.uint8))
    kept = weakref.ref(arena)
    del arena, device
    assert kept() is not None


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_moe", "deepseek_v3"])
def test_an_moe_token_is_one_native_call_with_one_wait_in_each_layer(open_gpu, tiny_model, name):
    options = {"weights": Split(0.5, 0.5), "weights_device": Tier.CPU}
    with open_gpu() as (gpu, simulator), open_runner(tiny_model(name)[0], gpu=gpu, **options) as runner:
        assert runner.kv_manager.admit("a", 32)
        sweep(runner, ("a", [5]))
        before = simulator.num_syncs
        sweep(runner, ("a", [6]))
        assert simulator.num_syncs - before == len(runner.plan.spec.moe_layers) + 1
        (program,) = runner._programs.values()
        assert [type(op) for op in program.ops] == [Call, Call]  # the embedding, and all the rest


def test_so_is_a_token_whose_weights_are_uploaded(open_gpu, llama_folder):
    options = {"weights": Split(0.3, 0.7), "weights_device": Tier.GPU}
    with open_gpu() as (gpu, _), open_runner(llama_folder, gpu=gpu, **options) as runner:
        assert runner.kv_manager.admit("a", 32)
        sweep(runner, ("a", [5]))
        (program,) = runner._programs.values()
        assert [type(op) for op in program.ops] == [Call, Call]
