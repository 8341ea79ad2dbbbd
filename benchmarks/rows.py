"""One result of a benchmark, and the Markdown cells that it is shown in."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from offload.sizes import GIB, parse_size

COLUMNS = "offload", "Against", "Ratio", "Target"


class Row(NamedTuple):
    """One result. `target` bounds the ratio of `ours` to `other`, or `ours` itself if there is no other."""

    name: str  # It holds no measured figure, so that every run gives the same names.
    unit: str
    ours: float
    other_name: str = ""
    other: float | None = None
    target: tuple[float | None, float | None] = (None, None)
    note: str = ""
    peak_nbytes: tuple[int, int] | None = None  # ours, and the other's
    is_headline: bool = False

    @property
    def ratio(self) -> float:
        return self.ours if self.other is None else self.ours / self.other

    @property
    def met(self) -> bool:
        least, most = self.target
        return (least is None or self.ratio >= least) and (most is None or self.ratio <= most)

    @property
    def label(self) -> str:
        return f"{self.name} ({self.note})" if self.note else self.name

    @property
    def bounds(self) -> str:
        signed = zip("≥≤", self.target, strict=True)
        return ", ".join(f"{sign} {bound:,}" for sign, bound in signed if bound is not None)

    def side(self, index: int) -> str:
        """Format our figure (0) or the other's (1), with its peak memory if that was measured."""
        value = (self.ours, self.other)[index]
        assert value is not None
        peak = f", {self.peak_nbytes[index] / GIB:.2f} GiB" if self.peak_nbytes else ""
        return f"{figure(value)} {self.unit}".strip() + peak

    def cells(self) -> list[str]:
        """Return the text for each of `COLUMNS`."""
        verdict = self.bounds if self.met else f"{self.bounds}: **missed**"
        if self.other is None:
            return [self.side(0), "", "", verdict]
        return [self.side(0), f"{self.other_name}: {self.side(1)}", f"{self.ratio:.2f}", verdict]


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


def headline(
    name: str,
    ours: tuple[float, int],
    peer: tuple[float, int],
    least_ratio: float | None,
    *,
    unit: str = "tok/s",
    note: str = "",
) -> Row:
    """Make a row for the README and the chart. Each side is a figure and its peak memory in bytes."""
    return Row(
        name,
        unit,
        ours[0],
        "llama.cpp",
        peer[0],
        target=(least_ratio, None),
        note=note,
        peak_nbytes=(ours[1], peer[1]),
        is_headline=True,
    )


def budget_used(name: str, peak_nbytes: int, ram: str, least: float | None = 0.9) -> Row:
    """Make the row that holds a run's peak memory within its budget, and near enough to use it."""
    share = peak_nbytes / parse_size(ram)
    return Row(f"{name}: peak memory", f"of {parse_size(ram) / GIB:.3g} GiB", share, target=(least, 1))


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table_line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(*titles: str) -> str:
    return f"{table_line(*titles)}\n|{'---|' * len(titles)}"


def report(rows: Iterable[Row]) -> bool:
    """Print the rows as a Markdown table, and return whether all targets are met."""
    print(table_head("Case", *COLUMNS))
    all_met = True
    for row in rows:
        print(table_line(row.label, *row.cells()), flush=True)
        all_met &= row.met
    return all_met
