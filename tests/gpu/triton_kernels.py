"""The Triton kernels: in the interpreter, or with `--cuda` on a card. `make test-triton` runs them."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch

from offload import LLM
from offload.device.cpu import CpuDevice
from offload.kernels import trials
from offload.kernels.cuda import TritonKernels, pointwise
from offload.spec.model import Attention, Kind, Norm
from offload.spec.placement import Split, Tier
from offload.spec.rope import Rope
from offload.spec.tensors import BF16, F16, F32, FORMATS, Q4_K, TensorInfo
from offload.trace import Trace
from tests import rig, tiny
from tests.fixtures.make_gguf import HERE
from tests.kernels.test_products import matrix_of, random_weights, worst_error
from tests.rig import assert_close, open_runner, run_logits, sweep
from tests.simulator import Simulator
from tests.simulator.tensors import GpuTensor, access

VECTOR = TensorInfo("present", HERE, 0, (1,), F32)


def interpret(patch, simulator):
    """Launches go through the simulator, and then to the interpreter with the tensors' values."""

    def launch(self, kernel, grid, *arguments, **constants):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor | np.ndarray)]
        assert all(isinstance(each, GpuTensor) for each in tensors), "wrong device"
        simulator.launch([access(each, writes=True) for each in tensors], kernel.__name__)
        if constants.get("DTYPE") is not None and constants["DTYPE"].is_bf16():
            raise AssertionError("the interpreter cannot multiply bfloat16")
        with torch.utils._python_dispatch._disable_current_modes(), np.errstate(all="ignore"):
            kernel[grid](
                *(each.values if isinstance(each, GpuTensor) else each for each in arguments), **constants
            )

    patch.setattr(TritonKernels, "_launch", launch)


@pytest.fixture
def open_triton(open_gpu, monkeypatch):
    @contextlib.contextmanager
    def opened(precision=F32, tensor_cores=True):
        with open_gpu(TritonKernels(precision, tensor_cores=tensor_cores)) as (gpu, simulator):
            if simulator:
                interpret(monkeypatch, simulator)
            yield gpu, simulator

    return opened


@pytest.fixture(params=[F32, F16, BF16], ids=str)
def precision(request, real):
    if request.param == BF16 and not (real and torch.cuda.get_device_capability()[0] >= 8):
        pytest.skip("needs a card with bfloat16")
    return request.param


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_products_against_the_gguf_package(open_triton, precision, format):
    """With edges in every dimension, and untouched columns beside the results."""
    data, weights = random_weights(
        format, 37, 600 // format.block_size * format.block_size if format.block_size < 256 else 768
    )
    bias, tolerance = trials.random_floats(37) * weights.std(), {F32: 1e-5, F16: 2e-3, BF16: 2e-2}[precision]
    with open_triton(precision) as ((device, kernels), _), device.active():
        bench = trials._Bench(CpuDevice(Trace()), device)
        for num_tokens in (1, 3, 7, 33, 70):
            x = trials.random_floats(num_tokens, weights.shape[1])

            def trial(kernels, put, x=x):
                out = put(np.full((len(x), 40), 5, np.float32) * weights.std())
                kernels.linear(
                    put(x), [matrix_of(put(data), weights, format, put(bias))], out, accumulate=True
                )
                return [out]

            (out,) = bench.run(trial, kernels)
            out -= 5 * weights.std()
            assert (
                worst_error(out[:, :37], x @ weights.T + bias, x, weights) < tolerance
                and not out[:, 37:].any()
            )


def test_a_card_whose_tensor_cores_triton_does_not_use(open_triton):
    needs = trials.Needs.all(F16)._replace(kinds=[Kind(Q4_K), Kind(BF16), Kind(F32, transposed=True)])
    with open_triton(F16, tensor_cores=False) as ((device, kernels), _), device.active():
        assert dict(trials.failures(kernels, needs, CpuDevice(Trace()), device)) == {}


def mixer(num_heads, head_dim, window=None, interleaved=False, normed=False):
    rope = Rope(np.geomspace(1, 1e-3, head_dim // 2, dtype=np.float32), 1.1, interleaved)
    norm = Norm(VECTOR, None, 1e-6, False) if normed else None
    plain = Attention.sample(num_heads, 1, head_dim)
    layer_norm = Norm(VECTOR, VECTOR, 1e-5, True) if normed else plain.norm
    return dataclasses.replace(
        plain, norm=layer_norm, window=window, rope=rope, query_norm=norm, key_norm=norm
    )


@pytest.mark.parametrize(
    ("cache_format", "attention"),
    [
        (F32, mixer(1, 64)),
        (F32, mixer(7, 20, window=1, interleaved=True, normed=True)),
        (F16, mixer(20, 8, window=1)),
        (BF16, mixer(2, 80, normed=True)),
    ],
    ids=["plain", "odd", "many heads", "bfloat16"],
)
def test_the_other_kernels_against_the_reference(open_triton, cache_format, attention):
    needs = trials.Needs.all(cache_format)._replace(kinds=[], mixer=attention)
    with open_triton(F32 if cache_format == F32 else F16) as ((device, kernels), _), device.active():
        assert dict(trials.failures(kernels, needs, CpuDevice(Trace()), device)) == {}


@pytest.mark.parametrize("name", ["mistral-window", "qwen3", "opt-350m", "gpt2"])
def test_families_match_transformers(open_triton, tiny_model, name):
    folder, model = tiny_model(name)
    token_ids, half = tiny.random_ids(45), Split(0.5, 0.5)
    with open_triton() as (gpu, _):
        logits = run_logits(folder, token_ids, gpu=gpu, weights=half, kv_cache=half, weights_site=Tier.GPU)
    assert_close(logits, tiny.reference_logits(model, token_ids))


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("num_tokens", [1, 20])
def test_a_resident_layer_takes_at_most_20_launches_and_no_wait(open_triton, num_tokens):
    model = HERE / "quantized-00001-of-00002.gguf"
    with open_triton(F16) as (gpu, simulator), open_runner(model, exact=False, gpu=gpu) as runner:
        layer = [unit.name for unit in runner.plan.spec.layers[0]]
        simulator.resident = {unit.name for unit in runner.plan.spec.units[1:]}
        assert runner.state.tables.admit("a", 512)
        runner.state.tables.grow("a", 512)  # enough pages for attention to be shared out
        sweep(runner, ("a", [1] * num_tokens))
    assert 12 <= sum(simulator.launches[name] for name in layer) <= 20


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_kernel_that_fails_its_check_gives_way_loudly(llama_folder, real, monkeypatch, caplog, fault):
    with LLM(llama_folder, dtype="float32", device="cpu") as llm:
        expected = llm.generate("Hi", max_tokens=3).token_ids
    if not real:
        interpret(monkeypatch, Simulator(monkeypatch))
    launch = TritonKernels._launch

    def faulty(self, kernel, *arguments, **constants):
        if kernel is not pointwise.activate:
            launch(self, kernel, *arguments, **constants)
        elif fault == "raises":
            raise ValueError("no such instruction")

    monkeypatch.setattr(TritonKernels, "_launch", faulty)
    monkeypatch.setattr("offload.startup.calibration.Calibration.hardware", lambda *_: rig.HARDWARE)
    with LLM(llama_folder, dtype="float32", device="cuda") as llm:
        assert llm.generate("Hi", max_tokens=3).token_ids == expected
    (warning,) = caplog.messages
    assert "activation kernel failed" in warning and ("no such instruction" in warning) == (fault == "raises")
