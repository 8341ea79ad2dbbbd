"""The cases of offline jobs. Throughput is generated tokens over the time of prefill and decoding."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.bench import SMALL, Bench
from benchmarks.kernels import products_per_s
from benchmarks.rows import Outcome, Row, budget_used
from offload.checkpoint.locate import open_checkpoint
from offload.sizes import GIB, MIB

_PEER_STEPS = 4  # of decoding, which stand for all. Later ones have a longer cache, and are no quicker
_CONTEXT = "--context", 1024


class Work(NamedTuple):
    prompt_tokens: int
    max_tokens: int

    def __str__(self) -> str:
        return f"{self.prompt_tokens} in, {self.max_tokens} out"

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.max_tokens

    def seconds(self, prefill_s: float, step_s: float) -> float:
        return prefill_s + (self.max_tokens - 1) * step_s


def batch_32b(bench: Bench) -> Iterator[Row]:
    """32 prompts for the grown 32B under a cap of 8 GiB."""
    model, work, count = bench.grown(), Work(32, 32), 32
    name, num_generated = f"32B in 8 GiB, {count} prompts of {work}", count * work.max_tokens
    before_s = _multiplying_s(bench, model, work, count)
    ours = _ours(bench, model, work, count, *_CONTEXT, ram="8G")
    ceiling = num_generated / min(before_s, _multiplying_s(bench, model, work, count))
    rate = num_generated / ours.reply["stats"]["run_s"]
    yield Row(f"{name}: share of the ceiling", "", rate / ceiling, target=(0.75, None))
    yield budget_used(name, ours.peak_nbytes, "8G")
    times = bench.peer.batched(model, count, work.prompt_tokens, _PEER_STEPS, work.context, 8 * GIB)
    yield Row(name, "tok/s", rate, "llama.cpp", num_generated / work.seconds(*times), (3, None))


def batch_scale(bench: Bench) -> Iterator[Row]:
    """Ten times the prompts, for the 135M with memory to spare."""
    model, flags = bench.gguf(SMALL, "Q8_0"), (*_CONTEXT, "--gpu-batch-size", 32)
    before, many, after = (_ours(bench, model, Work(16, 8), n, *flags, ram="4G") for n in (160, 1600, 160))
    few_s = (before.reply["stats"]["run_s"] + after.reply["stats"]["run_s"]) / 2
    name, few_nbytes = "135M, 1,600 prompts", max(before.peak_nbytes, after.peak_nbytes)
    yield Row(name, "s", many.reply["stats"]["run_s"], "160 prompts", few_s, (None, 11))
    yield Row(
        f"{name}: peak memory", "MiB", many.peak_nbytes / MIB, "160 prompts", few_nbytes / MIB, (None, 1.02)
    )


def _ours(bench: Bench, model: Path, work: Work, count: int, *flags: object, ram: str) -> Outcome:
    """On random tokens, as the peer is, so that no prefix is shared."""
    prompts = np.random.default_rng(0).integers(100, 49_000, (count, work.prompt_tokens)).tolist()
    outcome = bench.batch(model, prompts, "--max-tokens", work.max_tokens, *flags, ram=ram)
    assert outcome.reply["usage"]["completion_tokens"] == count * work.max_tokens
    return outcome


def _multiplying_s(bench: Bench, model: Path, work: Work, count: int) -> float:
    """The job's products alone, at the best rate of our kernels on weights in memory."""
    spec = open_checkpoint(model).spec()
    needs = [
        (linear.weight.format, count * num_tokens * linear.num_inputs * linear.num_outputs)
        for units, num_tokens in ((spec.body, work.context - 1), (spec.tail, work.max_tokens))
        for unit in units
        for linear in unit.linears
    ]
    rates = {format: products_per_s(format, bench.peer.num_threads) for format in dict(needs)}
    return sum(num_products / rates[format] for format, num_products in needs)
