"""On a machine with an NVIDIA card: the device tests, then random 30B-class models.

python -m benchmarks.gpu

It downloads nothing. The status is 1 if a test fails or a target is missed.
"""

import argparse
import contextlib
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs
import psutil

from benchmarks import random_gguf, shaped
from benchmarks.bench import random_model
from benchmarks.rows import Outcome, Row, report
from offload.backends.cuda.cards import nvidia_cards
from offload.sizes import GIB, parse_size

_PROMPT_TOKENS, _NUM_TOKENS = 512, 6
_MIXTURES = {"30B-A3B": shaped.QWEN3_30B_A3B, "35B-A3B hybrid": shaped.QWEN3_6_35B_A3B}
_PEER_VRAM_NBYTES = 3 * GIB // 2  # of a budget, for what accelerate holds beside its weights
_PINNED_COPY = """
import time, torch
source = torch.empty(1 << 30, dtype=torch.uint8).pin_memory()
target = source.cuda()
start = time.perf_counter()
for _ in range(8):
    target.copy_(source)
print((8 << 30) / (time.perf_counter() - start))
"""


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    folder = platformdirs.user_cache_path("offload-benchmarks")
    parser.add_argument("--folder", type=Path, default=folder, help=f"for models of 98 GB ({folder})")
    parser.add_argument("--vram", nargs="+", default=["8G", "12G", "24G"], metavar="SIZE", help="the budgets")
    parser.add_argument("--layers", type=int, default=56, help="of about 1 GB each (56)")
    parser.add_argument("--only", choices=["tests", "dense", "mixtures"])
    arguments = parser.parse_args()
    if not (cards := list(nvidia_cards().values())):
        parser.error("there is no NVIDIA card here")

    passed = True
    if arguments.only in (None, "tests"):
        tests = Path(__file__).parents[1] / "tests/gpu"
        files = [*sorted(tests.glob("test_*.py")), tests / "triton_kernels.py"]
        passed = subprocess.run([sys.executable, "-m", "pytest", "--quiet", "--cuda", *files]).returncode == 0
    print(f"{cards[0].name}, {psutil.virtual_memory().total / GIB:.0f} GiB of RAM.\n")
    budgets = [size for size in arguments.vram if parse_size(size) <= 1.05 * cards[0].total_nbytes]
    (folder := arguments.folder.resolve()).mkdir(parents=True, exist_ok=True)
    if arguments.only in (None, "dense"):
        model = _made(folder, arguments.layers)
        passed &= report(row for vram in budgets for row in _rows(model, vram))
    if arguments.only in (None, "mixtures"):
        cases = itertools.product(_MIXTURES.items(), budgets)
        passed &= report(
            row for (name, shape), vram in cases for row in _mixture_rows(name, shape, folder, vram)
        )
    return 0 if passed else 1


def _made(folder: Path, num_layers: int) -> Path:
    model = folder / f"random-qwen3-{num_layers}-layers"
    if not model.exists():
        print(f"Making {model}", file=sys.stderr)
        shutil.rmtree(partial := model.with_suffix(".partial"), ignore_errors=True)
        shaped.write_random(shaped.QWEN3_32B._replace(num_layers=num_layers), partial)
        partial.rename(model)
    return model


def _rows(model: Path, vram: str) -> Iterator[Row]:
    flags = "--device", "cuda", "--vram", vram, "--context", 1024
    with _watched() as peak_nbytes:
        ours = _generate(model, *flags)
    sizes = int(0.8 * psutil.virtual_memory().available), parse_size(vram) - _PEER_VRAM_NBYTES
    prefill, decode = map(
        float, _python("-m", "benchmarks.accelerate_peer", model, _PROMPT_TOKENS, 2, *sizes).split()
    )
    yield Row(f"{vram}, prefill", "tok/s", ours.prefill_rate, "accelerate", prefill)
    yield Row(f"{vram}, decode", "tok/s", ours.decode_rate, "accelerate", decode)
    yield _peak(vram, peak_nbytes(), vram)
    plan = _offload("plan", model, *flags)
    for phase, rate in (("prefill", ours.prefill_rate), ("decode", ours.decode_rate)):
        yield Row(f"{vram}, {phase}, predicted", "tok/s", plan[f"{phase}_tokens_per_s"], "measured", rate)

    with tempfile.TemporaryDirectory() as folder:
        (policy := Path(folder) / "upload.toml").write_text('weights.compute = "gpu"')
        nbytes = _offload("plan", model, *flags, "--policy", policy)["weight_bytes"]
        rate = (nbytes["cpu"] + nbytes["disk"]) * _generate(model, *flags, "--policy", policy).decode_rate
    case, least = ("uploads, partly from disk", None) if nbytes["disk"] else ("uploads", 0.8)
    yield Row(
        f"{vram}, {case}",
        "GB/s",
        rate / 1e9,
        "pinned",
        float(_python("-c", _PINNED_COPY)) / 1e9,
        (least, None),
    )


def _mixture_rows(name: str, shape: shaped.Shape, folder: Path, vram: str) -> Iterator[Row]:
    """With near-uniform routing, and the other experts in RAM as far as they fit."""
    model, flags = random_model(shape, folder), ("--device", "cuda", "--vram", vram, "--context", 1024)
    request = random_gguf.prompt(shape, _PROMPT_TOKENS), "--raw", "--ignore-eos", "--max-tokens", 65
    with _watched() as peak_nbytes:
        ours = Outcome(_offload("generate", model, *request, *random_gguf.SAMPLING, *flags), "", 0, 0)
    plan = _offload("plan", model, *flags)
    for phase, rate in (("prefill", ours.prefill_rate), ("decode", ours.decode_rate)):
        yield Row(f"{name}, {vram}, {phase}", "tok/s", rate, "predicted", plan[f"{phase}_tokens_per_s"])
    yield _peak(f"{name}, {vram}", peak_nbytes(), vram)


def _peak(name: str, nbytes: int, vram: str) -> Row:
    return Row(f"{name}, peak on the GPU", "GiB", nbytes / GIB, "--vram", parse_size(vram) / GIB, (None, 1))


def _generate(model: Path, *flags: object) -> Outcome:
    """The model's tokenizer makes a token of each byte."""
    request = "a" * _PROMPT_TOKENS, "--raw", "--ignore-eos", "--max-tokens", _NUM_TOKENS
    return Outcome(_offload("generate", model, *request, *flags), "", 0, 0)


def _offload(*arguments: object) -> Any:
    return json.loads(_python("-m", "offload", *arguments, "--json"))


def _python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


@contextlib.contextmanager
def _watched() -> Iterator[Callable[[], int]]:
    """The most that the cards' free memory falls meanwhile, as the driver reports it."""
    free, done = list[int](), threading.Event()

    def sample() -> None:
        free.append(sum(card.free_nbytes for card in nvidia_cards().values()))

    def watch() -> None:
        while not done.wait(0.2):
            sample()

    sample()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield lambda: free[0] - min(free)
    finally:
        done.set()
        watcher.join()


if __name__ == "__main__":
    sys.exit(main())
