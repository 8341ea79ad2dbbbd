"""Drafting with a sidecar that guesses at every position of a block in one pass."""

import functools
from collections.abc import Callable
from collections.abc import Sequence as SequenceOf
from dataclasses import replace

import numpy as np

from offload.engine.drafting.drafter import NO_GUESS, Guess
from offload.engine.drafting.tree import Node
from offload.engine.runner import Runner
from offload.engine.sequence import Sequence
from offload.models import Logits
from offload.plan.speculation import MAX_NODES
from offload.spec.batch import Segment
from offload.spec.block import BlockInput, Selector
from offload.spec.tensors import TensorInfo


class BlockDrafter:
    """The pass at the root answers for the whole tree. The sweep that checks it replaces what it wrote."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        sidecar = runner.plan.spec.sidecar
        assert sidecar and isinstance(sidecar.spec.project_in, BlockInput)
        block = sidecar.spec.project_in
        self.usual_hit_rate, self._mask_id = sidecar.usual_hit_rate, block.mask_id
        self._runner, self._tables, self._vocab_size = runner, runner.state.tables, vocab_size
        self._most_tokens = min(block.block_tokens, runner.max_draft_tokens, runner.plan.tuning.sweep_tokens)
        self._selector = last if isinstance(last := sidecar.spec.head[-1], Selector) else None
        self._positions: list[Callable[[int], Guess]] = []

    def most_nodes(self, sequence: Sequence) -> int:
        """It needs the taps of every token before the root, and only committed tokens have left theirs."""
        is_ready = self._tables[sequence].num_tokens == sequence.num_tokens - 1
        return (1 + MAX_NODES) * (is_ready and self._block_tokens(sequence) > 1)

    def start_s(self, sequence: Sequence) -> float:
        return self._runner.steady_costs.draft_s(self._block_tokens(sequence), sequence.num_tokens)

    usual_start_s = start_s

    def step_s(self, sequence: Sequence, num_nodes: int) -> float:
        return 0.0

    def guess(self, sequence: Sequence, nodes: SequenceOf[Node]) -> list[Guess]:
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

    def _position(self, logits: Logits, row: int) -> Callable[[int], Guess]:
        """From the token before it to the guess. Lazy, since a tree seldom reaches the later ones."""
        if not (selector := self._selector):
            likeliest = functools.cache(lambda: Guess.of(logits[row][: self._vocab_size]))
            return lambda _: likeliest()

        @functools.cache
        def candidates() -> tuple[Guess, np.ndarray]:
            *head, selected = logits.blocks
            guess = Guess.of(replace(logits, blocks=head)[row][: self._vocab_size])
            best = np.argsort(-guess.logits)[: selector.num_candidates]
            guess = Guess(guess.token_ids[best], guess.logits[best])
            return guess, self._rows(selector.successors, guess.token_ids.tolist()) * selected[row]

        def after(token_id: int) -> Guess:
            guess, successors = candidates()
            gains = (successors * self._rows(selector.predecessors, [token_id])).sum(1)
            return guess._replace(logits=guess.logits + gains)

        return after

    def _rows(self, table: TensorInfo, token_ids: list[int]) -> np.ndarray:
        rows = np.empty((len(token_ids), table.shape[1]), np.float32)
        for token_id, row in zip(token_ids, rows, strict=True):  # one fits the staging area in any plan
            self._runner.rows.fetch(table, [token_id], row[None])
        return rows
