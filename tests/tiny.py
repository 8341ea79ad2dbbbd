"""Tiny random models for transformers and offload to run side by side."""

import copy
import json
import zlib

import numpy as np
import tokenizers
import torch
import transformers

CONTROL_TOKENS = ["<|end|>", "<|turn|>"]
WORDS = ["Fi", "ne", "Fine", ".Ċ", "Yo", "u:", "u:Ġ"]  # some straddle the ends of a stop string
MERGES = [("F", "i"), ("n", "e"), ("Fi", "ne"), (".", "Ċ"), ("Y", "o"), ("u", ":"), ("u:", "Ġ")]
TOKENS = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *WORDS, *CONTROL_TOKENS]
END_ID = TOKENS.index("<|end|>")
VOCAB_SIZE = len(TOKENS) + 7  # padded, as many heads are
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}{% endfor %}<|turn|>"

_LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_OPT = {"hidden_size": 40, "ffn_dim": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
_GPT2 = {"n_embd": 40, "n_layer": 2, "n_head": 2, "n_ctx": 1024}
_TRAINED = {"rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 128}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}


def _rope(kind, **settings):
    return {**_LLAMA, "rope_parameters": {"rope_type": kind, **settings}}


CASES = {
    "llama": ("llama", {**_LLAMA, "num_hidden_layers": 3}),
    "llama-biased": (
        "llama",
        {**_LLAMA, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama-wide-heads": ("llama", {**_LLAMA, "head_dim": 80, "num_key_value_heads": 1, "hidden_act": "gelu"}),
    "llama-256": (
        "llama",
        {
            **_LLAMA,
            "hidden_size": 256,
            "intermediate_size": 256,
            "num_hidden_layers": 1,
            "tie_word_embeddings": True,
        },
    ),
    "llama-linear": ("llama", _rope("linear", rope_theta=500.0, factor=4.0)),
    "llama-llama3": ("llama", _rope("llama3", **_TRAINED, low_freq_factor=1.0, high_freq_factor=4.0)),
    "llama-yarn": ("llama", _rope("yarn", **_TRAINED)),
    "llama-yarn-tuned": (
        "llama",
        _rope(
            "yarn", **_TRAINED, beta_fast=8.0, beta_slow=2.0, truncate=False, mscale=1.0, mscale_all_dim=0.5
        ),
    ),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": None, "head_dim": 16}),
    "mistral-window": ("mistral", {**_LLAMA, "sliding_window": 37}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen2-window": ("qwen2", {**_LLAMA, **_WINDOWED}),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 16, "tie_word_embeddings": True}),
    "opt": ("opt", _OPT),
    "opt-350m": ("opt", {**_OPT, "word_embed_proj_dim": 24, "do_layer_norm_before": False}),
    "opt-bare": ("opt", {**_OPT, "enable_bias": False, "layer_norm_elementwise_affine": False}),
    "gpt2": ("gpt2", _GPT2),
    "gpt2-scaled": ("gpt2", {**_GPT2, "scale_attn_by_inverse_layer_idx": True, "n_inner": 136}),
}


def build(name):
    """The same weights on every machine, exact in every float format, with random norms and biases."""
    family, settings = CASES[name]
    special = {"bos_token_id": None, "eos_token_id": END_ID, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB_SIZE, **special, **copy.deepcopy(settings)
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for key, parameter in model.named_parameters():
        values = np.random.RandomState(zlib.crc32(key.encode())).randint(-63, 64, parameter.shape) / 128
        is_gain = parameter.ndim == 1 and key.endswith("weight")
        parameter.data = torch.tensor(
            1 + values if is_gain else values / (4 if parameter.shape[-1] > 200 else 2)
        ).float()
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    vocabulary = {token: index for index, token in enumerate(TOKENS[:END_ID])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, MERGES))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


def edit_json(path, **changes):
    """A change to `...` removes the key."""
    values = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, END_ID, count).tolist()


def reference_logits(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].numpy()
