"""A draft model beside a model that uses the GPU."""

import pytest

from offload.loader.calibration import Calibration
from offload.ops.device import Tier
from offload.planner import draft
from tests import tiny
from tests.engine.test_draft_model import assert_own_logits, record_proposals
from tests.rig import HARDWARE
from tests.traffic import assert_exact, finish, free_checking, open_runtime, submit


@pytest.mark.full
@pytest.mark.usefixtures("card", free_checking.__name__)
@pytest.mark.parametrize(
    ("name", "device"),
    [("llama", Tier.GPU), ("llama", Tier.CPU), ("qwen3_5_moe", Tier.GPU), ("gemma4", Tier.GPU)],
)
def test_it_is_on_the_gpu_if_it_leaves_room(tiny_model, monkeypatch, caplog, name, device):
    folder, model = tiny_model(name)
    proposals = record_proposals(monkeypatch)
    monkeypatch.setattr(Calibration, "hardware", lambda *_: HARDWARE)
    if device is Tier.CPU:
        monkeypatch.setattr(draft, "_GPU_SHARE", 1e-6)
    with open_runtime(folder, draft=folder, percent=[50, 0, 70, 0, 100, 0]) as runtime:
        assert (Tier.GPU in runtime.engine._runner.plan.request.draft_nbytes) == (device is Tier.GPU)
        (reply,) = finish(
            runtime, sequence := submit(runtime, tiny.random_ids(40), max_tokens=5, temperature=0)
        )
    assert_exact(model, sequence)
    assert_own_logits(model, proposals)
    assert reply.stats.accepted_tokens >= 2 and "draft failed" not in caplog.text
