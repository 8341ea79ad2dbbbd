"""What the planner predicts and chooses with a GPU. No card is involved."""

import itertools
from dataclasses import replace

import pytest

from benchmarks import shaped
from offload.config import EngineConfig
from offload.entrypoints.cli.plan_report import build_report, format_report
from offload.loader.planning import dry_run
from offload.memory.kv_layout import KVCapacity
from offload.memory.placement import Split
from offload.planner.compute import Executor, Phase
from offload.planner.cost import CostModel, forecast
from offload.planner.draft import forecast_draft, pass_sizes
from offload.planner.ledger import Workload
from offload.planner.work import ONE_TOKEN, BatchShape
from offload.sizes import GIB
from tests.planner.test_plan import CPU, GPU, assert_sound, plan_for
from tests.rig import HARDWARE, load_spec

# The card's figures are its datasheet's. The host had 16 Xeon cores, whose rates were not recorded: these are
# assumed, and halving them takes 5% off the result.
H200 = """
[gpu]
memory = "141G"
memory_gb_per_s = 4800
tflops = 989
bus_gb_per_s = 63
native_loop = false
[cpu]
memory = "128G"
memory_gb_per_s = 100
tflops = 3
[disk]
read_gb_per_s = 3.5
"""


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hollow")
    names = map(str, itertools.count())
    return lambda shape: shaped.write_hollow_gguf(shape, folder / f"{next(names)}.gguf")


@pytest.fixture(scope="module")
def moe_run(hollow):
    return planned(hollow(shaped.QWEN3_6_35B_A3B))


@pytest.fixture(scope="module")
def dense_model(hollow):
    return hollow(shaped.QWEN3_5_27B)


def planned(model, machine="rtx-3060-12g", **keywords):
    return dry_run(model, EngineConfig.from_keywords(**{"context": 8192, **keywords}), machine)


def test_the_one_measured_speed_follows_from_that_versions_counts(hollow, tmp_path):
    """An H200 decoded the 30B-A3B at 3.9 tokens/s with `--vram 8G`. docs/benchmarks.md has the caveats.

    The counts are of commit 6512f1d over a driver that does nothing, with missing experts on the CPU, which
    is what that version's planner chooses for such a machine.
    """
    machine, policy = tmp_path / "h200.toml", tmp_path / "policy.toml"
    machine.write_text(H200)
    policy.write_text('weights.compute = "cpu"')
    run = planned(hollow(shaped.QWEN3_30B_A3B), machine, vram="8G", context=1024, policy=policy)
    today = forecast(run.plan, run.hardware, run.plan.workload).decode.compute
    python = Executor.of(run.hardware, is_native=False)
    num_views = 3500  # of torch's tensors, each with the Python around it taken to cost as much as a launch
    then = Phase(
        cpu_s=today.cpu_s,
        gpu_s=3e-3,  # an estimate from the times in docs/platforms.md; it hides behind the launching
        num_launches=721,
        num_copies=166 + 104,
        num_waits=146,
        feeding_s=num_views * python.issue_s,
        stalling_s=6.6e-3 * 151_936 / 248_000,  # that version's sampler
    )
    assert 1 / then.cost(python).seconds == pytest.approx(3.9, rel=0.3)


def test_launching_hides_behind_the_gpu_but_waits_and_the_cpu_add():
    executor = Executor(is_native=True, issue_s=2, wait_s=5, kernel_s=1)
    phase = Phase(cpu_s=30, gpu_s=100, num_launches=10, num_waits=2)
    assert phase.cost(executor).seconds == 30 + 110 + 10
    assert replace(phase, num_launches=200).cost(executor).seconds == 30 + 400 + 10
    assert replace(phase, cpu_overlaps=True).cost(executor).seconds == 110 + 10


def test_an_rtx_3060_runs_missing_experts_on_the_cpu_and_uploads_them_for_prompts(moe_run):
    speeds = forecast(moe_run.plan, moe_run.hardware, moe_run.plan.workload)
    assert speeds.decode.compute_placement.weights is CPU and speeds.decode_tokens_per_s >= 45
    assert speeds.decode.compute.num_waits == len(moe_run.plan.spec.moe_layers) + 1
    assert speeds.prefill.compute_placement.weights is GPU and speeds.prefill_tokens_per_s >= 700
    long = forecast(moe_run.plan, moe_run.hardware, Workload(1, 4096, 1))
    assert long.costs.chunk_tokens >= 2048 and long.prefill_tokens_per_s > speeds.prefill_tokens_per_s


def test_the_kv_cache_displaces_experts_only_once_in_a_thousand_tokens(moe_run):
    capacities = {moe_run.plan.round_up_capacity(KVCapacity(num_pages)) for num_pages in range(97)}
    assert sorted(capacity.num_pages for capacity in capacities) == [32, 64, 96]


def test_python_slows_decoding_and_the_report_says_so(moe_run):
    in_python = moe_run._replace(hardware=replace(moe_run.hardware, is_native=False))
    native, python = map(build_report, (moe_run, in_python))
    assert python["decode_tokens_per_s"] < 0.7 * native["decode_tokens_per_s"]
    assert [report["hardware"]["gpu_executor"] for report in (native, python)] == ["native", "python"]
    assert ["Python launches" in format_report(report) for report in (native, python)] == [False, True]
    assert native["unconfirmed_on_gpu"] and "no run on a card has confirmed" in format_report(native)


def test_a_plan_without_a_gpu_has_no_caution(dense_model):
    report = build_report(planned(dense_model, "laptop-16g"))
    assert not report["unconfirmed_on_gpu"] and "Caution" not in format_report(report)
    assert report["decode"]["gpu_launches"] == report["decode"]["host_waits"] == 0


def test_uploaded_experts_hold_a_decoded_token_up(moe_run):
    policy = replace(moe_run.plan.request.policy, weights_device=GPU)
    plan = plan_for(moe_run.plan.spec, 24 * GIB, 8 * GIB, 4096, **vars(policy))
    token = CostModel(plan, HARDWARE, plan.place(0)).cost(ONE_TOKEN)
    assert token.bus_s > 0.01 and token.seconds > token.compute.seconds + 0.9 * token.bus_s


@pytest.mark.parametrize("vram", ["8G", None])
def test_a_hybrid_keeps_its_state_beside_its_weights_as_the_cache_grows(dense_model, vram):
    plan = planned(dense_model, vram=vram, context=131072).plan
    spec = plan.spec
    max_pages, max_sequences = plan.placer.max_capacity
    orders = []
    counts = set()
    for num_pages, num_sequences in itertools.product((1, 20, 256, 1024, 4096), (1, max_sequences)):
        assert_sound(plan, min(num_pages, max_pages), num_sequences)
        placement = plan.placer.place(KVCapacity(min(num_pages, max_pages), num_sequences))
        homes = placement.cache.homes
        on_gpu = [placement.weights.tier(mixer) is GPU for mixer in spec.mixers]
        assert [home.tier is GPU for home in homes] == on_gpu
        token = CostModel(plan, HARDWARE, placement).cost(BatchShape(1, 1, 32 * num_pages, 1))
        assert token.compute_placement == (CPU, CPU) and token.compute.num_waits <= 25
        counts.add(sum(on_gpu))
        orders.append(sorted(range(len(homes)), key=lambda layer: (not on_gpu[layer], homes[layer].offset)))
    assert len(counts) > 4 and all(order == orders[0] for order in orders)  # Moving the cache relies on this.


def test_a_hybrids_attention_layers_are_the_last_to_leave_the_gpu(dense_model):
    plan = planned(dense_model, vram="8G").plan
    tiers = [home.tier for home in plan.place(plan.max_pages // 8).cache.homes]
    assert set(tiers[3::4]) == {GPU} and set(tiers[1::4]) == {CPU}


def test_a_hybrids_state_follows_a_split_of_its_weights(dense_model):
    spec = load_spec(dense_model)
    placement = plan_for(spec, 24 * GIB, 12 * GIB, 2048, weights=Split(0.4, 0.6)).place(0)
    tiers = [home.tier for home in placement.cache.homes]
    assert tiers == list(map(placement.weights.tier, spec.mixers)) and set(tiers) == {GPU, CPU}


@pytest.mark.parametrize("vram", ["8G", None])
def test_a_head_more_than_doubles_the_speed_of_a_dense_model_that_overflows(hollow, vram):
    run = planned(hollow(shaped.QWEN3_5_27B._replace(has_mtp=True)), vram=vram)
    plain = forecast(run.plan, run.hardware, run.plan.workload)
    drafted = forecast_draft(run.plan, run.hardware, plain, run.draft)
    assert drafted.tokens_per_s > 2 * plain.decode_tokens_per_s and len(pass_sizes(run.plan)) <= 8
    assert plain.costs.draft_head_s(1, 600) < 0.05 * plain.decode.seconds
