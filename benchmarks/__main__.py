"""Runs the cases and saves each row as it comes. The status is 1 if a case fails or a target is missed."""

import argparse
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from benchmarks import batches, compression, dense, experts, kernels, planner, results, serving, speculation
from benchmarks.bench import Bench
from benchmarks.fidelity import fidelity
from benchmarks.llama_cpp import VERSION, LlamaCpp
from benchmarks.publish import publish
from benchmarks.rows import COLUMNS, Row, table_head, table_line
from benchmarks.sampling import sampling
from benchmarks.storm import storm
from benchmarks.zstd import zstd
from offload.limits import host_limits

Case = Callable[[Bench], Iterator[Row]]

DEFAULT: list[Case] = [
    dense.start,
    dense.resident,
    dense.streamed,
    dense.streamed_prompt,
    experts.mixture,
    speculation.drafted_peer,
]
_OPTIONAL: list[Case] = [
    *(dense.avx2, dense.accelerate),
    *(speculation.drafted, speculation.self_drafted, speculation.losing),
    *(experts.mixture_skewed, experts.mixture_in_ram, experts.mixture_prompt, experts.granite),
    *(batches.batch_32b, batches.batch_scale),
    *(serving.clients, serving.resume, storm),
    *(fidelity, compression.compression_1_7b, compression.compression_granite, zstd),
    *(kernels.kernels, kernels.format_bytes, kernels.kernels_avx2),
    *(planner.predictions, planner.planning, sampling),
]
CASES = {case.__name__: case for case in (*DEFAULT, *_OPTIONAL)}


def main() -> int:
    arguments = _parse_arguments()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    num_cores = host_limits().num_cores
    origin = results.Origin.here(num_cores)
    path = results.RECORDED if arguments.record else folder / results.RECORDED.name
    print(f"{origin}. llama.cpp is from llama-cpp-python {VERSION}.\n")
    cases = [CASES[name] for name in arguments.cases] or DEFAULT
    all_well = run_cases(cases, Bench(folder, LlamaCpp(folder, num_cores)), path, origin)
    print(f"The results are in {path}.")
    if arguments.record:
        publish()
    return 0 if all_well else 1


def run_cases(cases: list[Case], bench: Bench, path: Path, origin: results.Origin) -> bool:
    """Run every case, even after one fails. Return whether all finished and met their targets."""
    print(table_head("Case", "What", *COLUMNS))
    all_met = True
    failed = []
    minutes = {}
    for case in cases:
        name = case.__name__
        began = time.monotonic()
        rows = []
        try:
            for row in case(bench):
                print(table_line(name, row.label, *row.cells()), flush=True)
                all_met &= row.met
                rows.append(row)
                results.save(path, name, rows, origin, is_complete=False)
            results.save(path, name, rows, origin, is_complete=True)
        except SystemExit as refusal:
            print(f"{name} cannot run here. {refusal}", file=sys.stderr)
            failed.append(name)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        minutes[name] = (time.monotonic() - began) / 60
    parts = ", ".join(f"{name} {each:.1f}" for name, each in minutes.items())
    print(f"\nTook {sum(minutes.values()):.1f} minutes: {parts}.")
    if failed:
        print(f"These cases failed: {' '.join(failed)}")
    return all_met and not failed


def _parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:21}{case.__doc__}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        epilog=f"cases:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: the first {len(DEFAULT)}")
    folder = platformdirs.user_cache_path("offload-benchmarks")
    parser.add_argument("--folder", type=Path, default=folder, help=f"for the peer and the models ({folder})")
    parser.add_argument("--record", action="store_true", help="write the results to the repository and docs")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
