"""Loads a model's tokenizer.

A folder has `tokenizer.json`, GPT-2's pair of files, a SentencePiece model, Kimi's `tiktoken.model` or
Mistral's `tekken.json`. `gguf.py` reads a GGUF file's.
"""

import codecs
import contextlib
import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, models, pre_tokenizers

from offload.chat.builtin import builtin_template
from offload.chat.ollama import ollama_template
from offload.checkpoint.layout import CONFIG, PACK_TOOL_TEMPLATE, TOOL_TEMPLATE
from offload.checkpoint.parsing import read_file, read_json, read_optional_json
from offload.errors import ModelError, UsageError
from offload.inputs import decode_text, detect_encoding
from offload.models.ollama import CHAT_FORMAT
from offload.tokenizer import bpe
from offload.tokenizer.bpe import DamagedTokenizer, TokenType, damaged_if, is_library_error
from offload.tokenizer.gguf import load_gguf
from offload.tokenizer.tekken import from_tekken
from offload.tokenizer.tiktoken import from_tiktoken
from offload.tokenizer.tokenizer import Tokenizer, correct_end_ids

# If the config does not name one of these tokens, the first candidate in the vocabulary is used.
_DEFAULT_TOKENS = {"bos_token": ("<|endoftext|>", "<s>"), "eos_token": ("<|endoftext|>", "</s>")}
_PRE_TOKENIZERS = {"Qwen2": bpe.QWEN2, "Qwen3_5": bpe.QWEN35}  # by the prefix of tokenizer_class
_TOKEN_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")

# SentencePiece's tokenizer.model is a protobuf. These are the numbers of the few fields that matter.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3  # in ModelProto
_TEXT, _SCORE, _TYPE = 1, 2, 3  # in a piece
_MODEL_TYPE = 3  # in the trainer's spec
_CHARACTER_MAP, _PREFIX_SPACE, _SQUEEZE_SPACES = 2, 3, 4  # in the normalizer's spec
_MODEL_TYPE_BPE = 2
_NOT_SENTENCEPIECE = "tokenizer.model is not a whole SentencePiece model"


def load_tokenizer(
    checkpoint_path: Path, gguf_metadata: Mapping[str, Any] | None, user_template: str | None = None
) -> Tokenizer:
    """Load the tokenizer in a GGUF file's metadata or, without metadata, in the checkpoint's folder."""
    try:
        if gguf_metadata is None:
            return _load_folder(checkpoint_path, user_template)
        return load_gguf(_with_ollamas_template(gguf_metadata), user_template)
    except BaseException as error:
        if not (isinstance(error, DamagedTokenizer) or is_library_error(error)):
            raise
        raise ModelError(
            f"The tokenizer of {checkpoint_path} is damaged, or in a form that is not supported ({error}). "
            "Use another copy or conversion of the model."
        ) from error


def read_chat_template(checkpoint_path: Path, gguf_metadata: Mapping[str, Any] | None) -> str | None:
    """Return the default template without loading the tokenizer, which is what reports a damaged one."""
    template = None
    if gguf_metadata is not None:
        builtin = builtin_template(gguf_metadata.get("general.architecture"))
        template = _with_ollamas_template(gguf_metadata).get("tokenizer.chat_template", builtin)
    else:
        with contextlib.suppress(DamagedTokenizer):
            template, _ = _chat_templates(checkpoint_path, _read_config(checkpoint_path))
    return template if isinstance(template, str) else None


def _with_ollamas_template(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    if CHAT_FORMAT not in metadata:
        return metadata
    return {"tokenizer.chat_template": ollama_template(str(metadata[CHAT_FORMAT])), **metadata}


def _load_folder(folder: Path, user_template: str | None) -> Tokenizer:
    config = _read_config(folder)
    bos_id = None
    own_template = None
    if (folder / "tokenizer.json").is_file():
        backend = _from_json(folder / "tokenizer.json")
        backend.no_truncation()
        backend.no_padding()
        if config.get("fix_mistral_regex") is not False:
            _fix_mistral_regex(backend, folder)
        # As in transformers, this file overrules the config's add_bos_token.
        bos_id = _leading_id(backend)
        adds_bos = False
    elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        backend = _from_merges(folder, config)
        adds_bos = config.get("add_bos_token", False)
    elif (folder / "tokenizer.model").is_file():
        backend = _from_sentencepiece(folder / "tokenizer.model", config)
        adds_bos = config.get("add_bos_token", True)
    elif (folder / "tiktoken.model").is_file():
        backend = from_tiktoken(folder / "tiktoken.model", config)
        adds_bos = False
    elif (folder / "tekken.json").is_file():
        backend, own_template = from_tekken(folder / "tekken.json")
        adds_bos = config.get("add_bos_token", True)
    else:
        raise ModelError(
            f"{folder} has no tokenizer. Copy the model's tokenizer.json into it "
            "(or vocab.json and merges.txt, or tokenizer.model)."
        )
    _add_numbered_tokens(backend, config)
    named = _add_named_tokens(backend, config)
    if adds_bos and "bos_token" in named:
        bos_id = backend.token_to_id(named["bos_token"])
    eos_id = backend.token_to_id(named["eos_token"]) if "eos_token" in named else None
    end_ids = {i for i in (eos_id, *_text_config_end_ids(folder)) if type(i) is int}
    added = {token.content: i for i, token in backend.get_added_tokens_decoder().items()}
    chat_template, tool_template = _chat_templates(folder, config)
    return Tokenizer(
        backend,
        bos_id=bos_id,
        end_ids=frozenset(correct_end_ids(end_ids, added)),
        chat_template=chat_template or own_template,
        tool_template=tool_template,
        user_template=user_template,
        named_tokens=named,
    )


def _read_text(path: Path) -> str:
    try:
        return decode_text(read_file(path), str(path))
    except UsageError as error:
        raise ModelError(str(error)) from error


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_optional_json(folder / "tokenizer_config.json")
    names = read_optional_json(folder / "special_tokens_map.json")
    # The map is the legacy place for these names, so it overrules only a legacy config.
    if "added_tokens_decoder" in config:
        return names | config
    if not (folder / "tokenizer.json").is_file():  # which would have these tokens itself
        added = read_optional_json(folder / "added_tokens.json")
        config["added_tokens_decoder"] = {str(i): {"content": token} for token, i in added.items()}
    return config | names


def _text_config_end_ids(folder: Path) -> list[Any]:
    """Return the end tokens in `text_config`, the only place where some multimodal models give them."""
    text_config = read_optional_json(folder / CONFIG).get("text_config")
    end_ids = text_config.get("eos_token_id") if isinstance(text_config, dict) else None
    return end_ids if isinstance(end_ids, list) else [end_ids]


def _leading_id(backend: tokenizers.Tokenizer) -> int | None:
    """Return the token that the post-processor puts before every text."""
    encoding = backend.encode("a")
    return int(encoding.ids[0]) if encoding.sequence_ids[:1] == [None] else None


def _from_json(path: Path) -> tokenizers.Tokenizer:
    data = read_file(path).removeprefix(codecs.BOM_UTF8)
    if detect_encoding(data) != "utf-8":  # UTF-8 stays bytes: as a string, it can take four times the memory
        data = _read_text(path).encode()
    try:
        return tokenizers.Tokenizer.from_buffer(data)
    except ValueError as error:
        _read_text(path)  # if the encoding is at fault, this says so
        raise DamagedTokenizer(str(error)) from error


def _fix_mistral_regex(backend: tokenizers.Tokenizer, folder: Path) -> None:
    """Give Mistral's Tekken vocabulary its own pattern, where an old converter wrote that of GPT-4."""
    if not isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
        return
    model_type = read_optional_json(folder / CONFIG).get("model_type")
    if model_type != "mistral3" and backend.token_to_id("[AVAILABLE_TOOLS]") is None:
        return
    for i, step in enumerate(json.loads(backend.pre_tokenizer.__getstate__())["pretokenizers"]):
        if "'s|'t" in step.get("pattern", {}).get("Regex", ""):  # Tekken has no rule for contractions.
            backend.pre_tokenizer[i] = pre_tokenizers.Split(Regex(bpe.TEKKEN.patterns[0]), "isolated")


def _from_merges(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    lines = (line.strip(" \t") for line in _read_text(folder / "merges.txt").splitlines())
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    vocab = read_json(folder / "vocab.json")
    with damaged_if(OverflowError, TypeError, ValueError, part="vocab.json or merges.txt"):
        model = models.BPE(vocab, [(left, right) for left, right in pairs])
    for prefix, pre_tokenizer in _PRE_TOKENIZERS.items():
        if str(config.get("tokenizer_class")).startswith(prefix):
            return bpe.build_byte_level(model, pre_tokenizer)
    backend = bpe.build_byte_level(model, bpe.GPT2)
    if config.get("add_prefix_space"):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return backend


def _added_token(token: str | Mapping[str, Any], *, special: bool) -> AddedToken:
    fields = {"content": token} if isinstance(token, str) else token
    with damaged_if(KeyError, TypeError, ValueError, part="an added token"):
        flags = {flag: fields[flag] for flag in _TOKEN_FLAGS if flag in fields}
        return AddedToken(fields["content"], special=special, **flags)


def _numbered_tokens(config: Mapping[str, Any]) -> dict[int, AddedToken]:
    with damaged_if(AttributeError, ValueError, part="added_tokens_decoder"):
        entries = config.get("added_tokens_decoder", {}).items()
        parsed = [(int(key), token, token.get("special", False)) for key, token in entries]
    return {i: _added_token(token, special=special) for i, token, special in parsed}


def _add_numbered_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    tokens = _numbered_tokens(config)
    new_ids = [i for i, token in tokens.items() if backend.token_to_id(token.content) is None]
    backend.add_tokens([tokens[i] for i in sorted(tokens)])
    for i in new_ids:
        if backend.token_to_id(tokens[i].content) != i:
            raise ModelError(
                f"tokenizer_config.json gives {tokens[i].content!r} the id {i}, which does not follow on "
                "from the vocabulary. Take all the tokenizer's files from the same model."
            )


def _add_named_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> dict[str, str]:
    """Make control tokens of those that the config names (as `eos_token`, say), and return them by name."""
    named: dict[str, Any] = {
        name: next((text for text in texts if backend.token_to_id(text) is not None), None)
        for name, texts in _DEFAULT_TOKENS.items()
    }
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named |= {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra, dict):
        named |= extra
        extra = []
    elif not isinstance(extra, list):
        raise DamagedTokenizer("its extra special tokens are not a list")
    tokens = {k: _added_token(v, special=True) for k, v in named.items() if v and isinstance(v, str | dict)}
    # A token that was already added keeps its own rules for stripping the spaces around it.
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    wanted = [*tokens.values(), *(_added_token(token, special=True) for token in extra)]
    backend.add_special_tokens([known.get(token.content, token) for token in wanted])
    return {name: token.content for name, token in tokens.items()}


def _chat_templates(folder: Path, config: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """Return the default template, and the one for chats with tools if the model has one."""
    stated = config.get("chat_template")
    # A multimodal model may leave the template to its processor.
    for name in "chat_template.json", "processor_config.json":
        stated = stated or read_optional_json(folder / name).get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        stated = _read_text(folder / "chat_template.jinja")
    if stated is None:
        stated = builtin_template(read_optional_json(folder / CONFIG).get("model_type"))
    if isinstance(stated, list):
        with damaged_if(KeyError, TypeError, part="chat_template"):
            stated = {entry["name"]: entry["template"] for entry in stated}
    templates = stated if isinstance(stated, dict) else {"default": stated}
    for name in TOOL_TEMPLATE, PACK_TOOL_TEMPLATE:
        if (folder / name).is_file():
            templates["tool_use"] = _read_text(folder / name)
    return templates.get("default"), templates.get("tool_use")


def _from_sentencepiece(path: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    tokens, scores, types = [], [], []
    specs: dict[int, dict[int, Any]] = {}
    for number, value in _protobuf_fields(read_file(path)):
        if number == _PIECE:
            piece = dict(_protobuf_fields(value))
            with damaged_if(KeyError, TypeError, ValueError, struct.error, part="tokenizer.model"):
                tokens.append(str(piece[_TEXT], "utf-8"))
                scores.append(struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0])
            types.append(piece.get(_TYPE, TokenType.NORMAL))
        elif number in (_TRAINER, _NORMALIZER):
            specs[number] = dict(_protobuf_fields(value))
    if len(specs) < 2:
        raise DamagedTokenizer(_NOT_SENTENCEPIECE)
    normalizer = specs[_NORMALIZER]
    rewrites_text = normalizer.get(_CHARACTER_MAP) or normalizer.get(_SQUEEZE_SPACES, True)
    if specs[_TRAINER].get(_MODEL_TYPE) != _MODEL_TYPE_BPE or rewrites_text:
        raise ModelError(
            "tokenizer.model is supported only as SentencePiece BPE that does not normalize its text. "
            "Add a tokenizer.json to the folder: transformers' save_pretrained writes one."
        )
    for i, token in _numbered_tokens(config).items():
        if 0 <= i < len(tokens):  # fine-tunes rename spare control tokens
            tokens[i] = token.content
    if not normalizer.get(_PREFIX_SPACE, True) or config.get("add_prefix_space") is False:
        return bpe.build_sentencepiece(tokens, scores, types, "never")
    return bpe.build_sentencepiece(tokens, scores, types, "always" if config.get("legacy") else "first")


def _protobuf_fields(data: bytes | int) -> Iterator[tuple[int, Any]]:
    """Yield the number and value of each field in a message: an int for a varint, otherwise bytes."""
    if isinstance(data, int):
        raise DamagedTokenizer(_NOT_SENTENCEPIECE)
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for i, byte in enumerate(data[position : position + 10]):
            value |= (byte & 0x7F) << 7 * i
            if byte < 0x80:
                position += i + 1
                return value
        raise DamagedTokenizer(_NOT_SENTENCEPIECE)

    while position < len(data):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
            continue
        nbytes = varint() if wire_type == 2 else {1: 8, 5: 4}.get(wire_type, len(data))
        position += nbytes
        if position > len(data):
            raise DamagedTokenizer(_NOT_SENTENCEPIECE)
        yield number, data[position - nbytes : position]
