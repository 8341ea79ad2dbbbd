"""Comparing two tokenizers."""

from offload.text.tokenizer import Tokenizer

_MIN_SHARED = 0.9  # of the larger vocabulary


def same_vocabulary(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether an id prints the same in both. Models of a family may add tokens, or use spare ones."""
    smaller, larger = sorted((first.vocab_size, second.vocab_size))
    pairs = ((first.token_bytes(each), second.token_bytes(each)) for each in range(smaller))
    return smaller >= _MIN_SHARED * larger and all(a == b or not a or not b for a, b in pairs)
