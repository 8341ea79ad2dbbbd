"""Compares and converts between two tokenizers, by way of the bytes that their tokens print."""

import itertools
import re
from collections.abc import Iterable, Iterator

from offload.tokenizer.tokenizer import Tokenizer

_MIN_SHARED_FRACTION = 0.9  # of the larger vocabulary
# A fragment is a run of bytes that form no whole character. This matches one in the result of `_escaped`.
_FRAGMENTS = re.compile("([\udc80-\udcff]+)")


def same_vocabulary(first: Tokenizer, second: Tokenizer) -> bool:
    """Return whether each id prints the same in both. Models of a family may add tokens or use spare ones."""
    smaller, larger = sorted((first.vocab_size, second.vocab_size))
    pairs = ((first.token_bytes(i), second.token_bytes(i)) for i in range(smaller))
    return smaller >= _MIN_SHARED_FRACTION * larger and all(a == b or not a or not b for a, b in pairs)


class ByteCodec:
    """Converts between ids below `num_embeddings` and bytes that may begin and end inside a character."""

    def __init__(self, tokenizer: Tokenizer, num_embeddings: int) -> None:
        self._tokenizer = tokenizer
        self.pieces = list(map(tokenizer.token_bytes, range(min(tokenizer.vocab_size, num_embeddings))))
        self.control_ids = {
            tokenizer.token_to_piece(i): i for i in tokenizer.control_ids if i < len(self.pieces)
        }
        self._fragment_ids = {
            piece: i for i, piece in enumerate(self.pieces) if _FRAGMENTS.search(_escaped(piece))
        }
        # SentencePiece prefixes text with a space. Put a line break first to take it, and drop both.
        adds_space = b"".join(map(tokenizer.token_bytes, tokenizer.encode_text("a"))) != b"a"
        self._prefix = "\n" if adds_space else ""
        self._num_prefix_tokens = len(tokenizer.encode_text(self._prefix))

    def decode(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(self.pieces[i] for i in token_ids if i < len(self.pieces))

    def encode(self, data: bytes) -> list[int]:
        """Encode bytes from the middle of a text, leaving out those that have no token."""
        encoders = itertools.cycle((self._encode_text, self._encode_fragment))
        parts = zip(encoders, _FRAGMENTS.split(_escaped(data)), strict=False)
        return [i for encode, part in parts if part for i in encode(part) if i < len(self.pieces)]

    def _encode_text(self, text: str) -> list[int]:
        return self._tokenizer.encode_text(self._prefix + text)[self._num_prefix_tokens :]

    def _encode_fragment(self, part: str) -> Iterator[int]:
        data = part.encode(errors="surrogateescape")
        while data:
            size = next((n for n in (3, 2) if data[:n] in self._fragment_ids), 1)
            if data[:size] in self._fragment_ids:
                yield self._fragment_ids[data[:size]]
            data = data[size:]


def _escaped(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
