"""Going between two tokenizers, by the bytes that their tokens print."""

import itertools
import re
from collections.abc import Iterable, Iterator

from offload.tokenizer.tokenizer import Tokenizer

_MIN_SHARED = 0.9  # of the larger vocabulary
_FRAGMENTS = re.compile("([\udc80-\udcff]+)")  # bytes that are no whole characters, as Python escapes them


def same_vocabulary(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether an id prints the same in both. Models of a family may add tokens, or use spare ones."""
    smaller, larger = sorted((first.vocab_size, second.vocab_size))
    pairs = ((first.token_bytes(each), second.token_bytes(each)) for each in range(smaller))
    return smaller >= _MIN_SHARED * larger and all(a == b or not a or not b for a, b in pairs)


class Speller:
    """Encodes bytes from the middle of a text. They may begin and end inside characters."""

    def __init__(self, tokenizer: Tokenizer, num_embeddings: int) -> None:
        """It knows no id beyond those."""
        self._tokenizer = tokenizer
        self.pieces = list(map(tokenizer.token_bytes, range(min(tokenizer.vocab_size, num_embeddings))))
        self.controls = {tokenizer.spelling(i): i for i in tokenizer.control_ids if i < len(self.pieces)}
        self._fragments = {
            piece: i for i, piece in enumerate(self.pieces) if _FRAGMENTS.search(_escaped(piece))
        }
        # SentencePiece puts a space before a text. Here it goes before a line break, and both are dropped.
        self._lead = "\n" * (b"".join(map(tokenizer.token_bytes, tokenizer.encode_text("a"))) != b"a")
        self._num_leading = len(tokenizer.encode_text(self._lead))

    def spell(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(self.pieces[each] for each in token_ids if each < len(self.pieces))

    def encode(self, data: bytes) -> list[int]:
        """What it has no token for is left out."""
        parts = zip(
            itertools.cycle((self._encode_text, self._encode_fragment)), _FRAGMENTS.split(_escaped(data))
        )
        return [each for encode, part in parts if part for each in encode(part) if each < len(self.pieces)]

    def _encode_text(self, text: str) -> list[int]:
        return self._tokenizer.encode_text(self._lead + text)[self._num_leading :]

    def _encode_fragment(self, part: str) -> Iterator[int]:
        data = part.encode(errors="surrogateescape")
        while data:
            size = next((n for n in (3, 2) if data[:n] in self._fragments), 1)
            if data[:size] in self._fragments:
                yield self._fragments[data[:size]]
            data = data[size:]


def _escaped(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
