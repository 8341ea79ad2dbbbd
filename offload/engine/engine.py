"""The engine's step: schedule a batch, extend it by speculation, run one sweep, and process its logits.

The scheduler, the prefix cache and the output processor only decide. The engine has the runner and the prompt
cache carry that out.
"""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass
from typing import NamedTuple

from offload import system
from offload.engine.output_processor import LogitRows, OutputProcessor, TokenCounts
from offload.engine.prefix_cache import PrefixCache
from offload.engine.prompt_cache.cache import PromptCache
from offload.engine.scheduler import PrefixLoad, Scheduler, SchedulerConfig
from offload.engine.sequence import Sequence
from offload.engine.speculative.speculator import Speculator
from offload.engine.speculative.tree import DraftTree
from offload.errors import OffloadError, UsageError
from offload.executor.runner import Runner
from offload.executor.sweep import SweepCancelled
from offload.layers.base import parts_of
from offload.memory.kv_manager import KVUsage, PagePool
from offload.memory.placement import Placement
from offload.ops.batch import Batch, Segment
from offload.ops.device import Tier
from offload.outputs import Finished, Progress, Reply, Stats, Usage
from offload.planner.plan import Plan
from offload.planner.work import ONE_TOKEN
from offload.tokenizer.token_reuse import Transcript

logger = logging.getLogger(__name__)

_LOAD_REPORT_INTERVAL_S = 0.2


class TierUsage(NamedTuple):
    budget_nbytes: int | None  # None for the disk
    weight_nbytes: int
    cache_nbytes: int  # KV and recurrent state, of requests and of cached prefixes


@dataclass(kw_only=True)
class EngineStatus(TokenCounts):
    num_running: int
    num_waiting: int
    max_running: int
    num_prefixes: int
    tiers: Mapping[Tier, TierUsage]
    failure: str | None  # the last sweep's error
    num_sweeps: int
    nbytes_read: int


class Engine:
    """Runs the submitted sequences. One thread at a time calls `step`; any thread may use the rest."""

    def __init__(
        self,
        runner: Runner,
        vocab_size: int,
        load_s: float,
        prompt_cache: PromptCache | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        plan = self._plan = runner.plan
        self.max_running = plan.max_running
        self._runner = runner
        self._kv_manager = runner.kv_manager
        self._experts = runner.experts
        self._prompt_cache = prompt_cache
        self._speculator = speculator
        self._load_s = load_s
        self._counts = TokenCounts()
        disk_entries = prompt_cache.own_entries if prompt_cache else tuple
        self._prefix_cache = PrefixCache(self._kv_manager, runner, plan.context, disk_entries)
        goal = plan.request.policy.goal
        config = SchedulerConfig(plan.max_running, plan.tuning.sweep_tokens, plan.max_outputs, goal)
        on_remove = speculator.release if speculator else None
        self._scheduler = Scheduler(config, self._kv_manager, self._prefix_cache, runner, on_remove)
        can_rewind = not plan.layout.counts_sequences
        self._output_processor = OutputProcessor(vocab_size, self._counts, can_rewind=can_rewind)
        self._failure: str | None = None
        self._ram_limit = plan.arena_nbytes(Tier.CPU)
        self._is_short_of_ram = False
        self._memory_snapshot = runner.costs, self._kv_manager.usage  # for other threads

    @property
    def idle(self) -> bool:
        return not (self._scheduler.waiting or self._scheduler.running)

    @property
    def transcripts(self) -> list[Transcript]:
        """The transcripts of the replies whose state is cached, or will be."""
        running = [sequence.transcript for sequence in self._scheduler.running[:] if sequence.cache_prompt]
        return running + self._prefix_cache.transcripts

    @property
    def status(self) -> EngineStatus:
        costs, usage = self._memory_snapshot
        return EngineStatus(
            num_running=len(self._scheduler.running),
            num_waiting=len(self._scheduler.waiting),
            max_running=self.max_running,
            num_prefixes=len(self._kv_manager.prefixes),
            tiers=_tier_usage(self._plan, costs.placement, usage),
            failure=self._failure,
            num_sweeps=self._scheduler.num_sweeps,
            nbytes_read=self._runner.nbytes_read,
            **vars(self._counts),
        )

    @property
    def decode_bottleneck(self) -> str:
        """The resource that is predicted to limit the longest reply under way, or else a new one."""
        costs, _ = self._memory_snapshot
        num_past = max((sequence.num_tokens for sequence in self._scheduler.running[:]), default=0)
        return costs.rounded_cost(ONE_TOKEN._replace(num_past=num_past)).bottleneck

    def submit(self, sequence: Sequence) -> None:
        assert sequence.max_total_tokens <= self._plan.context
        self._scheduler.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """Cancel a sequence, but cache its state. A sweep that serves no other stops within about a layer."""
        sequence.cancelled = True

    def cancel_all(self) -> None:
        for sequence in (*self._scheduler.waiting, *self._scheduler.running):
            self.cancel(sequence)

    def step(self) -> None:
        """Run one sweep, or wait briefly for weights, and put the events in the sequences' outboxes."""
        try:
            self._adopt_ram_limit()
            self._admit()
            segments = self._scheduler.schedule()
            if segments and not self._start_new_sequences():
                may_reserve = not self._scheduler.waiting  # Waiting requests get the room first.
                trees = self._speculator.extend(segments, may_reserve) if self._speculator else {}
                logits = self._execute(segments)
                self._process_outputs(segments, logits, trees)
        except SweepCancelled:
            pass
        except Exception as error:
            self._failure = str(error) or type(error).__name__
            self._kv_manager.release_prefixes()  # A page that the prefixes share may be half written.
            # If nothing is running, the error came from starting a sequence, and would come again.
            for sequence in self._scheduler.running[:] or self._scheduler.waiting[:]:
                self._finish(sequence, error)
        self._memory_snapshot = self._runner.costs, self._kv_manager.usage

    def preload(self) -> bool:
        """Load a little of what has room in memory, and return whether there was any."""
        if self._failure:  # Reads that began now might fail too, and so fail a request that comes much later.
            return False
        self.follow_free_ram()
        if self._runner.prepare(_LOAD_REPORT_INTERVAL_S):
            return True
        with self._runner.working():
            return self._experts.fill()

    def follow_free_ram(self) -> None:
        """Give up weights, or take them back, while nobody steps. One thread at a time does either."""
        self._adopt_ram_limit()
        if not self._scheduler.running:
            self._scheduler.schedule()  # With nothing to run, this only compacts the KV cache.
        self._runner.arrange()
        self._memory_snapshot = self._runner.costs, self._kv_manager.usage

    def _adopt_ram_limit(self) -> None:
        self._runner.adopt_ram_limit()
        limit = self._runner.ram_limit  # A sweep may have adopted it already.
        if limit == self._ram_limit:
            return
        has_risen = limit > self._ram_limit
        self._ram_limit = limit
        self._prefix_cache.trim(costs_changed=True)
        placement = self._runner.costs.placement
        streamed, planned = (
            each.weight_nbytes(self._plan.spec)[Tier.DISK]
            for each in (placement, self._runner.plan.place(*placement.cache.capacity))
        )
        if streamed > planned and not self._is_short_of_ram:
            logger.warning("Free memory is low, so more of the weights are read from disk until it is back.")
            self._is_short_of_ram = True
        elif streamed <= planned and has_risen and self._is_short_of_ram:
            logger.info("Memory is free again, so the weights return to it.")
            self._is_short_of_ram = False

    def _admit(self) -> None:
        """Let sequences leave and join, and save and load the prefixes that this calls for."""
        while load := self._scheduler.admit():
            self._save_prefixes()  # The load may evict them.
            self._load_prefix(load)
        self._save_prefixes()
        for sequence in self._scheduler.waiting[:]:
            if not sequence.outbox:
                queued = Progress("queue", 0, len(sequence.prompt_ids), "waiting for other requests")
                sequence.outbox.append(queued)

    def _start_new_sequences(self) -> bool:
        """Return whether any sequence is new. If so, this step only loads weights and reports progress."""
        starting = [sequence for sequence in self._scheduler.running if sequence.started_at is None]
        if not starting:
            return False
        start = time.perf_counter()
        loading = self._runner.prepare(_LOAD_REPORT_INTERVAL_S)
        self._load_s += time.perf_counter() - start
        for sequence in starting:
            if loading:
                sequence.outbox.append(Progress("load", *loading, "loading weights"))
            else:
                sequence.started_at = time.perf_counter()
                sequence.nbytes_read_before = self._runner.nbytes_read
                sequence.cached_tokens = self._kv_manager[sequence].num_tokens
                self._counts.cached_tokens += sequence.cached_tokens
                self._report_prefill(sequence)
        return True

    def _execute(self, segments: Mapping[Sequence, Segment]) -> LogitRows:
        batch = Batch.pack(list(segments.values()))
        logits = self._runner.execute(batch, lambda: all(sequence.cancelled for sequence in segments))
        self._scheduler.num_sweeps += 1
        self._failure = None
        return logits

    def _process_outputs(
        self, segments: Mapping[Sequence, Segment], logits: LogitRows, trees: Mapping[Sequence, DraftTree]
    ) -> None:
        start = 0
        for sequence, segment in segments.items():
            rows = logits[start : start + len(segment.outputs)]
            start += len(segment.outputs)
            if sequence.first_token_at is None:
                sequence.expert_lookups_before = self._experts.num_needed
                sequence.expert_hits_before = self._experts.num_held
            try:
                path = self._output_processor.process(sequence, segment, rows, trees.get(sequence))
                self._update(sequence, segment, path)
            except Exception as error:  # Its own logits or its `stop_when` failed, so the others go on.
                self._finish(sequence, error)
            except BaseException:
                self._finish(sequence, OffloadError("The reply was interrupted."))
                raise
        if self._speculator:
            self._speculator.learn(trees.values())

    def _update(self, sequence: Sequence, segment: Segment, path: SequenceOf[int]) -> None:
        """Commit a path through the segment, cache the snapshots that are due, and finish an ended reply."""
        self._runner.commit(sequence, path)
        if sequence.snapshot_lengths:
            self._prefix_cache.insert_snapshots(sequence, segment)
            self._save_prefixes()
        stop_checker = sequence.stop_checker
        if stop_checker.finish_reason:
            reply = Reply(
                stop_checker.text,
                stop_checker.token_ids,
                stop_checker.finish_reason,
                Usage(len(sequence.prompt_ids), len(stop_checker.token_ids), sequence.cached_tokens),
                self._stats(sequence),
                stop_checker.reasoning,
                tuple(stop_checker.tool_calls),
            )
            self._finish(sequence, Finished(reply))
        elif sequence.first_token_at is None:
            self._report_prefill(sequence)

    def _load_prefix(self, load: PrefixLoad) -> None:
        assert self._prompt_cache
        sequence, num_tokens = load
        table = self._kv_manager.begin_load(sequence, num_tokens)
        self._runner.prepare(timeout_s=0)  # This makes room in memory for the new pages.
        token_ids = sequence.transcript.token_ids[: sequence.first_output]
        with self._runner.working():
            if self._prompt_cache.load(token_ids, table, self._runner.kv_cache):
                self._kv_manager.finish_load(sequence, sequence.token_ids(0, num_tokens))

    def _save_prefixes(self) -> None:
        while self._prefix_cache.unsaved:
            prefix = self._prefix_cache.unsaved.pop(0)
            if self._prompt_cache and (table := self._kv_manager.prefixes.get(prefix)):
                self._runner.copy_pages()
                with self._runner.working():
                    self._prompt_cache.save(prefix.transcript, table, self._runner.kv_cache)

    def _report_prefill(self, sequence: Sequence) -> None:
        done = self._kv_manager[sequence].num_tokens
        sequence.outbox.append(Progress("prefill", done, len(sequence.prompt_ids), "reading the prompt"))

    def _stats(self, sequence: Sequence) -> Stats:
        assert sequence.started_at is not None and sequence.first_token_at is not None
        expert_lookups = self._experts.num_needed - sequence.expert_lookups_before
        expert_hits = self._experts.num_held - sequence.expert_hits_before
        return Stats(
            load_s=self._load_s,
            prefill_s=sequence.first_token_at - sequence.started_at,
            decode_s=time.perf_counter() - sequence.first_token_at if sequence.decode_sweeps else 0.0,
            decode_sweeps=sequence.decode_sweeps,
            disk_bytes=self._runner.nbytes_read - sequence.nbytes_read_before,
            peak_ram_bytes=system.peak_resident_nbytes(),
            expert_hit_rate=expert_hits / expert_lookups if expert_lookups else None,
            drafted_tokens=sequence.drafted_tokens,
            accepted_tokens=sequence.accepted_tokens,
        )

    def _finish(self, sequence: Sequence, outcome: Finished | Exception) -> None:
        # Any other error means that the model or the machine failed, so the state cannot be trusted.
        self._scheduler.remove(sequence, cache_state=isinstance(outcome, Finished | UsageError))
        self._save_prefixes()
        sequence.outbox.append(outcome)


def _tier_usage(plan: Plan, placement: Placement, usage: KVUsage) -> dict[Tier, TierUsage]:
    budgets = {tier: budget.nbytes for tier, budget in plan.request.budgets.items()}
    weights = placement.weight_nbytes(plan.spec)
    cache = Counter[Tier]()
    for layout, home in zip(plan.layout.layers, placement.cache.homes, strict=True):
        for part in parts_of(layout):
            cache[home.tier] += usage.num_pages[PagePool.of(part)] * part.page_nbytes
    return {tier: TierUsage(budgets.get(tier), weights[tier], cache[tier]) for tier in plan.ledgers}
