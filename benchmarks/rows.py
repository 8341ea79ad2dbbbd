"""Results, and the table that they are printed in."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from offload.sizes import GIB, parse_size


class Row(NamedTuple):
    """One result. `ratio` is ours over the other's, and `target` bounds it."""

    case: str
    unit: str
    ours: float
    other_name: str
    other: float
    target: tuple[float | None, float | None] = (None, None)

    @property
    def ratio(self) -> float:
        return self.ours / self.other

    @property
    def met(self) -> bool:
        least, most = self.target
        return (least is None or self.ratio >= least) and (most is None or self.ratio <= most)


class Outcome(NamedTuple):
    reply: dict[str, Any]
    notices: str
    seconds: float
    peak_nbytes: int

    @property
    def prefill_rate(self) -> float:
        return float(self.reply["usage"]["prompt_tokens"] / self.reply["stats"]["prefill_s"])

    @property
    def decode_rate(self) -> float:
        return float((self.reply["usage"]["completion_tokens"] - 1) / self.reply["stats"]["decode_s"])


def peak(name: str, outcome: Outcome, ram: str) -> Row:
    return Row(
        f"{name}: peak memory", "GiB", outcome.peak_nbytes / GIB, "--ram", parse_size(ram) / GIB, (0.9, 1)
    )


def report(rows: Iterable[Row]) -> bool:
    """Print each as it comes, in Markdown. Returns whether all targets are met."""
    print("| Case | offload | Against | Ratio | Target |\n|---|---|---|---|---|")
    all_met = True
    for row in rows:
        bounds = [
            f"{sign} {bound}" for sign, bound in zip("≥≤", row.target, strict=True) if bound is not None
        ]
        target = ", ".join(bounds) + ("" if row.met else ": **missed**")
        figures = f"{row.ours:.3g} {row.unit} | {row.other_name}: {row.other:.3g} | {row.ratio:.2f}"
        print(f"| {row.case} | {figures} | {target} |", flush=True)
        all_met &= row.met
    return all_met
