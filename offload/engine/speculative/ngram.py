"""N-gram drafting, or prompt lookup: proposes the tokens that followed the same text earlier on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offload.engine.speculative.tree import DraftNode

_MAX_LENGTH = 16
_NUM_LENGTHS = 3  # Only matches of the longest few lengths have a vote.
_MAX_VOTES = 32  # for each length
_MAX_PROPOSED = 3


class NgramMatch(NamedTuple):
    length: int  # of the longest match that the token followed
    vote_share: float  # Longer matches count for far more.


class NgramIndex:
    def __init__(self, token_ids: NDArray[np.int32], root: DraftNode) -> None:
        self._token_ids = token_ids
        by_length = [self._occurrences(root.token_id)]  # where matches of 1, 2, ... tokens end
        while len(ends := by_length[-1]) and len(by_length) < min(_MAX_LENGTH, len(token_ids)):
            back = len(by_length)
            by_length.append(ends[(ends >= back) & (token_ids[ends - back] == token_ids[-1 - back])])
        self._matches: dict[DraftNode, dict[int, int]] = {root: {}}  # each match's length, by its end
        for length, ends in list(enumerate(filter(len, by_length), 1))[-_NUM_LENGTHS:]:
            self._matches[root] |= dict.fromkeys(ends[-_MAX_VOTES:].tolist(), length)

    def lookup(self, node: DraftNode) -> dict[int, NgramMatch]:
        """Return the tokens most likely to follow `node`, whose parent must have been looked up."""
        if node not in self._matches:
            assert node.parent
            extended = {
                end + 1: min(length + 1, _MAX_LENGTH)
                for end, length in self._matches[node.parent].items()
                if self._token_ids[end + 1] == node.token_id and end + 2 < len(self._token_ids)
            }
            if not extended:
                extended = dict.fromkeys(self._occurrences(node.token_id)[-_MAX_VOTES:].tolist(), 1)
            self._matches[node] = extended
        votes, lengths = dict[int, float](), dict[int, int]()
        for end, length in reversed(self._matches[node].items()):  # so that ties go to the latest
            token_id = int(self._token_ids[end + 1])
            votes[token_id] = votes.get(token_id, 0) + 4.0**length
            lengths[token_id] = max(lengths.get(token_id, 0), length)
        best = sorted(votes, key=votes.__getitem__, reverse=True)[:_MAX_PROPOSED]
        total = sum(votes.values())
        return {token_id: NgramMatch(lengths[token_id], votes[token_id] / total) for token_id in best}

    def _occurrences(self, token_id: int) -> NDArray[np.intp]:
        return np.flatnonzero(self._token_ids[:-1] == token_id)  # Nothing follows the last token.
