"""Whether to speculate in a sweep, and how much. It goes by counts and stored rates, never by the clock."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping

from offload.engine.sequence import Sequence
from offload.engine.speculative.tree import Drafter, DraftTree
from offload.engine.speculative.tree_builder import AcceptanceModel, TreeBuilder
from offload.executor.runner import Runner
from offload.ops.batch import Segment
from offload.planner.forecast import MAX_NODES, best_chain, checking_s, roughly

logger = logging.getLogger(__name__)

_TRIAL_SHARE = 0.02  # of the time, for seeing whether a drafter that was losing has got better
_LEAST_SPEED, _PATIENCE_SWEEPS = 0.96, 32  # against decoding with the draft's memory, and in a row
_BEST_HIT_RATE = 0.85  # a drafter that would lose even so is never tried
_LEAST_HORIZON, _USUAL_GAIN = 48, 3  # tokens: that a reply is expected to go on for, and of a sweep


class Speculator:
    """N-grams guess alone, or beside a drafter."""

    def __init__(self, runner: Runner, drafter: Drafter | None) -> None:
        self._runner, self._tables, self._drafter = runner, runner.state.tables, drafter
        self._odds = AcceptanceModel(drafter.usual_hit_rate if drafter else 0)
        self._curves = functools.lru_cache(maxsize=16)(checking_s)
        self._credit_s, self._num_losses = 0.0, 0

    def most_nodes(self, num_sequences: int) -> int:
        """For each of so many in one sweep."""
        return min(self._runner.plan.max_outputs // num_sequences - 1, MAX_NODES)

    def propose(self, segments: Mapping[Sequence, Segment]) -> dict[Sequence, DraftTree]:
        """A tree may be just its root.

        A sweep with some of a prompt has no time to spare, and cached prefixes may share the slots it writes.
        """
        if any(
            each.first_token_at is None or segment.num_past + 1 < len(each.prompt_ids) or not segment.outputs
            for each, segment in segments.items()
        ):
            return {}
        runner, count, trees = self._runner, len(segments), {}
        num_past = roughly(sum(each.num_tokens for each in segments) // count)
        spare_tokens = runner.plan.tuning.sweep_tokens - sum(
            len(each.token_ids) for each in segments.values()
        )
        most = min(self.most_nodes(count), spare_tokens // count)
        for sequence, trunk in segments.items():
            if (room := min(most, self._room(sequence, trunk))) > 0:
                curve = self._curves(runner.steady_costs, count, num_past, most)[: room + 1]
                if count == 1 and self._drafter and runner.plan.request.draft_nbytes:
                    self._review(self._drafter, sequence, curve, num_past)
                if tree := self._grow(sequence, curve):
                    trees[sequence] = tree
                    self._tables.grow(sequence, sequence.num_tokens + len(tree.nodes) - 1)
        return trees

    def learn(self, trees: Iterable[DraftTree]) -> None:
        for tree in trees:
            for node, token_id in tree.outcomes:
                self._odds.learn(node, token_id)

    def release(self, sequence: Sequence) -> None:
        if self._drafter:
            with self._dropped_on_failure():
                self._drafter.release(sequence)

    def _room(self, sequence: Sequence, trunk: Segment) -> int:
        table = self._tables[sequence]
        if sequence.num_tokens + 1 >= sequence.max_total_tokens or not table.takes_tree:
            return 0
        most = self._runner.plan.layout.max_tree_tokens(default=len(trunk.token_ids) + MAX_NODES)
        return min(table.max_tokens - sequence.num_tokens, most - len(trunk.token_ids))

    def _review(self, drafter: Drafter, sequence: Sequence, curve: list[float], num_past: float) -> None:
        """A draft model that has long gained less than its memory would, as weights, is dropped for good."""
        runner, usual_s, step_s = self._runner, drafter.usual_start_s(sequence), drafter.step_s(sequence, 1)
        (plain_s,) = self._curves(runner.costs_of(runner.plan.steady.without_draft), 1, num_past, 0)
        gain = best_chain(self._odds.hit_rate, curve, usual_s, step_s)
        self._num_losses = self._num_losses + 1 if gain.tokens_per_s * plain_s < _LEAST_SPEED else 0
        if self._num_losses == _PATIENCE_SWEEPS:
            self._drafter = None
            runner.evict_draft()
            logger.warning("The draft gains less than its memory costs, so that now holds weights instead.")

    def _grow(self, sequence: Sequence, curve: list[float]) -> DraftTree | None:
        if all(seconds >= curve[0] * (1 + num_nodes) for num_nodes, seconds in enumerate(curve)):
            return None
        if self._drafter:
            with self._dropped_on_failure():
                if tree := self._draft(self._drafter, sequence, curve):
                    return tree
        return TreeBuilder(sequence, self._odds, curve, 1 / curve[0]).tree()

    def _draft(self, drafter: Drafter, sequence: Sequence, curve: list[float]) -> DraftTree | None:
        if not (most_nodes := drafter.most_nodes(sequence)):
            return None
        start_s, usual_s = drafter.start_s(sequence), drafter.usual_start_s(sequence)
        step_s, num_left = drafter.step_s(sequence, 1), sequence.max_total_tokens - sequence.num_tokens
        # Catching up serves the rest of the reply, which is taken to be as long as it has been so far.
        num_sweeps = max(
            min(max(_LEAST_HORIZON, len(sequence.stop_checker.token_ids)), num_left) / _USUAL_GAIN, 1
        )
        gain = best_chain(self._odds.hit_rate, curve, usual_s + (start_s - usual_s) / num_sweeps, step_s)
        if gain.num_tokens == 1:
            self._credit_s += _TRIAL_SHARE * curve[0]
            if self._credit_s < start_s or best_chain(_BEST_HIT_RATE, curve, usual_s, step_s).num_tokens == 1:
                return None
            self._credit_s = 0
        growth = TreeBuilder(sequence, self._odds, curve, gain.tokens_per_s)
        growth.draft(drafter, most_nodes)
        return growth.tree()

    @contextlib.contextmanager
    def _dropped_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._drafter = None
            logger.warning("The draft failed, and is no longer used: %s", str(error) or type(error).__name__)
