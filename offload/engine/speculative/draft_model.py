"""Drafting with a smaller model, which has its own runner."""

import functools
import logging
import math
from collections.abc import Callable, Iterable
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from offload.engine.sequence import Sequence
from offload.engine.speculative.tree import NO_GUESS, DraftNode, Proposal
from offload.executor.runner import Runner
from offload.memory.kv_manager import BlockTable
from offload.ops.batch import Batch, Segment
from offload.planner.draft import SAME_HIT_RATE
from offload.planner.forecast import roughly
from offload.planner.work import BatchShape
from offload.tokenizer.token_reuse import num_shared

MAX_UNSETTLED = 4  # tokens that are kept out of the draft's state, in case they are taken back

_USUAL_UNREAD = 2  # the model's own token, and a last guess that the draft was not asked about


# A draft model's state: what it has read of each sequence, and the tree that it is looking down.


logger = logging.getLogger(__name__)

_MAX_KEPT = 16

Path = SequenceOf[int]  # the tokens after a text's stable ones
Ask = Callable[[SequenceOf[Path]], list[NDArray[np.float32] | None]]


@dataclass(frozen=True, eq=False)
class DraftText:
    """A sequence in the draft's own tokens."""

    token_ids: NDArray[np.int32]
    num_stable: int  # those after them, at least one, may yet be taken back or cut otherwise
    num_lasting: int  # that the conversation's next prompt will also start with


@dataclass
class _Trie:
    """The tokens after a sequence's committed ones. They stay in the cache until another's turn comes."""

    sequence: Sequence
    token_ids: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    num_done: int = 0
    _indices: dict[tuple[int, int], int] = field(default_factory=dict)

    def find(self, token_ids: Iterable[int]) -> list[int]:
        """The nodes of as many of them as it has."""
        nodes = [-1]
        for token_id in token_ids:
            if (node := self._indices.get((nodes[-1], token_id))) is None:
                break
            nodes.append(node)
        return nodes[1:]

    def add(self, token_ids: SequenceOf[int], most: int) -> int | None:
        """The last one's node, if there is room. It is always new, since logits do not last."""
        known = self.find(token_ids[:-1])
        if len(self.token_ids) + len(token_ids) - len(known) > most:
            return None
        node = known[-1] if known else -1
        for token_id in token_ids[len(known) :]:
            self._indices.setdefault((node, token_id), len(self.parents))
            self.token_ids.append(token_id)
            self.parents.append(node)
            node = len(self.parents) - 1
        return node


class DraftCache:
    """Running sequences are promised room, and one that finds none sits out. Finished ones give way."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._tables, plan = runner, runner.state.tables, runner.plan
        self._max_tree_tokens = min(
            plan.layout.max_tree_tokens(default=plan.context), plan.tuning.sweep_tokens, plan.context // 4
        )
        self._texts: dict[Sequence, DraftText] = {}  # each starts with the tokens of its table
        self._trie: _Trie | None = None
        self._warned = False

    def follow(self, sequence: Sequence, text: DraftText) -> bool:
        """Bring its table in step with the text, which reads nothing. Returns whether it has one."""
        text = self._last_part(text)
        if (trie := self._trie) and trie.num_done:
            self._commit(trie, text if trie.sequence is sequence else self._texts[trie.sequence])
        self._trie = None
        max_tokens = text.num_stable + self._max_tree_tokens
        if before := self._texts.get(sequence):
            table = self._tables[sequence]
            if 0 < (count := _resumable(table, before, text)) < table.num_tokens:
                self._tables.rewind(sequence, count)
            if (table.num_tokens and not count) or not self._tables.reserve(sequence, max_tokens):
                self.release(sequence)
        if sequence not in self._texts and not self._tables.admit(
            sequence, max_tokens, self._best_start(text) if sequence.cached else None
        ):
            return False
        self._texts[sequence] = text
        self._runner.copy_on_write(sequence)
        return True

    def num_read(self, sequence: Sequence) -> int:
        return self._tables[sequence].num_tokens

    def num_unread(self, sequence: Sequence) -> tuple[int, int]:
        """The tokens that `catch_up` will read, and those that will then go with the first path."""
        text, table = self._texts[sequence], self._tables[sequence]
        many = len(text.token_ids) - table.num_tokens > self._max_tree_tokens // 4
        apart = many or not table.takes_tree or self._mark(sequence) > table.num_tokens
        stop = text.num_stable if apart else table.num_tokens
        return stop - table.num_tokens, len(text.token_ids) - stop

    def room(self, sequence: Sequence) -> int:
        """For tokens after the text's last."""
        return self._max_tree_tokens - self.num_unread(sequence)[1]

    def catch_up(self, sequence: Sequence) -> None:
        """Read what is too much for a tree, and start one."""
        text, table, mark = self._texts[sequence], self._tables[sequence], self._mark(sequence)
        end = table.num_tokens + self.num_unread(sequence)[0]
        while (start := table.num_tokens) < end and not sequence.cancelled:
            stop = min(start + self._runner.plan.tuning.sweep_tokens, mark if mark > start else end)
            self._tables.grow(sequence, stop)
            self._runner.run(Batch.pack([Segment(sequence, start, text.token_ids[start:stop].tolist())]))
            self._runner.commit(sequence, range(stop - start))
            if stop == mark:
                self._keep(sequence)
        self._trie = _Trie(sequence)

    def logits(self, paths: SequenceOf[Path]) -> list[NDArray[np.float32] | None]:
        """After each, in one pass. None where the tree is full."""
        trie = self._trie
        assert trie
        text, start = self._texts[trie.sequence], self.num_read(trie.sequence)
        trunk = text.token_ids[start : text.num_stable].tolist()
        nodes = [trie.add([*trunk, *path], self._max_tree_tokens) for path in paths]
        if not (outputs := [node for node in nodes if node is not None]):
            return [None] * len(paths)
        self._tables.grow(trie.sequence, start + len(trie.token_ids))
        segment = Segment(trie.sequence, start, trie.token_ids[:], outputs, trie.parents[:])
        rows = iter(self._runner.run(Batch.pack([segment]), num_done=trie.num_done))
        trie.num_done = len(trie.token_ids)
        return [None if node is None else next(rows) for node in nodes]

    def release(self, sequence: Sequence) -> None:
        if self._trie and self._trie.sequence is sequence:
            self._trie = None
        if sequence in self._texts:
            self._keep(sequence)
            del self._texts[sequence]
            self._tables.release(sequence)

    def _commit(self, trie: _Trie, text: DraftText) -> None:
        """The part of the last tree that has come true, which therefore need not be read again."""
        table, before = self._tables[trie.sequence], self._texts[trie.sequence]
        if table.tentative and table.takes_tree and _resumable(table, before, text) == table.num_tokens:
            stable = text.token_ids[table.num_tokens : text.num_stable][: trie.num_done].tolist()
            path = [node for node in trie.find(stable) if node < trie.num_done]
            self._texts[trie.sequence] = text
            self._runner.commit(trie.sequence, path)

    def _last_part(self, text: DraftText) -> DraftText:
        """A long one is cut in large steps. It keeps its first token, which attention rests on."""
        context = self._runner.plan.context
        if (excess := text.num_stable - (most := context - self._max_tree_tokens)) <= 0:
            return text
        if not self._warned:
            self._warned = True
            logger.warning(
                "The text is over the draft's context of %d tokens. It sees only the end.", context
            )
        count = excess + -excess % (most // 2)
        token_ids = np.append(text.token_ids[:1], text.token_ids[1 + count :])
        return DraftText(token_ids, text.num_stable - count, max(text.num_lasting - count, 0))

    def _mark(self, sequence: Sequence) -> int:
        """Where to keep a snapshot, for layers that cannot go back."""
        text, wanted = self._texts[sequence], sequence.cached and self._runner.plan.layout.counts_sequences
        return text.num_lasting if wanted and text.num_lasting <= text.num_stable else 0

    def _best_start(self, text: DraftText) -> BlockTable | None:
        sources = list(self._tables.kept.items())
        for sequence, own in self._texts.items():
            if sequence.cached and "state" not in self._tables[sequence].pages:
                sources.append((own, self._tables[sequence]))
        counts = {table: _resumable(table, own, text) for own, table in sources}
        best = max(counts, key=counts.__getitem__, default=None)
        return best.prefix(counts[best]) if best and counts[best] else None

    def _keep(self, sequence: Sequence) -> None:
        tables, table = self._tables, self._tables[sequence]
        if not (sequence.cached and (count := table.num_tokens)):
            return
        new = DraftText(self._texts[sequence].token_ids[:count].copy(), count, 0)
        for age, (old, kept) in enumerate(reversed(list(tables.kept.items())), 1):
            shared = min(num_shared(old.token_ids, new.token_ids), kept.num_tokens)
            if table.resumable(shared) == kept.num_tokens or age >= _MAX_KEPT:
                tables.release(old)
        tables.keep(new, sequence, count)


def _resumable(table: BlockTable, own: DraftText, wanted: DraftText) -> int:
    return table.resumable(num_shared(own.token_ids, wanted.token_ids[: wanted.num_stable]))


class Vocabulary(Protocol):
    """Stands between the model's tokens and the draft's."""

    usual_hit_rate: float
    rows_per_node: int  # of the draft's logits, at most

    def text(self, sequence: Sequence) -> DraftText | None:
        """None if its end is nothing that the draft can read."""

    def guess(self, sequence: Sequence, nodes: SequenceOf[DraftNode], ask: Ask) -> list[Proposal]:
        """After `text`."""

    def release(self, sequence: Sequence) -> None: ...


class SameVocabulary:
    """Only the padding and a few added tokens may differ."""

    usual_hit_rate, rows_per_node = SAME_HIT_RATE, 1

    def __init__(self, vocab_size: int, num_embeddings: int) -> None:
        """Of the model's tokenizer, and of the draft."""
        self._vocab_size, self._last_id = vocab_size, num_embeddings - 1

    def text(self, sequence: Sequence) -> DraftText:
        token_ids = np.minimum(sequence.transcript.token_ids, self._last_id)
        num_lasting = min(sequence.num_lasting, len(sequence.prompt_ids))
        return DraftText(token_ids, num_stable(sequence), num_lasting)

    def guess(self, sequence: Sequence, nodes: SequenceOf[DraftNode], ask: Ask) -> list[Proposal]:
        tail = sequence.token_ids(num_stable(sequence), sequence.num_tokens)
        rows = ask([[min(each, self._last_id) for each in tail + node.path] for node in nodes])
        return [NO_GUESS if row is None else Proposal.of(row[: self._vocab_size]) for row in rows]

    def release(self, sequence: Sequence) -> None:
        pass


def num_stable(sequence: Sequence) -> int:
    return min(max(sequence.num_settled, sequence.num_tokens - MAX_UNSETTLED), sequence.num_tokens - 1)


class ModelDrafter:
    def __init__(self, runner: Runner, vocabulary: Vocabulary) -> None:
        self.usual_hit_rate = vocabulary.usual_hit_rate
        self._plan, self._vocabulary, self._reading = runner.plan, vocabulary, DraftCache(runner)
        self._cost = functools.lru_cache(maxsize=1024)(runner.costs.cost)

    def most_nodes(self, sequence: Sequence) -> int:
        text = self._vocabulary.text(sequence)
        if not text or not self._reading.follow(sequence, text):
            return 0
        return max(1 + self._reading.room(sequence), 0)

    def start_s(self, sequence: Sequence) -> float:
        num_apart, num_together = self._reading.num_unread(sequence)
        num_past = self._reading.num_read(sequence)
        num_chunks, rest = divmod(num_apart, size := self._plan.tuning.sweep_tokens)
        return (
            num_chunks * self._pass_s(size, num_past + num_apart // 2, 0)
            + self._pass_s(rest, num_past + num_apart, 0)
            + self._pass_s(num_together, num_past + num_apart, 1)
        )

    def usual_start_s(self, sequence: Sequence) -> float:
        return self._pass_s(_USUAL_UNREAD, min(sequence.num_tokens, self._plan.context), 1)

    def step_s(self, sequence: Sequence, num_nodes: int) -> float:
        if num_nodes * self._vocabulary.rows_per_node > self._plan.max_outputs:
            return math.inf
        return self._pass_s(num_nodes, min(sequence.num_tokens, self._plan.context), num_nodes)

    def guess(self, sequence: Sequence, nodes: SequenceOf[DraftNode]) -> list[Proposal]:
        if not nodes[0].parent:
            self._reading.catch_up(sequence)
        return self._vocabulary.guess(sequence, nodes, self._reading.logits)

    def release(self, sequence: Sequence) -> None:
        self._reading.release(sequence)
        self._vocabulary.release(sequence)

    def _pass_s(self, num_tokens: int, num_past: int, num_outputs: int) -> float:
        return (
            self._cost(BatchShape(1, num_tokens, roughly(num_past), num_outputs)).seconds
            if num_tokens
            else 0.0
        )
