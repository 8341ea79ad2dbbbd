"""The hidden states that a sidecar reads."""

from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from offload.spec.batch import Batch
from offload.spec.model import ModelSpec
from offload.store.pages import PageTables
from offload.store.table import PageTable


class TapStore:
    """They last until the next pass, except that each sequence carries its last committed token's.

    That goes with its page table, so it is unknown after a cached prefix or a take-back.
    """

    def __init__(self, spec: ModelSpec, tables: PageTables, floats: np.ndarray, num_tokens: int) -> None:
        count, self._tables = len(spec.taps), tables
        self.rows = floats[: count * num_tokens * spec.residual_size].reshape(
            count, num_tokens, spec.residual_size
        )
        self._carried = WeakKeyDictionary[PageTable, np.ndarray]()
        self._firsts = WeakKeyDictionary[PageTable, int]()

    def begin(self, batch: Batch) -> None:
        """A sweep."""
        first = 0
        for segment in batch.segments if len(self.rows) else ():
            self._firsts[self._tables[segment.sequence]] = first
            first += len(segment.token_ids)

    def preceding(self, batch: Batch, first: int, out: np.ndarray) -> None:
        parents = batch.parents[first : first + len(out)]
        np.take(self.rows[-1], parents, axis=0, out=out, mode="clip")
        for row in np.flatnonzero(parents < 0).tolist():
            sequence = batch.segments[batch.owners[first + row]].sequence
            out[row] = self._carried.get(self._tables[sequence], 0)

    def commit(self, sequence: Hashable, path: Sequence[int]) -> None:
        """`path` is in the sequence's segment of the last sweep."""
        if len(self.rows) and path:
            table = self._tables[sequence]
            self._carried[table] = self.rows[-1, self._firsts[table] + path[-1]].copy()
