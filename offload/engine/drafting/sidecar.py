"""Drafting with a sidecar that reads tokens one after another, on the model's own pages."""

import math
from collections.abc import Sequence as SequenceOf

from offload.engine.drafting.drafter import Guess
from offload.engine.drafting.tree import Node, Tree
from offload.engine.runner import Runner
from offload.engine.sequence import Sequence
from offload.plan.speculation import MAX_NODES
from offload.spec.batch import Segment


class SidecarDrafter:
    """Its writes are tentative, and the sweep that checks its guesses replaces them."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        assert runner.plan.spec.sidecar
        self.usual_hit_rate = runner.plan.spec.sidecar.usual_hit_rate
        self._runner, self._tables, self._vocab_size = runner, runner.state.tables, vocab_size
        self._nodes: list[Node] = []

    def most_nodes(self, sequence: Sequence) -> int:
        num_pending, plan = self._num_pending(sequence), self._runner.plan
        if num_pending > self._runner.max_draft_tokens:
            return 0
        most = min(plan.layout.max_tree_tokens(default=num_pending + MAX_NODES), plan.tuning.sweep_tokens)
        return 1 + min(self._tables[sequence].max_tokens - sequence.num_tokens, most - num_pending)

    def start_s(self, sequence: Sequence) -> float:
        return self.step_s(sequence, 1)

    usual_start_s = start_s

    def step_s(self, sequence: Sequence, num_nodes: int) -> float:
        if num_nodes > self._runner.max_draft_tokens:
            return math.inf
        return self._runner.steady_costs.draft_s(num_nodes, sequence.num_tokens)

    def guess(self, sequence: Sequence, nodes: SequenceOf[Node]) -> list[Guess]:
        num_past, num_pending = self._tables[sequence].num_tokens, self._num_pending(sequence)
        if not nodes[0].parent:  # all at once, since the cache moves as it grows, and would lose the tree
            self._tables.grow(sequence, sequence.num_tokens + self.most_nodes(sequence) - 1)
            self._nodes = []
        num_done = len(self._nodes) and num_pending - 1 + len(self._nodes)
        self._nodes += nodes
        trunk = Segment(sequence, num_past, sequence.token_ids(num_past, sequence.num_tokens))
        logits = self._runner.draft(Tree(self._nodes).segment(trunk), num_done)
        return [Guess.of(row[: self._vocab_size]) for row in logits]

    def release(self, sequence: Sequence) -> None:
        pass

    def _num_pending(self, sequence: Sequence) -> int:
        return sequence.num_tokens - self._tables[sequence].num_tokens
