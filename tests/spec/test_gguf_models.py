"""Files made by llama.cpp's converter, quantizer and splitter, against transformers on the same weights."""

import gguf
import numpy as np
import pytest
import torch

from offload import LLM, ModelError
from offload.checkpoint import open_checkpoint
from offload.spec.families import build_spec
from tests import tiny
from tests.fixtures.make_gguf import CONVERTED, HERE
from tests.rig import assert_close, load_spec, run_logits, streaming

QUANTIZED = sorted(HERE.glob("quantized-*.gguf"))


@pytest.mark.parametrize("name", CONVERTED)
def test_converted_models_match(name):
    token_ids = tiny.random_ids(300)
    assert_close(
        run_logits(HERE / f"{name}.gguf", token_ids), tiny.reference_logits(tiny.build(name), token_ids)
    )


def test_a_split_file_of_every_block_format_matches_its_dequantized_weights():
    formats = {linear.weight.format.name for linear in load_spec(QUANTIZED[0]).linears}
    assert formats == {"Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"} and len(QUANTIZED) == 2
    stored = {
        t.name: gguf.dequantize(t.data, t.tensor_type) for f in QUANTIZED for t in gguf.GGUFReader(f).tensors
    }
    model, names = tiny.build("llama-256"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for key, parameter in model.named_parameters():
        weights = torch.tensor(stored[names.get_name(key, try_suffixes=[".weight"])])
        if "q_proj" in key or "k_proj" in key:  # back from adjacent pairs to halves of a head
            weights = weights.view(-1, 32, 2, 256).transpose(1, 2).reshape(parameter.shape)
        assert (weights - parameter).norm() < 0.1 * parameter.norm()
        parameter.data = weights
    token_ids = tiny.random_ids(60)
    expected = tiny.reference_logits(model, token_ids)
    assert_close(run_logits(QUANTIZED[0], token_ids), expected)
    fast = run_logits(QUANTIZED[0], token_ids, exact=False, change=streaming(range(3), 2))
    assert 0 < np.linalg.norm(fast - expected) / np.linalg.norm(expected) < 0.04


def test_the_tokenizer_and_template_come_from_the_file(tiny_model):
    chat = [{"role": "user", "content": "Hello"}]
    with (
        LLM(HERE / "qwen2.gguf", dtype="float32") as one,
        LLM(tiny_model("qwen2")[0], dtype="float32") as other,
    ):
        first, second = (llm.generate(chat, max_tokens=12) for llm in (one, other))
    assert (first.text, first.token_ids, first.usage) == (second.text, second.token_ids, second.usage)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"general.architecture": "opt"}, "'opt' is not supported. Supported: llama, qwen2, qwen3, gpt2"),
        ({"qwen2.expert_count": 8}, "expert_count"),
        ({"qwen2.rope.dimension_count": 6}, "rope.dimension_count"),
        ({"qwen2.rope.scaling.type": "longrope"}, "longrope"),
        ({"qwen2.block_count": None}, "lacks block_count"),
        ({"qwen2.block_count": 1}, "blk.1."),
        ({"qwen2.attention.head_count": np.array([4, 4])}, "attention.head_count"),
        ({"qwen2.expert_count": np.array([4, 4])}, "expert_count"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused_by_name(changes, named):
    checkpoint = open_checkpoint(HERE / "qwen2.gguf")
    with pytest.raises(ModelError, match=named):
        build_spec({**checkpoint.config, **changes}, checkpoint.tensors, is_gguf=True)
