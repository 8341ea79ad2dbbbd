"""The server: clients that share sweeps, its cost over the Python API, and the prompt cache."""

import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.bench import MEDIUM, QUESTION, SMALL, Bench
from benchmarks.measure import evict
from benchmarks.rows import Row
from benchmarks.served import Json, Served, Streamed, serve, settings_of
from offload import LLM
from offload.checkpoint.locate import open_checkpoint

_TOPICS = ["tides", "bread", "chess", "glaciers", "violins", "bees", "maps", "rust", "comets", "paper"]
_GREEDY: Json = {"temperature": 0, "ignore_eos": True}
_NUM_CLIENTS, _NUM_TOKENS = 8, 32
_CONVERSATION_TOKENS = 4000


def clients(bench: Bench) -> Iterator[Row]:
    """Eight clients against one, and the server against the Python API."""
    model, settings = open_checkpoint(MEDIUM).path, settings_of(bench, percent=(0, 0, 0, 100, 0, 100))
    name, topics = "1.7B bf16 on disk", iter(_TOPICS)
    with serve(model, settings) as server:
        yield _overhead(name, server, model, settings, num_rounds=6, num_tokens=4)
        before, together, after = (
            _total_rate(server, [next(topics) for _ in range(count)]) for count in (1, _NUM_CLIENTS, 1)
        )
    alone = (before + after) / 2
    yield Row(f"{name}, {_NUM_CLIENTS} clients", "tok/s", together, "one client", alone, (5, None))

    model, settings = open_checkpoint(SMALL).path, settings_of(bench)
    with serve(model, settings) as server:
        yield _overhead("135M in memory", server, model, settings, num_rounds=10, num_tokens=64)


def _total_rate(server: Served, topics: list[str]) -> float:
    def ask(topic: str) -> Streamed:
        return server.chat([_asking_about(topic)], max_tokens=_NUM_TOKENS, **_GREEDY)

    start = time.perf_counter()
    with ThreadPoolExecutor(len(topics)) as threads:
        num_tokens: int = sum(reply.usage["completion_tokens"] for reply in threads.map(ask, topics))
    return num_tokens / (time.perf_counter() - start)


def _overhead(
    name: str, server: Served, model: Path, settings: Json, num_rounds: int, num_tokens: int
) -> Row:
    """Many short pairs, each side going first in turn, since the drive's rate swings."""
    messages, options = [_user(QUESTION)], _GREEDY | {"max_tokens": num_tokens}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        sides = {
            "server": lambda: server.chat(messages, **options).seconds,
            "API": lambda: other.submit(_generate_s, model, settings, messages, options).result(),
        }
        rounds = [
            {side: sides[side]() for side in sorted(sides, reverse=index % 2 == 0)}
            for index in range(1 + num_rounds)
        ]
    # The first round loads the weights, and caches the prompt.
    ours, api = (statistics.median(seconds[side] for seconds in rounds[1:]) for side in sides)
    return Row(f"{name}, {num_tokens} tokens from the server", "s", ours, "Python API", api, (None, 1.05))


def _generate_s(model: Path, settings: Json, messages: list[Json], options: Json) -> float:
    llm, start = _opened(model, **settings), time.perf_counter()
    llm.generate(messages, **options)
    return time.perf_counter() - start


@functools.cache
def _opened(model: Path, **settings: Any) -> LLM:
    return LLM(model, **settings)


def resume(bench: Bench) -> Iterator[Row]:
    """A conversation of 4,000 tokens with the 1.7B, after a restart."""
    model, settings = bench.gguf(MEDIUM), settings_of(bench, context=_CONVERSATION_TOKENS + 256)
    messages = [_user(f"{bench.prompt(_CONVERSATION_TOKENS - 70)}\n\nSummarize that.")]
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:  # on the drive, where /tmp may be RAM
        keeping = settings | {"prompt_cache": folder}
        with serve(model, keeping) as server:
            reply = server.chat(messages, max_tokens=_NUM_TOKENS, temperature=0)
        messages += [{"role": "assistant", "content": reply.text}, _user(QUESTION)]
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            evict(file)
        resumed, resumed_start_s = _after_start(model, keeping, messages)
    cold, cold_start_s = _after_start(model, settings, messages)

    name = "1.7B, first token after a restart"
    yield Row(name, "s", resumed.first_token_s, "cold", cold.first_token_s, (None, 0.1))
    totals_s = resumed_start_s + resumed.first_token_s, cold_start_s + cold.first_token_s
    yield Row("The same, with starting the server", "s", totals_s[0], "cold", totals_s[1])
    yield Row("The same, computed", "tokens", _num_computed(resumed.usage), "cold", _num_computed(cold.usage))


def _after_start(model: Path, settings: Json, messages: list[Json]) -> tuple[Streamed, float]:
    """A new server's first reply, and how long the server took to listen."""
    evict(model)
    start = time.perf_counter()
    with serve(model, settings) as server:
        start_s = time.perf_counter() - start
        return server.chat(messages, max_tokens=4, **_GREEDY), start_s


def _num_computed(usage: Json) -> int:
    return int(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"])


def _asking_about(topic: str) -> Json:
    return _user(f"Tell me something surprising about {topic}.")


def _user(content: str) -> Json:
    return {"role": "user", "content": content}
