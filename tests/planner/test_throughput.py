"""How many sequences a plan puts in flight."""

import pytest

from offload import UsageError
from offload.ops.device import Tier
from offload.planner.cost import forecast, sustained_s
from offload.planner.policy import Policy
from offload.sizes import GIB
from tests.planner.test_plan import plan_for, spec
from tests.rig import HARDWARE

JOB = {"goal": "throughput", "prompt_tokens": 64, "max_tokens": 128, "context": 1024}

pytestmark = pytest.mark.usefixtures(spec.__name__)


@pytest.fixture(scope="module")
def plans(request):
    model = request.getfixturevalue("spec")
    return {count: plan_for(model, 12 * GIB, 6 * GIB, num_requests=count, **JOB) for count in (21, 5000)}


def test_a_job_trades_weights_for_sequences_but_for_no_more_than_it_has(plans):
    small, large = (forecast(plan, HARDWARE, plan.workload) for plan in plans.values())
    assert small.workload.num_sequences == 21 and large.workload.num_sequences > 64
    on_disk = [job.costs.placement.weight_nbytes(plans[21].spec)[Tier.DISK] for job in (small, large)]
    assert on_disk[0] < on_disk[1] and large.decode_tokens_per_s > 2 * small.decode_tokens_per_s


def test_prompts_hide_the_transfers_of_replies_only_if_there_are_several(plans):
    plan = plans[5000]
    one, some = (forecast(plan, HARDWARE, plan.workload._replace(num_sequences=n)) for n in (1, 32))
    assert sustained_s(plan, one) == one.seconds
    assert some.seconds - some.prefill_s <= sustained_s(plan, some) < some.seconds


def test_short_replies_get_long_sweeps_and_a_job_with_long_prompts_is_not_refused(request):
    model = request.getfixturevalue("spec")
    job = {"goal": "throughput", "num_requests": 900, "max_tokens": 1}
    plan = plan_for(model, 8 * GIB, 6 * GIB, context=512, prompt_tokens=64, sequence_nbytes=GIB >> 8, **job)
    assert plan.tuning.sweep_tokens >= 1024 and plan.backlog_nbytes > plan.tuning.num_sequences * GIB >> 8
    assert plan_for(model, GIB, prompt_tokens=40_000, spill=0, **job).context < 40_000


def test_flexgens_numbers_override(request):
    policy = Policy(num_sequences=99).with_batches(3, 2).with_workload(None, 20, 8)
    plan = plan_for(request.getfixturevalue("spec"), 12 * GIB, 6 * GIB, context=512, **vars(policy))
    assert (plan.max_running, plan.tuning.micro_batch_tokens) == (6, 60)
    assert Policy().with_batches(None, 5).num_sequences == 20
    for numbers in ((0, 1), (1, True), (100, 100)):
        with pytest.raises(UsageError, match="must be a whole number"):
            Policy().with_batches(*numbers)
