"""The Triton kernels: in the interpreter, or with `--cuda` on a card. `make test-triton` runs them."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from offload import LLM
from offload.device.cpu import CpuDevice
from offload.kernels import trials
from offload.kernels.cuda import TritonKernels, attention, pointwise
from offload.kernels.trials import Needs
from offload.kernels.trials.needs import sample_expert
from offload.kernels.trials.operands import PRESENT
from offload.spec.mixers import ByHead, Convolution, DeltaRule, Heads, Indexer
from offload.spec.parts import Activation, Kind, Linear, Norm
from offload.spec.placement import Split, Tier
from offload.spec.rope import Rope
from offload.spec.tensors import BF16, F16, F32, FORMATS, MXFP4, Q4_K, Q5_0, Q8_0
from offload.trace import Trace
from tests import rig, tiny
from tests.fixtures.make_gguf import HERE
from tests.kernels.test_products import matrix_of, random_weights, worst_error
from tests.rig import assert_close, open_runner, run_logits, sweep
from tests.simulator import Simulator
from tests.simulator.tensors import GpuTensor, access
from tests.tiny_cases import CASES

RMS, TURNED = Norm(PRESENT, None, 1e-6), Kind(F32, transposed=True)


def heads(num_heads, head_dim, pairs, *, interleaved=False, **traits):
    rope = Rope(np.geomspace(1, 1e-3, pairs, dtype=np.float32), 1.1, interleaved, 0, None, 0.3, 100)
    return {"heads": [replace(Heads.sample(num_heads, 1, head_dim), rope=rope, **traits)]}


def by_head(format, shape, transposed):
    return {"by_heads": [ByHead(Linear.sample(Kind(format), 1, 1), 3, shape, transposed)]}


NORMED = {"query_norm": RMS, "key_norm": RMS, "normalizes_values": True}
SPARSE = heads(2, 80, 12, indexer=Indexer(4, 24, 4, 8, RMS, RMS), **NORMED)
PARTS = {
    "norms": {"norms": [RMS, Norm(PRESENT, PRESENT, 1e-5, centred=True), Norm(None, None, 1e-6)]},
    "activations": {"activations": list(Activation)},
    "odd heads": heads(7, 20, 10, interleaved=True, window=1, sinks=PRESENT, **NORMED),
    "latent heads": heads(1, 160, 8, keys_are_values=True),
    "by head": by_head(F16, (20, 40), False),
    "by head, transposed": by_head(Q8_0, (12, 96), True),
    "convolution": {"convolutions": [Convolution(PRESENT, 4, 1), Convolution(PRESENT, 2, 1, dilation=3)]},
    "delta rule": {"rules": [DeltaRule(2, 4, 24, 6, tiled, PRESENT, PRESENT) for tiled in (False, True)]},
    "separate experts": {"experts": [sample_expert([Kind(Q8_0), Kind(F16), Kind(Q5_0)], Activation.SILU)]},
    "fused experts": {"experts": [sample_expert([Kind(MXFP4), TURNED], Activation.CLAMPED_PAIRS, PRESENT)]},
}
# Only for a card.
LARGE_PARTS = {
    "sparse heads": SPARSE,
    "plain heads": heads(8, 128, 64),
    "heads of 256": heads(8, 256, 32, **NORMED),
    "heads of 512": heads(8, 512, 256, **NORMED),
    "heads of 576": heads(20, 576, 32, interleaved=True, keys_are_values=True),
    "transposed": {"kinds": [TURNED, Kind(BF16, transposed=True)]},
    **{f"doctor's {name}": {name: getattr(Needs.all(F32), name)} for name in Needs._fields[1:-1]},
}
FEW_FAMILIES = ["gpt2", "opt-350m", "qwen3_5_moe", "gpt_oss", "deepseek_v3", "gemma4-moe"]


def pytest_generate_tests(metafunc):
    """A card tries every part in every precision, and every family."""
    real = metafunc.config.getoption("--cuda")
    if "family" in metafunc.fixturenames:
        metafunc.parametrize("family", CASES if real else FEW_FAMILIES)
    if "part" in metafunc.fixturenames:
        parts = PARTS | LARGE_PARTS if real else PARTS
        metafunc.parametrize("part", parts.values(), ids=parts)
    if "precision" in metafunc.fixturenames:
        has_bfloat16 = real and torch.cuda.get_device_capability()[0] >= 8
        metafunc.parametrize("precision", [F32] + [F16] * real + [BF16] * has_bfloat16, ids=str)


def interpret(patch, simulator):
    """Launches go through the simulator, and then to the interpreter with the tensors' values."""
    prepared, call_slowly = set(), InterpretedFunction.__call__

    def launch(self, kernel, grid, *arguments, **constants):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor | np.ndarray)]
        assert all(isinstance(each, GpuTensor) for each in tensors), "wrong device"
        simulator.launch([access(each, writes=True) for each in tensors], kernel.__name__)
        if constants.get("DTYPE") is not None and constants["DTYPE"].is_bf16():
            raise AssertionError("the interpreter cannot multiply bfloat16")
        prepared.clear()
        with torch.utils._python_dispatch._disable_current_modes(), np.errstate(all="ignore"):
            kernel[grid](
                *(each.values if isinstance(each, GpuTensor) else each for each in arguments), **constants
            )

    def call(function, *arguments, **constants):
        """The interpreter patches the language anew for every inner call, which takes most of its time."""
        if function.fn.__module__ in prepared:
            return function.rewrite()(*arguments, **constants)
        prepared.add(function.fn.__module__)
        return call_slowly(function, *arguments, **constants)

    patch.setattr(TritonKernels, "_launch", launch)
    patch.setattr(InterpretedFunction, "__call__", call)
    # It also works out whether each sum overflows, and then ignores the answer.
    patch.setattr(
        interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False)
    )


@pytest.fixture
def open_triton(open_gpu, monkeypatch):
    @contextlib.contextmanager
    def opened(precision=F32, tensor_cores=True):
        with open_gpu(TritonKernels(precision, tensor_cores=tensor_cores)) as (gpu, simulator):
            if simulator:
                interpret(monkeypatch, simulator)
            yield gpu, simulator

    return opened


@pytest.fixture
def failures(open_triton):
    def run(needs, precision, **options):
        with open_triton(precision, **options) as ((device, kernels), _), device.active():
            return dict(trials.failures(kernels, needs, CpuDevice(Trace()), device)), kernels

    return run


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_products_against_the_gguf_package(open_triton, precision, format):
    """With edges in every dimension, and untouched columns beside the results."""
    data, weights = random_weights(
        format, 37, 600 // format.block_size * format.block_size if format.block_size < 256 else 768
    )
    bias, tolerance = trials.random_floats(37) * weights.std(), {F32: 1e-5, F16: 2e-3, BF16: 2e-2}[precision]
    with open_triton(precision) as ((device, kernels), _), device.active():
        bench = trials.Bench(CpuDevice(Trace()), device)
        for num_tokens in (2, 7, 70):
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


def test_the_other_kernels_against_the_reference(failures, precision, part):
    assert failures(Needs(precision, **part), precision)[0] == {}


def test_the_tiles_for_tensor_cores(failures):
    needs = Needs(F16, [Kind(Q4_K)], **heads(20, 8, 4, window=1), **PARTS["fused experts"])
    faults, kernels = failures(needs, F16)
    assert faults == {} and kernels.workspace_nbytes == 0


def test_an_indexer_is_given_room_for_its_torch_form(failures):
    """Here too, a cache in bfloat16 is read and written by its bits."""
    faults, kernels = failures(Needs(BF16, **SPARSE), F16)
    assert faults == {} and kernels.workspace_nbytes > 0


def test_a_card_whose_tensor_cores_triton_does_not_use(failures):
    assert failures(Needs(F16, [Kind(Q4_K)]), F16, tensor_cores=False)[0] == {}


def test_every_kernel_has_a_torch_form_under_the_name_of_its_trial(open_triton):
    parts = {name: each for part in PARTS.values() for name, each in part.items()}
    needs = Needs(F32, [Kind(Q8_0), Kind(MXFP4)], **parts)
    with open_triton() as ((device, kernels), _), device.active():
        kernels._launch = None
        kernels.failed.update(dict(trials.failures(kernels, needs, CpuDevice(Trace()), device)))
        assert {"experts", "delta rule", "MXFP4 product"} < kernels.failed
        assert dict(trials.failures(kernels, needs, CpuDevice(Trace()), device)) == {}


def test_families_match_transformers(open_triton, tiny_model, real, family):
    if CASES[family][0] not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    folder, model = tiny_model(family)
    token_ids, half = tiny.random_ids(45 if real else 12), Split(0.5, 0.5)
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


def test_a_kernel_that_fails_its_check_gives_way_loudly(llama_folder, real, monkeypatch, caplog):
    with LLM(llama_folder, dtype="float32", device="cpu") as llm:
        expected = llm.generate("Hi", max_tokens=3).token_ids
    if not real:
        interpret(monkeypatch, Simulator(monkeypatch))
    launch = TritonKernels._launch

    def faulty(self, kernel, *arguments, **constants):
        if kernel is attention.attend:
            raise ValueError("no such instruction")
        if kernel is not pointwise.activate:
            launch(self, kernel, *arguments, **constants)

    monkeypatch.setattr(TritonKernels, "_launch", faulty)
    monkeypatch.setattr("offload.startup.calibration.Calibration.hardware", lambda *_: rig.HARDWARE)
    with LLM(llama_folder, dtype="float32", device="cuda") as llm:
        assert llm.generate("Hi", max_tokens=3).token_ids == expected
    wrong, raised = caplog.messages
    assert "activation kernel failed" in wrong and "is off by" in wrong
    assert "attention kernel failed" in raised and "no such instruction" in raised
