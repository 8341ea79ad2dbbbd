"""Constrained decoding with llguidance: which tokens a grammar allows next."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from offload import system
from offload.errors import OffloadError, UsageError
from offload.parsers.dialect import Dialect
from offload.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

# By default llguidance tokenizes the text that a grammar forces, and allows only those tokens. Out of context
# that goes wrong: SentencePiece would start with a space.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_MAX_LEXER_STATES = 20_000  # about 1 KiB each, allocated as a reply needs them
_MAX_SYMBOLS = 50_000
_MAX_TOKEN_NBYTES = 1000  # llguidance panics on slightly longer tokens, so those are never allowed.


class Grammar:
    def __init__(self, matcher: "LLMatcher", end_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._end_ids = end_ids
        self._consumed: list[int] = []

    def allowed(self, reply_ids: Sequence[int]) -> NDArray[np.bool_]:
        """Return a mask of the tokens that may come next. `reply_ids` may grow or shrink between calls."""
        self._sync([i for i in reply_ids if i not in self._end_ids])  # The reply may hold ignored end tokens.
        bias = self._matcher.compute_logit_bias()
        if self._matcher.is_error():
            raise OffloadError(
                f"The reply's grammar failed: {_error_message(self._matcher)}. Try a simpler schema."
            )
        return np.frombuffer(bias, np.uint8).astype(np.bool_)

    def _sync(self, token_ids: list[int]) -> None:
        consumed = self._consumed
        shared = min(len(consumed), len(token_ids))
        if consumed[:shared] != token_ids[:shared]:
            shared = next(n for n in range(shared) if consumed[n] != token_ids[n])
        if shared < len(consumed):
            self._matcher.rollback(len(consumed) - shared)
        if shared < len(token_ids):
            self._matcher.consume_tokens(token_ids[shared:])
        self._consumed = token_ids


class GrammarCompiler:
    """Compiles Lark grammars for one tokenizer. Create it before planning, so that its memory is counted."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self._end_ids = frozenset(i for i in end_ids if 0 <= i < tokenizer.vocab_size)
        # Text in a grammar never matches a special token. A grammar names those by id.
        special = {*tokenizer.control_ids, *self._end_ids, *Dialect.detect(tokenizer).marker_ids.values()}
        spellings = map(tokenizer.token_to_piece, range(tokenizer.vocab_size))
        tokens = [spelling if len(spelling) <= _MAX_TOKEN_NBYTES else b"" for spelling in spellings]
        wrapper = TokenizerWrapper(_TokenizerAdapter(tokenizer, tokens, list(special)))
        # Slices would more than double the memory, to save part of a millisecond a token.
        self._tokenizer = LLTokenizer(wrapper, eos_token=sorted(self._end_ids) or None, slices=[])
        tokens.clear()  # llguidance has its own copy, but keeps the wrapper alive.
        system.trim_heap()

    def compile(self, lark: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        if not self._end_ids:
            raise UsageError(
                "This model has no end token, so a reply cannot be held to a form. Ask for none."
            )
        limits = LLParserLimits(
            max_lexer_states=_MAX_LEXER_STATES, max_grammar_size=_MAX_SYMBOLS, verbose_errors=False
        )
        matcher = LLMatcher(self._tokenizer, _OPTIONS + lark, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some schemas fail only here.
        if matcher.is_error():
            raise UsageError(f"The schema cannot be used: {_error_message(matcher)}. Correct or simplify it.")
        return Grammar(matcher, self._end_ids)


@dataclass(frozen=True)
class _TokenizerAdapter:
    """Our tokenizer, in the shape that llguidance's `TokenizerWrapper` takes."""

    tokenizer: Tokenizer
    tokens: list[bytes]
    special_token_ids: list[int]
    bos_token_id = None
    eos_token_id = 0  # `LLTokenizer` is given the real end tokens.

    def __call__(self, text: bytes) -> list[int]:
        return self.tokenizer.encode_text(text.decode())


def _error_message(matcher: "LLMatcher") -> str:
    """Return the matcher's error without the location in our Lark source, which the user never sees."""
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error()).partition("\n")[0][:300].rstrip(". ")
