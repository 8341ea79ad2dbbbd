"""Growing one tree, best first, for as long as a guess is worth the time that it takes."""

import heapq
import itertools
from collections.abc import Sequence as SequenceOf

import numpy as np

from offload.engine.drafting.drafter import Drafter, Guess
from offload.engine.drafting.ngram import Ngrams
from offload.engine.drafting.odds import LEAST_CHANCE, Odds
from offload.engine.drafting.tree import Node, Tree
from offload.engine.sequence import Sequence

_BLUR = 0.6  # about how far a drafter's logits are from the model's


class Growth:
    """A second is worth `tokens_per_s`: what the sequence gains in one if it goes on as it has."""

    def __init__(
        self, sequence: Sequence, odds: Odds, checking_s: SequenceOf[float], tokens_per_s: float
    ) -> None:
        self._sequence, self._odds, self._tokens_per_s = sequence, odds, tokens_per_s
        self._prices = [tokens_per_s * (seconds - checking_s[0]) for seconds in checking_s]
        token_ids = sequence.transcript.token_ids
        self._root = Node(int(token_ids[-1]))
        self._ngrams = Ngrams(token_ids, self._root)
        self._max_depth = sequence.max_total_tokens - sequence.num_tokens - 1

    def draft(self, drafter: Drafter, most_nodes: int) -> None:
        sequence, nodes = self._sequence, [self._root]
        while nodes and not sequence.cancelled:
            for node, guess in zip(nodes, drafter.guess(sequence, nodes), strict=True):
                node.offers = self._odds.offers(self._probabilities(node, guess), self._ngrams.echoes(node))
                node.drafted = True
            most_nodes -= len(nodes)
            nodes = self._worth_asking(drafter, most_nodes)

    def tree(self) -> Tree:
        return Tree(list(self._root.among(set(self._worth_checking()))))

    def _worth_checking(self) -> list[Node]:
        """The likeliest first. Where the drafter was not asked, n-grams go on alone."""
        nodes, heap, order = list[Node](), list[tuple[float, int, Node]](), itertools.count()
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

    def _worth_asking(self, drafter: Drafter, most_nodes: int) -> list[Node]:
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

    def _probabilities(self, node: Node, guess: Guess) -> dict[int, float]:
        """The sampler's draws are known in advance, so its token is as predictable as a greedy one."""
        if not len(guess.token_ids):
            return {}
        reply_ids = self._sequence.gate.token_ids + node.path
        scores = self._sequence.chooser.foresee(guess.token_ids, guess.logits, reply_ids)
        weights = np.exp((scores - scores.max()) / _BLUR)
        likely = weights > LEAST_CHANCE * weights.sum()
        return dict(
            zip(guess.token_ids[likely].tolist(), (weights[likely] / weights.sum()).tolist(), strict=True)
        )
