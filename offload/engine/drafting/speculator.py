"""Whether to speculate in a sweep, and how much. It goes by counts and stored rates, never by the clock."""

import functools
import logging
from collections.abc import Iterable, Mapping

from offload.engine.drafting.drafter import Drafter
from offload.engine.drafting.growth import Growth
from offload.engine.drafting.odds import Odds
from offload.engine.drafting.tree import Tree
from offload.engine.runner import Runner
from offload.engine.sequence import Sequence
from offload.plan.speculation import MAX_NODES, best_chain, checking_s
from offload.spec.batch import Segment
from offload.spec.pages import PAGE_TOKENS

logger = logging.getLogger(__name__)

_TRIAL_SHARE = 0.02  # of the time, for seeing whether a drafter that was losing has got better
_CATCH_UP_SWEEPS = 16  # that a drafter's catching up is expected to serve


class Speculator:
    """N-grams guess alone, or beside a drafter."""

    def __init__(self, runner: Runner, drafter: Drafter | None) -> None:
        self._runner, self._tables, self._drafter = runner, runner.state.tables, drafter
        self._odds = Odds(drafter.usual_hit_rate if drafter else 0)
        self._checking_s = functools.lru_cache(maxsize=16)(checking_s)
        self._credit_s = 0.0

    def propose(self, segments: Mapping[Sequence, Segment]) -> dict[Sequence, Tree]:
        """A sweep with a prompt in it has no time to spare. A tree may be just its root."""
        if any(each.first_token_at is None or not segment.outputs for each, segment in segments.items()):
            return {}
        plan, trees = self._runner.plan, {}
        num_past = 1 << (sum(each.num_tokens for each in segments) // len(segments)).bit_length()
        spare_tokens = plan.tuning.sweep_tokens - sum(len(each.token_ids) for each in segments.values())
        most = min(min(plan.max_outputs - len(segments), spare_tokens) // len(segments), MAX_NODES)
        for sequence, trunk in segments.items():
            if (count := min(most, self._room(sequence, trunk))) > 0:
                seconds = self._checking_s(self._runner.steady_costs, len(segments), 0.75 * num_past, most)
                trees[sequence] = tree = self._grow(sequence, seconds[: count + 1])
                self._tables.grow(sequence, sequence.num_tokens + len(tree.nodes) - 1)
        return trees

    def learn(self, trees: Iterable[Tree]) -> None:
        for tree in trees:
            for node, token_id in tree.outcomes:
                self._odds.learn(node, token_id)

    def release(self, sequence: Sequence) -> None:
        if self._drafter:
            self._drafter.release(sequence)

    def _room(self, sequence: Sequence, trunk: Segment) -> int:
        table = self._tables[sequence]
        if sequence.num_tokens + 1 >= sequence.max_total_tokens or (
            table.shares_state and "state" in table.pages
        ):
            return 0
        most = self._runner.plan.layout.max_tree_tokens(default=len(trunk.token_ids) + MAX_NODES)
        return min(table.max_pages * PAGE_TOKENS - sequence.num_tokens, most - len(trunk.token_ids))

    def _grow(self, sequence: Sequence, checking_s: list[float]) -> Tree:
        if drafter := self._drafter:
            try:
                if tree := self._draft(drafter, sequence, checking_s):
                    return tree
            except Exception as error:
                self._drafter = None
                logger.warning("The draft failed, and is no longer used: %s", error or type(error).__name__)
        return Growth(sequence, self._odds, checking_s, 1 / checking_s[0]).tree()

    def _draft(self, drafter: Drafter, sequence: Sequence, checking_s: list[float]) -> Tree | None:
        if not (most_nodes := drafter.most_nodes(sequence)):
            return None
        start_s, step_s = drafter.start_s(sequence), drafter.step_s(sequence, 1)
        usual_s = drafter.usual_start_s(sequence)
        gain = best_chain(
            self._odds.hit_rate, checking_s, usual_s + (start_s - usual_s) / _CATCH_UP_SWEEPS, step_s
        )
        if gain.num_tokens == 1:
            self._credit_s += _TRIAL_SHARE * checking_s[0]
            hopeless = best_chain(drafter.usual_hit_rate, checking_s, usual_s, step_s).num_tokens == 1
            if self._credit_s < start_s or hopeless:
                return None
            self._credit_s = 0
        growth = Growth(sequence, self._odds, checking_s, gain.tokens_per_s)
        growth.draft(drafter, most_nodes)
        return growth.tree()
