"""The data file: a JSON line for each row, with its case and the machine, commit and date of its run."""

import datetime
import json
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.rows import Row
from offload import system

ROOT = Path(__file__).parents[1]
RECORDED = ROOT / "benchmarks" / "results.jsonl"


class Origin(NamedTuple):
    machine: str
    commit: str
    date: str

    @classmethod
    def here(cls, num_cores: int, *, is_stand_in: bool = False) -> "Origin":
        machine = _machine(num_cores)
        return cls(
            f"Stand-in driver, {machine}" if is_stand_in else machine,
            _commit(),
            datetime.date.today().isoformat(),
        )

    def __str__(self) -> str:
        return f"{self.machine}, `{self.commit}`, {self.date}"


class Result(NamedTuple):
    case: str
    row: Row
    origin: Origin


def load(path: Path) -> list[Result]:
    return [_decode(line) for line in path.read_text("utf-8").splitlines()] if path.exists() else []


def save(path: Path, case: str, rows: Sequence[Row], origin: Origin, *, is_complete: bool) -> None:
    """Replace the case's rows in place. Until it is complete, those not yet measured again are kept."""
    results = load(path)
    place = next((index for index, each in enumerate(results) if each.case == case), len(results))
    renewed = [Result(case, row, origin) for row in rows]
    if not is_complete:
        names = {row.name for row in rows}
        renewed += [each for each in results if each.case == case and each.row.name not in names]
    others = [each for each in results if each.case != case]
    _write(path, [*others[:place], *renewed, *others[place:]])


def _write(path: Path, results: Iterable[Result]) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text("".join(f"{_encode(each)}\n" for each in results), "utf-8")
    partial.replace(path)


def _encode(result: Result) -> str:
    defaults = Row._field_defaults
    fields = {
        key: float(f"{value:.6g}") if isinstance(value, float) else value
        for key, value in result.row._asdict().items()
        if key not in defaults or value != defaults[key]
    }
    return json.dumps({"case": result.case, **fields, **result.origin._asdict()}, ensure_ascii=False)


def _decode(line: str) -> Result:
    fields = json.loads(line)
    fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
    case = fields.pop("case")
    origin = Origin(*map(fields.pop, Origin._fields))
    return Result(case, Row(**fields), origin)


def _machine(num_cores: int) -> str:
    """A virtual machine calls every generation "AMD EPYC", so LLVM is asked which it is."""
    from llvmlite import binding

    if zen := re.fullmatch(r"znver(\d+)", binding.get_host_cpu_name()):
        return f"{num_cores} Zen {zen[1]} cores"
    return f"{num_cores} cores of {system.processor_name()}"


def _commit() -> str:
    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    commit = git("rev-parse", "--short", "HEAD") or "unknown"
    return f"{commit}-dirty" if git("status", "--porcelain", "offload") else commit
