"""Drafters that run on the target model's own runner and KV pages.

They are MTP heads, Gemma 4's assistant, self-drafting and DFlash. Their KV writes are tentative, and the
sweep that verifies the tree overwrites them. Commits, prefixes and tiers thus need nothing more for them.

Position i of an MTP head holds token i and the final hidden state of token i - 1, so that pages can be
shared. After a cached prefix or a rollback that state is unknown, and one position is made from zeros.
An evicted head keeps its layers of the KV cache, which the prompt cache then stores as zeros.
"""

import functools
import math
from collections.abc import Callable
from collections.abc import Sequence as SequenceOf
from dataclasses import replace

import numpy as np

from offload.engine.sequence import Sequence
from offload.engine.speculative.tree import NO_PROPOSAL, Drafter, DraftNode, DraftTree, Proposal
from offload.executor.runner import Runner
from offload.executor.sweep import Logits
from offload.layers.head import Selector
from offload.layers.inputs import DFlashInput
from offload.ops.batch import Segment
from offload.planner.draft import MAX_DRAFT_TOKENS
from offload.quant.formats import TensorInfo


class HeadDrafter(Drafter):
    """Drafts autoregressively, with one pass of the draft head for each round of new nodes."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        plan = runner.plan
        assert plan.spec.draft_head
        self.usual_hit_rate = plan.spec.draft_head.usual_hit_rate
        self._runner = runner
        self._kv_manager = runner.kv_manager
        self._vocab_size = vocab_size
        sweep_tokens = plan.tuning.sweep_tokens
        self._max_tree_tokens = min(plan.layout.max_tree_tokens(default=sweep_tokens), sweep_tokens)
        # A head that writes no keys cannot catch up on uncommitted tokens before the root.
        self._can_catch_up = not plan.spec.draft_head.borrowed_layers
        self._nodes: list[DraftNode] = []  # of the current tree, as far as it has been expanded
        self._max_nodes = 0

    def prepare(self, sequence: Sequence) -> int:
        table = self._kv_manager[sequence]
        trunk_tokens = sequence.num_tokens - table.num_tokens
        if trunk_tokens > (self._runner.max_draft_tokens if self._can_catch_up else 1):
            return 0
        reserved_nodes = table.reserved_tokens - sequence.num_tokens
        self._max_nodes = 1 + min(reserved_nodes, self._max_tree_tokens - trunk_tokens, MAX_DRAFT_TOKENS)
        return self._max_nodes

    def start_s(self, sequence: Sequence) -> float:
        return self.step_s(sequence, 1)

    def step_s(self, sequence: Sequence, num_nodes: int) -> float:
        if num_nodes > self._runner.max_draft_tokens:
            return math.inf
        return self._runner.reproducible_costs.draft_head_s(num_nodes, sequence.num_tokens)

    def propose(self, sequence: Sequence, nodes: SequenceOf[DraftNode]) -> list[Proposal]:
        num_past = self._kv_manager[sequence].num_tokens
        trunk = Segment(sequence, num_past, sequence.token_ids(num_past, sequence.num_tokens))
        if not nodes[0].parent:
            # Take every page now, since the KV cache moves when it grows, and would lose the tree so far.
            self._kv_manager.allocate(sequence, sequence.num_tokens + self._max_nodes - 1)
            self._nodes = []
        num_done = len(trunk.token_ids) - 1 + len(self._nodes) if self._nodes else 0
        self._nodes += nodes
        logits = self._runner.draft(DraftTree(self._nodes).segment(trunk), num_done)
        return [Proposal.of(row[: self._vocab_size]) for row in logits]


class BlockDrafter(Drafter):
    """Drafts with DFlash, whose one pass at the root predicts a block of positions for the whole tree."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        plan = runner.plan
        draft_head = plan.spec.draft_head
        assert draft_head and isinstance(draft_head.spec.project_in, DFlashInput)
        block = draft_head.spec.project_in
        self.usual_hit_rate = draft_head.usual_hit_rate
        self._runner = runner
        self._kv_manager = runner.kv_manager
        self._vocab_size = vocab_size
        self._mask_id = block.mask_id
        self._max_tokens = min(block.block_tokens, runner.max_draft_tokens, plan.tuning.sweep_tokens)
        self._last_head_block = draft_head.spec.head[-1]
        self._by_depth: list[Callable[[int], Proposal]] = []

    def prepare(self, sequence: Sequence) -> int:
        # It needs the aux hidden states of every token before the root, which only committed tokens have.
        is_ready = self._kv_manager[sequence].num_tokens == sequence.num_tokens - 1
        return 1 + MAX_DRAFT_TOKENS if is_ready and self._block_tokens(sequence) > 1 else 0

    def start_s(self, sequence: Sequence) -> float:
        return self._runner.reproducible_costs.draft_head_s(self._block_tokens(sequence), sequence.num_tokens)

    def step_s(self, sequence: Sequence, num_nodes: int) -> float:
        return 0.0

    def propose(self, sequence: Sequence, nodes: SequenceOf[DraftNode]) -> list[Proposal]:
        if not nodes[0].parent:
            num_past = sequence.num_tokens - 1
            count = self._block_tokens(sequence)
            self._kv_manager.allocate(sequence, num_past + count)
            token_ids = [nodes[0].token_id, *[self._mask_id] * (count - 1)]
            # The root's logits are not used, but a convolution in the last layer reaches back to its row.
            logits = self._runner.draft(Segment(sequence, num_past, token_ids, range(count)), 0)
            self._by_depth = [self._lazy_proposal(logits, row) for row in range(1, count)]
        by_depth = self._by_depth
        return [by_depth[n.depth](n.token_id) if n.depth < len(by_depth) else NO_PROPOSAL for n in nodes]

    def _block_tokens(self, sequence: Sequence) -> int:
        """Return the block size, which shrinks where the sequence's reserved pages end."""
        return min(self._max_tokens, self._kv_manager[sequence].reserved_tokens - sequence.num_tokens + 1)

    def _lazy_proposal(self, logits: Logits, row: int) -> Callable[[int], Proposal]:
        """Return a function from the previous token to the row's proposal. Trees seldom reach late rows."""
        selector = self._last_head_block
        if not isinstance(selector, Selector):
            cached = functools.cache(lambda: Proposal.of(logits[row][: self._vocab_size]))
            return lambda _: cached()

        @functools.cache
        def shortlist() -> tuple[Proposal, np.ndarray]:
            *head_blocks, selector_output = logits.blocks
            proposal = Proposal.of(replace(logits, blocks=head_blocks)[row][: self._vocab_size])
            best = np.argsort(-proposal.logits)[: selector.num_candidates]
            successors = self._fetch_rows(selector.successors, proposal.token_ids[best].tolist())
            successors *= selector_output[row]
            return Proposal(proposal.token_ids[best], proposal.logits[best]), successors

        def after(token_id: int) -> Proposal:
            proposal, successors = shortlist()
            bonus = (successors * self._fetch_rows(selector.predecessors, [token_id])).sum(1)
            return proposal._replace(logits=proposal.logits + bonus)

        return after

    def _fetch_rows(self, table: TensorInfo, token_ids: list[int]) -> np.ndarray:
        rows = np.empty((len(token_ids), table.shape[1]), np.float32)
        for token_id, row in zip(token_ids, rows, strict=True):  # Only one is sure to fit the staging area.
            self._runner.embeddings.read_rows([table], [token_id], row[None])
        return rows
