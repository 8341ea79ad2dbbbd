"""The cases for one request to a dense model. Each runs offload and its peer in turn, on the same file."""

import re
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence

from benchmarks.bench import AVX2_ENV, MEDIUM, QUESTION, SMALL, Bench
from benchmarks.measure import disk_bytes_per_s, run
from benchmarks.rows import Row, budget_used, headline
from offload.checkpoint.locate import open_checkpoint
from offload.sizes import GIB, MIB, parse_size

_CONTEXT = "--context", 1024
_ROUNDS = 3
_RAM, _TIGHT_RAM = "8G", "2G"
_PROMPT_TOKENS, _SHORT_PROMPT_TOKENS = 512, 16
_NUM_TOKENS = 13  # of each reply from the 32B
# Repacking would copy the weights out of the mapped file, and be killed at the cap.
_PEER_CAPPED = "--repack", 0, "-fa", 1, "-r", 1

_Side = tuple[float, int]  # a figure, and the peak memory of its run


def start(bench: Bench) -> Iterator[Row]:
    """The time from typing a command to its end."""
    model = bench.gguf(MEDIUM)
    prompt = bench.prompt(_SHORT_PROMPT_TOKENS)
    bench.generate(model, prompt, "--max-tokens", 2)  # This compiles the kernels.
    ours, peer = [], {repack: list[_Side]() for repack in (0, 1)}
    for _ in range(_ROUNDS):
        done = bench.generate(model, prompt, "--raw", *_CONTEXT, "--max-tokens", 1)
        ours.append((done.seconds, done.peak_nbytes))
        for repack, sides in peer.items():
            flags = "--no-warmup", "--repack", repack, "-r", 1, "-p", _SHORT_PROMPT_TOKENS, "-n", 0
            timed = bench.peer.bench(model, *flags)
            sides.append((timed.seconds, timed.peak_nbytes))
    yield headline(
        "1.7B, start-up to first token", _median(ours), min(map(_median, peer.values())), None, unit="s"
    )

    command = [sys.executable, "-m", "offload", "--help"]
    yield Row(
        "`--help`", "s", statistics.median(run(command).seconds for _ in range(_ROUNDS)), target=(None, 0.3)
    )
    small = open_checkpoint(SMALL).path
    with tempfile.TemporaryDirectory() as cache:
        for name, limit_s in (("compiling kernels", 30), ("kernels cached", 5)):
            done = bench.generate(small, QUESTION, "--max-tokens", 1, env={"OFFLOAD_CACHE": cache})
            yield Row(f"First token of the 135M, {name}", "s", done.seconds, target=(None, limit_s))


def resident(bench: Bench) -> Iterator[Row]:
    """The 1.7B in memory."""
    yield from _resident(bench, "1.7B in memory", {}, {}, _ROUNDS)


def avx2(bench: Bench) -> Iterator[Row]:
    """The 1.7B in memory, with both sides limited to AVX2."""
    for row in _resident(bench, "1.7B in memory, AVX2", AVX2_ENV, bench.peer.avx2_env(), 1):
        yield row._replace(target=(None, None), is_headline=False)


def _resident(
    bench: Bench, name: str, env: dict[str, str], peer_env: dict[str, str], num_rounds: int
) -> Iterator[Row]:
    model = bench.gguf(MEDIUM)
    prompt = bench.prompt(_PROMPT_TOKENS)
    flags = "--raw", *_CONTEXT, "--max-tokens"
    prefills, decodes, peer = [], [], []
    for _ in range(num_rounds):
        done = bench.generate(model, prompt, *flags, 1, env=env)
        prefills.append((done.prefill_rate, done.peak_nbytes))
        done = bench.generate(model, "The", *flags, 65, env=env)
        decodes.append((done.decode_rate, done.peak_nbytes))
        peer.append(
            bench.peer.bench(model, "-fa", "0,1", "-r", 1, "-p", _PROMPT_TOKENS, "-n", 64, env=peer_env)
        )
    theirs = _median([(each.decode_rate, each.peak_nbytes) for each in peer])
    yield headline(f"{name}, decode", _median(decodes), theirs, least_ratio=0.85)
    theirs = _median([(each.prefill_rate, each.peak_nbytes) for each in peer])
    yield headline(f"{name}, prefill", _median(prefills), theirs, least_ratio=2)


def _median(sides: Sequence[_Side]) -> _Side:
    return sorted(sides)[len(sides) // 2]


def streamed(bench: Bench) -> Iterator[Row]:
    """The 32B decoding under caps of 8 and 2 GiB."""
    small = bench.gguf(MEDIUM)
    model = bench.grown()
    flags = *_CONTEXT, "--max-tokens", _NUM_TOKENS
    in_memory = bench.generate(small, QUESTION, *_CONTEXT, "--max-tokens", 64)
    compute_s = model.stat().st_size / small.stat().st_size / in_memory.decode_rate
    bench.generate(model, "The", "--raw", *_CONTEXT, "--max-tokens", 2, ram=_RAM)  # This compiles the reader.

    rate_before = disk_bytes_per_s(model)
    ours = bench.generate(model, QUESTION, *flags, ram=_RAM)
    disk_rate = (rate_before + disk_bytes_per_s(model)) / 2
    peer = bench.peer.bench(model, *_PEER_CAPPED, "-p", 0, "-n", 3, cap_nbytes=parse_size(_RAM))
    yield headline(
        "32B in 8 GiB, decode",
        (ours.decode_rate, ours.peak_nbytes),
        (peer.decode_rate, peer.peak_nbytes),
        least_ratio=3,
        note=f"drive: {disk_rate / 1e9:.1f} GB/s",
    )
    yield budget_used("32B in 8 GiB, decode", ours.peak_nbytes, _RAM)
    # This is what the plan says that it streams, so that a wasted read counts against us.
    sweep_nbytes = parse_size(re.findall(r"; (.*) stream from disk", ours.notices)[0])
    floor_s = max(sweep_nbytes / disk_rate, compute_s)
    note = f"{sweep_nbytes / 1e9:.1f} GB to read, {compute_s:.2f} s to compute"
    yield Row("32B in 8 GiB, a sweep", "s", 1 / ours.decode_rate, "floor", floor_s, (None, 1.2), note)

    tight = bench.generate(model, QUESTION, *flags, ram=_TIGHT_RAM)
    yield Row("32B in 2 GiB, decode", "tok/s", tight.decode_rate)
    yield budget_used("32B in 2 GiB, decode", tight.peak_nbytes, _TIGHT_RAM)
    replies = zip(*(each.reply["token_ids"] for each in (tight, ours, in_memory)), strict=False)
    num_agreeing = sum(len(set(token_ids)) == 1 for token_ids in replies)
    yield Row("Both budgets and the 1.7B agree", "tokens", num_agreeing, target=(_NUM_TOKENS, None))


def streamed_prompt(bench: Bench) -> Iterator[Row]:
    """The 32B reading a prompt under a cap of 8 GiB."""
    name = "32B in 8 GiB, prefill"
    model = bench.grown()
    ours = bench.generate(
        model, bench.prompt(_PROMPT_TOKENS), "--raw", *_CONTEXT, "--max-tokens", 1, ram=_RAM
    )
    flags = *_PEER_CAPPED, "--no-warmup", "-p", _PROMPT_TOKENS, "-n", 0
    peer = bench.peer.bench(model, *flags, cap_nbytes=parse_size(_RAM))
    yield headline(
        name, (ours.prefill_rate, ours.peak_nbytes), (peer.prefill_rate, peer.peak_nbytes), least_ratio=2
    )
    yield budget_used(name, ours.peak_nbytes, _RAM)
    yield Row(f"{name}, with loading", "s", ours.seconds, "llama.cpp", peer.seconds)


def accelerate(bench: Bench) -> Iterator[Row]:
    """The 1.7B in bfloat16 under a cap of 2 GiB, beside transformers with accelerate."""
    name = "1.7B bf16 in 2 GiB, decode"
    model = open_checkpoint(MEDIUM).path
    ours = bench.generate(model, QUESTION, *_CONTEXT, "--max-tokens", 17, ram="2G")
    command = [sys.executable, "-m", "benchmarks.accelerate_peer", model, 16, 4, 1300 * MIB]
    peer_rate = float(run(command, cap_nbytes=2 * GIB, cold=model).stdout)
    yield Row(name, "tok/s", ours.decode_rate, "accelerate", peer_rate)
    yield budget_used(name, ours.peak_nbytes, "2G")
