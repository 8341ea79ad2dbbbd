"""Drafting with a sidecar that reads tokens one after another, on the model's own pages."""

import functools
import math
from collections.abc import Callable
from collections.abc import Sequence as SequenceOf
from dataclasses import replace

import numpy as np

from offload.engine.sequence import Sequence
from offload.engine.speculative.tree import NO_GUESS, DraftNode, DraftTree, Proposal
from offload.executor.logits import Logits
from offload.executor.runner import Runner
from offload.layers.dflash import DFlashInput, Selector
from offload.ops.batch import Segment
from offload.planner.forecast import MAX_NODES
from offload.quant.formats import TensorInfo

# Drafting with a sidecar that guesses at every position of a block in one pass.


class BlockDrafter:
    """The pass at the root answers for the whole tree. The sweep that checks it replaces what it wrote."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        draft_head = runner.plan.spec.draft_head
        assert draft_head and isinstance(draft_head.spec.project_in, DFlashInput)
        block = draft_head.spec.project_in
        self.usual_hit_rate, self._mask_id = draft_head.usual_hit_rate, block.mask_id
        self._runner, self._tables, self._vocab_size = runner, runner.state.tables, vocab_size
        self._most_tokens = min(block.block_tokens, runner.max_draft_tokens, runner.plan.tuning.sweep_tokens)
        self._selector = last if isinstance(last := draft_head.spec.head[-1], Selector) else None
        self._positions: list[Callable[[int], Proposal]] = []

    def most_nodes(self, sequence: Sequence) -> int:
        """It needs the taps of every token before the root, and only committed tokens have left theirs."""
        is_ready = self._tables[sequence].num_tokens == sequence.num_tokens - 1
        return (1 + MAX_NODES) * (is_ready and self._block_tokens(sequence) > 1)

    def start_s(self, sequence: Sequence) -> float:
        return self._runner.steady_costs.draft_s(self._block_tokens(sequence), sequence.num_tokens)

    usual_start_s = start_s

    def step_s(self, sequence: Sequence, num_nodes: int) -> float:
        return 0.0

    def guess(self, sequence: Sequence, nodes: SequenceOf[DraftNode]) -> list[Proposal]:
        if not nodes[0].parent:
            num_past, count = sequence.num_tokens - 1, self._block_tokens(sequence)
            self._tables.grow(sequence, num_past + count)
            token_ids = [nodes[0].token_id, *[self._mask_id] * (count - 1)]
            # The root's row is not used, but a filter in the last layer reaches back to it.
            logits = self._runner.draft(Segment(sequence, num_past, token_ids, range(count)), 0)
            self._positions = [self._position(logits, row) for row in range(1, count)]
        positions = self._positions
        return [positions[n.depth](n.token_id) if n.depth < len(positions) else NO_GUESS for n in nodes]

    def release(self, sequence: Sequence) -> None:
        pass

    def _block_tokens(self, sequence: Sequence) -> int:
        """Fewer than it was trained with only where the room ends."""
        return min(self._most_tokens, self._tables[sequence].max_tokens - sequence.num_tokens + 1)

    def _position(self, logits: Logits, row: int) -> Callable[[int], Proposal]:
        """From the token before it to the guess. Lazy, since a tree seldom reaches the later ones."""
        if not (selector := self._selector):
            likeliest = functools.cache(lambda: Proposal.of(logits[row][: self._vocab_size]))
            return lambda _: likeliest()

        @functools.cache
        def candidates() -> tuple[Proposal, np.ndarray]:
            *head, selected = logits.blocks
            guess = Proposal.of(replace(logits, blocks=head)[row][: self._vocab_size])
            best = np.argsort(-guess.logits)[: selector.num_candidates]
            guess = Proposal(guess.token_ids[best], guess.logits[best])
            return guess, self._rows(selector.successors, guess.token_ids.tolist()) * selected[row]

        def after(token_id: int) -> Proposal:
            guess, successors = candidates()
            gains = (successors * self._rows(selector.predecessors, [token_id])).sum(1)
            return guess._replace(logits=guess.logits + gains)

        return after

    def _rows(self, table: TensorInfo, token_ids: list[int]) -> np.ndarray:
        rows = np.empty((len(token_ids), table.shape[1]), np.float32)
        for token_id, row in zip(token_ids, rows, strict=True):  # one fits the staging area in any plan
            self._runner.rows.fetch(table, [token_id], row[None])
        return rows


class HeadDrafter:
    """Its writes are tentative, and the sweep that checks its guesses replaces them."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        assert runner.plan.spec.draft_head
        self.usual_hit_rate = runner.plan.spec.draft_head.usual_hit_rate
        self._runner, self._tables, self._vocab_size = runner, runner.state.tables, vocab_size
        self._nodes: list[DraftNode] = []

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

    def guess(self, sequence: Sequence, nodes: SequenceOf[DraftNode]) -> list[Proposal]:
        num_past, num_pending = self._tables[sequence].num_tokens, self._num_pending(sequence)
        if not nodes[0].parent:  # all at once, since the cache moves as it grows, and would lose the tree
            self._tables.grow(sequence, sequence.num_tokens + self.most_nodes(sequence) - 1)
            self._nodes = []
        num_done = len(self._nodes) and num_pending - 1 + len(self._nodes)
        self._nodes += nodes
        trunk = Segment(sequence, num_past, sequence.token_ids(num_past, sequence.num_tokens))
        logits = self._runner.draft(DraftTree(self._nodes).segment(trunk), num_done)
        return [Proposal.of(row[: self._vocab_size]) for row in logits]

    def release(self, sequence: Sequence) -> None:
        pass

    def _num_pending(self, sequence: Sequence) -> int:
        return sequence.num_tokens - self._tables[sequence].num_tokens
