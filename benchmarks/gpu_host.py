"""The host's share of the GPU path, counted and timed over a stand-in driver. It needs no card.

python -m benchmarks.gpu_host [CASE...] [--profile] [--record]

The last line is a JSON object with an entry for each case. The status is 1 if a target is missed.
"""

import argparse
import contextlib
import cProfile
import json
import multiprocessing
import pstats
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmarks import random_gguf, results, shaped
from benchmarks.gpu import executors
from benchmarks.private_cache import private_cache
from benchmarks.publish import grid, publish
from benchmarks.rows import Row
from offload import LLM
from offload.limits import host_limits
from offload.outputs import Finished, Progress, Reply, Text

if TYPE_CHECKING:
    from benchmarks.standin.driver import Counts, Driver

_PROMPT_TOKENS = 512
_REPLY_TOKENS = 65  # The first comes from prefill.
_NUM_REQUESTS = 5  # that are timed. As many more have their calls counted, which slows them.
_SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}  # as Qwen recommends
_PROFILE_LINES = 45
_TARGETS = {
    "python_calls": 1000,
    "launches": 600,
    "host_waits": 50,
    "host_ms": 3,
    "prefill_host_s": 0.1,
    "compilations": 0,
}
_COLUMNS = *_TARGETS, "uploads", "downloads"

Figures = dict[str, float]


class Case(NamedTuple):
    shape: shaped.Shape
    has_targets: bool = True
    policy: str = ""  # the text of a policy file


CASES = {
    "30B-A3B": Case(shaped.QWEN3_30B_A3B),
    "35B-A3B": Case(shaped.QWEN3_6_35B_A3B),
    "Qwen4-35B-A3B": Case(shaped.QWEN4_35B_A3B),
    "27B": Case(shaped.QWEN3_5_27B),
    "27B-drafted": Case(shaped.QWEN3_5_27B._replace(has_mtp=True), has_targets=False),
    "27B-uploaded": Case(shaped.QWEN3_5_27B, has_targets=False, policy='weights.compute = "gpu"'),
}


class Phase:
    """Prefill or decoding in one request, and what it cost the host."""

    def __init__(self, driver: "Driver", watcher: contextlib.AbstractContextManager[object] | None) -> None:
        self._driver = driver
        self._watching = contextlib.ExitStack()
        self._before = driver.counts()
        self._start_s = time.process_time()
        if watcher:
            self._watching.enter_context(watcher)

    def end(self) -> None:
        self._watching.close()
        seconds = time.process_time() - self._start_s
        after = self._driver.counts()
        self.counts: Counts = type(after)._make(
            new - old for new, old in zip(after, self._before, strict=True)
        )
        self.host_s = seconds - self.counts.noise_ns / 1e9


class Request(NamedTuple):
    prefill: Phase
    decode: Phase
    reply: Reply

    @property
    def step_ms(self) -> float:
        return 1e3 * self.decode.host_s / self.reply.stats.decode_sweeps


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_host", description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}; by default, all")
    parser.add_argument("--profile", action="store_true", help="show where prefill and decoding spend time")
    parser.add_argument("--record", action="store_true", help="write the results to the repository and docs")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")

    origin = results.Origin.here(host_limits().num_cores, is_stand_in=True)
    figures: dict[str, Figures] = {}
    table: dict[str, list[results.Result]] = {}
    # The stand-in lasts as long as its process, and so do the kernels that Triton has loaded.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in arguments.cases or CASES:
            print(f"Running {name}. Kernels that Triton has not cached take minutes.", file=sys.stderr)
            figures[name] = pool.submit(_measure, CASES[name], profile=arguments.profile).result()
            rows = _rows(CASES[name], figures[name])
            table[name] = [results.Result(name, row, origin) for row in rows]
            if arguments.record and figures[name]["native_loop"]:
                results.save(results.RECORDED, name, rows, origin, is_complete=True)
                publish()
    print(grid(table))
    fallen_back = [name for name in figures if not figures[name]["native_loop"]]
    for name in fallen_back:
        print(f"{name} fell back to launching from Python.")
    print(json.dumps(figures))
    all_met = all(each.row.met for case in table.values() for each in case)
    return 0 if all_met and not fallen_back else 1


def _rows(case: Case, figures: Figures) -> list[Row]:
    targets = _TARGETS if case.has_targets else {}
    return [Row(key, "", figures[key], target=(None, targets.get(key))) for key in _COLUMNS]


def _measure(case: Case, *, profile: bool) -> Figures:
    from benchmarks.standin import machine

    driver = machine.install()
    if case.shape.has_mtp:
        machine.script_draft_head()
    with _loaded(case) as llm:
        requests: list[Request] = []

        def request(*watchers: contextlib.AbstractContextManager[object] | None) -> Request:
            requests.append(_request(llm, driver, case.shape, len(requests), *watchers))
            return requests[-1]

        first = request(None, None)
        timed = [request(None, None) for _ in range(_NUM_REQUESTS)]
        num_calls = [0]
        counted = [request(None, _counting_calls(num_calls)) for _ in range(_NUM_REQUESTS)]
        is_native = executors.is_native(executors.runner_of(llm))
        if profile:
            request(_profiling("Prefill"), _profiling("Decoding"))
            request(None, _listing_launches(driver))

    num_steps = sum(each.reply.stats.decode_sweeps for each in timed)

    def per_step(count: Callable[["Counts"], float]) -> float:
        return round(sum(count(each.decode.counts) for each in timed) / num_steps, 1)

    prefill = timed[-1].prefill.counts
    return {
        "native_loop": is_native,
        "python_calls": round(num_calls[0] / sum(each.reply.stats.decode_sweeps for each in counted)),
        "launches": per_step(lambda counts: counts.launches),
        "host_waits": per_step(lambda counts: counts.host_waits),
        "host_ms": round(min(each.step_ms for each in timed), 2),
        "uploads": per_step(lambda counts: counts.uploads),
        "downloads": per_step(lambda counts: counts.downloads),
        "uploaded_mb": per_step(lambda counts: counts.uploaded_nbytes / 1e6),
        "downloaded_mb": per_step(lambda counts: counts.downloaded_nbytes / 1e6),
        "tokens_per_step": round(len(timed) * (_REPLY_TOKENS - 1) / num_steps, 2),
        "prefill_host_s": round(min(each.prefill.host_s for each in timed), 3),
        "prefill_launches": prefill.launches,
        "prefill_copies": prefill.uploads + prefill.downloads,
        "prefill_host_waits": prefill.host_waits,
        "compilations": sum(each.prefill.counts.modules + each.decode.counts.modules for each in requests),
        "first_request_host_ms": round(first.step_ms, 2),
        "first_request_prefill_host_s": round(first.prefill.host_s, 3),
    }


@contextlib.contextmanager
def _loaded(case: Case) -> Iterator[LLM]:
    with private_cache(), tempfile.TemporaryDirectory() as folder:
        model = random_gguf.write_hollow(case.shape, Path(folder) / "model.gguf")
        policy = Path(folder) / "policy.toml"
        policy.write_text(case.policy)
        with LLM(model, device="cuda", vram="8G", context=4096, policy=policy) as llm:
            yield llm


def _request(
    llm: LLM,
    driver: "Driver",
    shape: shaped.Shape,
    seed: int,
    prefill_watcher: contextlib.AbstractContextManager[object] | None,
    decode_watcher: contextlib.AbstractContextManager[object] | None,
) -> Request:
    """Prefill lasts from the loading of the last weight to the first text, and decoding from there on."""
    prompt = random.Random(seed).sample(range(shape.vocab_size - 1), _PROMPT_TOKENS)
    events = llm.stream(
        prompt, max_tokens=_REPLY_TOKENS, ignore_eos=True, cache_prompt=False, seed=seed, **_SAMPLING
    )
    next(event for event in events if isinstance(event, Progress) and event.stage == "prefill")
    prefill = Phase(driver, prefill_watcher)
    next(event for event in events if isinstance(event, Text))
    prefill.end()
    decode = Phase(driver, decode_watcher)
    *_, finished = events
    decode.end()
    assert isinstance(finished, Finished)
    return Request(prefill, decode, finished.reply)


@contextlib.contextmanager
def _counting_calls(total: list[int]) -> Iterator[None]:
    def count(frame: object, event: str, argument: object) -> None:
        if event == "call":
            total[0] += 1

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def _profiling(title: str) -> Iterator[None]:
    with cProfile.Profile(time.thread_time_ns, 1e-9) as profile:
        yield
    print(f"\n{title}", file=sys.stderr)
    stats = pstats.Stats(profile, stream=sys.stderr).strip_dirs()
    for order in "tottime", "cumtime":
        stats.sort_stats(order).print_stats(_PROFILE_LINES)


@contextlib.contextmanager
def _listing_launches(driver: "Driver") -> Iterator[None]:
    with driver.logging() as launches:
        yield
    print("Launches for each decoded token", file=sys.stderr)
    for name, count in Counter(launch.name for launch in launches).most_common():
        print(f"{count / (_REPLY_TOKENS - 1):8.1f} {name}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
