"""The cases for mixtures of experts: a large one of random weights, and a small trained one."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import random_gguf
from benchmarks.bench import GRANITE, Bench, random_model
from benchmarks.llama_cpp import Timed
from benchmarks.measure import disk_bytes_per_s
from benchmarks.rows import Outcome, Row, budget_used, headline
from benchmarks.shaped import QWEN3_30B_A3B
from offload.checkpoint.locate import open_checkpoint
from offload.sizes import GIB, parse_size

_RAM = "8G"
_CONTEXT = "--context", 1024
_WARMING_TOKENS = 32  # of a prompt that asks for more experts than the cache can hold
_NUM_TOKENS = 128
_ROUNDS = 3
_PEER_TRIES = "-fa", "0,1", "-r", 1


def mixture(bench: Bench) -> Iterator[Row]:
    """The 30B-A3B decoding under a cap of 8 GiB, with near-uniform routing."""
    yield from _capped_decode(bench, "30B-A3B in 8 GiB", least_ratio=10, skewed=False)


def mixture_skewed(bench: Bench) -> Iterator[Row]:
    """The 30B-A3B decoding under a cap of 8 GiB, with routing as uneven as a trained model's."""
    for row in _capped_decode(bench, "Skewed 30B-A3B in 8 GiB", least_ratio=None, skewed=True):
        yield row._replace(is_headline=False)


def mixture_in_ram(bench: Bench) -> Iterator[Row]:
    """The 30B-A3B decoding in memory."""
    model = random_model(QWEN3_30B_A3B, bench.folder)
    _require_room_for(model)
    # The prompt loads every expert but those of the last layer, which routes only its last token.
    ours = _generate_random(bench, model, 256, 1 + _NUM_TOKENS, ram=None)
    assert ours.reply["stats"]["expert_hit_rate"] > 0.99
    peer = _peer_in_ram(bench, model, "-p", 0, "-n", 32, "-d", 256)
    yield Row(
        "30B-A3B in memory, decode", "tok/s", ours.decode_rate, "llama.cpp", peer.decode_rate, (1.25, None)
    )


def mixture_prompt(bench: Bench) -> Iterator[Row]:
    """The 30B-A3B reading a prompt under a cap of 8 GiB, beside llama.cpp with all in RAM."""
    name = "30B-A3B in 8 GiB, prefill"
    model = random_model(QWEN3_30B_A3B, bench.folder)
    ours = _generate_random(bench, model, prompt_tokens=512, max_tokens=1)
    # Its weights are loaded by then, and warming up would read the whole prompt a second time.
    peer = _peer_in_ram(bench, model, "--no-warmup", "-p", 512, "-n", 0)
    yield Row(name, "tok/s", ours.prefill_rate, "llama.cpp with all in RAM", peer.prefill_rate, (1.5, None))
    yield budget_used(name, ours.peak_nbytes, _RAM)


def granite(bench: Bench) -> Iterator[Row]:
    """Granite 1B-A400M decoding in memory, where the cost of launching kernels shows most."""
    model = bench.gguf(GRANITE)
    ours, peer = [], []
    for _ in range(_ROUNDS):
        ours.append(bench.generate(model, "The", "--raw", *_CONTEXT, "--max-tokens", 1 + _NUM_TOKENS))
        peer.append(bench.peer.bench(model, *_PEER_TRIES, "--repack", "0,1", "-p", 0, "-n", _NUM_TOKENS))
    mine = statistics.median(each.decode_rate for each in ours)
    theirs = statistics.median(each.decode_rate for each in peer)
    yield Row("Granite 1B-A400M in memory, decode", "tok/s", mine, "llama.cpp", theirs, (0.95, None))


def _capped_decode(bench: Bench, name: str, least_ratio: float | None, *, skewed: bool) -> Iterator[Row]:
    model = random_model(QWEN3_30B_A3B, bench.folder, skewed=skewed)
    _generate_random(bench, model, prompt_tokens=2, max_tokens=3)  # This compiles the kernels.
    ours = _generate_random(bench, model, _WARMING_TOKENS, 1 + _NUM_TOKENS)
    disk_rate = disk_bytes_per_s(model)
    # Repacking would copy the weights out of the mapped file, and be killed at the cap. Each try is long
    # enough to turn the page cache over, and the second starts with what the first left there.
    tries = *_PEER_TRIES, "--repack", 0, "-p", 0, "-n", 16
    peer = bench.peer.bench(model, *tries, cap_nbytes=parse_size(_RAM))
    sides = (ours.decode_rate, ours.peak_nbytes), (peer.decode_rate, peer.peak_nbytes)
    yield headline(f"{name}, decode", *sides, least_ratio)
    yield budget_used(f"{name}, decode", ours.peak_nbytes, _RAM)

    # Tokens choose independently here, so no policy does better than one that holds the most used experts.
    experts = bench.plan(model, *_CONTEXT, ram=_RAM)["experts"]
    hit_rate = ours.reply["stats"]["expert_hit_rate"]
    share = experts["cached"]["cpu"] / experts["total"]
    best = random_gguf.best_hit_rate(share) if skewed else share
    note = f"{share:.0%} of the experts cached"
    yield Row(f"{name}, hit rate", "", hit_rate, "the best possible", best, (0.85, 1.15), note)
    missed_nbytes = (1 - hit_rate) * _routed_nbytes(model)
    note = f"{missed_nbytes / 1e6:.0f} MB to read at {disk_rate / 1e9:.1f} GB/s"
    yield Row(f"{name}, a token", "s", 1 / ours.decode_rate, "floor", missed_nbytes / disk_rate, note=note)


def _routed_nbytes(model: Path) -> int:
    """Return the size of the experts that one token chooses."""
    checkpoint = open_checkpoint(model)
    spec = checkpoint.spec()
    return sum(each.routing.top_k * each.experts.nbytes for each in spec.moe_layers)


def _generate_random(
    bench: Bench, model: Path, prompt_tokens: int, max_tokens: int, ram: str | None = _RAM
) -> Outcome:
    flags = "--raw", *_CONTEXT, *random_gguf.SAMPLING, "--max-tokens", max_tokens
    return bench.generate(model, random_gguf.prompt(QWEN3_30B_A3B, prompt_tokens), *flags, ram=ram)


def _peer_in_ram(bench: Bench, model: Path, *arguments: object) -> Timed:
    """It reads the file rather than map it: repacking would push mapped weights out of the page cache."""
    _require_room_for(model)
    return bench.peer.bench(model, *_PEER_TRIES, "--load-mode", "none", "--repack", "0,1", *arguments)


def _require_room_for(model: Path) -> None:
    if (nbytes := model.stat().st_size + GIB) > psutil.virtual_memory().available:
        raise SystemExit(f"This needs {nbytes / GIB:.0f} GiB of free memory to hold {model.name}.")
