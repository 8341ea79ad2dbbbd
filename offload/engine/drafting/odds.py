"""How likely a guess is to be right, learned from counts of those before it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping

from offload.engine.drafting.ngram import Echo
from offload.engine.drafting.tree import Node, Offer

LEAST_CHANCE = 0.005

_MOST_CHANCE = 0.99
_PRIOR_HITS = 2  # what a source states counts as trials with so many hits
_MEMORY = 0.99  # of a kind's counts, with each trial
_HIT_RATE_MEMORY, _HIT_RATE_PRIOR = 0.98, 4
_ECHO_HALF = 4  # the length of a match that is taken to go on half of the time
_ECHO_BESIDE_DRAFT = 0.3  # a drafter has seen the same text


class Odds:
    def __init__(self, usual_hit_rate: float) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))  # hits and trials
        self._first_choices = usual_hit_rate * _HIT_RATE_PRIOR, float(_HIT_RATE_PRIOR)

    @property
    def hit_rate(self) -> float:
        """Of the first choice at nodes that the drafter was asked about."""
        return self._first_choices[0] / self._first_choices[1]

    def offers(self, drafted: Mapping[int, float] | None, echoes: Mapping[int, Echo]) -> dict[int, Offer]:
        """`drafted` is the drafter's probabilities, if it was asked."""
        offers = {}
        for token_id in {**(drafted or {}), **echoes}:
            stated, echo = (drafted or {}).get(token_id, 0.0), echoes.get(token_id)
            kind = (
                None if drafted is None else _grade(stated),
                echo and (echo.length.bit_length(), echo.share > 0.6),
            )
            if echo:
                weight = 1 if drafted is None else _ECHO_BESIDE_DRAFT
                stated += (1 - stated) * weight * echo.share * echo.length / (echo.length + _ECHO_HALF)
            if stated >= LEAST_CHANCE:
                (hits, trials), prior = self._counts[kind], _PRIOR_HITS / min(stated, 0.5)
                offers[token_id] = Offer(kind, stated, (hits + prior * stated) / (trials + prior))
        scale = _MOST_CHANCE / max(sum(offer.chance for offer in offers.values()), _MOST_CHANCE)
        return {token_id: offer._replace(chance=offer.chance * scale) for token_id, offer in offers.items()}

    def learn(self, node: Node, token_id: int) -> None:
        """That token followed the node. Offers count whether they were checked or not."""
        offers = node.offers or {}
        for offered, offer in offers.items():
            hits, trials = self._counts[offer.kind]
            self._counts[offer.kind] = _MEMORY * hits + (offered == token_id), _MEMORY * trials + 1
        if node.drafted:
            hits, trials = (_HIT_RATE_MEMORY * each for each in self._first_choices)
            first = max(offers, key=lambda each: offers[each].stated, default=None)
            self._first_choices = hits + (first == token_id), trials + 1


def _grade(probability: float) -> int:
    bounded = min(max(probability, LEAST_CHANCE), 1 - LEAST_CHANCE)
    return round(math.log(bounded / (1 - bounded)))
