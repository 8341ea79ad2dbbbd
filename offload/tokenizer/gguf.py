"""Loads the tokenizer that a GGUF file carries in its metadata."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from offload.chat.builtin import builtin_template
from offload.errors import ModelError
from offload.models.ollama import OPENING_MESSAGES
from offload.tokenizer import bpe
from offload.tokenizer.bpe import DamagedTokenizer, TokenType, damaged_if
from offload.tokenizer.tokenizer import Tokenizer, correct_end_ids

_PREFIX = "tokenizer.ggml."
_LLAMA3_NAMES = "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2"
_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for pre_tokenizer, names in {
        bpe.GPT2: "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling",
        bpe.SMOLLM: "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2",
        bpe.GPT4: "dbrx smaug-bpe chatglm-bpe",
        bpe.GPT4O: "gpt-4o llama4 kanana2 talkie minimax-m2",
        bpe.LLAMA3: f"{_LLAMA3_NAMES} glm4 glm5",
        bpe.QWEN2: "qwen2 deepseek-r1-qwen megrez kormo",
        bpe.QWEN35: "qwen35",
        bpe.TEKKEN: "tekken pixtral",
        bpe.TEKKEN_THOUSANDS: "tekken-num3",
        bpe.DEEPSEEK3: "deepseek-v3 hunyuan-dense hy_v4 joyai-llm",
        bpe.KIMI: "kimi-k2",
        bpe.DEEPSEEK_CODER: "deepseek-coder",
        bpe.SEED_CODER: "seed-coder",
        bpe.MINICPM5: "minicpm5",
        bpe.GGUF_DEFAULT: "default",
    }.items()
    for name in names.split()
}
# Old files and some of ollama's name no pre-tokenizer. A token that only one vocabulary has gives it away,
# and failing that, an architecture that has only one vocabulary.
_PRE_BY_TOKEN = {
    "<|im_middle|>": "kimi-k2",  # Kimi has Llama's next token too.
    "<|start_header_id|>": "llama-bpe",
    "<|constrain|>": "gpt-4o",
    "[AVAILABLE_TOOLS]": "tekken",
    "[gMASK]": "glm4",
    "<｜place▁holder▁no▁0｜>": "deepseek-v3",
    "]~b]": "minimax-m2",
    "<|eom|>": "gpt-4o",  # Muse
    "<|/tool_call|>": "gpt-4o",  # Phi-4-mini
    "<jupyter_start>": "smollm",  # StarCoder's vocabulary, which SmolLM and Granite 3 split alike
    "<|start_of_role|>": "dbrx",  # Granite 4
    "<|im_sep|>": "dbrx",  # Phi-4
}
_PRE_BY_ARCHITECTURE = {
    "gpt2": "gpt-2",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe", "qwen3next", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen4exp"), "qwen35"),
}
# These add BOS unless the file says otherwise. GLM splits words as Llama 3 does, but has no BOS.
_USUALLY_ADD_BOS = {*_LLAMA3_NAMES.split(), "tekken", "pixtral", "tekken-num3"}
# A file names one end token, often not the one that ends a turn, and has no generation config.
_END_TOKENS = {
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<end_of_turn>", "<EOT>", "[EOT]", "[EOS]"),
    *("<|end|>", "[e~["),
}
_GEMMA4_END_TOKENS = {"<eos>", "<turn|>", "<|tool_response>"}
# These control tokens of Gemma 4 and gpt-oss are marked user-defined by converters, so that parsers see them.
_MARKERS = {
    *("<|turn>", "<|think|>", "<|channel>", "<channel|>", "<|tool>", "<tool|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<tool_response|>"),
    *("<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>"),
}
_GEMMA3_MARKERS = {"<start_of_turn>", "<end_of_turn>"}  # Some files give them the type of plain text.
# Phi-3's other added tokens take in the whitespace after them.
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}
_ID_KEYS = {name: f"{name}_token_id" for name in ("bos", "eos", "eot", "eom")}
_ID_KEYS |= {"unk": "unknown_token_id", "pad": "padding_token_id"}
_FIELD_TYPES: dict[type, tuple[str, ...]] = {
    str: ("model", "pre"),
    list: ("tokens", "merges"),  # of strings
    np.ndarray: ("token_type", "scores", "eos_token_ids"),
    int: (*_ID_KEYS.values(), "add_bos_token", "add_space_prefix", "normalizer.nfc"),
}


def check_gguf(metadata: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the tokenizer's kind and its fields, or refuse one that is not supported. Nothing is built."""
    fields = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    _check_fields(fields)
    # ollama calls Gemma 4's BPE "llama", and tells it apart by its pre-tokenizer.
    kind = "gemma4" if fields.get("pre") == "gemma4" else _require(fields, "model")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ModelError(
            f"The GGUF file's tokenizer is of the kind {kind!r}, which is not supported. "
            "Use a model with byte-level BPE ('gpt2'), SentencePiece ('llama') or Gemma's BPE ('gemma4')."
        )
    if kind == "gpt2":
        architecture = metadata.get("general.architecture")
        fields["pre"] = _pre_tokenizer_name(fields.get("pre"), _require(fields, "tokens"), architecture)
        if fields["pre"] not in _PRE_TOKENIZERS:
            raise ModelError(
                f"The GGUF file's pre-tokenizer {fields['pre']!r} is not supported. "
                "Use the model's safetensors repository, whose tokenizer.json describes it in full."
            )
    return kind, fields


def load_gguf(metadata: Mapping[str, Any], user_template: str | None = None) -> Tokenizer:
    kind, fields = check_gguf(metadata)
    tokens = _require(fields, "tokens")
    types = fields["token_type"].tolist() if "token_type" in fields else [TokenType.NORMAL] * len(tokens)
    architecture = metadata.get("general.architecture")
    if architecture == "gemma3":
        pairs = zip(tokens, types, strict=True)
        types = [TokenType.CONTROL if token in _GEMMA3_MARKERS else stated for token, stated in pairs]

    ids = {"unk": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    ids |= {name: int(fields[key]) for name, key in _ID_KEYS.items() if key in fields}
    ids = {name: i for name, i in ids.items() if 0 <= i < len(tokens)}  # -1 stands for none
    named_ends = {ids[name] for name in ("eos", "eot", "eom") if name in ids}
    named_ends |= {int(i) for i in fields.get("eos_token_ids", ()) if 0 <= i < len(tokens)}  # from ollama
    end_ids = _end_ids(kind, tokens, types, named_ends)
    for i in end_ids:  # converters often mark these as user-defined
        if types[i] != TokenType.UNKNOWN:
            types[i] = TokenType.CONTROL
    for i, token in enumerate(tokens):
        if token in _MARKERS and (kind == "gemma4" or types[i] == TokenType.USER_DEFINED):
            types[i] = TokenType.CONTROL

    if kind == "llama":
        backend = _sentencepiece(fields, tokens, types)
        if architecture == "phi3":
            kept = [i for i, token in enumerate(tokens) if token not in _PHI3_UNSTRIPPED]
            bpe.add_typed_tokens(backend, [tokens[i] for i in kept], [types[i] for i in kept], rstrip=True)
        adds_bos = fields.get("add_bos_token", True)
    elif kind == "gemma4":
        backend = _gemma(fields, tokens, types)
        adds_bos = True  # early files wrongly say that it needs none
    else:
        adds_bos = fields.get("add_bos_token", fields["pre"] in _USUALLY_ADD_BOS)
        if (architecture, fields["pre"]) == ("smollm3", "smaug-bpe"):
            fields["pre"] = "llama-bpe"  # Unlike Smaug, it takes a word that is in the vocabulary whole.
        backend = _byte_level(fields, tokens, types)
    return Tokenizer(
        backend,
        bos_id=ids.get("bos") if adds_bos else None,
        bos_in_chats=True,  # Exporters take BOS out of the template, because llama.cpp adds it.
        end_ids=frozenset(end_ids),
        chat_template=metadata.get("tokenizer.chat_template", builtin_template(architecture)),
        tool_template=metadata.get("tokenizer.chat_template.tool_use"),
        user_template=user_template,
        opening_messages=metadata.get(OPENING_MESSAGES, ()),
        named_tokens={f"{name}_token": tokens[i] for name, i in ids.items()},
    )


def _check_fields(fields: Mapping[str, Any]) -> None:
    for expected, keys in _FIELD_TYPES.items():
        for key in keys:
            if key in fields and not isinstance(fields[key], expected):
                raise DamagedTokenizer(f"{_PREFIX}{key} is of type {type(fields[key]).__name__}")
    for key in "token_type", "scores":
        if key in fields and "tokens" in fields and len(fields[key]) != len(fields["tokens"]):
            raise DamagedTokenizer(f"{_PREFIX}{key} does not have one number for each token")


def _require(fields: Mapping[str, Any], key: str) -> Any:
    if key not in fields:
        raise ModelError(f"The GGUF file has no {_PREFIX}{key}. Convert the model again, with its tokenizer.")
    return fields[key]


def _end_ids(kind: str, tokens: list[str], types: list[int], named_ids: set[int]) -> set[int]:
    if kind == "gemma4":  # its "</s>" is HTML, and files mark only some of its control tokens
        return named_ids | {i for i, token in enumerate(tokens) if token in _GEMMA4_END_TOKENS}
    # To Qwen, "</s>" is ordinary text.
    special = {token: i for i, token in enumerate(tokens) if types[i] != TokenType.NORMAL}
    if "<end_of_turn>" in special:  # To Gemma 3, it is HTML.
        special.pop("</s>", None)
    return correct_end_ids(named_ids | {special[token] for token in _END_TOKENS if token in special}, special)


def _merges(fields: Mapping[str, Any], tokens: list[str], vocab: Mapping[str, int]) -> list[tuple[str, str]]:
    # Sharing the vocabulary's strings saves 30 MB on Llama 3's 280,000 merges.
    pairs = (merge.split(" ") for merge in _require(fields, "merges"))
    with damaged_if(KeyError, ValueError, part=f"{_PREFIX}merges"):
        return [(tokens[vocab[left]], tokens[vocab[right]]) for left, right in pairs]


def _pre_tokenizer_name(stated: str | None, tokens: list[str], architecture: object) -> str:
    if stated and stated != "default":
        return stated
    by_token = next((name for token, name in _PRE_BY_TOKEN.items() if token in tokens), None)
    if name := by_token or _PRE_BY_ARCHITECTURE.get(str(architecture)) or stated:
        return name
    raise ModelError(
        f"The GGUF file has no {_PREFIX}pre, which says how to split text, and its vocabulary is not a known "
        "one. Use a newer conversion of the model, or its safetensors repository."
    )


def _byte_level(fields: Mapping[str, Any], tokens: list[str], types: list[int]) -> tokenizers.Tokenizer:
    name = fields["pre"]
    pre_tokenizer = _PRE_TOKENIZERS[name]
    if fields.get("normalizer.nfc"):
        pre_tokenizer = replace(pre_tokenizer, nfc=True)
    vocab = bpe.build_vocab(tokens, types)
    if name == "kimi-k2" and not fields.get("merges"):  # Its ids are its ranks, so a file needs no merges.
        merges = bpe.merges_from_ranks([token for token, i in vocab.items() if types[i] == TokenType.NORMAL])
    else:
        merges = _merges(fields, tokens, vocab)
    backend = bpe.build_byte_level(models.BPE(vocab, merges), pre_tokenizer)
    bpe.add_typed_tokens(backend, tokens, types)
    return backend


def _gemma(fields: Mapping[str, Any], tokens: list[str], types: list[int]) -> tokenizers.Tokenizer:
    """Build Gemma's variant of SentencePiece, with listed merges, no prefix space and no word split."""
    vocab = bpe.build_vocab(tokens, types)
    unknown = "<unk>" if "<unk>" in vocab else None
    merges = _merges(fields, tokens, vocab)
    model = models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Replace(" ", bpe.SPACE)
    backend.decoder = tokenizers.decoders.Metaspace(bpe.SPACE, "never", split=False)
    bpe.add_typed_tokens(backend, tokens, types)
    return backend


def _sentencepiece(fields: Mapping[str, Any], tokens: list[str], types: list[int]) -> tokenizers.Tokenizer:
    scores = _require(fields, "scores").tolist()
    if not fields.get("add_space_prefix", True):
        return bpe.build_sentencepiece(tokens, scores, types, "never")
    backend = bpe.build_sentencepiece(tokens, scores, types, "always")
    # SentencePiece prefixes even text that starts with a space. Metaspace does not, which is right
    # after a control token, where templates write that space themselves. So hide the real spaces
    # from a first pass that prefixes only the start.
    backend.normalizer = normalizers.Replace(" ", bpe.SPACE)
    start = pre_tokenizers.Metaspace(" ", "first", split=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([start, backend.pre_tokenizer])
    return backend
