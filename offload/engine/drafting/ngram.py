"""Guesses from the text so far: what followed the last time that it ended like this."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offload.engine.drafting.tree import Node

_MAX_LENGTH = 16
_MAX_PLACES = 1024  # the latest
_MAX_ECHOES = 3


class Echo(NamedTuple):
    length: int  # of the match that the token followed
    share: float  # of the votes, in which longer matches count for far more


class Ngrams:
    def __init__(self, token_ids: NDArray[np.int32], root: Node) -> None:
        self._token_ids = token_ids
        places = self._places(root.token_id)
        lengths, matching = np.ones(len(places), np.intp), np.arange(len(places))
        for back in range(1, min(_MAX_LENGTH, len(token_ids))):
            before = places[matching] - back
            if not len(matching := matching[(before >= 0) & (token_ids[before] == token_ids[-1 - back])]):
                break
            lengths[matching] += 1
        self._matches = {root: dict(zip(places.tolist(), lengths.tolist(), strict=True))}

    def echoes(self, node: Node) -> dict[int, Echo]:
        """By token. Its parent has been asked about."""
        if node not in self._matches:
            assert node.parent
            before = self._matches[node.parent]
            self._matches[node] = {
                place: min(before.get(place - 1, 0) + 1, _MAX_LENGTH)
                for place in self._places(node.token_id).tolist()
            }
        matches, votes, lengths = self._matches[node], dict[int, float](), dict[int, int]()
        longest = max(matches.values(), default=0)
        for place, length in reversed(matches.items()):  # so that ties go to the latest
            if length > longest - 3:
                token_id = int(self._token_ids[place + 1])
                votes[token_id] = votes.get(token_id, 0) + 4.0**length
                lengths[token_id] = max(lengths.get(token_id, 0), length)
        best, total = sorted(votes, key=lambda each: -votes[each])[:_MAX_ECHOES], sum(votes.values())
        return {token_id: Echo(lengths[token_id], votes[token_id] / total) for token_id in best}

    def _places(self, token_id: int) -> NDArray[np.intp]:
        """Where something follows it."""
        return np.flatnonzero(self._token_ids[:-1] == token_id)[-_MAX_PLACES:]
