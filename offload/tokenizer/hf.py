"""The tokenizer in a Hugging Face folder."""

import codecs
import contextlib
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models, pre_tokenizers

from offload.checkpoint.layout import CONFIG
from offload.checkpoint.parsing import read_file, read_json
from offload.errors import ModelError, UsageError
from offload.inputs import decode_text
from offload.tokenizer import bpe
from offload.tokenizer.bpe import TokenType, with_usual_ends
from offload.tokenizer.tokenizer import Tokenizer

# Reads a SentencePiece `tokenizer.model`: a protobuf, of which a handful of fields matter.


# Field numbers: of the model, of a piece, of the trainer's settings, of the normalizer's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _BPE = 3, 2
_CHARACTER_MAP, _PREFIX_SPACE, _SQUEEZE_SPACES = 2, 3, 4


@dataclass(frozen=True)
class Pieces:
    tokens: list[str]
    scores: list[float]
    types: list[int]
    prefix_space: bool


def parse_pieces(data: bytes) -> Pieces:
    tokens, scores, types = [], [], []
    settings: dict[int, dict[int, Any]] = {}
    for number, value in _fields(data):
        if number == _PIECE:
            piece = dict(_fields(value))
            tokens.append(piece[_TEXT].decode())
            scores.append(struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0])
            types.append(piece.get(_TYPE, TokenType.NORMAL))
        elif number in (_TRAINER, _NORMALIZER):
            settings[number] = dict(_fields(value))
    if len(settings) < 2:
        raise ValueError("tokenizer.model is not a whole SentencePiece model")
    normalizer = settings[_NORMALIZER]
    rewrites_text = normalizer.get(_CHARACTER_MAP) or normalizer.get(_SQUEEZE_SPACES, True)
    if settings[_TRAINER].get(_ALGORITHM) != _BPE or rewrites_text:
        raise ModelError(
            "tokenizer.model is supported only as SentencePiece BPE that does not normalize its text. "
            "Add a tokenizer.json to the folder: transformers' save_pretrained writes one."
        )
    return Pieces(tokens, scores, types, bool(normalizer.get(_PREFIX_SPACE, True)))


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value: an int for a varint, otherwise bytes."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for i, byte in enumerate(data[position : position + 10]):
            value |= (byte & 0x7F) << 7 * i
            if byte < 0x80:
                position += i + 1
                return value
        raise ValueError("tokenizer.model is not a whole SentencePiece model")

    while position < len(data):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
            continue
        nbytes = varint() if wire_type == 2 else {1: 8, 5: 4}.get(wire_type, len(data))
        position += nbytes
        if position > len(data):
            raise ValueError("tokenizer.model is not a whole SentencePiece model")
        yield number, data[position - nbytes : position]


# The first of these in the vocabulary stands in for a name that the config leaves out.
_USUAL_TOKENS = {"bos_token": ("<|endoftext|>", "<s>"), "eos_token": ("<|endoftext|>", "</s>")}
_CLASS_RULES = {"Qwen2": bpe.QWEN2, "Qwen3_5": bpe.QWEN35}  # by how tokenizer_class begins


def load_folder(folder: Path) -> Tokenizer:
    config = _read_config(folder)
    bos_id = None
    if (folder / "tokenizer.json").is_file():
        backend = _from_json(folder / "tokenizer.json")
        backend.no_truncation()
        backend.no_padding()
        # As in transformers, this file overrules the config's add_bos_token.
        bos_id, adds_bos = _leading_id(backend), False
    elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        backend, adds_bos = _from_merges(folder, config), config.get("add_bos_token", False)
    elif (folder / "tokenizer.model").is_file():
        backend, adds_bos = _from_pieces(folder, config), config.get("add_bos_token", True)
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
    end_ids = {i for i in (eos_id, *_wrapped_end_ids(folder)) if type(i) is int}
    added = {token.content: i for i, token in backend.get_added_tokens_decoder().items()}
    return Tokenizer(
        backend,
        bos_id=bos_id,
        end_ids=frozenset(with_usual_ends(end_ids, added)),
        chat_template=_chat_template(folder, config),
        named_tokens=named,
    )


def _read_text(path: Path) -> str:
    try:
        return decode_text(read_file(path), str(path))
    except UsageError as error:
        raise ModelError(str(error)) from error


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _read_config(folder: Path) -> dict[str, Any]:
    config = _read_optional(folder / "tokenizer_config.json")
    names = _read_optional(folder / "special_tokens_map.json")
    # The map is the older home of these names: it wins only over a config of its own age.
    return names | config if "added_tokens_decoder" in config else config | names


def _wrapped_end_ids(folder: Path) -> list[Any]:
    """A multimodal model may state its end tokens only in the config of the text model that it wraps."""
    text_config = _read_optional(folder / CONFIG).get("text_config")
    stated = text_config.get("eos_token_id") if isinstance(text_config, dict) else None
    return stated if isinstance(stated, list) else [stated]


def _leading_id(backend: tokenizers.Tokenizer) -> int | None:
    """The token that the post-processor puts before every text."""
    encoding = backend.encode("a")
    return int(encoding.ids[0]) if encoding.sequence_ids[:1] == [None] else None


def _from_json(path: Path) -> tokenizers.Tokenizer:
    with contextlib.suppress(ValueError):  # as a string, it would take up to four times the memory
        return tokenizers.Tokenizer.from_buffer(read_file(path).removeprefix(codecs.BOM_UTF8))
    return tokenizers.Tokenizer.from_str(_read_text(path))


def _from_merges(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    lines = (line.strip(" \t") for line in _read_text(folder / "merges.txt").splitlines())
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    model = models.BPE(read_json(folder / "vocab.json"), [(left, right) for left, right in pairs])
    for prefix, rules in _CLASS_RULES.items():
        if str(config.get("tokenizer_class")).startswith(prefix):
            return bpe.byte_level(model, rules)
    backend = bpe.byte_level(model, bpe.GPT2)
    if config.get("add_prefix_space"):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return backend


def _from_pieces(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    pieces = parse_pieces(read_file(folder / "tokenizer.model"))
    for key, token in config.get("added_tokens_decoder", {}).items():
        if int(key) < len(pieces.tokens):  # fine-tunes rename spare control tokens
            pieces.tokens[int(key)] = token["content"]
    if not pieces.prefix_space or config.get("add_prefix_space") is False:
        return bpe.sentencepiece(pieces.tokens, pieces.scores, pieces.types, "never")
    legacy = config.get("legacy")
    return bpe.sentencepiece(pieces.tokens, pieces.scores, pieces.types, "always" if legacy else "first")


def _added_token(token: str | Mapping[str, Any], *, special: bool) -> AddedToken:
    fields = {"content": token} if isinstance(token, str) else token
    flags = {
        flag: fields[flag] for flag in ("lstrip", "rstrip", "single_word", "normalized") if flag in fields
    }
    return AddedToken(fields["content"], special=special, **flags)


def _add_numbered_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    tokens = {
        int(key): _added_token(token, special=token.get("special", False))
        for key, token in config.get("added_tokens_decoder", {}).items()
    }
    new_ids = [i for i, token in tokens.items() if backend.token_to_id(token.content) is None]
    backend.add_tokens([tokens[i] for i in sorted(tokens)])
    for i in new_ids:
        if backend.token_to_id(tokens[i].content) != i:
            raise ModelError(
                f"tokenizer_config.json gives {tokens[i].content!r} the id {i}, which does not follow on "
                "from the vocabulary. Take all the tokenizer's files from the same model."
            )


def _add_named_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> dict[str, str]:
    """Makes control tokens of those that the config names, and returns their text by name."""
    named: dict[str, Any] = {
        name: next((text for text in texts if backend.token_to_id(text) is not None), None)
        for name, texts in _USUAL_TOKENS.items()
    }
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named |= {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra, dict):
        named, extra = named | extra, []
    tokens = {k: _added_token(v, special=True) for k, v in named.items() if v and isinstance(v, str | dict)}
    # A token that is there already keeps its own rules for the spaces around it.
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    wanted = [*tokens.values(), *(_added_token(token, special=True) for token in extra)]
    backend.add_special_tokens([known.get(token.content, token) for token in wanted])
    return {name: token.content for name, token in tokens.items()}


def _chat_template(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return _read_text(folder / "chat_template.jinja")
    template = config.get("chat_template")
    # A multimodal model may leave the template to its processor.
    for name in "chat_template.json", "processor_config.json":
        template = template or _read_optional(folder / name).get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template
