"""The engine loop: schedule a batch, run one sweep, and hand its logits to the sequences."""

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
from offload.executor.runner import Runner
from offload.executor.sweep import SweepCancelled
from offload.memory.kv_manager import PagePool, pool_of
from offload.memory.placement import Placement
from offload.ops.batch import Batch, Segment
from offload.ops.device import Tier
from offload.outputs import Finished, Progress, Reply, Stats, Usage
from offload.planner.plan import Plan
from offload.tokenizer.token_reuse import Transcript

_LOAD_REPORT_INTERVAL_S = 0.2


class TierUsage(NamedTuple):
    budget_nbytes: int | None  # None for the disk
    weight_nbytes: int
    cache_nbytes: int  # KV and recurrent state, of requests and of cached prefixes


class EngineStatus(NamedTuple):
    num_running: int
    num_waiting: int
    max_running: int
    num_prefixes: int
    tiers: Mapping[Tier, TierUsage]
    failure: str | None  # the last sweep's error
    # The rest are totals since the engine started.
    num_sweeps: int
    computed_tokens: int  # prompt tokens that were prefilled
    cached_tokens: int  # prompt tokens that the prefix cache supplied
    generated_tokens: int
    nbytes_read: int
    drafted_tokens: int
    accepted_tokens: int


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
        self._runner = runner
        self._kv_manager = runner.kv_manager
        self._speculator = speculator
        self._load_s = load_s
        self._counts = Counter[str]()
        self._prefix_cache = PrefixCache(runner, prompt_cache)
        self._scheduler = Scheduler(runner, self._prefix_cache, speculator)
        self._output_processor = OutputProcessor(runner, self._prefix_cache, vocab_size, self._counts)
        self._failure: str | None = None
        self._memory_snapshot = (
            runner.costs.placement,
            self._kv_manager.num_used_pages,
        )  # for `status` on other threads

    @property
    def idle(self) -> bool:
        return not (self._scheduler.waiting or self._scheduler.running)

    @property
    def max_running(self) -> int:
        return self._runner.plan.max_running

    @property
    def transcripts(self) -> list[Transcript]:
        """The transcripts of the replies whose state is cached, or will be."""
        running = [sequence.transcript for sequence in self._scheduler.running[:] if sequence.cache_prompt]
        return running + self._prefix_cache.transcripts

    @property
    def status(self) -> EngineStatus:
        return EngineStatus(
            num_running=len(self._scheduler.running),
            num_waiting=len(self._scheduler.waiting),
            max_running=self.max_running,
            num_prefixes=len(self._prefix_cache),
            tiers=_tier_usage(self._runner.plan, *self._memory_snapshot),
            failure=self._failure,
            num_sweeps=self._scheduler.num_sweeps,
            computed_tokens=self._counts["computed"],
            cached_tokens=self._counts["cached"],
            generated_tokens=self._counts["generated"],
            nbytes_read=self._runner.nbytes_read,
            drafted_tokens=self._counts["drafted"],
            accepted_tokens=self._counts["accepted"],
        )

    def submit(self, sequence: Sequence) -> None:
        assert sequence.max_total_tokens <= self._runner.plan.context
        self._scheduler.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """Cancel a sequence, but cache its state. A sweep that serves no other stops at its next unit."""
        sequence.cancelled = True

    def cancel_all(self) -> None:
        for sequence in (*self._scheduler.waiting, *self._scheduler.running):
            self.cancel(sequence)

    def step(self) -> None:
        """Run one sweep, or wait briefly for weights, and put the events in the sequences' outboxes."""
        scheduler = self._scheduler
        try:
            scheduler.admit()
            for sequence in scheduler.waiting[:]:
                if not sequence.outbox:
                    queued = Progress("queue", 0, len(sequence.prompt_ids), "waiting for other requests")
                    sequence.outbox.append(queued)
            if scheduler.running and self._prepare_sweep():
                self._sweep()
        except SweepCancelled:
            pass
        except Exception as error:
            self._failure = str(error) or type(error).__name__
            self._prefix_cache.clear()  # A page that the prefixes share may be half written.
            # If nothing is running, the error came from starting a sequence, and would come again.
            for sequence in scheduler.running[:] or scheduler.waiting[:]:
                self._finish(sequence, error)
        self._memory_snapshot = self._runner.costs.placement, self._kv_manager.num_used_pages

    def _prepare_sweep(self) -> bool:
        """Return whether to sweep now. If any sequence is new, only report its progress in this step."""
        starting = [sequence for sequence in self._scheduler.running if sequence.started_at is None]
        if not starting:
            return True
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
                self._counts["cached"] += sequence.cached_tokens
                self._report_prefill(sequence)
        return False

    def _sweep(self) -> None:
        segments = self._scheduler.schedule()
        trees = self._speculator.propose(segments) if self._speculator else {}
        for sequence, tree in trees.items():
            if len(tree.nodes) > 1:
                segments[sequence] = tree.segment(segments[sequence])
        batch = Batch.pack(list(segments.values()))
        logits = self._runner.run(batch, lambda: all(sequence.cancelled for sequence in segments))
        self._scheduler.num_sweeps += 1
        self._failure = None
        start = 0
        for sequence, segment in segments.items():
            rows = logits[start : start + len(segment.outputs)]
            start += len(segment.outputs)
            try:
                self._advance(sequence, segment, rows, trees.get(sequence))
            except Exception as error:  # Its own logits or its `stop_when` failed, so the others go on.
                self._finish(sequence, error)
            except BaseException:
                self._finish(sequence, OffloadError("The reply was interrupted."))
                raise
        if self._speculator:
            self._speculator.learn(trees.values())

    def _advance(
        self, sequence: Sequence, segment: Segment, logits: LogitRows, tree: DraftTree | None
    ) -> None:
        if sequence.first_token_at is not None:
            sequence.decode_sweeps += 1
        if tree and segment.parents:
            self._output_processor.verify_tree(sequence, segment, logits, tree)
        else:
            self._output_processor.process_chain(sequence, segment, logits, tree)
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

    def _report_prefill(self, sequence: Sequence) -> None:
        done = self._kv_manager[sequence].num_tokens
        sequence.outbox.append(Progress("prefill", done, len(sequence.prompt_ids), "reading the prompt"))

    def _stats(self, sequence: Sequence) -> Stats:
        assert sequence.started_at is not None and sequence.first_token_at is not None
        expert_lookups = self._runner.experts.num_needed - sequence.expert_lookups_before
        expert_hits = self._runner.experts.num_held - sequence.expert_hits_before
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
        sequence.outbox.append(outcome)


def _tier_usage(plan: Plan, placement: Placement, num_pages: Mapping[PagePool, int]) -> dict[Tier, TierUsage]:
    budgets = {tier: budget.nbytes for tier, budget in plan.request.budgets.items()}
    weights = placement.weight_nbytes(plan.spec)
    cache = Counter[Tier]()
    for layout, home in zip(plan.layout.layers, placement.cache.homes, strict=True):
        cache[home.tier] += num_pages[pool_of(layout)] * layout.page_nbytes
    return {tier: TierUsage(budgets.get(tier), weights[tier], cache[tier]) for tier in plan.ledgers}
