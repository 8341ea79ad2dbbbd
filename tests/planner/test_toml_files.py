"""Policy and hardware files, as people write them."""

import re
from pathlib import Path

import pytest

from offload import UsageError
from offload.memory.placement import Split
from offload.ops.device import Tier
from offload.planner import hardware, policy
from offload.planner.policy import Policy

ROOT = Path(__file__).parents[2]

# Every key of version 1. Later versions must go on reading this text as this policy.
VERSION_1 = """version = 1
goal = "throughput"  # café
workload = { sequences = 3, prompt_tokens = 40, max_tokens = 9 }
weights = { gpu = 12.5, cpu = 50, disk = 37.5, compute = "gpu" }
kv_cache = { cpu = 70, compute = "cpu" }
activations = { disk = 100 }
sweep = { micro_batch_tokens = 8, max_tokens = 64, read_ahead = 3, upload_ahead = 4 }
"""
MEANING = Policy(
    goal="throughput",
    num_sequences=3,
    prompt_tokens=40,
    max_tokens=9,
    weights=Split(0.125, 0.5),
    kv_cache=Split(0, 0.7),
    activations=Split(0, 0),
    weights_device=Tier.GPU,
    attention_device=Tier.CPU,
    micro_batch_tokens=8,
    sweep_tokens=64,
    read_ahead=3,
    upload_ahead=4,
)


@pytest.fixture
def written(tmp_path):
    def write(data):
        path = tmp_path / "my café.toml"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_key_however_the_file_was_saved(written, encoding, line_end):
    assert Policy.load(written(VERSION_1.strip().replace("\n", line_end).encode(encoding))) == MEANING


def test_the_presets(written):
    assert Policy.load("latency") == Policy.load(written("")) == Policy()
    assert Policy.load("throughput") == Policy(goal="throughput")
    assert Policy.load("low-memory").weights == Split(0, 0)


@pytest.mark.parametrize("name", ["latency", "throughput"])
def test_what_a_preset_has_commented_out_is_valid(written, name):
    text = re.sub(r"(?m)^# (\w+ = )", r"\1", (ROOT / f"policies/{name}.toml").read_text("utf-8"))
    assert Policy.load(written(text)).prompt_tokens == 512


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[wieghts]\ngpu = 5", "unknown key 'wieghts.gpu'. Did you mean weights.gpu"),
        ("[xyz]", "unknown key 'xyz'. The keys are: goal"),
        ("weights = 50", "unknown key 'weights'"),
        ('goal = "speed"', "goal in .* must be one of latency, throughput"),
        ("weights.gpu = 120", "percentage from 0 to 100, not 120"),
        ('weights.gpu = "50%"', "percentage"),
        ("weights.gpu = nan", "percentage"),
        ("weights.gpu = true", "percentage"),
        ("weights = { gpu = 60, cpu = 60 }", r"60 gpu \+ 60 cpu = 120%"),
        ("kv_cache = { cpu = 60, disk = 10 }", "= 70%. It must be 100"),
        ("sweep.read_ahead = 0", "from 1 to 64"),
        ("sweep = { micro_batch_tokens = 64, max_tokens = 32 }", "less than"),
        ("version = 2", "reads version 1"),
        ('version = "1"', "without quotes"),
        ("goal = latency", "not valid TOML.*line 1"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="nested"),
        pytest.param("#" * 70_000, "over 64.0 KiB", id="long"),
        ("# café".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_bad_policy_is_refused_with_the_reason(written, text, named):
    with pytest.raises(UsageError, match=named):
        Policy.load(written(text))


@pytest.mark.parametrize("source", ["fast", ".", "", "a\0b", 7])
def test_a_source_that_is_neither_a_preset_nor_a_file_is_refused(source):
    with pytest.raises(UsageError, match=r"latency, low-memory, throughput|name or a file"):
        Policy.load(source)


def test_flexgens_percentages_replace_the_splits_alone():
    assert MEANING.with_percent([0, 100, 25, 25, 100, 0]) == Policy(
        **{**vars(MEANING), "weights": Split(0, 1), "kv_cache": Split(0.25, 0.25), "activations": Split(1, 0)}
    )
    for percent, named in (
        ([0] * 5, "six"),
        (50, "six"),
        ([-1] + [0] * 5, "not -1"),
        ([0, 0, 70, 70, 0, 0], "kv_cache"),
    ):
        with pytest.raises(UsageError, match=named):
            Policy().with_percent(percent)


@pytest.mark.parametrize("path", sorted((ROOT / "policies/hardware").iterdir()), ids=lambda path: path.stem)
def test_the_machines_that_ship(path):
    description = hardware.load_machine(path.stem)
    assert description == hardware.load_machine(path) and "Datasheet figures" in path.read_text("utf-8")
    assert (description.hardware.gpu is not None) == (description.vram_nbytes > 0) == ("rtx" in path.stem)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("tflops = 25.5", "", "lacks gpu.tflops"),
        ('"12G"', "12", "size in quotes"),
        ("= 3.5", "= 0", "from 0.001"),
        ("RTX", r"\u001b[2J", "one line of text"),
    ],
)
def test_a_bad_machine_is_refused(written, old, new, named):
    with pytest.raises(UsageError, match=named):
        hardware.load_machine(
            written((ROOT / "policies/hardware/rtx-3060-12g.toml").read_text().replace(old, new))
        )


def test_a_machines_name_may_be_pasted_from_a_web_page(written):
    text = (ROOT / "policies/hardware/rtx-3060-12g.toml").read_text().replace("RTX ", "RTX\N{NBSP}")
    assert hardware.load_machine(written(text)).hardware.name.startswith("RTX\N{NBSP}3060")


def test_the_manual_lists_exactly_the_keys():
    sections = (ROOT / "docs/planning.md").read_text("utf-8").split("### Policy files")[1].split("\n## ")[0]
    listed = re.findall(r"`([a-z_.]+)`", "".join(re.findall(r"(?m)^\| (`.*?) \|", sections)))
    assert set(listed) == {"version", *policy.RULES, *hardware.RULES}
