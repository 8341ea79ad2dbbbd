"""With a GPU too, a replayed program gives the same bits as operations that run as they are emitted."""

import contextlib

import pytest

from offload.memory.placement import Split
from offload.ops.device import Tier
from tests import rig
from tests.executor.script import play
from tests.executor.test_replay import assert_replays_exactly

THIRDS = Split(1 / 3, 1 / 3)


@pytest.mark.parametrize(
    ("name", "weights_device", "kv_device"),
    [("llama", Tier.GPU, Tier.GPU), ("qwen3_5_moe", Tier.GPU, Tier.CPU), ("gemma4", Tier.CPU, Tier.GPU)],
)
def test_weights_and_kv_cache_in_every_tier(open_gpu, tiny_model, name, weights_device, kv_device):
    policy = {
        "weights": THIRDS,
        "kv_cache": THIRDS,
        "weights_device": weights_device,
        "attention_device": kv_device,
    }

    @contextlib.contextmanager
    def open_runner():
        with open_gpu() as (gpu, _), rig.open_runner(tiny_model(name)[0], gpu=gpu, **policy) as runner:
            yield runner

    assert_replays_exactly(open_runner, lambda runner: play(runner, num_steps=24))
