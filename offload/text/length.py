"""Refusing prompts that are too long, without paying to tokenize them."""

from collections.abc import Callable, Sequence

from offload.errors import TooLong, UsageError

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
