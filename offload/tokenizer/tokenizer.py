"""The tokenizer and incremental detokenizer, and checks that refuse a long prompt before tokenizing it."""

import codecs
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from offload.chat.escaping import ESCAPE_MARK, ChatEscaper
from offload.chat.escaping import MARKER as MARKER
from offload.chat.messages import (
    check_unicode,
    iter_strings,
    map_strings,
    normalize_messages,
    normalize_tools,
    normalize_variables,
    unusual_keys,
    valid_unicode,
    with_opening,
)
from offload.errors import ModelError, PromptTooLongError, UsageError
from offload.tokenizer import bpe
from offload.tokenizer.bpe import DamagedTokenizer, is_library_error

MAX_VOCAB_SIZE = 1 << 22  # ids may have gaps, and a grammar lists them all
# Tokenizing takes a few hundred bytes per character, so longer text is first counted in chunks.
CHUNK_CHARS = 1 << 15
# Cutting through a word or a control token adds tokens, but fewer than this.
TOKENS_PER_CUT = 64
# Real text has 3-6 characters per token. Only runs of blanks have far more, at a great cost in memory.
MAX_CHARS_PER_TOKEN = 16
ALWAYS_ALLOWED_CHARS = 1 << 18

_MAX_CLOSING_CHARS = 256  # of what a template writes after a reply
_REMEDY = "Shorten it, or raise --context (and --ram, if memory is what limits the context)."

# These are the end tokens of gpt-oss, GLM and Gemma 4. They count only in pairs, because other models have
# a "<|user|>" that ends nothing.
_HARMONY_END_TOKENS = {"<|return|>", "<|call|>"}
_ATEM_TOKENS = {"<|start|>", "<|message|>", "<|eom|>", "<|eot|>"}  # Muse's
_END_TOKEN_PAIRS = _HARMONY_END_TOKENS, {"<|user|>", "<|observation|>"}, {"<turn|>", "<|tool_response>"}


class Detokenizer:
    """Turns a reply's tokens into the text that continues its prompt, in constant time per token.

    It decodes bytes, so an unfinished character is never confused with a real U+FFFD.
    """

    def __init__(
        self, token_bytes: Callable[[int], bytes], prompt_ids: Sequence[int], *, prefix_space: bool
    ) -> None:
        self._token_bytes = token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # An unfinished character has at most three bytes, so three tokens hold the whole state.
        last_tokens = list(islice(filter(None, map(token_bytes, reversed(prompt_ids))), 3))
        self._utf8.decode(b"".join(reversed(last_tokens)))
        # SentencePiece puts a space before the very first word, which is not part of the text.
        self._drop_space = prefix_space and not last_tokens

    def push(self, token_id: int) -> str:
        """Return the text that this token completes. Control tokens and unknown ids have none."""
        data = self._token_bytes(token_id)
        if data and self._drop_space:
            data = data.removeprefix(b" ")
            self._drop_space = False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """End the reply. A character that was never finished becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)

    @property
    def holding(self) -> bool:
        """Return whether the bytes of an unfinished character are being held back."""
        return bool(self._utf8.getstate()[0])


class Tokenizer:
    """Holds one model's tokenizer and chat template. It is safe to share between threads."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        bos_id: int | None,
        end_ids: frozenset[int],
        chat_template: str | None,
        named_tokens: Mapping[str, str],
        tool_template: str | None = None,
        bos_in_chats: bool = False,
        user_template: str | None = None,
        opening_messages: Sequence[Mapping[str, str]] = (),
    ) -> None:
        """Take ownership of `backend`.

        Raw prompts start with `bos_id`. With `bos_in_chats`, so does a chat whose template writes none.
        Templates read `named_tokens`. A `tool_template` replaces `chat_template` in chats that have tools.
        A `user_template` replaces both. `opening_messages` begin every chat.
        """
        if not isinstance(chat_template, str | None) or not isinstance(tool_template, str | None):
            raise DamagedTokenizer("the chat template is not text")
        self.own_template = chat_template  # It tells which model this is.
        if user_template:
            chat_template = user_template
            tool_template = None
        added = backend.get_added_tokens_decoder()
        self._added_ids: dict[str, int] = {token.content: i for i, token in added.items()}
        self._control_ids: dict[str, int] = {token.content: i for i, token in added.items() if token.special}
        self.control_ids = frozenset(self._control_ids.values())
        self._to_bytes, self._prefix_space = _inspect_decoder(backend)
        self._added_bytes = {
            i: token.content.encode()
            for i, token in added.items()
            if token.special or self._to_bytes is bpe.byte_level_bytes  # both kinds are plain text
        }
        self._escape = ChatEscaper(self._control_ids, f"{chat_template or ''} {tool_template or ''}")
        _strip_escape_marks(backend, self._escape.markers)
        self.composes_accents = "\u0301" not in backend.normalizer.normalize_str("e\u0301")  # as in NFC
        if resize := getattr(backend.model, "_resize_cache", None):
            resize(0)  # the word cache could grow by tens of megabytes, and would gain only a tenth in speed
        self._backend = backend
        self._bos_id = bos_id
        self._bos_in_chats = bos_in_chats
        self.chat_template = chat_template
        self.tool_template = tool_template
        self.named_tokens = named_tokens
        self._opening_messages = opening_messages
        self.vocab_size: int = max(_highest_id(backend), max(added, default=0)) + 1
        if self.vocab_size > MAX_VOCAB_SIZE:
            raise DamagedTokenizer(f"it has ids of {MAX_VOCAB_SIZE:,} or more")
        self.end_ids = end_ids
        self.has_chat_template = bool(chat_template)

    def encode(self, text: str, *, max_tokens: int, add_bos: bool = True) -> list[int]:
        """Encode a raw prompt. Control tokens are parsed, and BOS is added unless the text starts with it."""
        if not isinstance(text, str):
            raise UsageError(f"The prompt is of type {type(text).__name__}. Pass a string.")
        precheck_length([text], self._encode, max_tokens)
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
        """Encode a chat. Return its ids, and how many of them at the end are the generation prompt.

        No message or tool can produce a control token, and a marker that one only quotes stays text.
        """
        from offload.chat.render import render_chat  # A model with no template does not import Jinja.

        template = self.tool_template if tools and self.tool_template else self.chat_template
        if not template:
            raise UsageError(
                "This model has no chat template, so it cannot take messages. "
                "Give it a raw prompt, or use its instruct version."
            )
        given = normalize_messages(messages)
        opened = with_opening(given, self._opening_messages)
        request = [
            opened,
            normalize_tools(tools),
            normalize_variables({} if variables is None else variables),
        ]
        texts = list(map(valid_unicode, iter_strings(request)))
        # Templates drop old reasoning, so a chat is refused here only if it is too large to render.
        if sum(map(len, texts)) > max_prompt_chars(max_tokens):
            precheck_length(sorted(texts, key=len, reverse=True), self._encode, max_tokens)
        chat, valid_tools, valid_variables = map_strings(request, valid_unicode)
        text, suffix = render_chat(
            template,
            list(map(self._escape.message, chat)),
            self._escape.data(valid_tools),
            {**self.named_tokens, **self._escape.data(valid_variables)},
            {key: index + len(opened) - len(given) for key, index in unusual_keys(messages).items()},
        )
        precheck_length([text], self._encode, max_tokens)
        ids = self._encode(text)
        bos_id = self._bos_id if self._bos_in_chats else None
        if bos_id is not None and not text.lstrip().startswith(self.named_tokens["bos_token"]):
            ids.insert(0, bos_id)
        check_length(len(ids), max_tokens)
        return ids, self._num_suffix_tokens(ids, suffix)

    def end_of_turn(self, known_ids: Collection[int]) -> str | None:
        """Return the marker with which the template ends a reply, unless it ends it with one of `known_ids`.

        The marker need not be a token, since a fine-tune may spell it in ordinary ones.
        """
        if not self.chat_template:
            return None
        from offload.chat.capabilities import text_around_reply

        before, after = text_around_reply(self.chat_template, self.named_tokens)
        ids = self._encode(after[:_MAX_CLOSING_CHARS])
        markers = [self.token_to_piece(i).decode() for i in ids if i in self.control_ids]
        # Phi closes every turn with one token, and only the whole chat with its known end token.
        closes_every_turn = bool(markers) and after.startswith(markers[0]) and markers[0] in before
        if any(i in known_ids for i in (ids[:1] if closes_every_turn else ids)):
            return None
        spelled = MARKER.match(after.lstrip())
        # A spelled marker that closes the user's turn too wins over a control token that follows it.
        if spelled and (spelled[0] in before or not markers):
            markers = [spelled[0]]
        # What opens the chat opens turns, and may also open the parts of one.
        return markers[0] if markers and not before.lstrip().startswith(markers[0]) else None

    def encode_text(self, text: str) -> list[int]:
        """Encode plain text, without BOS. Whatever looks like a control token stays text."""
        return self._encode(self._escape.controls(text))

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text of a whole prompt, with its control tokens spelled out."""
        detokenizer = self.spelling_detokenizer(())
        return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()

    def token_id(self, text: str) -> int | None:
        """Return the id of the added token that `text` spells, control or not, if it is exactly one."""
        return self._added_ids.get(text)

    def control_id(self, text: str) -> int | None:
        """Return the id of the control token that `text` spells, if it is exactly one."""
        return self._control_ids.get(text)

    def detokenizer(self, prompt_ids: Sequence[int], shown: Collection[str] = ()) -> Detokenizer:
        """Return a detokenizer for the reply to a prompt. It prints only the control tokens in `shown`."""
        shown_bytes = {self._control_ids[text]: text.encode() for text in shown if text in self._control_ids}
        return Detokenizer(
            lambda i: shown_bytes.get(i) or self.token_bytes(i), prompt_ids, prefix_space=self._prefix_space
        )

    def spelling_detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer:
        """Return a detokenizer that spells out every control token."""
        return Detokenizer(self.token_to_piece, prompt_ids, prefix_space=self._prefix_space)

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that a token prints. A control token or an unknown id prints nothing."""
        return b"" if token_id in self.control_ids else self.token_to_piece(token_id)

    def token_to_piece(self, token_id: int) -> bytes:
        """Return a token's bytes as `token_bytes` does, but with control tokens spelled out."""
        if token_id in self._added_bytes:
            return self._added_bytes[token_id]
        token = self._backend.id_to_token(token_id) if 0 <= token_id < self.vocab_size else None
        return self._to_bytes(token) if token else b""

    def _num_suffix_tokens(self, ids: list[int], suffix: str) -> int:
        count = 0
        nbytes = len(suffix.encode())
        while nbytes > 0 and count < len(ids):
            count += 1
            nbytes -= len(self.token_to_piece(ids[-count]))
        if not count and ids and ids[-1] not in self.control_ids:
            return 1  # text that ends the prompt may form one token with the start of the reply
        return count

    def _encode(self, text: str) -> list[int]:
        check_unicode(text)
        try:  # the batch calls would start a pool of threads
            ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        except BaseException as error:
            if not is_library_error(error):
                raise
            raise ModelError(
                f"The model's tokenizer fails on this text ({error!s:.200}). Use another copy of it."
            ) from error
        return ids


def correct_end_ids(end_ids: set[int], added_ids: Mapping[str, int]) -> set[int]:
    """Add the end tokens that a model's files often leave out, and drop one that they wrongly name."""
    if added_ids.keys() >= _HARMONY_END_TOKENS:  # "<|end|>" closes the reasoning, and the answer follows
        end_ids = {i for i in end_ids if i != added_ids.get("<|end|>")}
    if added_ids.keys() >= _ATEM_TOKENS:  # "<|eom|>" does the same
        end_ids = (end_ids - {added_ids["<|eom|>"]}) | {added_ids["<|eot|>"]}
    pairs = (pair for pair in _END_TOKEN_PAIRS if added_ids.keys() >= pair)
    return end_ids | {added_ids[token] for pair in pairs for token in pair}


def check_length(num_tokens: int, max_tokens: int) -> None:
    if num_tokens > max_tokens:
        raise _too_long(num_tokens, max_tokens)


def max_prompt_chars(max_tokens: int) -> int:
    return max(ALWAYS_ALLOWED_CHARS, MAX_CHARS_PER_TOKEN * max_tokens)


def precheck_length(texts: Sequence[str], encode: Callable[[str], list[int]], max_tokens: int) -> None:
    """Refuse texts that are surely too long together. What passes is safe to tokenize whole."""
    num_chars = sum(map(len, texts))
    if num_chars <= max(CHUNK_CHARS, max_tokens // 4):  # a character is at most four tokens
        return
    chunks = (text[i : i + CHUNK_CHARS] for text in texts for i in range(0, len(text), CHUNK_CHARS))
    seen_chars = seen_tokens = 0
    for num_chunks, chunk in enumerate(chunks, 1):
        seen_chars += len(chunk)
        seen_tokens += len(encode(chunk))
        fewest_tokens = seen_tokens - num_chunks * TOKENS_PER_CUT
        if fewest_tokens > max_tokens or seen_chars > max_prompt_chars(max_tokens):
            break
    else:
        return
    estimate = seen_tokens * num_chars // seen_chars
    if estimate > max_tokens:
        raise _too_long(estimate, max_tokens, is_estimate=True)
    raise PromptTooLongError(
        f"The prompt has {num_chars} characters, and a context of {max_tokens} tokens allows "
        f"{max_prompt_chars(max_tokens)}. {_REMEDY}",
        context=max_tokens,
    )


def _too_long(num_tokens: int, max_tokens: int, *, is_estimate: bool = False) -> UsageError:
    count = f"about {num_tokens}" if is_estimate else num_tokens
    message = f"The prompt has {count} tokens, but the context holds {max_tokens}. {_REMEDY}"
    return PromptTooLongError(message, num_tokens=num_tokens, context=max_tokens)


def _inspect_decoder(backend: tokenizers.Tokenizer) -> tuple[Callable[[str], bytes], bool]:
    """Return the function that gives a token's bytes, and whether text gets a prefix space."""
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


def _strip_escape_marks(backend: tokenizers.Tokenizer, markers: Collection[str]) -> None:
    """Make the backend match control tokens and markers in the raw text, and then remove `ESCAPE_MARK`."""

    def unnormalized(t: AddedToken) -> AddedToken:
        return AddedToken(
            t.content, single_word=t.single_word, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
        )

    normalized = [token for token in backend.get_added_tokens_decoder().values() if token.normalized]
    backend.add_special_tokens([unnormalized(t) for t in normalized if t.special])
    backend.add_tokens([unnormalized(t) for t in normalized if not t.special and t.content in markers])
    existing = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE_MARK, ""), *existing])


def _highest_id(backend: tokenizers.Tokenizer) -> int:
    count: int = backend.get_vocab_size(with_added_tokens=False)
    if None not in map(backend.model.id_to_token, range(count)):
        return count - 1
    # This copies the vocabulary, so it is done only if the ids have gaps.
    return int(max(backend.get_vocab(with_added_tokens=False).values()))
