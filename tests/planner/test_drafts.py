"""Planning with a draft."""

import bisect
import logging
import re
from pathlib import Path

import pytest

from benchmarks import shaped
from offload.config import EngineConfig
from offload.entrypoints.cli.plan_report import build_report, format_report
from offload.errors import BudgetError
from offload.loader.calibration import Calibration
from offload.loader.packing import packs_folder
from offload.loader.planning import dry_run
from offload.sizes import GIB, MIB, parse_size
from tests.entrypoints.cli.test_generate import SMOL, generate, reply_of
from tests.traffic import open_runtime

WITH_MTP = Path(__file__).parents[1] / "fixtures/mtp/glm4_moe_lite.gguf"
ON_DISK = [0, 0, 0, 100, 0, 100]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return shaped.write_hollow_gguf(shaped.QWEN3_32B, tmp_path_factory.mktemp("hollow") / "32B.gguf")


def report(model, **keywords):
    return build_report(
        dry_run(model, EngineConfig.from_keywords(**{"device": "cpu", **keywords}), "rtx-3060-12g")
    )


def test_a_draft_takes_the_room_of_weights_and_gains_more(large):
    plain, drafted = (report(large, ram="8G", draft=draft) for draft in ("none", SMOL))
    draft = drafted["draft"]
    assert plain["draft"] is None and 256 * MIB < draft["bytes"]["cpu"] < 280 * MIB + 0.03 * 8 * GIB
    assert drafted["weight_bytes"]["cpu"] < plain["weight_bytes"]["cpu"] - 256 * MIB
    assert drafted["decode_tokens_per_s"] < plain["decode_tokens_per_s"] < draft["tokens_per_s"]
    assert 1 < draft["tokens_per_sweep"] < 1 / (1 - draft["assumed_hit_rate"])
    assert re.search(r"Drafted .* tokens a sweep, assuming that \d+% of draft tokens", format_report(drafted))


def test_a_sweep_holds_a_tree_and_reads_go_on_while_the_draft_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path))
    policy = tmp_path / "policy.toml"
    policy.write_text("workload.prompt_tokens = 1")
    plain, drafted = (
        report(SMOL, draft=draft, percent=ON_DISK, policy=policy, context=8) for draft in ("none", "self")
    )
    assert drafted["sweep"]["max_tokens"] >= 64 > plain["sweep"]["max_tokens"]
    assert drafted["sweep"]["read_ahead"] > plain["sweep"]["read_ahead"]
    assert 60 * MIB < drafted["draft"]["bytes"]["cpu"] < 120 * MIB and not packs_folder().exists()


def test_the_drive_that_is_timed_holds_the_model_and_not_its_self_draft(tiny_model, monkeypatch):
    folder = tiny_model("llama-256")[0]
    timed = []
    disk_of_files = Calibration.disk_of_files

    def record(self, paths):
        timed.append(paths)
        return disk_of_files(self, paths)

    monkeypatch.setattr(Calibration, "disk_of_files", record)
    with open_runtime(folder, draft="self"):
        dry_run(folder, EngineConfig.from_keywords(draft="self"), None)
    assert timed == [{folder / "model.safetensors"}] * 2


def test_a_refusal_names_a_budget_that_works(large):
    with pytest.raises(BudgetError, match="use a smaller --draft") as refusal:
        report(large, ram="600M", draft=SMOL)
    budget = re.search(r"--ram (\w+)", str(refusal.value))[1]
    assert report(large, ram=budget, draft=SMOL)["draft"]["context"] >= 1024
    with pytest.raises(BudgetError):
        report(large, ram=f"{parse_size(budget) // MIB - 16}M", draft=SMOL)


def test_auto_does_without_a_head_that_does_not_fit(caplog):
    def method(draft, size):
        try:
            return report(WITH_MTP, draft=draft, context=256, ram=f"{size * 16}K")["draft"]["method"]
        except BudgetError:
            return None

    least = bisect.bisect(range(1 << 16), False, key=lambda size: bool(method("ngram", size)))
    with caplog.at_level(logging.INFO, "offload"):
        assert [method("mtp", least), method("auto", least), method("auto", 1 << 16)] == [
            None,
            "ngram",
            "mtp",
        ]
    assert caplog.text.count("n-grams draft alone") == 1


@pytest.mark.full
@pytest.mark.parametrize("draft", [SMOL, "openai-community/gpt2"])
def test_the_smallest_budget_holds_with_a_full_context_and_no_kernel_cache(tmp_path, draft):
    arguments = SMOL, "one two three " * 330, "--raw", "--context", 1024, "--ignore-eos", "--draft", draft
    arguments += "--percent", *ON_DISK
    budget = re.search(r"--ram (\w+)", generate(*arguments, "--ram", "300M").stderr.decode())[1]
    reply = reply_of(*arguments, "--ram", budget, OFFLOAD_CACHE=str(tmp_path))
    assert reply["usage"]["prompt_tokens"] + reply["usage"]["completion_tokens"] == 1024
    assert 0.8 * parse_size(budget) < reply["stats"]["peak_ram_bytes"] <= parse_size(budget)
