"""The loop itself."""

import time
from collections import Counter

from offload import system
from offload.engine.drafting.speculator import Speculator
from offload.engine.drafting.tree import Tree
from offload.engine.harvest import Harvest, Rows
from offload.engine.prefixes import PrefixCache
from offload.engine.prompt_folder import PromptFolder
from offload.engine.runner import Abandoned, Runner
from offload.engine.scheduler import Scheduler
from offload.engine.sequence import Sequence
from offload.engine.status import Status, tier_uses
from offload.errors import OffloadError, UsageError
from offload.events import Finished, Progress, Reply, Stats, Usage
from offload.spec.batch import Batch, Segment
from offload.text.adoption import Transcript

_LOAD_REPORT_S = 0.2


class Engine:
    """One thread at a time calls `step`. Any thread may use the rest."""

    def __init__(
        self,
        runner: Runner,
        vocab_size: int,
        load_s: float,
        folder: PromptFolder | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self._runner, self._tables, self._speculator = runner, runner.state.tables, speculator
        self._load_s, self._counts = load_s, Counter[str]()
        self._prefixes = PrefixCache(runner, folder)
        self._scheduler = Scheduler(runner, self._prefixes, speculator)
        self._harvest = Harvest(runner, self._prefixes, vocab_size, self._counts)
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
    def status(self) -> Status:
        runner, scheduler, counts = self._runner, self._scheduler, self._counts
        return Status(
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
        except Abandoned:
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

    def _advance(self, sequence: Sequence, segment: Segment, logits: Rows, tree: Tree | None) -> None:
        sequence.decode_sweeps += sequence.first_token_at is not None
        if tree and segment.parents:
            self._harvest.tree(sequence, segment, logits, tree)
        else:
            self._harvest.chain(sequence, segment, logits, tree)
        gate = sequence.gate
        if gate.finish_reason:
            usage = Usage(len(sequence.prompt_ids), len(gate.token_ids), sequence.cached_tokens)
            stats, calls = self._stats(sequence), tuple(gate.tool_calls)
            reply = Reply(gate.text, gate.token_ids, gate.finish_reason, usage, stats, gate.reasoning, calls)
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
