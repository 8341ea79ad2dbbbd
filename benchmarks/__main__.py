"""Runs the cases and prints a Markdown table of ratios. The status is 1 if a target is missed."""

import argparse
import platform
import sys
import time
from pathlib import Path

import platformdirs

from benchmarks import cases
from benchmarks.bench import MEDIUM, Bench, Row
from benchmarks.fidelity import fidelity
from benchmarks.llama_cpp import VERSION, LlamaCpp
from benchmarks.measure import disk_bytes_per_s
from offload.device.limits import host_limits

_DEFAULT = [cases.start, cases.resident, cases.avx2, cases.deep, cases.accelerate, cases.streamed]
_CASES = {case.__name__: case for case in (*_DEFAULT, fidelity)}


def main() -> int:
    listing = "\n".join(f"  {name:12}{case.__doc__}" for name, case in _CASES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        epilog=f"cases:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all but fidelity")
    folder = platformdirs.user_cache_path("offload-benchmarks")
    parser.add_argument(
        "--folder", type=Path, default=folder, help=f"for the peer and 25 GB of models ({folder})"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - _CASES.keys():
        parser.error(f"there is no case {unknown.pop()}")

    folder, num_cores, began = arguments.folder.resolve(), host_limits().num_cores, time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(folder, LlamaCpp(folder, num_cores))
    disk_rate = disk_bytes_per_s(bench.gguf(MEDIUM))
    print(f"{_processor()}, {num_cores} cores, direct reads at {disk_rate / 1e9:.1f} GB/s.")
    print(f"llama.cpp from llama-cpp-python {VERSION}.\n")
    print("| Case | offload | Against | Ratio | Target |\n|---|---|---|---|---|")
    all_met = True
    for case in [_CASES[name] for name in arguments.cases] or _DEFAULT:
        for row in case(bench):
            print(_format(row), flush=True)
            all_met &= row.met
    print(f"\nTook {(time.monotonic() - began) / 60:.1f} minutes.")
    return 0 if all_met else 1


def _processor() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return names[0].partition(": ")[2] if names else platform.machine()


def _format(row: Row) -> str:
    bounds = [f"{sign} {bound}" for sign, bound in zip("≥≤", row.target, strict=True) if bound is not None]
    target = ", ".join(bounds) + ("" if row.met else ": **missed**")
    figures = f"{row.ours:.3g} {row.unit} | {row.other_name}: {row.other:.3g} | {row.ratio:.2f}"
    return f"| {row.case} | {figures} | {target} |"


sys.exit(main())
