"""Random models in the shapes of large real ones, for measuring and planning without a download."""

import json
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

from offload.sizes import MIB


class Shape(NamedTuple):
    family: str
    num_layers: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    vocab_size: int
    context: int
    num_kv_heads: int = 8
    head_dim: int = 128


# From the models' published configs.
QWEN3_32B = Shape("qwen3", 64, 5120, 25600, 64, 151_936, 40_960)
LLAMA_70B = Shape("llama", 80, 8192, 28672, 64, 128_256, 131_072)

_NAMES = {  # GGUF's, to those of transformers
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
}


def _tensors(shape: Shape) -> dict[tuple[int | None, str], tuple[int, ...]]:
    """By layer and name."""
    hidden, queries, keys = (
        shape.hidden_size,
        shape.num_heads * shape.head_dim,
        shape.num_kv_heads * shape.head_dim,
    )
    layer: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm") if shape.family == "qwen3" else (), (shape.head_dim,)),
        **{"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)},
        **{"attn_output": (hidden, queries), "ffn_down": (hidden, shape.ffn_size)},
        **dict.fromkeys(("ffn_gate", "ffn_up"), (shape.ffn_size, hidden)),
    }
    table = shape.vocab_size, hidden
    ends: dict[tuple[int | None, str], tuple[int, ...]] = {
        (None, "token_embd"): table,
        (None, "output"): table,
    }
    layers = {(index, name): size for index in range(shape.num_layers) for name, size in layer.items()}
    return {**ends, (None, "output_norm"): (hidden,), **layers}  # type: ignore[dict-item]


def write_hollow_gguf(shape: Shape, path: Path) -> Path:
    """A header with the mix of formats of Q4_K_M, before a hole. It can be planned, but not run."""
    import gguf

    kinds, writer, nbytes = gguf.GGMLQuantizationType, gguf.GGUFWriter(path, shape.family), 0
    writer.add_block_count(shape.num_layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.ffn_size)
    writer.add_head_count(shape.num_heads)
    writer.add_head_count_kv(shape.num_kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    for (layer, name), size in _tensors(shape).items():
        wider = name == "output" or (name in ("attn_v", "ffn_down") and (layer or 0) % 2 == 0)
        kind = kinds.F32 if len(size) == 1 else kinds.Q6_K if wider else kinds.Q4_K
        encoded = gguf.quant_shape_to_byte_shape(size, kind)
        prefix = "" if layer is None else f"blk.{layer}."
        writer.add_tensor_info(
            f"{prefix}{name}.weight", encoded, np.dtype(np.uint8), int(np.prod(encoded)), kind
        )
        nbytes += int(np.prod(encoded)) + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + nbytes + 32)
    return path


def write_random(shape: Shape, folder: Path) -> None:
    """In bfloat16, with a tokenizer of single bytes. transformers loads it too."""
    folder.mkdir()
    config = {
        "model_type": shape.family,
        "num_hidden_layers": shape.num_layers,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.ffn_size,
        "num_attention_heads": shape.num_heads,
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab_size,
        "max_position_embeddings": shape.context,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))

    header, stop = {}, 0
    for (layer, name), size in _tensors(shape).items():
        start, stop = stop, stop + 2 * int(np.prod(size))
        prefix = "" if layer is None else f"model.layers.{layer}."
        header[f"{prefix}{_NAMES[name]}.weight"] = {
            "dtype": "BF16",
            "shape": size,
            "data_offsets": [start, stop],
        }
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    rng = np.random.default_rng(0)
    pool = ((rng.standard_normal(32 * MIB, np.float32) * 0.02).view(np.uint32) >> 16).astype("<u2")
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for size in _tensors(shape).values():
            count = int(np.prod(size))
            for done in range(0, count, len(pool) // 2):
                values = pool[rng.integers(len(pool) // 2) :][: min(len(pool) // 2, count - done)]
                file.write(
                    (np.full_like(values, 0x3F80) if len(size) == 1 else values).data
                )  # a norm's are 1
