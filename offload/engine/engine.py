"""The loop itself."""

import time

import numpy as np

from offload import system
from offload.engine.runner import Abandoned, Runner
from offload.engine.scheduler import Scheduler
from offload.engine.sequence import Sequence
from offload.errors import OffloadError
from offload.events import Finished, Progress, Reply, Stats, Usage
from offload.spec.batch import Batch

_LOAD_REPORT_S = 0.2


class Engine:
    """One thread at a time calls `step`. Any thread may `submit` and `cancel`."""

    def __init__(self, runner: Runner, vocab_size: int, load_s: float) -> None:
        self._runner = runner
        self._vocab_size = vocab_size  # the tokenizer's: ids beyond it only pad the head
        self._load_s = load_s
        self._scheduler = Scheduler(runner.state.tables, runner.plan.max_outputs)

    transcripts = ()

    def submit(self, sequence: Sequence) -> None:
        assert sequence.max_total_tokens <= self._runner.plan.context
        self._scheduler.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """A sweep that serves nobody else stops at its next unit. The pages are free for the next step."""
        sequence.cancelled = True

    def cancel_all(self) -> None:
        for sequence in (*self._scheduler.waiting, *self._scheduler.running):
            self.cancel(sequence)

    def step(self) -> None:
        """Do one sweep, or the wait before it, and leave what came of it in the sequences' outboxes."""
        self._scheduler.admit()
        for sequence in list(self._scheduler.waiting):  # a copy, as another thread may be submitting
            if not sequence.outbox:
                sequence.outbox.append(
                    Progress("queue", 0, len(sequence.prompt_ids), "waiting for other requests")
                )
        if not self._scheduler.running:
            return
        try:
            if self._ready():
                self._sweep()
        except Abandoned:
            pass
        except Exception as error:
            for sequence in list(self._scheduler.running):
                self._end(sequence, error)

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
                sequence.started_at, sequence.nbytes_read_before = (
                    time.perf_counter(),
                    self._runner.nbytes_read,
                )
                self._report_prefill(sequence)
        return False

    def _sweep(self) -> None:
        # However many replies are under way, prompts go on too.
        busy_tokens = min(2 * len(self._scheduler.running), self._runner.plan.tuning.sweep_tokens)
        segments = self._scheduler.segments(max(self._runner.chunk_tokens, busy_tokens))
        batch = Batch.pack(list(segments.values()))
        logits = self._runner.run(batch, lambda: all(sequence.cancelled for sequence in segments))
        for sequence, segment in segments.items():
            try:
                self._runner.commit(sequence, range(len(segment.token_ids)))
                if segment.outputs:
                    self._advance(sequence, next(logits)[: self._vocab_size])
                else:
                    self._report_prefill(sequence)
            except Exception as error:  # its own logits or `stop_when`: the others go on
                self._end(sequence, error)
            except BaseException:
                self._end(sequence, OffloadError("The reply was interrupted."))
                raise

    def _advance(self, sequence: Sequence, logits: np.ndarray) -> None:
        if not np.isfinite(logits).all():
            raise OffloadError(
                "The model produced logits that are not finite. Its weights may be damaged; "
                "if they are not, try --dtype float32."
            )
        gate = sequence.gate
        if gate.token_ids:
            sequence.decode_sweeps += 1
        else:
            sequence.first_token_at = time.perf_counter()
            sequence.experts_before = self._runner.experts.num_needed, self._runner.experts.num_held
        if events := gate.admit(sequence.chooser(logits, gate)):
            sequence.outbox += events
        elif not gate.finish_reason:
            sequence.outbox.append(
                Progress("decode", len(gate.token_ids), gate.stopping.max_tokens, gate.why_silent)
            )
        if gate.finish_reason:
            usage = Usage(len(sequence.prompt_ids), len(gate.token_ids), cached_tokens=0)
            self._end(
                sequence,
                Finished(Reply(gate.text, gate.token_ids, gate.finish_reason, usage, self._stats(sequence))),
            )

    def _report_prefill(self, sequence: Sequence) -> None:
        done = self._runner.state.tables[sequence].num_tokens
        sequence.outbox.append(Progress("prefill", done, len(sequence.prompt_ids), "reading the prompt"))

    def _stats(self, sequence: Sequence) -> Stats:
        assert sequence.started_at is not None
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
        )

    def _end(self, sequence: Sequence, last: Finished | Exception) -> None:
        self._scheduler.remove(sequence)
        sequence.outbox.append(last)
