"""The manual's figures are the recorded ones, and a run of the benchmarks loses no result."""

import re

import pytest

from benchmarks import publish, results
from benchmarks.__main__ import CASES, DEFAULT, run_cases
from benchmarks.gpu_host import CASES as GPU_HOST_CASES
from benchmarks.rows import Row, headline
from offload.sizes import GIB

OLD = results.Origin("2 old cores", "aaaaaaa", "2026-01-01")
NEW = results.Origin("2 new cores", "bbbbbbb", "2026-02-02")


def test_the_docs_and_the_chart_are_those_of_the_recorded_results():
    for path, text in publish.generated(results.load(results.RECORDED)).items():
        assert path.read_text("utf-8") == text, f"{path.name} is stale: run `python -m benchmarks.publish`"


def test_every_case_is_recorded_and_shown_once_and_the_default_run_gives_every_headline():
    recorded = results.load(results.RECORDED)
    pages = "".join(publish.generated(recorded).values())
    shown = " ".join(re.findall(r"<!-- (?:table|grid): (.*) -->", pages)).split()
    assert sorted(shown) == sorted({each.case for each in recorded}) == sorted([*CASES, *GPU_HOST_CASES])
    assert {each.case for each in recorded if each.row.is_headline} <= {case.__name__ for case in DEFAULT}


@pytest.mark.parametrize("error", [RuntimeError("broken"), SystemExit("no cgroup")])
def test_a_failed_case_loses_no_row_and_a_finished_one_replaces_its_own(error, tmp_path, capsys):
    path = tmp_path / "results.jsonl"
    for case in ("failing", "finishing", "untouched"):
        results.save(path, case, [Row("a", "s", 1), Row("b", "s", 1)], OLD, is_complete=True)

    def failing(bench):
        yield Row("a", "s", 2)
        raise error

    def finishing(bench):
        yield Row("a", "s", 3)

    assert not run_cases([failing, finishing], None, path, NEW)
    assert [(case, row.name, row.ours, origin) for case, row, origin in results.load(path)] == [
        ("failing", "a", 2, NEW),
        ("failing", "b", 1, OLD),
        ("finishing", "a", 3, NEW),
        ("untouched", "a", 1, OLD),
        ("untouched", "b", 1, OLD),
    ]
    assert "These cases failed: failing\n" in capsys.readouterr().out


def test_a_page_gets_each_figure_with_its_verdict_and_origin(tmp_path):
    rows = [
        headline("Decode", (6, 2 * GIB), (2, GIB), least_ratio=4),
        headline("Start", (2, GIB), (1, GIB), least_ratio=None, unit="s"),
    ]
    results.save(path := tmp_path / "results.jsonl", "case", rows, NEW, is_complete=True)
    (page := tmp_path / "README.md").write_text(
        "<!-- headline -->\nstale\n<!-- end -->\nProse\n<!-- table: case -->\n<!-- end -->\n"
    )
    files = publish.generated(results.load(path), tmp_path)
    assert "stale" not in files[page] and "\nProse\n" in files[page]
    assert "| Decode | 6 tok/s, 2.00 GiB | 2 tok/s, 1.00 GiB | 3.0 |" in files[page]
    assert "| Start | 2 s, 1.00 GiB | 1 s, 1.00 GiB | 0.50 |" in files[page]
    assert "| 3.00 | ≥ 4: **missed** | 2 new cores, `bbbbbbb`, 2026-02-02 |" in files[page]
    assert re.findall(r">([\d.]+)×<", files[tmp_path / "docs/headline.svg"]) == ["3.0", "0.50"]
