"""Logits with a compressed KV cache."""

import contextlib

import numpy as np
import pytest

from offload.backends.cpu.device import CpuDevice
from offload.backends.cpu.kernels import CpuKernels
from offload.backends.selftest.run import KernelNeeds, failed_kernels
from offload.memory.placement import Split
from offload.ops.attention import Heads
from offload.ops.device import Tier
from offload.ops.pages import PageLayout
from offload.quant.formats import F16, F32
from offload.trace import Trace
from tests import tiny
from tests.gpu.conftest import open_gpu, real  # noqa: F401
from tests.gpu.script import play
from tests.rig import logits_of, open_runner, run_logits, sweep
from tests.tiny_cases import MODERN

TOLERANCES = {8: 0.025, 4: 0.35}  # random models are touchy, Gemma most of all: its scores are not scaled
USUAL = ["llama", "mistral-window", "gpt_oss"]
OTHERS = [pytest.param(name, marks=pytest.mark.full) for name in MODERN if name not in USUAL]


def error_of(logits, expected):
    """That of the middle token: a few get other experts, or see other groups."""
    return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize(
    ("num_kv_heads", "head_dim", "has_values", "blocks"),
    [
        (8, 128, True, (32, 17, 9)),
        (4, 128, True, (16, 9, 5)),
        (5, 64, True, (10, 6, 3)),
        (3, 64, True, (6, 4, 2)),
        (1, 576, False, (9, 5, 3)),
    ],
)
def test_pages_are_the_fewest_blocks_of_a_drive(num_kv_heads, head_dim, has_values, blocks):
    layouts = (PageLayout(num_kv_heads, head_dim, F16, None, has_values, 0, bits) for bits in (None, 8, 4))
    assert tuple(layout.page_nbytes / 4096 for layout in layouts) == blocks


@pytest.mark.parametrize("bits", TOLERANCES)
def test_the_trial_passes_only_kernels_that_read_the_past(bits):
    class Forgetful(CpuKernels):
        def attend(self, qkv, weights, paged, *others):
            paged.pages[:] = 0
            super().attend(qkv, weights, paged, *others)

    needs = KernelNeeds(F32, [Heads.sample(4, 2, 80)], bits=bits)
    for kind, expected in ((CpuKernels, []), (Forgetful, ["attention"])):
        with contextlib.closing(kind(1, exact=True)) as kernels:
            assert list(dict(failed_kernels(kernels, needs, CpuDevice(Trace()), None))) == expected


@pytest.mark.parametrize("bits", TOLERANCES)
@pytest.mark.parametrize("name", USUAL + OTHERS)
def test_logits_stay_near_those_of_transformers(tiny_model, name, bits):
    (folder, model), token_ids = tiny_model(name), tiny.random_ids(100)
    error = error_of(run_logits(folder, token_ids, kv_bits=bits), tiny.reference_logits(model, token_ids))
    assert 1e-4 < error < TOLERANCES[bits]


@pytest.mark.parametrize("bits", TOLERANCES)
def test_a_path_of_a_tree_leaves_the_cache_of_a_chain(llama_folder, bits):
    """The nodes that are kept move to other slots and pages, and the chain is cut into other chunks."""
    token_ids, others = tiny.random_ids(50), tiny.random_ids(20, 1)
    nodes = [token for pair in zip(others, token_ids[25:45], strict=True) for token in pair]
    parents = [node // 2 * 2 - 1 for node in range(len(nodes))]
    with open_runner(llama_folder, kv_bits=bits) as runner:
        expected = logits_of(runner, token_ids, num_decoded=20)
        assert runner.kv_manager.admit("a", 100)
        sweep(runner, ("a", token_ids[:25]))
        runner.commit("a", range(25))
        sweep(runner, ("a", nodes, parents))
        runner.commit("a", range(1, len(nodes), 2))
        (logits,) = sweep(runner, ("a", token_ids[45:]))
    assert error_of(logits, expected[45:]) < TOLERANCES[bits] / 20


@pytest.mark.parametrize("bits", TOLERANCES)
def test_the_disk_changes_no_bit(llama_folder, bits):
    results = []
    for home in (Split(0, 1), Split(0, 0)):
        with open_runner(llama_folder, kv_bits=bits, kv_cache=home) as runner:
            results.append(play(runner))
            assert bool(runner._machine.spills.nbytes_read) == (home == Split(0, 0))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("name", "bits", "device"),
    [
        ("llama", 8, Tier.GPU),
        ("llama", 4, Tier.CPU),
        pytest.param("deepseek_v3", 4, Tier.GPU, marks=pytest.mark.full),
        pytest.param("qwen4_moe", 8, Tier.GPU, marks=pytest.mark.full),
    ],
)
def test_a_cache_in_all_three_tiers(open_gpu, tiny_model, name, bits, device):  # noqa: F811
    folder, policy = tiny_model(name)[0], {"kv_cache": Split(1 / 3, 1 / 3), "attention_device": device}
    with open_runner(folder, kv_bits=bits) as runner:
        expected = play(runner)
    with open_gpu() as (gpu, simulator), open_runner(folder, gpu=gpu, kv_bits=bits, **policy) as runner:
        error = error_of(play(runner, simulator), expected)
    assert error < TOLERANCES[bits] / 10
