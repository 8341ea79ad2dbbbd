"""`offload plan` on a GGUF repository with no quantization, against the mock hub."""

import contextlib
import functools
import json
import mmap
import re
import sys

import gguf
import pytest

from benchmarks import shaped
from offload.checkpoint.hub import fetch
from offload.checkpoint.quantizations import read_quantizations
from offload.entrypoints.cli import commands
from offload.loader.quant_choice import Candidate, Prediction, recommend
from offload.ops.device import Tier
from offload.sizes import GIB, KIB
from tests.checkpoint.mock_hub import REPO
from tests.checkpoint.test_hub import GGUF_DRAFTS, hub  # noqa: F401

SHAPE = shaped.QWEN3_32B._replace(num_layers=16, vocab_size=32_000)
FORMATS = {"Q2_K": "Q2_K", "Q4_K_M": "Q4_K", "Q6_K": "Q6_K", "Q8_0": "Q8_0", "BF16": "BF16", "TQ1_0": "TQ1_0"}
PC = "--hardware", "rtx-4060-8g"


@functools.cache
def vocabulary(word="word", count=SHAPE.vocab_size):
    return [f"{word} number {number} of the vocabulary" for number in range(count)]


def write_hollow(path, format, shape=SHAPE, tokens=None):
    kinds = gguf.GGMLQuantizationType
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shaped, "q4_k_m_format", lambda t, _: kinds[format if len(t.size) > 1 else "F32"])
        writer = shaped.gguf_header(shape, path)
    writer.add_token_list(tokens or vocabulary())
    return shaped.finish_hollow(writer, path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantizations")
    with contextlib.ExitStack() as stack:
        mapped = {}
        for quant, format in FORMATS.items():
            with write_hollow(folder / quant, format).open("rb") as file:
                mapped[f"m-{quant}.gguf"] = stack.enter_context(
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                )
        yield mapped


@pytest.fixture
def plan(hub, files, monkeypatch, capsys):  # noqa: F811
    hub.files = files | {"mmproj-F16.gguf": b"vision", "m-Q5_0.gguf": b"not GGUF"}

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["offload", "plan", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            commands.run()
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == 0, stderr
        return json.loads(stdout) if "--json" in arguments else stdout

    return call


def test_each_row_is_the_plan_of_that_quantization(hub, plan, files):  # noqa: F811
    report = plan(REPO, *PC, "--json")
    rows = {row["quant"]: row for row in report["quantizations"]}
    assert list(rows) == ["TQ1_0", "Q2_K", "Q4_K_M", "Q6_K", "Q8_0", "BF16", "Q5_0"] and hub.downloads == []
    assert "TQ1_0" in rows["TQ1_0"]["error"] and "not a GGUF file" in rows["Q5_0"]["error"]
    for quant in ("Q4_K_M", "BF16"):
        row = rows[quant]
        own = plan(row["model"], *PC, "--json")
        assert row["predicted"] == {key: own[key] for key in row["predicted"]}
        assert row["bytes"] == pytest.approx(len(files[f"m-{quant}.gguf"]), abs=64 * KIB)
    assert rows["Q8_0"]["bits_per_weight"] == pytest.approx(8.5, abs=0.01)
    speeds = [rows[quant]["predicted"]["decode_tokens_per_s"] for quant in ("Q6_K", "Q8_0")]
    assert speeds[0] >= 10 > speeds[1] and report["recommended"]["model"] == f"{REPO}:Q6_K"


def test_the_table_follows_the_budgets(plan):
    text = plan(f"hf.co/{REPO}/tree/main", *PC, "--vram", "3G", "--ram", "6G")
    assert (
        re.search(r"Size +GPU +RAM +Disk +Context +Prefill +Decode\n", text) and "predicted tokens/s" in text
    )
    assert re.search(r"\nQ4_K_M +4\.3 GiB +\d+% +\d+% +- +\d+ +[\d.]+ +[\d.]+  recommended\n", text)
    assert re.search(r"\nBF16 +15\.1 GiB( +\d+%){3} ", text) and "Refused   Q5_0: " in text
    assert text.endswith(f"offload chat {REPO}:Q4_K_M\n")


def test_the_next_command_quotes_a_files_name(hub, plan, files):  # noqa: F811
    hub.files = {"m $(date).gguf": files["m-Q4_K_M.gguf"]}
    assert plan(REPO, *PC).endswith(f"offload chat '{REPO}:m $(date).gguf'\n")


def test_the_vocabulary_is_read_once(hub, files):  # noqa: F811
    hub.files = {f"m{number}-Q4_K_M.gguf": files["m-Q4_K_M.gguf"] for number in range(25)}
    found = read_quantizations(REPO)
    assert {each.quant for each in found} == hub.files.keys()
    assert len({id(each.header.config["tokenizer.ggml.tokens"]) for each in found}) == 1
    assert hub.sent_nbytes < 3000 * KIB + 24 * 256 * KIB and len(hub.requests) <= 4 + 24 * 2


def test_another_vocabulary_of_the_same_count_is_read_in_full(hub, files, tmp_path):  # noqa: F811
    small = SHAPE._replace(num_layers=1, hidden_size=256, ffn_size=256, num_heads=8)
    other = write_hollow(tmp_path / "other", "Q8_0", small, vocabulary("longer word"))
    hub.files = {"m-Q2_K.gguf": files["m-Q2_K.gguf"], "m-Q8_0.gguf": other.read_bytes()}
    tokens = [each.header.config["tokenizer.ggml.tokens"] for each in read_quantizations(REPO)]
    assert tokens == [vocabulary(), vocabulary("longer word")]


def test_this_machine_is_measured_for_one_quantization(hub, plan):  # noqa: F811
    model = (GGUF_DRAFTS.parent / "qwen2.gguf").read_bytes()
    hub.files = {"m-Q8_0.gguf": model, "m-Q4_K_M.gguf": model + b"other"}
    fetch(REPO, "Q8_0")
    hub.files["m-F16-MTP.gguf"] = (GGUF_DRAFTS / "mtp-qwen3_5.gguf").read_bytes()
    report = plan(REPO, "--ram", "8G", "--device", "cpu", "--json")
    assert (report["hardware"]["source"], report["hardware"]["measured_quant"]) == ("measured", "Q4_K_M")
    rows = report["quantizations"]
    assert {row["quant"]: row["downloaded"] for row in rows} == {"Q8_0": True, "Q4_K_M": False}
    assert all(row["predicted"]["decode_tokens_per_s"] > 0 for row in rows)


def test_if_none_can_run_the_error_says_why(hub, files, refused):  # noqa: F811
    hub.files = {name: files[name] for name in ("m-Q2_K.gguf", "m-Q8_0.gguf")}
    assert "It needs --ram" in refused("plan", REPO, "--hardware", "laptop-16g", "--ram", "100M")
    hub.failures["m-Q8_0.gguf"] = 401, "GatedRepo"
    assert "gated model" in refused("plan", REPO, *PC)


@pytest.mark.parametrize(
    ("speeds", "num_in_memory", "expected"),
    [
        ([90, 80, 60, 50, 40, 20], 6, "Q8_0"),
        ([30, 20, 15, 10, 9, 1], 6, "Q6_K"),
        ([90, 80, 60, 12, 5, 1], 3, "Q4_K_M"),
        ([90, 80, 20, 12, 5, 1], 2, "Q4_K_M"),
        ([30, 20, 5, 4, 3, 1], 5, "Q4_K_M"),
        ([9, 7, 5, 4, 3, 1], 2, "Q4_K_M"),
        ([3, 2, 0.5, 0.4, 0.3, 0.1], 2, "Q3_K_M"),
        ([3, 0.6, 0.5, 0.4, 0.3, 0.1], 1, "Q4_K_M"),
        ([0.5, 0.4], 0, "IQ2_M"),
    ],
)
def test_the_rule(speeds, num_in_memory, expected):
    candidates = []
    for index, speed in enumerate(speeds):
        quant = ("IQ2_M", "Q3_K_M", "Q4_K_M", "Q6_K", "Q8_0", "BF16")[index]
        prediction = Prediction({Tier.DISK: GIB * (index >= num_in_memory)}, 4096, 100, speed)
        candidates.append(Candidate(quant, f"m-{quant}.gguf", False, nbytes=index, prediction=prediction))
    assert recommend(candidates)[0].quant == expected


def test_budgets_may_exceed_a_described_machine(plan, caplog):
    report = plan(f"{REPO}:BF16", *PC, "--vram", "24G", "--ram", "2T", "--json")
    assert report["budget_bytes"] == {"gpu": 24 * GIB, "cpu": 2048 * GIB} and "at most" not in caplog.text
    assert report["weight_bytes"]["gpu"] > 14 * GIB
    assert report["hardware"]["name"].endswith("but with 2048.0 GiB of RAM and 24.0 GiB of VRAM")
    plan(f"{REPO}:BF16", "--hardware", "laptop-16g", "--vram", "8G")
    assert "has no GPU, so --vram does nothing" in caplog.text
