"""Whole jobs on tiny models, in a folder with spaces and accents. Every system gives the same tokens."""

import json
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from offload import LLM, system
from offload.checkpoint.reader import RawReader
from tests.checkpoint.mock_hub import REPO, MockHub
from tests.entrypoints.batch import jobs
from tests.entrypoints.server.processes import ServerProcess, wait_until

pytestmark = [] if system.IS_WINDOWS else [pytest.mark.full]

COMMAND = sys.executable, "-m", "offload"
PROMPT = "Où est la gare ? " * 6
TOKEN_IDS = {
    "qwen3": [100, 183, 169, 182, 205, 134, 196, 56],
    "qwen3_moe": [132, 183, 169, 182, 5, 134, 88, 72],
}
KEYWORDS = {"dtype": "float32", "context": 256, "threads": 3, "draft": "none"}
FLAGS = [f"--{name}={value}" for name, value in KEYWORDS.items()]
OPTIONS = {"max_tokens": 8, "temperature": 1, "seed": 1}
WEIGHTS_ON_DISK = 0, 0, 0, 100, 0, 100
ALL_ON_DISK = 0, 0, 0, 0, 0, 0


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "Zoë's modèles [1] 模型 100%").mkdir()
    return folder


@pytest.fixture
def model(folder):
    return copy_of("qwen3", folder)


def copy_of(name, folder):
    return shutil.copy(jobs.FIXTURES / f"{name}.gguf", folder / "modèle 1.gguf")


def offload(*arguments, stdin=b"", env=None):
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, input=stdin, env=env, capture_output=True, timeout=900)
    assert result.returncode == 0 and b"Traceback" not in result.stderr, result.stderr
    assert b"plain reads" not in result.stderr and b"Warning" not in result.stderr, result.stderr
    return result.stdout.decode()


def reply_of(model, **keywords):
    with LLM(model, **KEYWORDS, **keywords) as llm:
        return llm.generate(PROMPT, **OPTIONS)


def test_the_command_generates_from_disk(model):
    flags = "--raw", "--max-tokens=8", "--temperature=1", "--seed=1", "--json", "--percent", *WEIGHTS_ON_DISK
    reply = json.loads(offload("generate", model, PROMPT, *FLAGS, *flags))
    assert reply["token_ids"] == TOKEN_IDS["qwen3"] and reply["stats"]["disk_bytes"] > 500_000


@pytest.mark.parametrize("name", TOKEN_IDS)
def test_streamed_weights_and_experts_are_read_without_python(folder, monkeypatch, name):
    model = copy_of(name, folder)
    assert reply_of(model).token_ids == TOKEN_IDS[name]
    with LLM(model, **KEYWORDS, percent=WEIGHTS_ON_DISK) as llm:
        monkeypatch.setattr(RawReader, "read_direct", None)
        reply = llm.generate(PROMPT, **OPTIONS)
    assert reply.token_ids == TOKEN_IDS[name] and reply.stats.disk_bytes > 300_000


def test_spilling(model, monkeypatch):
    def write_at(file, offset, source, write_at=system.write_at):
        written.append(len(source))
        return write_at(file, offset, source)

    written = []
    monkeypatch.setattr(system, "write_at", write_at)
    assert reply_of(model, percent=ALL_ON_DISK, offload_dir=model.parent).token_ids == TOKEN_IDS["qwen3"]
    assert sum(written) > 50_000 and list(model.parent.iterdir()) == [model]


def test_the_prompt_cache_outlasts_the_model(model, caplog):
    first, second = (reply_of(model, prompt_cache=model.parent / "mémoire") for _ in range(2))
    assert first.token_ids == second.token_ids == TOKEN_IDS["qwen3"]
    assert first.usage.cached_tokens == 0 and second.usage.cached_tokens > 90
    assert not any("prompt_cache" in record.name for record in caplog.records)


def test_a_model_in_use_is_replaced(model):
    with LLM(model, **KEYWORDS, percent=WEIGHTS_ON_DISK) as llm:
        model.rename(model.with_name("old")).unlink()
        copy_of("qwen3_moe", model.parent)
        assert llm.generate(PROMPT, **OPTIONS).token_ids == TOKEN_IDS["qwen3"]
        assert reply_of(model).token_ids == TOKEN_IDS["qwen3_moe"]


def test_a_pack_in_use_is_made_again(model):
    pack = model.parent / "paquet é"
    offload("pack", model, "--compress", "zstd", "-o", pack)
    names = {path.name for path in pack.iterdir()}
    with LLM(pack, **KEYWORDS, percent=WEIGHTS_ON_DISK) as llm:
        offload("pack", copy_of("qwen3_moe", model.parent), "--compress", "zstd", "-o", pack)
        assert llm.generate(PROMPT, **OPTIONS).token_ids == TOKEN_IDS["qwen3"]
        assert reply_of(pack).token_ids == TOKEN_IDS["qwen3_moe"]
    assert {path.name for path in pack.iterdir()} == names


def test_a_download_is_listed_and_removed_while_in_use(model):
    name = f"{REPO}:Q8_0"
    with MockHub({"m-Q8_0.gguf": model.read_bytes()}) as hub:
        env = hub.environment(model.parent / "hub")
        path = Path(offload("pull", name, env=env).strip())
        assert name in [each["name"] for each in json.loads(offload("list", "--json", env=env))["models"]]
        with LLM(path, **KEYWORDS, percent=WEIGHTS_ON_DISK) as llm:
            removal = subprocess.run([*COMMAND, "rm", name, "--yes"], env=env, capture_output=True)
            assert llm.generate(PROMPT, **OPTIONS).token_ids == TOKEN_IDS["qwen3"]
        if removal.returncode:  # Wine, like FAT, keeps a deleted file in its folder until it is closed.
            assert b"nothing has it open" in removal.stderr and not path.exists()
            offload("rm", REPO, "--yes", env=env)
    assert not list(model.parent.glob("hub/models--*"))


def test_a_killed_batch_job_resumes(model):
    lines = jobs.prompts(60, most_tokens=90)
    source, target = (
        jobs.write_lines(model.with_name("entrée.jsonl"), lines),
        model.with_name("sortie é.jsonl"),
    )
    command = jobs.command(source, target, "--gpu-batch-size=1", model=model)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: jobs.num_lines(target) or process.poll() is not None)
        process.kill()
    before = target.read_bytes()
    assert 0 < before.count(b"\n") < len(lines)
    target.write_bytes(before[:-9])  # as if it had died in a write
    offload(*command[3:])
    with LLM(model, **KEYWORDS) as llm:
        assert jobs.texts(target) == jobs.solo_texts(llm, lines)
    assert b"\r" not in target.read_bytes() and not list(target.parent.glob(".*"))


def test_serving(model):
    expected = reply_of(model).text
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with ServerProcess(model, *FLAGS) as server:

        def post(**fields):
            body = json.dumps({"model": "any", "prompt": PROMPT, **OPTIONS, **fields}).encode()
            headers = {"content-type": "application/json"}
            with opener.open(
                urllib.request.Request(f"{server.url}/v1/completions", body, headers)
            ) as response:
                return response.read().decode()

        assert json.loads(post())["choices"][0]["text"] == expected
        events = [
            line.removeprefix("data: ") for line in post(stream=True).split("\n\n") if "choices" in line
        ]
        assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == expected
        for name, kind in ("", "text/html"), ("status", "application/json"):
            with opener.open(f"{server.url}/{name}") as response:
                assert response.headers.get_content_type() == kind
    assert "Traceback" not in server.log, server.log
