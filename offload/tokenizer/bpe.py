"""The two kinds of BPE, byte-level and SentencePiece: building them, and reading their tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

SPACE = "▁"  # SentencePiece's
# Its merges are found by cutting each piece at each character. Its trainer allows no longer piece.
MAX_PIECE_CHARS, MAX_VOCABULARY_CHARS = 512, 1 << 22


class TokenType(IntEnum):
    """Numbered alike in SentencePiece models and in GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class WordRules:
    """How a byte-level BPE cuts text into the words that it merges within."""

    patterns: tuple[str, ...]  # applied in turn
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary skips the merges


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CLITIC = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = rf"{_CLITIC}|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANK = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"


def _cased_word(upper: str = _UPPER, lower: str = _LOWER, ending: str = "") -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _any_of(*choices: str) -> str:
    return "|".join([*choices, _BLANK])


GPT2 = WordRules((_GPT2,))
SMOLLM = WordRules((r"\p{N}", _GPT2))
GPT4 = WordRules((_any_of(_WORD, r"\p{N}{1,3}", _SIGNS),))
GPT4O = WordRules((_any_of(_cased_word(ending=f"{_CLITIC}?"), r"\p{N}{1,3}", _SIGNS_AND_SLASHES),))
LLAMA3 = replace(GPT4, whole_words=True)
QWEN2 = WordRules((_any_of(_WORD, r"\p{N}", _SIGNS),), nfc=True)
QWEN35 = WordRules(
    (_any_of(_CLITIC, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),), nfc=True
)
TEKKEN = WordRules((_any_of(_cased_word(), r"\p{N}", _SIGNS_AND_SLASHES),), whole_words=True)
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # in threes from the right
TEKKEN_THOUSANDS = WordRules((_any_of(_cased_word(), _THOUSANDS, _SIGNS_AND_SLASHES),), whole_words=True)
_DEEPSEEK_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
DEEPSEEK3 = WordRules(
    (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _any_of(_DEEPSEEK_WORD, r" ?[\p{P}\p{S}]+[\r\n]*"))
)
_KIMI_WORD = _cased_word(rf"[{_UPPER}&&\P{{Han}}]", rf"[{_LOWER}&&\P{{Han}}]", f"{_CLITIC}?")
KIMI = WordRules((_any_of(r"\p{Han}+", _KIMI_WORD, r"\p{N}{1,3}", _SIGNS),))
GGUF_DEFAULT = WordRules((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}"))


def byte_level(model: models.BPE, rules: WordRules) -> Tokenizer:
    model.ignore_merges = rules.whole_words
    backend = Tokenizer(model)
    if rules.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece(
    tokens: Sequence[str],
    scores: Sequence[float],
    types: Sequence[int],
    prefix_space: Literal["always", "first", "never"],
) -> Tokenizer:
    """`prefix_space` says which stretches between added tokens get a space if they lack one."""
    vocab = token_ids(tokens, types)
    pieces = [token for token, i in vocab.items() if types[i] == TokenType.NORMAL]
    if max(map(len, pieces), default=0) > MAX_PIECE_CHARS or sum(map(len, pieces)) > MAX_VOCABULARY_CHARS:
        raise ValueError(
            f"a piece has over {MAX_PIECE_CHARS} characters, or all over {MAX_VOCABULARY_CHARS:,}"
        )
    ranked = []
    for token in pieces:
        i = vocab[token]
        for cut in range(1, len(token)):
            if (left := vocab.get(token[:cut])) is not None and (right := vocab.get(token[cut:])) is not None:
                # SentencePiece joins the best-scoring pair and, on a tie, the leftmost. Runs of
                # spaces all tie, and preferring the longer left part grows them from the left too.
                ranked.append((-scores[i], i if token.strip(SPACE) else 0, -cut, left, right))
    merges = [(tokens[left], tokens[right]) for *_, left, right in sorted(ranked)]
    unknown = next((token for token, i in vocab.items() if types[i] == TokenType.UNKNOWN), None)
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prefix_space, split=False)
    backend.decoder = decoders.Metaspace(SPACE, prefix_space, split=False)
    add_typed_tokens(backend, tokens, types)
    return backend


def gemma(vocab: dict[str, int], merges: list[tuple[str, str]], unknown: str | None) -> Tokenizer:
    """SentencePiece's spelling, but with listed merges and no prefixed space. Text is not cut into words."""
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", SPACE)
    backend.decoder = decoders.Metaspace(SPACE, "never", split=False)
    return backend


def token_ids(tokens: Sequence[str], types: Sequence[int]) -> dict[str, int]:
    """Leaves out the unused tokens, which only pad the vocabulary to the embedding's size."""
    pairs = enumerate(zip(tokens, types, strict=True))
    return {token: i for i, (token, kind) in pairs if kind != TokenType.UNUSED}


def add_typed_tokens(backend: Tokenizer, tokens: Sequence[str], types: Sequence[int]) -> None:
    """Makes control and user-defined tokens match whole, before text is cut into words."""
    backend.add_tokens(
        [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )


# Byte-level tokens write a printable byte as itself, and the others, in order, from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = dict(enumerate(_UNPRINTABLE, 0x100))
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


def byte_level_bytes(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN1).encode("latin-1")
    except UnicodeEncodeError:  # written as plain text
        return token.encode()


def sentencepiece_bytes(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace(SPACE, " ").encode()


# End tokens that a model's files often leave out, or name wrongly.


# gpt-oss's, GLM's and Gemma 4's. They count only together: other models have a "<|user|>" that ends nothing.
_HARMONY = {"<|return|>", "<|call|>"}
_PAIRS = _HARMONY, {"<|user|>", "<|observation|>"}, {"<turn|>", "<|tool_response>"}


def with_usual_ends(end_ids: set[int], added: Mapping[str, int]) -> set[int]:
    """`added` has the id of each added token."""
    if added.keys() >= _HARMONY:  # "<|end|>" closes the reasoning, and the answer follows
        end_ids = {i for i in end_ids if i != added.get("<|end|>")}
    return end_ids | {added[token] for pair in _PAIRS if added.keys() >= pair for token in pair}
