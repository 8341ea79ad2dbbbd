"""Cached prefixes on disk."""

import numpy as np
from numpy.typing import NDArray

from offload.store.state import StateStore
from offload.store.table import Table
from offload.text.adoption import Transcript


class PromptFolder:
    transcripts: tuple[Transcript, ...] = ()  # any thread may read them

    def longest(self, token_ids: NDArray[np.int32]) -> int:
        """The most of them, from the start, that it has the state after."""
        raise NotImplementedError

    def load(self, token_ids: NDArray[np.int32], table: Table, state: StateStore) -> bool:
        """Fill the committed pages of `table`, which has `longest(token_ids)` tokens.

        After a failure, `longest` no longer offers what failed.
        """
        raise NotImplementedError

    def save(self, transcript: Transcript, table: Table, state: StateStore) -> None:
        """The state after the first `table.num_tokens` of the transcript."""
        raise NotImplementedError
