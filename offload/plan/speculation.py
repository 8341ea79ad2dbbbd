"""What speculation gains, by the cost model."""

from collections.abc import Sequence
from typing import NamedTuple

from offload.plan.cost import CostModel
from offload.plan.work import Shape

MAX_NODES = 63  # guessed for one sequence in one sweep
_CAUTION = 1.15  # on the cost of checking guesses. A gain that small could be the model's error
_TREE_S, _NODE_S = 200e-6, 50e-6  # in Python: growing a tree, and committing a path


class Gain(NamedTuple):
    num_tokens: float  # of one sequence in a sweep
    seconds: float

    @property
    def tokens_per_s(self) -> float:
        return self.num_tokens / self.seconds


def checking_s(costs: CostModel, num_sequences: int, num_past: float, most_nodes: int) -> list[float]:
    """One sequence's share of a sweep, by how many guesses each has."""
    counts = (num_sequences * (1 + num_nodes) for num_nodes in range(most_nodes + 1))
    plain_s, *others = (
        costs.cost(Shape(num_sequences, n, num_past, n)).seconds / num_sequences for n in counts
    )
    extras = (max(seconds - plain_s, 0) + _TREE_S + n * _NODE_S for n, seconds in enumerate(others, 1))
    return [plain_s, *(plain_s + _CAUTION * seconds for seconds in extras)]


def roughly(num_past: int) -> float:
    """So that few shapes are ever costed."""
    return 0.75 * (1 << num_past.bit_length())


def best_chain(hit_rate: float, checking_s: Sequence[float], start_s: float, step_s: float) -> Gain:
    """The best length of a chain of guesses, which may be none. A tree does a little better."""
    best, num_tokens = Gain(1, checking_s[0]), 1.0
    for length in range(1, len(checking_s)):
        num_tokens += hit_rate**length
        drafting_s = start_s + (step_s * (length - 1) if length > 1 else 0)
        gain = Gain(num_tokens, checking_s[length] + _CAUTION * drafting_s)
        if gain.tokens_per_s > best.tokens_per_s:
            best = gain
    return best
