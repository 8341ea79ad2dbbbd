"""A real checkpoint that gives one reply to every chat, for tests that run the command in its own process."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

REASONING = "Let me see."
ANSWER = "Title\x1b]0;pwned\x07 <img src=x> \x9b2J done."  # a window's title, markup, and clearing the screen
_SCRIPT = ["<|reply|>", "<think>", REASONING, "</think>", ANSWER[:6], ANSWER[6:], "<|end|>"]
_WIDTH = 32

# It refuses the message "?" by naming the messages before it, which shows a test what the model is given.
_TEMPLATE = """\
{% if messages[-1].content == "?" %}{{ raise_exception(messages[:-1] | tojson) }}{% endif %}
{% for m in messages %}
{% if m.role == "assistant" %}
<|reply|>{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|end|>
{%- else %}{{ m.role }}: {{ m.content }}<|end|>
{%- endif %}
{% endfor %}
{% if add_generation_prompt %}<|reply|>{% endif %}"""

SWITCHED_TEMPLATE = _TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"


def save_reciter(folder, template=_TEMPLATE):
    """Its layer adds nothing, and its head turns each token of the script into the next."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    script = [spell.pre_tokenize_str(each)[0][0] for each in _SCRIPT]
    vocabulary = {token: index for index, token in enumerate(alphabet + script)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|reply|>", "<|end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template} if template else {}))

    embeddings, head = np.zeros((2, len(vocabulary), _WIDTH), np.float32)
    embeddings[: len(alphabet), 0] = 1  # any other text starts the script too
    embeddings[-len(script) :] = np.eye(len(script), _WIDTH)
    head[-len(script) :] = 10 * np.eye(len(script), _WIDTH, -1)
    products = [f"self_attn.{each}" for each in "qkvo"] + [f"mlp.{each}" for each in ("gate", "up", "down")]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    tensors = {
        "model.embed_tokens.weight": embeddings,
        "lm_head.weight": head,
        **{f"model.layers.0.{each}_proj.weight": np.zeros((_WIDTH, _WIDTH), np.float32) for each in products},
        **{f"model.{each}.weight": np.ones(_WIDTH, np.float32) for each in norms},
    }
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": len(vocabulary),
        "eos_token_id": len(vocabulary) - 1,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        **dict.fromkeys(("hidden_size", "intermediate_size"), _WIDTH),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
