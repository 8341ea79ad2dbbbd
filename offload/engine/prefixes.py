"""The prefix cache: which states outlive their requests, and which of them a new request starts from."""

from collections.abc import Iterable
from typing import NamedTuple

from offload.engine.prompt_folder import PromptFolder
from offload.engine.ranking import Prefix, Ranking
from offload.engine.runner import Runner
from offload.engine.sequence import Sequence
from offload.spec.pages import PAGE_TOKENS, Fill
from offload.store.table import PageTable
from offload.text.adoption import Transcript, num_shared

MIN_SHARED_TOKENS = 2 * PAGE_TOKENS  # fewer are not worth a sweep, nor reading a file

_MAX_PREFIXES = 64
_MAX_TOKENS, _MAX_CONTEXTS = 1 << 18, 8  # in all their transcripts, which lie on the heap
_MAX_SLOWDOWN = 1.1  # of decoding, through the weights that prefixes displace


class Hit(NamedTuple):
    num_tokens: int  # that need not be computed
    num_shared: int  # with any prefix, even if it lacks the state after them
    table: PageTable | None  # None if they are in the folder
    prefix: Prefix | None = None


class PrefixCache:
    """A prefix is the exact state of some token ids. It serves any start of them that its layers allow:
    all on full layers, those in the same window on windowed ones, and only the whole on recurrent ones.
    """

    def __init__(self, runner: Runner, folder: PromptFolder | None) -> None:
        self._runner, self._tables, self._folder = runner, runner.state.tables, folder
        self._snapshots = runner.plan.layout.counts_sequences
        self._ranking = Ranking()
        self._checked: Fill | None = None

    def __len__(self) -> int:
        return len(self._tables.kept)

    @property
    def transcripts(self) -> list[Transcript]:
        """Any thread may ask."""
        stored = self._folder.transcripts if self._folder else ()
        return [*(prefix.transcript for prefix in reversed(list(self._tables.kept))), *stored]

    def find(self, sequence: Sequence, running: Iterable[Sequence]) -> Hit:
        best = Hit(0, 0, None)
        if not sequence.cached:
            return best
        wanted, longest = sequence.transcript.token_ids[: sequence.first_output], 0
        sources = [(prefix.transcript, table, prefix) for prefix, table in self._tables.kept.items()]
        sources += ((each.prompt, self._tables[each], None) for each in running if each.cached)
        for transcript, table, prefix in sources:
            longest = max(longest, shared := num_shared(wanted, transcript.token_ids))
            if (prefix or "state" not in table.pages) and table.resumable(shared) > best.num_tokens:
                best = Hit(table.resumable(shared), 0, table, prefix)
        stored = self._folder.longest(wanted) if self._folder else 0
        if stored > best.num_tokens + MIN_SHARED_TOKENS * bool(best.table):
            best = Hit(stored, 0, None)
        return best._replace(num_shared=longest)

    def start(self, sequence: Sequence, hit: Hit, max_tokens: int) -> bool:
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
