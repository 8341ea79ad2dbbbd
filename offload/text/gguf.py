"""The tokenizer that a GGUF file carries in its metadata."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from offload.errors import ModelError
from offload.text import bpe
from offload.text.bpe import TokenType
from offload.text.tokenizer import Tokenizer

_PREFIX = "tokenizer.ggml."
_PRE_TOKENIZERS = {
    name: rules
    for rules, names in {
        bpe.GPT2: "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion",
        bpe.SMOLLM: "smollm starcoder refact command-r codeshell exaone minerva-7b",
        bpe.LLAMA3: "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
        bpe.QWEN2: "qwen2 deepseek-r1-qwen megrez kormo",
        bpe.TEKKEN: "tekken pixtral",
        bpe.GGUF_DEFAULT: "default",
    }.items()
    for name in names.split()
}
# A file names one end token, often not the one that ends a turn, and has no generation config.
_END_TOKENS = {
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<end_of_turn>", "<EOT>"),
}
_ID_KEYS = {name: f"{name}_token_id" for name in ("bos", "eos", "eot", "eom")}
_ID_KEYS |= {"unk": "unknown_token_id", "pad": "padding_token_id"}


def load_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    fields = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    kind = _require(fields, "model")
    if kind not in ("gpt2", "llama"):
        raise ModelError(
            f"The GGUF file's tokenizer is of the kind {kind!r}, which is not supported. "
            "Use a model with byte-level BPE ('gpt2') or SentencePiece ('llama')."
        )
    tokens = _require(fields, "tokens")
    types = fields["token_type"].tolist() if "token_type" in fields else [TokenType.NORMAL] * len(tokens)

    ids = {"unk": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    ids |= {name: int(fields[key]) for name, key in _ID_KEYS.items() if key in fields}
    ids = {name: i for name, i in ids.items() if 0 <= i < len(tokens)}  # -1 stands for none
    end_ids = {ids[name] for name in ("eos", "eot", "eom") if name in ids}
    # To Qwen, "</s>" is ordinary text.
    end_ids |= {i for i, token in enumerate(tokens) if token in _END_TOKENS and types[i] != TokenType.NORMAL}
    for i in end_ids:  # converters have often marked them as user-defined
        if types[i] != TokenType.UNKNOWN:
            types[i] = TokenType.CONTROL

    if kind == "llama":
        backend, usually_adds_bos = _sentencepiece(fields, tokens, types), True
    else:
        rules = _word_rules(fields.get("pre") or "default")
        backend = _byte_level(fields, tokens, types, rules)
        usually_adds_bos = rules in (bpe.LLAMA3, bpe.TEKKEN)
    return Tokenizer(
        backend,
        bos_id=ids.get("bos") if fields.get("add_bos_token", usually_adds_bos) else None,
        end_ids=frozenset(end_ids),
        chat_template=metadata.get("tokenizer.chat_template"),
        named_tokens={f"{name}_token": tokens[i] for name, i in ids.items()},
    )


def _require(fields: Mapping[str, Any], key: str) -> Any:
    if key not in fields:
        raise ModelError(f"The GGUF file has no {_PREFIX}{key}. Convert the model again, with its tokenizer.")
    return fields[key]


def _word_rules(name: str) -> bpe.WordRules:
    if name not in _PRE_TOKENIZERS:
        raise ModelError(
            f"The GGUF file's pre-tokenizer {name!r} is not supported. "
            "Use the model's safetensors repository, whose tokenizer.json describes it in full."
        )
    return _PRE_TOKENIZERS[name]


def _byte_level(
    fields: Mapping[str, Any], tokens: list[str], types: list[int], rules: bpe.WordRules
) -> tokenizers.Tokenizer:
    vocab = bpe.token_ids(tokens, types)
    # Sharing the vocabulary's strings saves 30 MB on Llama 3's 280,000 merges.
    pairs = (merge.split(" ") for merge in _require(fields, "merges"))
    merges = [(tokens[vocab[left]], tokens[vocab[right]]) for left, right in pairs]
    backend = bpe.byte_level(models.BPE(vocab, merges), rules)
    bpe.add_typed_tokens(backend, tokens, types)
    return backend


def _sentencepiece(fields: Mapping[str, Any], tokens: list[str], types: list[int]) -> tokenizers.Tokenizer:
    scores = _require(fields, "scores").tolist()
    if not fields.get("add_space_prefix", True):
        return bpe.sentencepiece(tokens, scores, types, "never")
    backend = bpe.sentencepiece(tokens, scores, types, "always")
    # SentencePiece prefixes even text that starts with a space. Metaspace does not, which is right
    # after a control token, where templates write that space themselves. So hide the real spaces
    # from a first pass that prefixes only the start.
    backend.normalizer = normalizers.Replace(" ", bpe.SPACE)
    start = pre_tokenizers.Metaspace(" ", "first", split=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([start, backend.pre_tokenizer])
    return backend
