"""Odd settings, with tensors that are made to fit them: what is accepted must plan, and compute safely."""

import contextlib
import functools
import math
from dataclasses import replace

import numpy as np
import pytest

from offload.backends.reference.kernels import ReferenceKernels
from offload.checkpoint.locate import open_checkpoint
from offload.errors import ModelError
from offload.layers.loading import SELF_CONTAINED, Claims
from offload.memory.kv_layout import KVLayout
from offload.models.dflash import with_dflash
from offload.models.mtp import with_mtp
from offload.models.registry import build_spec
from offload.ops.device import Tier
from offload.planner.cost import forecast
from offload.planner.ledger import Budget, PlanRequest
from offload.planner.search import make_plan
from offload.quant.formats import BF16, F16, F32, FP8, Q8_0, Format, TensorInfo
from offload.sizes import GIB, MIB
from tests import rig
from tests.fuzz import models
from tests.fuzz.harness import fuzz
from tests.fuzz.mutations import SIZES, mutated

I64 = Format("I64", 1, 8)
NUM_WEIGHTS, MAX_TENSORS = MIB, 500  # in the largest tensor, and in a model
STACKED = [f"layers.{n}.mlp.experts.{name}_proj" for n in range(3) for name in ("gate_up", "down")]
DFLASH = {
    **{"architectures": ["DFlash2DraftModel"], "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "target_layer_ids": [0, 1], "mask_token_id": 3, "conv_kernel_size": 2},
    "dflash_config": {"conv_group_size": 8, "selector_rank": 4, "selector_top_k": 3, "self": None},
}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """Random weights in each format, which start at an odd offset."""
    path, rng = tmp_path_factory.mktemp("stock") / "weights", np.random.default_rng(0)
    floats = rng.uniform(-0.3, 0.3, 2 * NUM_WEIGHTS).astype(np.float32)
    blocks = rng.integers(0, 256, (len(floats) // 32, 34), np.uint8)
    blocks[:, :2] = np.array([0.002], np.float16).view(np.uint8)
    fp8, bf16 = floats.view(np.uint8)[::4] & 0xB7, floats.view(np.uint16)[1::2]
    parts = {F32: floats, BF16: bf16, Q8_0: blocks, FP8: fp8, I64: rng.integers(1, 8, 2 * NUM_WEIGHTS)}
    with path.open("wb") as file:
        file.write(b"\0")
        offsets = {}
        for format, values in parts.items():
            offsets[format] = file.tell()
            file.write(values.tobytes())
    return {format: TensorInfo("stock", path, offset, (16, 1), format) for format, offset in offsets.items()}


@contextlib.contextmanager
def obliging(rng, stock, most_weights=NUM_WEIGHTS):
    """Every tensor that is asked for is there, in any format that may be asked for."""
    made, claim = {}, Claims.claim

    def make(self, name, *shape, formats=SELF_CONTAINED):
        if math.prod(shape) > most_weights or len(made) > MAX_TENSORS:
            raise ModelError("The file would be too large.")
        if name not in made:
            format = rng.choice([f for f in stock if f.name in formats and shape[-1] % f.block_size == 0])
            offset = stock[format].offset + format.nbytes(32 * rng.randrange(NUM_WEIGHTS // 32))
            made[name] = replace(stock[format], name=name, offset=offset, shape=shape)
        return claim(self, name, *shape, formats=formats)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Claims, "claim", make)
        patch.setattr(Claims, "peek", lambda _, name: made.get(name, stock[F32]))
        patch.setattr(Claims, "refuse_the_rest", lambda *_: None)
        yield


@functools.cache
def sample(source):
    """A config, the tensors that tell how it is stored, whether it is GGUF's, and the settings it reads."""
    if source in models.CONFIGS:
        given = models.CONFIGS[source], {}, False
    else:
        given = (checkpoint := open_checkpoint(source)).config, checkpoint.tensors, True
    return *given, models.settings_read(*given)


def resized(rng, stock):
    """Some sizes are others that are valid by themselves, or are left to their defaults."""
    config, tensors, is_gguf, read = sample(rng.choice([*models.CONFIGS, *models.GGUFS]))
    choices = {key: [each for each in (True, False, 0, *SIZES) if valid(each)] for key, valid in read.items()}
    keys = [key for key, values in choices.items() if values and not read[key](0.5)]
    config = config | {key: rng.choice([*choices[key], None]) for key in rng.sample(keys, rng.randint(1, 3))}
    with obliging(rng, stock):
        tensors = tensors or dict.fromkeys(STACKED * rng.randint(0, 1))
        return build_spec(config, tensors, is_gguf=is_gguf)


def logits_of(spec, **options):
    """Of a prefill, of decoding and of a tree."""
    token_ids = [7 * n % spec.vocab_size for n in range(45)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig, "load_spec", lambda _: spec)
        with rig.open_runner(None, outputs=64, **options) as runner:
            chain = rig.logits_of(runner, token_ids, 1)
            assert runner.kv_manager.admit("tree", 5)
            return np.concatenate([chain, *rig.sweep(runner, ("tree", token_ids[:5], [-1, 0, 0, 2, 1]))])


def test_any_settings_give_a_plan(stock):
    def attempt(rng):
        config, tensors, is_gguf, read = sample(rng.choice([*models.CONFIGS, *models.GGUFS]))
        with obliging(rng, stock, most_weights=math.inf):
            spec = build_spec(config := mutated(rng, config, list(read)), tensors, is_gguf=is_gguf)
            spec = with_mtp(spec, config, tensors, is_gguf=is_gguf) or spec
        if rng.random() < 0.4:
            sizes = {"hidden_size": spec.hidden_size, "vocab_size": spec.vocab_size}
            with obliging(rng, stock, most_weights=math.inf):
                spec = with_dflash(spec, mutated(rng, DFLASH | sizes, ["block_size", "is_causal"]), {})
        budgets = dict.fromkeys([Tier.CPU, Tier.GPU][: rng.choice([1, 1, 2])], Budget(8 * GIB, 0))
        plan = make_plan(PlanRequest(spec, KVLayout.of(spec, F16, 16), False, budgets, GIB), rig.HARDWARE)
        assert 0 < plan.context <= spec.max_context
        assert 0 < forecast(plan, rig.HARDWARE, plan.workload).seconds < math.inf

    fuzz(attempt, 40)


def test_what_is_accepted_has_shapes_that_agree(stock):
    """The reference checks the shape of every operand."""

    def attempt(rng):
        spec = resized(rng, stock)
        logits = logits_of(spec, kernels=ReferenceKernels(), kv_bits=rng.choice([None, None, 8, 4]))
        assert logits.shape == (50, spec.vocab_size) and np.isfinite(logits).all()

    fuzz(attempt, 10, seconds=30, nbytes=6 * GIB)


@pytest.mark.full
def test_the_cpus_kernels_compute_it_like_the_reference(stock):
    """Nothing checks their indices, but they would not get these results from the wrong memory."""

    def attempt(rng):
        spec = resized(rng, stock)
        expected = logits_of(spec, kernels=ReferenceKernels())
        np.testing.assert_allclose(logits_of(spec), expected, atol=2e-3 * np.abs(expected).max(), rtol=0)

    fuzz(attempt, 20, seconds=200, nbytes=6 * GIB)
