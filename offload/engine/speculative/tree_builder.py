"""Growing one tree, best first, for as long as a guess is worth the time that it takes."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from collections.abc import Sequence as SequenceOf

import numpy as np

from offload.engine.sequence import Sequence
from offload.engine.speculative.ngram import NgramIndex, NgramMatch
from offload.engine.speculative.tree import Candidate, Drafter, DraftNode, DraftTree, Proposal

# How likely a guess is to be right, learned from counts of those before it.


LEAST_CHANCE = 0.005

_MOST_CHANCE = 0.99
_PRIOR_HITS = 2  # what a source states counts as trials with so many hits
_MEMORY = 0.99  # of a kind's counts, with each trial
_HIT_RATE_MEMORY, _HIT_RATE_PRIOR = 0.98, 4
_ECHO_HALF = 4  # the length of a match that is taken to go on half of the time
_ECHO_BESIDE_DRAFT = 0.3  # a drafter has seen the same text


class AcceptanceModel:
    def __init__(self, usual_hit_rate: float) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))  # hits and trials
        self._first_choices = usual_hit_rate * _HIT_RATE_PRIOR, float(_HIT_RATE_PRIOR)

    @property
    def hit_rate(self) -> float:
        """Of the first choice at nodes that the drafter was asked about."""
        return self._first_choices[0] / self._first_choices[1]

    def offers(
        self, drafted: Mapping[int, float] | None, echoes: Mapping[int, NgramMatch]
    ) -> dict[int, Candidate]:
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
                offers[token_id] = Candidate(kind, stated, (hits + prior * stated) / (trials + prior))
        scale = _MOST_CHANCE / max(sum(offer.chance for offer in offers.values()), _MOST_CHANCE)
        return {token_id: offer._replace(chance=offer.chance * scale) for token_id, offer in offers.items()}

    def learn(self, node: DraftNode, token_id: int) -> None:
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


_BLUR = 0.6  # about how far a drafter's logits are from the model's


class TreeBuilder:
    """A second is worth `tokens_per_s`: what the sequence gains in one if it goes on as it has."""

    def __init__(
        self, sequence: Sequence, odds: AcceptanceModel, checking_s: SequenceOf[float], tokens_per_s: float
    ) -> None:
        self._sequence, self._odds, self._tokens_per_s = sequence, odds, tokens_per_s
        self._prices = [tokens_per_s * (seconds - checking_s[0]) for seconds in checking_s]
        token_ids = sequence.transcript.token_ids
        self._root = DraftNode(int(token_ids[-1]))
        self._ngrams = NgramIndex(token_ids, self._root)
        self._max_depth = sequence.max_total_tokens - sequence.num_tokens - 1

    def draft(self, drafter: Drafter, most_nodes: int) -> None:
        sequence, nodes = self._sequence, [self._root]
        while nodes and not sequence.cancelled:
            for node, guess in zip(nodes, drafter.guess(sequence, nodes), strict=True):
                node.offers = self._odds.offers(self._probabilities(node, guess), self._ngrams.echoes(node))
                node.drafted = True
            most_nodes -= len(nodes)
            nodes = self._worth_asking(drafter, most_nodes)

    def tree(self) -> DraftTree:
        return DraftTree(list(self._root.among(set(self._worth_checking()))))

    def _worth_checking(self) -> list[DraftNode]:
        """The likeliest first. Where the drafter was not asked, n-grams go on alone."""
        nodes, heap, order = list[DraftNode](), list[tuple[float, int, DraftNode]](), itertools.count()
        node, best, profit, total = self._root, 0, 0.0, 0.0
        while True:
            if node.offers is None:
                node.offers = self._odds.offers(None, self._ngrams.echoes(node))
            for token_id, offer in node.offers.items() if node.depth < self._max_depth else ():
                if (chance := node.chance * offer.chance) >= LEAST_CHANCE:
                    heapq.heappush(heap, (-chance, next(order), node.child(token_id)))
            count = len(nodes)
            if not heap or all(
                total - heap[0][0] * more - price <= profit
                for more, price in enumerate(self._prices[count + 1 :], 1)
            ):
                return nodes[:best]
            nodes.append(node := heapq.heappop(heap)[2])
            total += node.chance
            if total - self._prices[count + 1] > profit:
                best, profit = count + 1, total - self._prices[count + 1]

    def _worth_asking(self, drafter: Drafter, most_nodes: int) -> list[DraftNode]:
        """Those whose likely children would pay for both the drafter's step and their place in the sweep."""
        chosen, prices = self._worth_checking(), self._prices
        count = len(chosen)
        least = chosen[-1].chance if count + 1 == len(prices) else max(prices[count + 1] - prices[count], 0)
        open_ = [
            n for n in chosen if n.parent and n.parent.drafted and not n.drafted and n.depth < self._max_depth
        ]
        best, profit, total = 0, 0.0, 0.0
        for number, node in enumerate(open_[:most_nodes], 1):
            total += max(node.chance * self._odds.hit_rate - least, 0)
            if (net := total - self._tokens_per_s * drafter.step_s(self._sequence, number)) > profit:
                best, profit = number, net
        return open_[:best]

    def _probabilities(self, node: DraftNode, guess: Proposal) -> dict[int, float]:
        """The sampler's draws are known in advance, so its token is as predictable as a greedy one."""
        if not len(guess.token_ids):
            return {}
        reply_ids = self._sequence.stop_checker.token_ids + node.path
        scores = self._sequence.sampler.foresee(guess.token_ids, guess.logits, reply_ids)
        weights = np.exp((scores - scores.max()) / _BLUR)
        likely = weights > LEAST_CHANCE * weights.sum()
        return dict(
            zip(guess.token_ids[likely].tolist(), (weights[likely] / weights.sum()).tolist(), strict=True)
        )
