"""Incremental detokenization."""

import codecs
from collections.abc import Callable, Sequence
from itertools import islice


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
