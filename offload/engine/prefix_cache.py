"""The prefix cache: which states outlive their requests, and which of them a new request starts from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from offload.engine.prompt_cache.cache import PromptCache
from offload.engine.sequence import Sequence
from offload.executor.runner import Runner
from offload.memory.kv_layout import KVCapacity
from offload.memory.kv_manager import BlockTable
from offload.ops.pages import PAGE_TOKENS
from offload.tokenizer.token_reuse import Transcript, num_shared

# Which cached prefixes are worth most.


_LIFETIME = 4  # a prefix outranks newer ones until this many times its worth has been computed
_FOREGROUND_WORTH = 16  # of a token that someone waited for


@dataclass(eq=False)
class Prefix:
    transcript: Transcript  # which may go on past the tokens of its table
    num_prompt: int  # of its request's tokens
    num_lasting: int  # of those, that a later turn of the conversation starts with
    expires: int  # on the ranking's clock
    num_hits: int = 0
    outgrown: bool = False  # its conversation has gone on without it

    @property
    def rank(self) -> tuple[bool, int]:
        return not self.outgrown, self.expires


class PrefixRanking:
    """A prefix lasts in proportion to its length, so short requests pass without displacing a chat.

    A conversation that goes on rises to the top, however long the others are. So does the latest one that
    somebody watched, once requests in the background follow it.
    """

    def __init__(self) -> None:
        self._clock = 0  # the worth of the prompt tokens that were computed
        self._watched: list[Prefix] = []

    def start(self, sequence: Sequence, num_cached: int, kept: Iterable[Prefix]) -> None:
        self._clock += _worth(sequence, sequence.num_tokens - num_cached)
        if sequence.extras.background and self._watched:
            lift = _top(kept) + 1 - min(prefix.expires for prefix in self._watched)
            for prefix in self._watched:
                prefix.expires += lift
            self._watched = []

    def new(self, sequence: Sequence, num_tokens: int) -> Prefix:
        expires = self._clock + _LIFETIME * _worth(sequence, num_tokens)
        return Prefix(sequence.transcript, len(sequence.prompt_ids), sequence.num_reusable, expires)

    def place(self, new: Prefix, sequence: Sequence, kept: Mapping[Prefix, BlockTable]) -> list[Prefix]:
        """Rank a new prefix and its relatives. Returns those that it makes needless."""
        table, top, needless, ancestors = kept[new], _top(kept), list[Prefix](), list[Prefix]()
        for old, own in kept.items():
            if old is new:
                continue
            shared = num_shared(old.transcript.token_ids, new.transcript.token_ids)
            related = shared >= max(old.num_lasting, 1)
            goes_on = related and new.num_prompt > old.num_prompt
            if related:
                new.expires = max(new.expires, top + 2 if goes_on else old.expires)
            if own.num_tokens <= min(shared, table.num_tokens):
                (needless if table.resumable(own.num_tokens) else ancestors).append(old)
            elif goes_on:
                old.outgrown = True
        ancestors.sort(key=lambda old: -kept[old].num_tokens)
        for age, old in enumerate(ancestors):
            old.outgrown = age > 0 and old.num_hits < 2
            if not old.outgrown:  # templates drop reasoning, which leaves the earlier snapshot the useful one
                old.expires = new.expires + (1 if age == 0 and sequence.stop_checker.reasoning else -1)
        if not sequence.extras.background:
            self._watched = [new, *ancestors[:1]]
        return needless


def _worth(sequence: Sequence, num_tokens: int) -> int:
    return num_tokens * (1 if sequence.extras.background else _FOREGROUND_WORTH)


def _top(prefixes: Iterable[Prefix]) -> int:
    return max((prefix.expires for prefix in prefixes), default=0)


MIN_SHARED_TOKENS = 2 * PAGE_TOKENS  # fewer are not worth a sweep, nor reading a file

_MAX_PREFIXES = 64
_MAX_TOKENS, _MAX_CONTEXTS = 1 << 18, 8  # in all their transcripts, which lie on the heap
_MAX_SLOWDOWN = 1.1  # of decoding, through the weights that prefixes displace


class PrefixHit(NamedTuple):
    num_tokens: int  # that need not be computed
    num_shared: int  # with any prefix, even if it lacks the state after them
    table: BlockTable | None  # None if they are in the folder
    prefix: Prefix | None = None


class PrefixCache:
    """A prefix is the exact state of some token ids. It serves any start of them that its layers allow:
    all on full layers, those in the same window on windowed ones, and only the whole on recurrent ones.
    """

    def __init__(self, runner: Runner, folder: PromptCache | None) -> None:
        self._runner, self._tables, self._folder = runner, runner.state.tables, folder
        self._snapshots = runner.plan.layout.counts_sequences
        self._ranking = PrefixRanking()
        self._checked: KVCapacity | None = None

    def __len__(self) -> int:
        return len(self._tables.kept)

    @property
    def transcripts(self) -> list[Transcript]:
        """Any thread may ask."""
        stored = self._folder.transcripts if self._folder else ()
        return [*(prefix.transcript for prefix in reversed(list(self._tables.kept))), *stored]

    def find(self, sequence: Sequence, running: Iterable[Sequence]) -> PrefixHit:
        best = PrefixHit(0, 0, None)
        if not sequence.cached:
            return best
        wanted, longest = sequence.transcript.token_ids[: sequence.first_output], 0
        sources = [(prefix.transcript, table, prefix) for prefix, table in self._tables.kept.items()]
        sources += ((each.prompt, self._tables[each], None) for each in running if each.cached)
        for transcript, table, prefix in sources:
            longest = max(longest, shared := num_shared(wanted, transcript.token_ids))
            if (prefix or "state" not in table.pages) and table.resumable(shared) > best.num_tokens:
                best = PrefixHit(table.resumable(shared), 0, table, prefix)
        stored = self._folder.longest(wanted) if self._folder else 0
        if stored > best.num_tokens + MIN_SHARED_TOKENS * bool(best.table):
            best = PrefixHit(stored, 0, None)
        return best._replace(num_shared=longest)

    def start(self, sequence: Sequence, hit: PrefixHit, max_tokens: int) -> bool:
        """Admit it to the tables with the state of that hit, if they can promise it room."""
        if not self._tables.admit(sequence, max_tokens, hit.table and hit.table.prefix(hit.num_tokens)):
            return False
        if hit.prefix:
            hit.prefix.num_hits += 1
        elif hit.num_tokens and not hit.table and not self._read(sequence, hit.num_tokens):
            self._tables.release(sequence)
            return self.start(sequence, self.find(sequence, ()), max_tokens)
        self._ranking.start(sequence, hit.num_tokens, self._tables.kept)
        self._sort()
        self.mark(sequence, sequence.num_reusable)
        if hit.num_tokens + MIN_SHARED_TOKENS <= hit.num_shared < sequence.num_lasting:
            self.mark(sequence, hit.num_shared)  # where two prompts part, others will
        return True

    def mark(self, sequence: Sequence, num_tokens: int) -> None:
        """Have its state after so many tokens kept, if that cannot be had from a later one."""
        table = self._tables[sequence]
        has_room = self._runner.plan.placer.most.num_sequences > 1 or "state" not in table.pages
        if self._snapshots and has_room and sequence.cached and num_tokens > table.num_tokens:
            sequence.marks.add(num_tokens)

    def keep(self, sequence: Sequence, num_tokens: int) -> None:
        """Cache its state after so many tokens, which `PageTables.keep` must be able to give."""
        if not (num_tokens and sequence.cached and self._runner.state.intact):
            return
        tables, new = self._tables, self._ranking.new(sequence, num_tokens)
        tables.keep(new, sequence, num_tokens)
        for prefix in self._ranking.place(new, sequence, tables.kept):
            tables.release(prefix)
        self._sort()
        self._checked = None
        if self._folder:
            with self._runner.working():
                self._folder.save(new.transcript, tables.kept[new], self._runner.state)

    def trim(self) -> None:
        """Drop prefixes while they take too much. The best conversation stays, whatever that costs."""
        tables, runner = self._tables, self._runner
        if not tables.kept or (fill := runner.plan.capacity(tables.packed_fill())) == self._checked:
            return
        prefixes, most_tokens = list(tables.kept), _MAX_TOKENS + _MAX_CONTEXTS * runner.plan.context
        best = prefixes[-2:] if self._snapshots else prefixes[-1:]
        needed = runner.plan.capacity(tables.packed_fill(only=best))
        num_tokens = sum(len(each.transcript.token_ids) for each in prefixes)
        for prefix in prefixes[: -len(best)]:
            few = len(tables.kept) <= _MAX_PREFIXES and num_tokens <= most_tokens
            if few and runner.slowdown(needed, fill) <= _MAX_SLOWDOWN:
                break
            tables.release(prefix)
            num_tokens -= len(prefix.transcript.token_ids)
            fill = runner.plan.capacity(tables.packed_fill())
        self._checked = fill

    def clear(self) -> None:
        for prefix in list(self._tables.kept):
            self._tables.release(prefix)

    def _sort(self) -> None:
        self._tables.reorder(lambda prefix: prefix.rank)

    def _read(self, sequence: Sequence, num_tokens: int) -> bool:
        assert self._folder
        table, token_ids = self._tables[sequence], sequence.transcript.token_ids[: sequence.first_output]
        self._tables.prepare(sequence, num_tokens)
        self._runner.prepare(timeout_s=0)
        with self._runner.working():
            if not self._folder.load(token_ids, table.prefix(num_tokens), self._runner.state):
                return False
        self._tables.restore(sequence, sequence.token_ids(0, num_tokens))
        return True
