from pathlib import Path

import numba
import pytest

from offload.backends.cpu.pool import ThreadPool
from offload.memory.kv_layout import KVLayout
from offload.quant.formats import F32
from tests import rig

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4-moe", "gpt_oss", "qwen3_5", "qwen4_exp"])
@pytest.mark.parametrize("bits", [None, pytest.param(4, marks=pytest.mark.full)])
def test_it_readies_the_kernels_that_a_model_uses_and_no_others(cpu, monkeypatch, name, bits):
    launched, run, model = set(), ThreadPool.run, FIXTURES / f"{name}.gguf"

    def recorded(pool, kernel, num_tasks, grain, *arguments, **repeat):
        launched.add((kernel.py_func.__qualname__, numba.typeof(arguments)))
        run(pool, kernel, num_tasks, grain, *arguments, **repeat)

    monkeypatch.setattr(ThreadPool, "run", recorded)
    spec = rig.load_spec(model)
    cpu.warm_up(spec, KVLayout.of(spec, F32, bits=bits).layers)
    readied, launched = launched, set()
    with rig.open_runner(model, kv_bits=bits) as runner:
        rig.logits_of(runner, list(range(40)))
    assert launched == readied
