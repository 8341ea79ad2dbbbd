"""Prompts to token ids."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from offload.chat.messages import (
    check_unicode,
    map_strings,
    normalize,
    normalize_tools,
    normalize_variables,
    strings,
)
from offload.chat.render import BREAK, Escaper, render_chat
from offload.errors import ModelError, TooLong, UsageError
from offload.tokenizer import bpe
from offload.tokenizer.detokenizer import Detokenizer

# Refusing prompts that are too long, without paying to tokenize them.


# Tokenizing takes a few hundred bytes a character, so longer text is first counted in pieces.
PIECE_CHARS = 1 << 15
# A cut through a word or a control token adds tokens, but not this many.
TOKENS_PER_CUT = 64
# Real text has 3-6 characters a token. Only blank runs get far beyond, at a great cost in memory.
MAX_CHARS_PER_TOKEN = 16
ALWAYS_ALLOWED_CHARS = 1 << 18

_REMEDY = "Shorten it, or raise --context (and --ram, if memory is what limits the context)."


def check_length(num_tokens: int, max_tokens: int) -> None:
    """Refuses a prompt that is longer than the context."""
    if num_tokens > max_tokens:
        raise _too_long(str(num_tokens), max_tokens)


def max_chars(max_tokens: int) -> int:
    return max(ALWAYS_ALLOWED_CHARS, MAX_CHARS_PER_TOKEN * max_tokens)


def check_text(texts: Sequence[str], encode: Callable[[str], list[int]], max_tokens: int) -> None:
    """Refuses texts that are surely too long together. What passes is safe to tokenize whole."""
    num_chars = sum(map(len, texts))
    if num_chars <= max(PIECE_CHARS, max_tokens // 4):  # a character is at most four tokens
        return
    pieces = (text[i : i + PIECE_CHARS] for text in texts for i in range(0, len(text), PIECE_CHARS))
    seen_chars = seen_tokens = 0
    for num_pieces, piece in enumerate(pieces, 1):
        seen_chars += len(piece)
        seen_tokens += len(encode(piece))
        if seen_tokens - num_pieces * TOKENS_PER_CUT > max_tokens or seen_chars > max_chars(max_tokens):
            break
    else:
        return
    estimate = seen_tokens * num_chars // seen_chars
    if estimate > max_tokens:
        raise _too_long(f"about {estimate}", max_tokens)
    raise TooLong(
        f"The prompt has {num_chars} characters, and a context of {max_tokens} tokens allows "
        f"{max_chars(max_tokens)}. {_REMEDY}"
    )


def _too_long(count: str, max_tokens: int) -> UsageError:
    return TooLong(f"The prompt has {count} tokens, but the context holds {max_tokens}. {_REMEDY}")


MAX_VOCAB_SIZE = 1 << 22  # ids may have gaps, and a grammar lists them all


class Tokenizer:
    """One model's tokenizer and chat template. Safe to share between threads."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        bos_id: int | None,
        end_ids: frozenset[int],
        chat_template: str | None,
        named_tokens: Mapping[str, str],
    ) -> None:
        """Takes over `backend`. `bos_id` starts raw prompts; templates read `named_tokens`."""
        if not isinstance(chat_template, str | None):
            raise TypeError("the chat template is not text")
        added = backend.get_added_tokens_decoder()
        self._added_ids: dict[str, int] = {token.content: i for i, token in added.items()}
        self._control_ids: dict[str, int] = {token.content: i for i, token in added.items() if token.special}
        self.control_ids = frozenset(self._control_ids.values())
        self._spell, self._prefix_space = _spelling(backend)
        self._added_bytes = {
            i: token.content.encode()
            for i, token in added.items()
            if token.special or self._spell is bpe.byte_level_bytes  # whose added tokens are plain text
        }
        _match_controls_before_breaks_vanish(backend)
        self.composes_accents = "\u0301" not in backend.normalizer.normalize_str("e\u0301")  # as in NFC
        if resize := getattr(backend.model, "_resize_cache", None):
            resize(0)  # its cache of words could grow by tens of megabytes, for a tenth more speed
        self._backend = backend
        self._bos_id = bos_id
        self.chat_template = chat_template
        self.named_tokens = named_tokens
        self._escape = Escaper(self._control_ids)
        self.vocab_size: int = max(_highest_id(backend), max(added, default=0)) + 1
        if self.vocab_size > MAX_VOCAB_SIZE:
            raise ValueError(f"it has ids of {MAX_VOCAB_SIZE:,} or more")
        self.end_ids = end_ids
        self.has_chat_template = bool(chat_template)

    def encode(self, text: str, *, max_tokens: int, add_bos: bool = True) -> list[int]:
        """A raw prompt. Control tokens are parsed, and BOS is added unless the text starts with it."""
        if not isinstance(text, str):
            raise UsageError(f"The prompt is of type {type(text).__name__}. Pass a string.")
        check_text([text], self._encode, max_tokens)
        ids = self._encode(text)
        if add_bos and self._bos_id is not None and ids[:1] != [self._bos_id]:
            ids.insert(0, self._bos_id)
        check_length(len(ids), max_tokens)
        return ids

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], int]:
        """A chat, ready for the reply, and how many of those ids the generation suffix has.

        Control tokens, BOS too, come from the template alone.
        """
        if not self.chat_template:
            raise UsageError(
                "This model has no chat template, so it cannot take messages. "
                "Give it a raw prompt, or use its instruct version."
            )
        given = [
            normalize(messages),
            normalize_tools(tools),
            normalize_variables({} if variables is None else variables),
        ]
        texts = list(strings(given))
        # Templates drop old reasoning, so only a chat too large to render is judged unrendered.
        if sum(map(len, texts)) > max_chars(max_tokens):
            check_text(sorted(texts, key=len, reverse=True), self._encode, max_tokens)
        chat, escaped_tools, escaped_variables = map_strings(given, self._escape)
        text, suffix = render_chat(
            self.chat_template, chat, escaped_tools, {**self.named_tokens, **escaped_variables}
        )
        check_text([text], self._encode, max_tokens)
        ids = self._encode(text)
        check_length(len(ids), max_tokens)
        return ids, self._num_suffix_tokens(ids, suffix)

    def encode_text(self, text: str) -> list[int]:
        """Plain text: there is no BOS, and whatever spells a control token stays text."""
        return self._encode(self._escape(text))

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of a whole prompt, with its control tokens spelled out."""
        detokenizer = Detokenizer(self.spelling, (), prefix_space=self._prefix_space)
        return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()

    def token_id(self, text: str) -> int | None:
        """The id of the added token that `text` spells, control or not, if it is exactly one."""
        return self._added_ids.get(text)

    def control_id(self, text: str) -> int | None:
        """The id of the control token that `text` spells, if it is exactly one."""
        return self._control_ids.get(text)

    def detokenizer(self, prompt_ids: Sequence[int], shown: Collection[str] = ()) -> Detokenizer:
        """One that continues the prompt. Of the control tokens, it prints those spelled in `shown`."""
        spelled = {self._control_ids[text]: text.encode() for text in shown if text in self._control_ids}
        return Detokenizer(
            lambda i: spelled.get(i) or self.token_bytes(i), prompt_ids, prefix_space=self._prefix_space
        )

    def token_bytes(self, token_id: int) -> bytes:
        """What a token prints, which for a control token or an unknown id is nothing."""
        return b"" if token_id in self.control_ids else self.spelling(token_id)

    def spelling(self, token_id: int) -> bytes:
        """As `token_bytes`, but a control token is spelled out."""
        if token_id in self._added_bytes:
            return self._added_bytes[token_id]
        token = self._backend.id_to_token(token_id) if 0 <= token_id < self.vocab_size else None
        return self._spell(token) if token else b""

    def _num_suffix_tokens(self, ids: list[int], suffix: str) -> int:
        count, nbytes = 0, len(suffix.encode())
        while nbytes > 0 and count < len(ids):
            count += 1
            nbytes -= len(self.spelling(ids[-count]))
        # Text that ends the prompt may form one token with the start of the reply.
        return count or int(bool(ids) and ids[-1] not in self.control_ids)

    def _encode(self, text: str) -> list[int]:
        check_unicode(text)
        try:  # the batch calls would start a pool of threads
            ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        except BaseException as error:
            if type(error).__name__ not in ("Exception", "PanicException"):  # all that the library raises
                raise
            raise ModelError(
                f"The model's tokenizer fails on this text ({error!s:.200}). Get the model's files again."
            ) from error
        return ids


def _spelling(backend: tokenizers.Tokenizer) -> tuple[Callable[[str], bytes], bool]:
    """How to get a token's bytes, and whether the text's first space is the tokenizer's own."""
    component = backend.decoder or backend.pre_tokenizer
    root: dict[str, Any] = json.loads(component.__getstate__()) if component else {"type": "None"}
    steps = {step["type"]: step for step in root.get("decoders") or root.get("pretokenizers") or [root]}
    if "ByteLevel" in steps:
        return bpe.byte_level_bytes, False
    if "Metaspace" in steps:
        return bpe.sentencepiece_bytes, steps["Metaspace"]["prepend_scheme"] != "never"
    if "ByteFallback" in steps or "Replace" in steps:
        return bpe.sentencepiece_bytes, "Strip" in steps
    if backend.decoder is None:  # the library then joins tokens with spaces
        return lambda token: f" {token}".encode(), True
    raise ModelError(
        f"The tokenizer's decoder ({', '.join(steps)}) is not supported. "
        "Use a model with byte-level BPE or SentencePiece."
    )


def _match_controls_before_breaks_vanish(backend: tokenizers.Tokenizer) -> None:
    """Has control tokens matched on the text as given, and then every `BREAK` removed."""
    controls = [
        AddedToken(t.content, single_word=t.single_word, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
        for t in backend.get_added_tokens_decoder().values()
        if t.special and t.normalized
    ]
    backend.add_special_tokens(controls)
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])


def _highest_id(backend: tokenizers.Tokenizer) -> int:
    count: int = backend.get_vocab_size(with_added_tokens=False)
    if None not in map(backend.model.id_to_token, range(count)):
        return count - 1
    # This copies the vocabulary, so it is left for ids with gaps.
    return int(max(backend.get_vocab(with_added_tokens=False).values()))
