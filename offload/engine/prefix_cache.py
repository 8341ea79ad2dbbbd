"""The prefix cache: which states outlive their requests, and which of them a new request starts from.

A prefix is the exact state after some token ids. Full attention can resume from any point in it, a sliding
window only from a point whose window is still held, and a recurrent layer only from its end. Models with
the last two therefore also cache snapshots: the state at points from which later prompts may branch.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from offload.engine.prompt_cache.cache import PromptCache
from offload.engine.sequence import Sequence
from offload.executor.runner import Runner
from offload.memory.kv_layout import KVCapacity
from offload.memory.kv_manager import BlockTable
from offload.ops.pages import PAGE_TOKENS
from offload.tokenizer.token_reuse import Transcript, common_prefix_len

MIN_SHARED_TOKENS = 2 * PAGE_TOKENS  # A shorter match is worth neither an extra sweep nor reading a file.

_MAX_PREFIXES = 64
_MAX_TOKENS, _MAX_CONTEXTS = 1 << 18, 8  # The transcripts, on the heap, may hold the sum of these two.
_MAX_SLOWDOWN = 1.1  # Prefixes displace weights, and may make decoding this much slower.
_LIFETIME = 4  # A prefix outranks newer ones until this many times its value has been computed.
_FOREGROUND_VALUE = 16  # A token that someone waited for counts as this many background tokens.


@dataclass(eq=False)
class Prefix:
    transcript: Transcript  # This may go on past the tokens in the prefix's block table.
    num_prompt_tokens: int
    num_reusable: int  # leading prompt tokens that the conversation's next turn can skip
    expires: int  # on the eviction policy's clock
    num_hits: int = 0
    is_stale: bool = False  # Its conversation has gone on without it.


class PrefixHit(NamedTuple):
    num_tokens: int  # tokens that need no prefill
    table: BlockTable | None = None  # None for a miss, or for a hit on disk
    prefix: Prefix | None = None
    longest_match: int = 0  # with any prefix in memory, even one that cannot resume there


class PrefixCache:
    def __init__(self, runner: Runner, prompt_cache: PromptCache | None) -> None:
        self._runner = runner
        self._kv_manager = runner.kv_manager
        self._prompt_cache = prompt_cache
        self._needs_snapshots = runner.plan.layout.counts_sequences
        self._policy = _EvictionPolicy()
        self._trimmed_capacity: KVCapacity | None = None  # `trim` has nothing to do until this changes.

    def __len__(self) -> int:
        return len(self._kv_manager.prefixes)

    @property
    def transcripts(self) -> list[Transcript]:
        """The transcripts in memory, best first, and then those on disk. Any thread may read this."""
        on_disk = self._prompt_cache.transcripts if self._prompt_cache else ()
        return [*(prefix.transcript for prefix in reversed(list(self._kv_manager.prefixes))), *on_disk]

    def lookup(self, sequence: Sequence, running: Iterable[Sequence]) -> PrefixHit:
        """Return the longest reusable prefix among cached prefixes, running sequences and the disk."""
        best = PrefixHit(0)
        if not sequence.cache_prompt:
            return best
        wanted = sequence.transcript.token_ids[: sequence.first_output]
        sources = [(prefix.transcript, table, prefix) for prefix, table in self._kv_manager.prefixes.items()]
        sources += ((other.prompt, self._kv_manager[other], None) for other in running if other.cache_prompt)
        longest_match = 0
        for transcript, table, prefix in sources:
            shared = common_prefix_len(wanted, transcript.token_ids)
            longest_match = max(longest_match, shared)
            # A running sequence overwrites its recurrent state, so that cannot be shared.
            if (prefix or "state" not in table.pages) and table.resumable_length(shared) > best.num_tokens:
                best = PrefixHit(table.resumable_length(shared), table, prefix)
        on_disk = self._prompt_cache.longest_prefix(wanted) if self._prompt_cache else 0
        if on_disk > best.num_tokens + (MIN_SHARED_TOKENS if best.table else 0):
            best = PrefixHit(on_disk)
        return best._replace(longest_match=longest_match)

    def admit(self, sequence: Sequence, hit: PrefixHit, max_tokens: int) -> bool:
        """Give the sequence a block table that starts from the hit. Return False if there is no room."""
        if not self._kv_manager.admit(sequence, max_tokens, hit.table and hit.table.fork(hit.num_tokens)):
            return False
        if hit.prefix:
            hit.prefix.num_hits += 1
        elif hit.num_tokens and not hit.table and not self._load_from_disk(sequence, hit.num_tokens):
            self._kv_manager.release(sequence)
            return self.admit(sequence, self.lookup(sequence, ()), max_tokens)
        self._policy.on_admit(sequence, hit.num_tokens, self._kv_manager.prefixes)
        self._kv_manager.sort_prefixes(_priority)
        self.request_snapshot(sequence, sequence.num_reusable)
        if hit.num_tokens + MIN_SHARED_TOKENS <= hit.longest_match < sequence.num_history_tokens:
            self.request_snapshot(sequence, hit.longest_match)  # Where two prompts diverge, more will.
        return True

    def request_snapshot(self, sequence: Sequence, num_tokens: int) -> None:
        """Have prefill cache the state after `num_tokens`, if a later state cannot stand in for it."""
        table = self._kv_manager[sequence]
        has_room = self._runner.plan.placer.max_capacity.num_sequences > 1 or "state" not in table.pages
        if self._needs_snapshots and has_room and sequence.cache_prompt and num_tokens > table.num_tokens:
            sequence.snapshot_lengths.add(num_tokens)

    def insert(self, sequence: Sequence, num_tokens: int) -> None:
        """Cache the state after `num_tokens`, which must be a length that `cache_prefix` accepts."""
        if not (num_tokens and sequence.cache_prompt and self._runner.kv_cache.intact):
            return
        new = self._policy.new_prefix(sequence, num_tokens)
        self._kv_manager.cache_prefix(new, sequence, num_tokens)
        for prefix in self._policy.on_insert(new, sequence, self._kv_manager.prefixes):
            self._kv_manager.release(prefix)
        self._kv_manager.sort_prefixes(_priority)
        self._trimmed_capacity = None
        if self._prompt_cache:
            with self._runner.working():
                self._prompt_cache.save(new.transcript, self._kv_manager.prefixes[new], self._runner.kv_cache)

    def trim(self) -> None:
        """Evict prefixes until they are within the limits. The best conversation stays, whatever it costs."""
        kv_manager = self._kv_manager
        if not kv_manager.prefixes:
            return
        plan = self._runner.plan
        capacity = plan.round_up_capacity(kv_manager.compacted_capacity())
        if capacity == self._trimmed_capacity:
            return
        prefixes = list(kv_manager.prefixes)
        best = prefixes[-2:] if self._needs_snapshots else prefixes[-1:]
        min_capacity = plan.round_up_capacity(kv_manager.compacted_capacity(only=best))
        max_tokens = _MAX_TOKENS + _MAX_CONTEXTS * plan.context
        num_tokens = sum(len(prefix.transcript.token_ids) for prefix in prefixes)
        for prefix in prefixes[: -len(best)]:
            within_limits = len(kv_manager.prefixes) <= _MAX_PREFIXES and num_tokens <= max_tokens
            if within_limits and self._runner.slowdown(min_capacity, capacity) <= _MAX_SLOWDOWN:
                break
            kv_manager.release(prefix)
            num_tokens -= len(prefix.transcript.token_ids)
            capacity = plan.round_up_capacity(kv_manager.compacted_capacity())
        self._trimmed_capacity = capacity

    def clear(self) -> None:
        for prefix in list(self._kv_manager.prefixes):
            self._kv_manager.release(prefix)

    def _load_from_disk(self, sequence: Sequence, num_tokens: int) -> bool:
        assert self._prompt_cache
        token_ids = sequence.transcript.token_ids[: sequence.first_output]
        self._kv_manager.begin_load(sequence, num_tokens)
        self._runner.prepare(timeout_s=0)  # This makes room in memory for the new pages.
        table = self._kv_manager[sequence].fork(num_tokens)
        with self._runner.working():
            if not self._prompt_cache.load(token_ids, table, self._runner.kv_cache):
                return False
        self._kv_manager.finish_load(sequence, sequence.token_ids(0, num_tokens))
        return True


class _EvictionPolicy:
    """A prefix lasts in proportion to its length, so short requests pass without displacing a chat.

    A conversation that goes on rises to the top, however long the others are. So does the latest one in the
    foreground, once a background request follows it.
    """

    def __init__(self) -> None:
        self._clock = 0  # the value of all prompt tokens computed so far
        self._last_foreground: list[Prefix] = []

    def on_admit(self, sequence: Sequence, num_cached: int, prefixes: Iterable[Prefix]) -> None:
        self._clock += _value(sequence, sequence.num_tokens - num_cached)
        if sequence.extras.background and self._last_foreground:
            boost = _last_expiry(prefixes) + 1 - min(prefix.expires for prefix in self._last_foreground)
            for prefix in self._last_foreground:
                prefix.expires += boost
            self._last_foreground = []

    def new_prefix(self, sequence: Sequence, num_tokens: int) -> Prefix:
        expires = self._clock + _LIFETIME * _value(sequence, num_tokens)
        return Prefix(sequence.transcript, len(sequence.prompt_ids), sequence.num_reusable, expires)

    def on_insert(self, new: Prefix, sequence: Sequence, tables: Mapping[Prefix, BlockTable]) -> list[Prefix]:
        """Rank a new prefix and the others of its conversation. Return those that it supersedes."""
        last_expiry = _last_expiry(tables)
        superseded: list[Prefix] = []
        ancestors: list[Prefix] = []  # earlier snapshots, from which the new prefix cannot resume
        for old, old_table in tables.items():
            if old is new:
                continue
            shared = common_prefix_len(old.transcript.token_ids, new.transcript.token_ids)
            same_conversation = shared >= max(old.num_reusable, 1)
            is_next_turn = same_conversation and new.num_prompt_tokens > old.num_prompt_tokens
            if same_conversation:
                new.expires = max(new.expires, last_expiry + 2 if is_next_turn else old.expires)
            if old_table.num_tokens <= min(shared, tables[new].num_tokens):
                (superseded if tables[new].resumable_length(old_table.num_tokens) else ancestors).append(old)
            elif is_next_turn:
                old.is_stale = True
        ancestors.sort(key=lambda old: -tables[old].num_tokens)
        for age, old in enumerate(ancestors):
            old.is_stale = age > 0 and old.num_hits < 2
            if not old.is_stale:
                # Templates drop reasoning from past turns, so the snapshot before it is the more useful.
                old.expires = new.expires + (1 if age == 0 and sequence.stop_checker.reasoning else -1)
        if not sequence.extras.background:
            self._last_foreground = [new, *ancestors[:1]]
        return superseded


def _priority(prefix: Prefix) -> tuple[bool, int]:
    return not prefix.is_stale, prefix.expires


def _value(sequence: Sequence, num_tokens: int) -> int:
    return num_tokens * (1 if sequence.extras.background else _FOREGROUND_VALUE)


def _last_expiry(prefixes: Iterable[Prefix]) -> int:
    return max((prefix.expires for prefix in prefixes), default=0)
