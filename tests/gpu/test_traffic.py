"""Shared pages, their copies and the prompt folder, with the cache on every tier."""

import pytest

from offload.loader.calibration import Calibration
from tests import tiny
from tests.rig import HARDWARE
from tests.traffic import ask, assert_exact, finish, open_runtime, play, submit


@pytest.mark.parametrize("name", ["gemma4", pytest.param("qwen3_5", marks=pytest.mark.full)])
def test_prefixes_are_exact_and_survive_a_restart(tiny_model, card, monkeypatch, tmp_path, name):
    monkeypatch.setattr(Calibration, "hardware", lambda *_: HARDWARE)
    (folder, model), prompt = tiny_model(name), tiny.random_ids(70)
    keywords = {"percent": [50, 50, 34, 33, 100, 0], "prompt_cache": tmp_path, "draft": "none"}
    with open_runtime(folder, **keywords) as runtime:
        ask(runtime, prompt, max_tokens=2)
    with open_runtime(folder, **keywords) as runtime:
        again = submit(runtime, prompt, max_tokens=2)
        assert finish(runtime, again)[0].usage.cached_tokens == 69
        sequences = play(runtime, 1, 4)  # a branch, a continuation, and a repeat
    for sequence in (again, *sequences):
        assert_exact(model, sequence)
    assert any(sequence.cached_tokens % 32 for sequence in sequences)
