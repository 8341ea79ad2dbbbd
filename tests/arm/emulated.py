"""`make test-arm`: NEON kernels under QEMU, against the `gguf` package and transformers on this machine."""

import pickle

import numpy as np
import pytest
import transformers

from offload.quant.blocks import LAYOUTS
from offload.quant.formats import KERNEL_FORMATS
from tests import quantized, tiny
from tests.arm import qemu
from tests.backends.operands import dequantized, random_weights, set_factors
from tests.sampling import sampled

CUTS = 0, 1, 3, 6, 11, 17  # Batches of up to three tokens go to GEMV, and odd ones leave half a pair.
WIDTH = 768

MATMULS = sampled(
    [(target, name) for name in KERNEL_FORMATS for target in qemu.PROCESSORS],
    ("neon-i8mm", "Q6_K"),
    ("neon-dotprod", "Q6_K"),
    ("neon-i8mm", "IQ4_NL"),
    ("neon", "Q8_0"),
)


@pytest.fixture
def on_arm(tmp_path):
    def call(target, function, *arguments):
        path = tmp_path / "call.pickle"
        path.write_bytes(pickle.dumps((function, arguments)))
        assert qemu.run(target, "-m", "tests.arm.guest", path) == 0
        detected, result = pickle.loads(path.read_bytes())
        assert detected == target
        return result

    return call


@pytest.mark.parametrize(("target", "name"), MATMULS)
def test_matmul_is_exact_and_the_same_in_any_batch(on_arm, target, name):
    """The activations are exact in int8, and the largest of them meet the largest weights."""
    format, rng = KERNEL_FORMATS[name], np.random.default_rng(0)
    data, _ = random_weights(format, 299, WIDTH)
    if format in LAYOUTS:
        data[:256] = np.arange(256)[:, None]  # One of these repeated bytes makes the largest weights.
        set_factors(data.reshape(-1, format.block_nbytes), format, rng)
    weights = dequantized(data, format)
    x = rng.integers(-127, 128, (CUTS[-1], WIDTH)).astype(np.float32)
    x[:, ::32] = 127
    x[1], x[2], x[3] = 127, -127, np.where(weights[-1] < 0, -127, 127)
    x *= 2.0 ** rng.integers(-2, 3, (len(x), WIDTH // 32)).repeat(32, axis=1)  # Each 32 have their own scale.

    whole, parts = on_arm(target, "multiply", name, data, x, CUTS)

    errors = np.abs(whole - x @ weights.T.astype(np.float64))
    assert (errors <= 1e-5 * (np.abs(x) @ np.abs(weights).T) + 1e-30).all()
    np.testing.assert_array_equal(parts, whole)


@pytest.mark.parametrize("target", sampled(list(qemu.PROCESSORS), "neon-i8mm", "neon-dotprod"))
def test_a_quantized_model_matches_transformers(on_arm, target, tmp_path):
    folder, plain = quantized.save(tiny.build("llama-256"), "int4 with zeros", tmp_path, r"_proj\.weight")
    prompt = tiny.random_ids(21)

    streamed, decoded, reply = on_arm(target, "run_model", folder, prompt, 8)

    expected = tiny.reference_logits(transformers.AutoModelForCausalLM.from_pretrained(plain), prompt + reply)
    tolerance = 0.05 * expected.std()  # Activations are rounded to int8.
    assert np.sqrt(np.square(streamed - expected[: len(prompt)]).mean()) < tolerance
    np.testing.assert_array_equal(decoded, streamed)
    choices = expected[len(prompt) - 1 : -1]
    assert len(reply) == 8 and (choices.max(axis=1) - choices[range(8), reply] < 2 * tolerance).all()
