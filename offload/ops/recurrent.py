"""Recurrent state, and the tables that tell its kernels how to follow a batch's parent indices.

A sequence has two pages in a layer. The committed one holds the convolution's last inputs and the delta
rule's state. A chain leaves its own in the other, and committing it exchanges the two. A tree leaves each
node's inputs there instead, and committing replays one path onto the first page.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from offload.ops.batch import Batch, Segment
from offload.ops.device import Array
from offload.ops.linear import Vector
from offload.sizes import round_up
from offload.system import IO_ALIGNMENT

LENGTH_EPS = 1e-6  # added to the squared length of the delta rule's queries and keys


@dataclass(frozen=True, eq=False)
class Convolution:
    """Over time, causal, each channel by itself, and then SiLU."""

    taps: Vector  # [taps, channels], oldest first
    num_taps: int
    width: int
    dilation: int = 1


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """What its kernel does. A token's row is queries, keys, values, then rates of writing and of decay."""

    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int
    tiled: bool  # head `h` uses key head `h % num_key_heads`. Otherwise neighbours share one
    decay: Vector  # negative
    decay_bias: Vector

    @property
    def output_size(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def input_size(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.output_size + 2 * self.num_heads


# In the tables, a place is an index into the layer's floats, or `~row` for a row of the micro-batch, or this.
NOWHERE = -(1 << 40)

IntTable = NDArray[np.int64]
StatePages = Sequence[int]  # the committed one and the other


class RecurrentTables(NamedTuple):
    taps: IntTable  # [tokens, taps]: the places of the convolution's inputs. Nowhere is zero
    shifts: IntTable  # [moves, 2]: its inputs to keep, from and to, in order
    logs: IntTable  # the same for the rule's
    # [runs, 4]: the places of a state before and after, then its first step and one past its last
    runs: IntTable
    steps: IntTable  # [steps, 2]: the place of the rule's input, and the row for its result or -1


@dataclass(frozen=True)
class RecurrentLayout:
    width: int  # of the convolution
    num_taps: int
    dilation: int
    rule_width: int
    state_size: int
    tree_tokens: int

    @classmethod
    def of(cls, own: Convolution, rule: DeltaRule | None, tree_tokens: int) -> Self:
        sizes = (rule.input_size, rule.key_dim * rule.output_size) if rule else (0, 0)
        return cls(own.width, own.num_taps, own.dilation, *sizes, tree_tokens)

    @cached_property
    def page_nbytes(self) -> int:
        size = self._rule_start + max(self.state_size, self.tree_tokens * self.rule_width)
        return round_up(4 * size, IO_ALIGNMENT)

    @property
    def state_bytes(self) -> tuple[range, ...]:
        """What counts of a committed page. Only where it lies depends on `tree_tokens`."""
        rule = range(4 * self._rule_start, 4 * (self._rule_start + self.state_size))
        return range(4 * self._reach * self.width), rule

    def table_nbytes(self, num_tokens: int, num_parts: int) -> int:
        """The most for a sweep's schedules, where its segments are cut into that many parts."""
        each_token = self.num_taps + 10 + 2 * self.tree_tokens
        return 8 * (num_tokens * each_token + num_parts * (2 * self._reach + 16))

    def schedule(self, batch: Batch, pages: Sequence[StatePages], tokens: range) -> RecurrentTables:
        """For one micro-batch, after those before it."""
        lists = _Lists()
        for owner, members in itertools.groupby(tokens, batch.seq_ids.__getitem__):
            first, *others = members
            segment, start = batch.segments[owner], int(batch.slots[first] - batch.context_lens[first])
            part = range(start, start + 1 + len(others))
            follow = self._follow_chain if segment.parents is None else self._follow_tree
            follow(lists, segment, part, first - tokens.start - start, pages[owner])
        return lists.schedule(self.num_taps)

    def replay(self, num_past: int, path: Sequence[int], pages: StatePages) -> RecurrentTables:
        """What commits that path of the last tree."""
        lists, (home, log) = _Lists(), pages
        for row, depth in enumerate(range(len(path) - self._reach, len(path))):
            source = self._input(log, path[depth]) if depth >= 0 else self._before(home, depth, num_past)
            lists.shifts.append((source, self._input(home, row)))
        steps = ((self._rule_input(log, node), -1) for node in path)
        lists.add_run(self._state(home, num_past), self._rule_input(home, 0), steps)
        return lists.schedule(self.num_taps)

    def _follow_chain(
        self, lists: "_Lists", segment: Segment, part: range, shift: int, pages: StatePages
    ) -> None:
        """A token's row is its index in the segment plus `shift`."""
        source, num_before = pages[part.start > 0], segment.num_past + part.start

        def place(index: int) -> int:
            back = index - part.start
            return ~(index + shift) if back >= 0 else self._before(source, back, num_before)

        for index in part:
            lists.taps += map(place, range(index - self._reach, index + 1, self.dilation))
        kept = enumerate(range(part.stop - self._reach, part.stop))
        lists.shifts += ((place(index), self._input(pages[1], row)) for row, index in kept)
        steps = ((~(index + shift), index + shift) for index in part)
        lists.add_run(self._state(source, num_before), self._rule_input(pages[1], 0), steps)

    def _follow_tree(
        self, lists: "_Lists", segment: Segment, part: range, shift: int, pages: StatePages
    ) -> None:
        assert segment.parents is not None and len(segment.parents) <= self.tree_tokens
        parents, (home, log) = segment.parents, pages
        past = [self._before(home, back, segment.num_past) for back in range(-self._reach, 0)]
        for node in part:
            path = [node]
            while parents[path[0]] >= 0:
                path.insert(0, parents[path[0]])
            inputs = past + [~(each + shift) if each in part else self._input(log, each) for each in path]
            lists.taps += inputs[-self._reach - 1 :: self.dilation]
            lists.shifts.append((~(node + shift), self._input(log, node)))
            lists.logs.append((~(node + shift), self._rule_input(log, node)))
            if node == part.start or parents[node] != node - 1:  # a branch starts again from the past
                places = (
                    ~(each + shift) if each in part else self._rule_input(log, each) for each in path[:-1]
                )
                lists.add_run(self._state(home, segment.num_past), NOWHERE, ((each, -1) for each in places))
            lists.steps.append((~(node + shift), node + shift))
            lists.runs[-1][-1] += 1

    @property
    def _reach(self) -> int:
        return (self.num_taps - 1) * self.dilation

    @property
    def _rule_start(self) -> int:
        return max(self._reach, self.tree_tokens) * self.width

    def _input(self, page: int, row: int) -> int:
        return page * self.page_nbytes // 4 + row * self.width

    def _before(self, page: int, back: int, num_tokens: int) -> int:
        """The input at a negative distance from the end of a page that has seen that many."""
        return self._input(page, self._reach + back) if num_tokens + back >= 0 else NOWHERE

    def _rule_input(self, page: int, row: int) -> int:
        return self._input(page, 0) + self._rule_start + row * self.rule_width

    def _state(self, page: int, num_tokens: int) -> int:
        return self._rule_input(page, 0) if num_tokens else NOWHERE


class _Lists:
    def __init__(self) -> None:
        self.taps: list[int] = []
        self.shifts: list[tuple[int, int]] = []
        self.logs: list[tuple[int, int]] = []
        self.runs: list[list[int]] = []
        self.steps: list[tuple[int, int]] = []

    def add_run(self, before: int, after: int, steps: Iterable[tuple[int, int]]) -> None:
        first = len(self.steps)
        self.steps += steps
        self.runs.append([before, after, first, len(self.steps)])

    def schedule(self, num_taps: int) -> RecurrentTables:
        shifts = [move for move in self.shifts if move[0] != NOWHERE]
        tables = zip(
            (self.taps, shifts, self.logs, self.runs, self.steps), (num_taps, 2, 2, 4, 2), strict=True
        )
        return RecurrentTables(*(np.array(rows, np.int64).reshape(-1, width) for rows, width in tables))


@dataclass(frozen=True, slots=True)
class RuleWeights:
    spec: DeltaRule
    decay: Array
    decay_bias: Array


class RecurrentState(NamedTuple):
    """A layer's recurrent state, and how one micro-batch follows it."""

    floats: Array
    schedule: RecurrentTables
    placed: RecurrentTables  # the same, in the site's memory
