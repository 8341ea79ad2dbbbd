"""The cases that hold the planner to its word, on the CPU."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import giants, shaped
from benchmarks.bench import MEDIUM, Bench
from benchmarks.measure import run
from benchmarks.rows import Row

_CONTEXT = "--context", 1024


def predictions(bench: Bench) -> Iterator[Row]:
    """`offload plan` against runs of the 1.7B and the 32B, at three budgets each."""
    run([sys.executable, "-m", "offload", "doctor", "--device", "cpu", "--threads", bench.peer.num_threads])
    for name, model, prompt_tokens, max_tokens, budgets in (
        ("1.7B", bench.gguf(MEDIUM), 512, 64, ("500M", "1G", "2G")),
        ("32B", bench.grown(), 128, 7, ("2G", "8G", "16G")),
    ):
        for ram in budgets:
            flags = *_CONTEXT, "--max-tokens", max_tokens
            plan = bench.plan(model, *flags, "--prompt-tokens", prompt_tokens, ram=ram)
            done = bench.generate(model, bench.prompt(prompt_tokens), "--raw", *flags, ram=ram)
            for phase, rate in (("prefill", done.prefill_rate), ("decode", done.decode_rate)):
                case = f"{name}, `--ram {ram}`, predicted {phase}"
                yield Row(case, "tok/s", plan[f"{phase}_tokens_per_s"], "measured", rate, (0.7, 1.3))


def planning(bench: Bench) -> Iterator[Row]:
    """`offload plan` for a 70B and for two giant MoE models, from the command to its end."""
    with tempfile.TemporaryDirectory() as folder:
        model = shaped.write_hollow_gguf(shaped.LLAMA_70B, Path(folder) / "70B.gguf")
        for policy in ("latency", "throughput"):
            seconds = _planning_s(model, "--policy", policy)
            yield Row(f"Planning a 70B for {policy}", "s", seconds, target=(None, 2))
        for title, model in giants.published(Path(folder)):
            yield Row(f"Planning {title}", "s", _planning_s(model), target=(None, 5))


def _planning_s(model: Path, *flags: str) -> float:
    command = [sys.executable, "-m", "offload", "plan", str(model), "--hardware", "rtx-3060-12g", *flags]
    return statistics.median(run(command).seconds for _ in range(3))
