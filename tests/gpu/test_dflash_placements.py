"""A block drafter's proposals, wherever it, the model and the cache are."""

import pytest

from offload.loader.calibration import Calibration
from offload.ops.device import Tier
from tests import tiny
from tests.blocks import Witness, save_draft
from tests.rig import HARDWARE
from tests.traffic import assert_exact, finish, free_checking, open_runtime, submit

FULL = pytest.mark.full


@pytest.mark.usefixtures("card", free_checking.__name__)
@pytest.mark.parametrize(
    ("name", "kind", "percent"),
    [
        ("llama", "second", [50, 0, 70, 0, 100, 0]),
        pytest.param("llama", "plain", [100, 0, 100, 0, 100, 0], marks=FULL),
        pytest.param("gemma4-moe", "sliding", [0, 50, 0, 50, 0, 100], marks=FULL),
        pytest.param("qwen3_5_moe", "plain", [30, 30, 50, 50, 50, 50], marks=FULL),
    ],
)
def test_guesses_are_the_references(tiny_model, tmp_path, monkeypatch, caplog, name, kind, percent):
    (folder, model), policy = tiny_model(name), tmp_path / "policy.toml"
    witness = Witness(monkeypatch, save_draft(kind, model, tmp_path), model)
    monkeypatch.setattr(Calibration, "hardware", lambda *_: HARDWARE)
    policy.write_text("sweep.micro_batch_tokens = 16")  # so that the prompt is absorbed in parts
    with open_runtime(folder, draft=tmp_path, percent=percent, policy=policy) as runtime:
        assert runtime.engine._runner.plan.request.draft_head_tier is Tier.GPU
        finish(runtime, sequence := submit(runtime, tiny.random_ids(30), max_tokens=5))
    assert_exact(model, sequence)
    assert witness.checked() and "draft failed" not in caplog.text
