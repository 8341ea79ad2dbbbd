"""Guesses from the text so far: what followed the last time that it ended like this."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offload.engine.speculative.tree import DraftNode

_MAX_LENGTH = 16
_MAX_SHORTFALL = 2  # of a match that still has a vote, against the longest
_MAX_VOTES, _MAX_ECHOES = 32, 3


class NgramMatch(NamedTuple):
    length: int  # of the match that the token followed
    share: float  # of the votes, in which longer matches count for far more


class NgramIndex:
    def __init__(self, token_ids: NDArray[np.int32], root: DraftNode) -> None:
        self._token_ids = token_ids
        by_length = [self._places(root.token_id)]
        while len(places := by_length[-1]) and len(by_length) < min(_MAX_LENGTH, len(token_ids)):
            back = len(by_length)
            by_length.append(places[(places >= back) & (token_ids[places - back] == token_ids[-1 - back])])
        # For each node, from the places where its text has occurred to the lengths of those matches.
        self._matches = {root: dict[int, int]()}
        for length, places in list(enumerate(filter(len, by_length), 1))[-1 - _MAX_SHORTFALL :]:
            self._matches[root] |= dict.fromkeys(places[-_MAX_VOTES:].tolist(), length)

    def echoes(self, node: DraftNode) -> dict[int, NgramMatch]:
        """By token. Its parent has been asked about."""
        if node not in self._matches:
            assert node.parent
            self._matches[node] = {
                place + 1: min(length + 1, _MAX_LENGTH)
                for place, length in self._matches[node.parent].items()
                if self._token_ids[place + 1] == node.token_id and place + 2 < len(self._token_ids)
            } or dict.fromkeys(self._places(node.token_id)[-_MAX_VOTES:].tolist(), 1)
        votes, lengths = dict[int, float](), dict[int, int]()
        for place, length in reversed(self._matches[node].items()):  # so that ties go to the latest
            token_id = int(self._token_ids[place + 1])
            votes[token_id] = votes.get(token_id, 0) + 4.0**length
            lengths[token_id] = max(lengths.get(token_id, 0), length)
        best, total = sorted(votes, key=lambda each: -votes[each])[:_MAX_ECHOES], sum(votes.values())
        return {token_id: NgramMatch(lengths[token_id], votes[token_id] / total) for token_id in best}

    def _places(self, token_id: int) -> NDArray[np.intp]:
        """Where something follows it."""
        return np.flatnonzero(self._token_ids[:-1] == token_id)
