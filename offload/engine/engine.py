"""The loop itself."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from offload import system
from offload.engine.output_processor import LogitRows, OutputProcessor
from offload.engine.prefix_cache import PrefixCache
from offload.engine.prompt_cache.cache import PromptCache
from offload.engine.scheduler import Scheduler
from offload.engine.sequence import Sequence
from offload.engine.speculative.speculator import Speculator
from offload.engine.speculative.tree import DraftTree
from offload.errors import OffloadError, UsageError
from offload.executor.runner import Runner, SweepCancelled
from offload.memory.kv_manager import PagePool, pool_of
from offload.memory.placement import Placement
from offload.ops.batch import Batch, Segment
from offload.ops.device import Tier
from offload.outputs import Finished, Progress, Reply, Stats, Usage
from offload.planner.plan import Plan
from offload.tokenizer.token_reuse import Transcript

# What the engine is doing, for those who watch it from other threads.


class TierUse(NamedTuple):
    budget_nbytes: int | None  # the disk has none
    weight_nbytes: int
    cache_nbytes: int  # KV and recurrent state in use, by requests and by cached prefixes


class EngineStatus(NamedTuple):
    num_running: int
    num_waiting: int
    max_running: int
    num_prefixes: int  # cached
    tiers: Mapping[Tier, TierUse]
    failure: str | None  # of the last sweep
    # Since the start:
    num_sweeps: int
    computed_tokens: int  # of prompts
    cached_tokens: int  # of prompts
    generated_tokens: int
    nbytes_read: int
    drafted_tokens: int
    accepted_tokens: int


def tier_uses(plan: Plan, placement: Placement, num_pages: Mapping[PagePool, int]) -> dict[Tier, TierUse]:
    weights, cache, budgets = placement.weight_nbytes(plan.spec), dict.fromkeys(Tier, 0), plan.request.budgets
    for layout, home in zip(plan.layout.layers, placement.cache.homes, strict=True):
        cache[home.tier] += num_pages[pool_of(layout)] * layout.page_nbytes
    return {
        tier: TierUse(budgets[tier].nbytes if tier in budgets else None, weights[tier], cache[tier])
        for tier in plan.ledgers
    }


_LOAD_REPORT_S = 0.2


class Engine:
    """One thread at a time calls `step`. Any thread may use the rest."""

    def __init__(
        self,
        runner: Runner,
        vocab_size: int,
        load_s: float,
        folder: PromptCache | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self._runner, self._tables, self._speculator = runner, runner.state.tables, speculator
        self._load_s, self._counts = load_s, Counter[str]()
        self._prefixes = PrefixCache(runner, folder)
        self._scheduler = Scheduler(runner, self._prefixes, speculator)
        self._output_processor = OutputProcessor(runner, self._prefixes, vocab_size, self._counts)
        self._failure: str | None = None
        self._use = runner.costs.placement, self._tables.num_used

    @property
    def idle(self) -> bool:
        return not (self._scheduler.waiting or self._scheduler.running)

    @property
    def max_running(self) -> int:
        return self._runner.plan.max_running

    @property
    def transcripts(self) -> list[Transcript]:
        """Of the replies whose state is cached, or will be."""
        running = [each.transcript for each in self._scheduler.running[:] if each.cached]
        return running + self._prefixes.transcripts

    @property
    def status(self) -> EngineStatus:
        runner, scheduler, counts = self._runner, self._scheduler, self._counts
        return EngineStatus(
            len(scheduler.running), len(scheduler.waiting), self.max_running, len(self._prefixes),
            tier_uses(runner.plan, *self._use), self._failure, scheduler.num_sweeps,
            counts["computed"], counts["cached"], counts["generated"], runner.nbytes_read,
            counts["drafted"], counts["accepted"],
        )  # fmt: skip

    def submit(self, sequence: Sequence) -> None:
        assert sequence.max_total_tokens <= self._runner.plan.context
        self._scheduler.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """A sweep that serves nobody else stops at its next unit. What earlier ones did stays cached."""
        sequence.cancelled = True

    def cancel_all(self) -> None:
        for sequence in (*self._scheduler.waiting, *self._scheduler.running):
            self.cancel(sequence)

    def step(self) -> None:
        """Do one sweep, or the wait before it, and leave what came of it in the sequences' outboxes."""
        scheduler = self._scheduler
        try:
            scheduler.admit()
            for sequence in scheduler.waiting[:]:
                if not sequence.outbox:
                    sequence.outbox.append(
                        Progress("queue", 0, len(sequence.prompt_ids), "waiting for other requests")
                    )
            if scheduler.running and self._ready():
                self._sweep()
        except SweepCancelled:
            pass
        except Exception as error:
            self._failure = str(error) or type(error).__name__
            self._prefixes.clear()  # a page that they share may be half written
            # With none running, it was starting one that failed, and would fail again.
            for sequence in scheduler.running[:] or scheduler.waiting[:]:
                self._end(sequence, error)
        self._use = self._runner.costs.placement, self._tables.num_used

    def _ready(self) -> bool:
        """Whether a sweep can begin. If not, a new sequence has just been told how far things are."""
        starting = [sequence for sequence in self._scheduler.running if sequence.started_at is None]
        if not starting:
            return True
        start = time.perf_counter()
        loading = self._runner.prepare(_LOAD_REPORT_S)
        self._load_s += time.perf_counter() - start
        for sequence in starting:
            if loading:
                sequence.outbox.append(Progress("load", *loading, "loading weights"))
            else:
                sequence.started_at = time.perf_counter()
                sequence.nbytes_read_before = self._runner.nbytes_read
                sequence.cached_tokens = self._tables[sequence].num_tokens
                self._counts["cached"] += sequence.cached_tokens
                self._report_prefill(sequence)
        return False

    def _sweep(self) -> None:
        segments = self._scheduler.segments()
        trees = self._speculator.propose(segments) if self._speculator else {}
        segments |= {
            each: tree.segment(segments[each]) for each, tree in trees.items() if len(tree.nodes) > 1
        }
        batch = Batch.pack(list(segments.values()))
        logits = self._runner.run(batch, lambda: all(sequence.cancelled for sequence in segments))
        self._scheduler.num_sweeps += 1
        self._failure, first = None, 0
        for sequence, segment in segments.items():
            own, first = logits[first : first + len(segment.outputs)], first + len(segment.outputs)
            try:
                self._advance(sequence, segment, own, trees.get(sequence))
            except Exception as error:  # its own logits or `stop_when`: the others go on
                self._end(sequence, error)
            except BaseException:
                self._end(sequence, OffloadError("The reply was interrupted."))
                raise
        if self._speculator:
            self._speculator.learn(trees.values())

    def _advance(
        self, sequence: Sequence, segment: Segment, logits: LogitRows, tree: DraftTree | None
    ) -> None:
        sequence.decode_sweeps += sequence.first_token_at is not None
        if tree and segment.parents:
            self._output_processor.tree(sequence, segment, logits, tree)
        else:
            self._output_processor.chain(sequence, segment, logits, tree)
        stop_checker = sequence.stop_checker
        if stop_checker.finish_reason:
            usage = Usage(len(sequence.prompt_ids), len(stop_checker.token_ids), sequence.cached_tokens)
            stats, calls = self._stats(sequence), tuple(stop_checker.tool_calls)
            reply = Reply(
                stop_checker.text,
                stop_checker.token_ids,
                stop_checker.finish_reason,
                usage,
                stats,
                stop_checker.reasoning,
                calls,
            )
            self._end(sequence, Finished(reply))
        elif sequence.first_token_at is None:
            self._report_prefill(sequence)

    def _report_prefill(self, sequence: Sequence) -> None:
        done = self._tables[sequence].num_tokens
        sequence.outbox.append(Progress("prefill", done, len(sequence.prompt_ids), "reading the prompt"))

    def _stats(self, sequence: Sequence) -> Stats:
        assert sequence.started_at is not None and sequence.first_token_at is not None
        experts, (needed, held) = self._runner.experts, sequence.experts_before
        needed, held = experts.num_needed - needed, experts.num_held - held
        return Stats(
            load_s=self._load_s,
            prefill_s=sequence.first_token_at - sequence.started_at,
            decode_s=time.perf_counter() - sequence.first_token_at if sequence.decode_sweeps else 0.0,
            decode_sweeps=sequence.decode_sweeps,
            disk_bytes=self._runner.nbytes_read - sequence.nbytes_read_before,
            peak_ram_bytes=system.peak_resident_nbytes(),
            expert_hit_rate=held / needed if needed else None,
            drafted_tokens=sequence.drafted_tokens,
            accepted_tokens=sequence.accepted_tokens,
        )

    def _end(self, sequence: Sequence, last: Finished | Exception) -> None:
        """Its state is sound unless the model or the machine has failed."""
        self._scheduler.remove(sequence, keep=isinstance(last, Finished | UsageError))
        sequence.outbox.append(last)
