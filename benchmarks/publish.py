"""Writes the recorded results into the README, the manual and the chart: `python -m benchmarks.publish`.

A page asks for a table with a pair of markers, and whatever lies between them is replaced:

    <!-- table: CASE... -->   a line for each row of those cases
    <!-- grid: CASE... -->    a line for each case, and a column for each of its rows
    <!-- headline -->         the headline rows
    <!-- end -->
"""

import re
from collections.abc import Sequence
from html import escape
from pathlib import Path

from benchmarks.results import RECORDED, ROOT, Result, load
from benchmarks.rows import COLUMNS, Row, table_head, table_line

_BLOCK = re.compile(r"(<!-- (table|grid|headline):?([^>]*) -->\n).*?(<!-- end -->)", re.DOTALL)
_WIDTH, _MARGIN, _TOP, _ROW_HEIGHT = 760, 20, 56, 32
_AXIS_X, _LONGEST_BAR = 360, 330
# The chart has its own background, since a page's theme need not be the one that the browser reports.
_STYLE = """
text { font: 14px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600; font-size: 16px }
.card { fill: #fff; stroke: #d1d9e0 } .bar { fill: #2f6fb3 } .slower { fill: #d9822b }
.even { stroke: #1f2328; stroke-dasharray: 3 3 } .small { font-size: 12px; fill: #59636e }
@media (prefers-color-scheme: dark) {
text { fill: #f0f6fc } .card { fill: #0d1117; stroke: #3d444d } .bar { fill: #4493f8 }
.even { stroke: #f0f6fc } .small { fill: #9198a1 }
}
"""


def generated(results: Sequence[Result], root: Path = ROOT) -> dict[Path, str]:
    """Return the text that the chart, and each page with markers, should have."""
    headlines = [each for each in results if each.row.is_headline]

    def fill(block: re.Match[str]) -> str:
        opening, kind, cases, closing = block.groups()
        if kind == "headline":
            return f"{opening}\n{_headline_table(headlines)}\n\n{closing}"
        by_case = {case: [each for each in results if each.case == case] for case in cases.split()}
        if missing := [case for case, found in by_case.items() if not found]:
            raise ValueError(f"{opening.strip()} names {missing[0]}, which has no results")
        return f"{opening}\n{_table(by_case) if kind == 'table' else grid(by_case)}\n\n{closing}"

    pages = {path: path.read_text("utf-8") for path in (root / "README.md", *root.glob("docs/*.md"))}
    files = {path: _BLOCK.sub(fill, text) for path, text in pages.items() if _BLOCK.search(text)}
    return files | {root / "docs" / "headline.svg": _chart(headlines)}


def publish() -> None:
    for path, text in generated(load(RECORDED)).items():
        path.write_text(text, "utf-8")


def _table(by_case: dict[str, list[Result]]) -> str:
    """A case's name and origin stand on its first line, and again only where the origin changes."""
    lines = [table_head("Case", "What", *COLUMNS, "Measured on")]
    for case, results in by_case.items():
        previous = None
        for _, row, origin in results:
            name, source = ("", "") if origin == previous else (f"`{case}`", str(origin))
            lines.append(table_line(name, row.label, *row.cells(), source))
            previous = origin
    return "\n".join(lines)


def grid(by_case: dict[str, list[Result]]) -> str:
    """Make a table with a line for each case, below a line of the first case's targets."""
    first = [each.row for each in next(iter(by_case.values()))]
    lines = [table_head("Case", *(f"`{row.name}`" for row in first), "Measured on")]
    lines.append(table_line("Target", *(row.bounds for row in first), ""))
    for case, results in by_case.items():
        cells = [row.side(0) if row.met else f"{row.side(0)}: **missed**" for _, row, _ in results]
        lines.append(table_line(f"`{case}`", *cells, str(results[0].origin)))
    return "\n".join(lines)


def _headline_table(headlines: Sequence[Result]) -> str:
    lines = [table_head("Speed and peak memory", "offload", "llama.cpp", "Times as fast")]
    lines += [table_line(row.label, row.side(0), row.side(1), _speedup_text(row)) for _, row, _ in headlines]
    origins = dict.fromkeys(str(each.origin) for each in headlines)
    return "\n".join([*lines, "", f"Measured on {'; '.join(origins)}."])


def _speedup(row: Row) -> float:
    return 1 / row.ratio if row.unit == "s" else row.ratio


def _speedup_text(row: Row) -> str:
    return f"{_speedup(row):.{1 if _speedup(row) >= 2 else 2}f}"


def _chart(headlines: Sequence[Result]) -> str:
    rows = [each.row for each in headlines]
    scale = _LONGEST_BAR / max(1, *map(_speedup, rows))
    bottom = _TOP + len(rows) * _ROW_HEIGHT
    height = bottom + 2 * _MARGIN
    title = "offload's speed as a multiple of llama.cpp's"
    machines = ", ".join(dict.fromkeys(each.origin.machine for each in headlines))
    even_x = round(_AXIS_X + scale)
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {height}">',
        f"<title>{title}</title><style>{_STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="6"/>',
        f'<text class="title" x="{_MARGIN}" y="32">{title}, on {escape(machines)}</text>',
    ]
    for index, row in enumerate(rows):
        y = _TOP + index * _ROW_HEIGHT
        length = round(_speedup(row) * scale)
        kind = "bar" if _speedup(row) >= 1 else "slower"
        shapes += [
            f'<text x="{_AXIS_X - 10}" y="{y + 20}" text-anchor="end">{escape(row.name)}</text>',
            f'<rect class="{kind}" x="{_AXIS_X}" y="{y + 5}" width="{length}" height="20"/>',
            f'<text x="{max(_AXIS_X + length, even_x) + 8}" y="{y + 20}">{_speedup_text(row)}×</text>',
        ]
    shapes += [
        f'<path class="even" d="M{even_x} {_TOP - 2}V{bottom + 4}"/>',
        f'<text class="small" x="{even_x}" y="{bottom + 20}" text-anchor="middle">llama.cpp</text>',
        "</svg>\n",
    ]
    return "\n".join(shapes)


if __name__ == "__main__":
    publish()
