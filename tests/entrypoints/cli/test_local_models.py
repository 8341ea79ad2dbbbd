"""`offload list`, `offload rm` and `offload --version`."""

import importlib.metadata
import io
import json
import logging
import shutil
import subprocess
import sys

import filelock
import pytest

from offload.checkpoint.locate import open_checkpoint
from offload.entrypoints.cli import commands
from offload.loader import inventory
from tests.checkpoint import stores
from tests.checkpoint.stores import LLAMA, QWEN, SPLIT, add_download, add_ollama, add_part, contents, write
from tests.reciter import save_reciter

REPO = "org/x-GGUF"
PACK = "tiny-zstd-0123abcd"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path / "offload"))
    return stores.use_home(tmp_path, monkeypatch)


@pytest.fixture
def run(monkeypatch, capsys):
    """Give a function that returns a command's status, stdout and stderr. `typed` comes from a terminal."""

    def call(*arguments, typed=None):
        stdin = io.TextIOWrapper(io.BytesIO(b"y\n" if typed is None else typed))
        stdin.isatty = lambda: typed is not None
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(sys, "argv", ["offload", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            commands.run()
        return exit_info.value.code, *capsys.readouterr()

    return call


def listed(run):
    return json.loads(run("list", "--json")[1])["models"]


def add_pack(home):
    source = min(stores.FIXTURES.glob("packs/**/offload-pack.json")).parent
    return shutil.copytree(source, home / "offload" / "packs" / PACK)


def test_version():
    result = subprocess.run([sys.executable, "-m", "offload", "--version"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"offload {importlib.metadata.version('offload')}\n")


def test_an_empty_list_says_how_to_get_a_model(home, run):
    status, stdout, stderr = run("list")
    assert (status, stdout, listed(run)) == (0, "", []) and "offload pull" in stderr


def test_every_listed_name_runs_or_is_marked(home, run):
    hub, ollama, studio = home / "hub", home / ".ollama/models", home / ".lmstudio/models"
    (folder := home / "reciter").mkdir()
    files = {path.name: path.read_bytes() for path in save_reciter(folder).iterdir()}
    add_download(hub, "org/whole", files)
    add_download(hub, "org/bert", files | {"config.json": b'{"model_type": "bert"}'})
    add_download(hub, "org/planned", {"config.json": files["config.json"]})
    index = json.dumps({"weight_map": {"a": "model-1.safetensors"}}).encode()
    add_download(hub, "org/sharded", {"config.json": b"{}", "model.safetensors.index.json": index})
    add_download(hub, REPO, {"x-Q8_0.gguf": LLAMA, "x-Q2_K-00001-of-00002.gguf": SPLIT[0]})
    add_part(hub, REPO, "x-Q4_0.gguf")
    add_part(hub, "org/nameless", None)
    add_ollama(ollama, "qwen3/8b", QWEN)
    add_ollama(ollama, "tuned/latest", adapter=b"lora")
    add_ollama(ollama, "cut/latest", QWEN[:-99])
    twin = add_ollama(home / "service", "qwen3/8b")
    copy = write(studio / REPO / "x-Q8_0.gguf", QWEN)
    write(studio / REPO / "downloading_x-Q6_K.gguf.part", b"GG")
    write(studio / "me" / "my \x1b model" / "a.gguf", QWEN)
    write(studio / REPO / "dflash-x.gguf", (stores.FIXTURES / "drafts/dflash-second.gguf").read_bytes())
    add_pack(home)

    models = listed(run)
    assert {model["name"]: (model["source"], model["status"]) for model in models} == {
        "org/whole": ("Hugging Face", "ready"),
        "org/bert": ("Hugging Face", "unsupported"),
        "org/sharded": ("Hugging Face", "unfinished"),
        "org/nameless": ("Hugging Face", "unfinished"),
        f"{REPO}:Q8_0": ("Hugging Face", "ready"),
        f"{REPO}:Q2_K": ("Hugging Face", "unfinished"),
        f"{REPO}:Q4_0": ("Hugging Face", "unfinished"),
        "qwen3:8b": ("ollama", "ready"),
        "tuned:latest": ("ollama", "unsupported"),
        "cut:latest": ("ollama", "damaged"),
        str(twin): ("ollama", "ready"),
        str(copy): ("LM Studio", "ready"),
        f"{REPO}:Q6_K": ("LM Studio", "unfinished"),
        f"{REPO}:dflash-x.gguf": ("LM Studio", "draft"),
        "me/my \x1b model:a.gguf": ("LM Studio", "ready"),
        PACK: ("pack", "ready"),
    }
    for model in models:
        if model["status"] == "ready":
            assert open_checkpoint(model["name"]).tensors == open_checkpoint(model["path"]).tensors
    assert [model["bytes"] for model in models if model["name"] == "qwen3:8b"] == [len(QWEN)]
    table = run("list")[1]
    assert "\x1b" not in table and "unsupported: The model type 'bert' is not supported.\n" in table


def test_a_header_is_read_again_only_if_its_file_changed(home, run, monkeypatch):
    path = write(home / ".lmstudio/models/org/x/x-Q8_0.gguf", QWEN)
    listed(run)
    opened = []
    monkeypatch.setattr(inventory, "open_path", lambda path: opened.append(path) or open_checkpoint(path))
    assert (listed(run)[0]["status"], opened) == ("ready", [])
    write(path, QWEN[:-99])
    assert (listed(run)[0]["status"], opened) == ("damaged", [path])


@pytest.mark.parametrize(("typed", "status"), [(None, 2), (b"", 1), (b"\n", 1), (b"no\n", 1), (b"Y\n", 0)])
def test_rm_asks_and_takes_no_pipe_for_a_yes(home, run, typed, status):
    snapshot = add_download(home / "hub", REPO, {"x-Q8_0.gguf": LLAMA})
    code, _, stderr = run("rm", REPO, typed=typed)
    assert (code, snapshot.exists()) == (status, status != 0)
    assert ("--yes" if typed is None else f"Remove all of {REPO}") in stderr


def test_rm_of_a_quantization_keeps_the_others_and_the_blobs_they_need(home, run):
    hub = home / "hub"
    old = add_download(hub, REPO, {"x-Q4_0.gguf": b"old", "renamed-Q5_0.gguf": QWEN}, commit="b" * 40)
    new = add_download(hub, REPO, {"x-Q4_0.gguf": QWEN, "x-Q8_0.gguf": LLAMA, "mtp-x.gguf": b"head"})
    doomed, kept = add_part(hub, REPO, "x-Q4_0.gguf", "1" * 64), add_part(hub, REPO, "x-Q6_K.gguf", "2" * 64)
    assert run("rm", f"{REPO}:q4_0", "--yes")[0] == 0
    assert not list(hub.rglob("x-Q4_0.gguf")) and not doomed.exists() and kept.exists()
    assert ((old / "renamed-Q5_0.gguf").read_bytes(), (new / "x-Q8_0.gguf").read_bytes()) == (QWEN, LLAMA)
    assert b"old" not in [data for data, _ in contents(hub).values()]
    for quant in ("Q5_0", "Q6_K", "Q8_0"):
        assert (new / "mtp-x.gguf").exists() and run("rm", f"{REPO}:{quant}", "-y")[0] == 0
    assert not list(hub.glob("models--*"))


def test_rm_of_a_revision_keeps_the_others(home, run):
    add_download(home / "hub", REPO, {"x-Q8_0.gguf": QWEN, "x-Q4_0.gguf": LLAMA}, commit="b" * 40, ref="v1")
    main = add_download(home / "hub", REPO, {"x-Q4_0.gguf": LLAMA})
    assert run("rm", f"{REPO}@v1", "-y")[0] == 0
    assert [path.read_bytes() for path in (main.parents[1] / "blobs").iterdir()] == [LLAMA]
    assert (main / "x-Q4_0.gguf").read_bytes() == LLAMA


def test_rm_of_a_tag_keeps_a_commit_that_main_is_at(home, run):
    snapshot = add_download(home / "hub", REPO, {"x-Q4_0.gguf": LLAMA})
    add_download(home / "hub", REPO, {}, ref="v1")
    for name in (f"{REPO}@v1", f"{REPO}@v1:Q4_0"):
        status, _, stderr = run("rm", name, "-y")
        assert status == 2 and "revision main" in stderr and (snapshot / "x-Q4_0.gguf").exists()
    assert run("rm", f"{REPO}@{snapshot.name}", "-y")[0] == 0 and not snapshot.exists()


@pytest.mark.parametrize("name", ["hf.co/{}:latest", "{}@main", "hf.co/{}/blob/main/README.md"])
def test_rm_takes_no_tag_or_file_for_the_whole_repository(home, run, name):
    add_download(home / "hub", REPO, {"x-Q4_0.gguf": LLAMA, "x-Q8_0.gguf": QWEN})
    status, _, stderr = run("rm", name.format(REPO), "-y")
    assert status == 2 and "does not single out" in stderr and len(listed(run)) == 2


def test_rm_of_more_blobs_than_files_may_be_open(home, run):
    resource = pytest.importorskip("resource")
    folder = add_download(home / "hub", REPO, {"x-Q4_0.gguf": LLAMA}).parents[1]
    for number in range(300):
        write(home / "hub" / ".locks" / folder.name / f"{number}.lock", b"")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        status = run("rm", REPO, "-y")[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert status == 0 and not folder.exists()


def test_rm_without_permission_logs_no_traceback(home, run, monkeypatch, caplog):
    def refuse(path):
        raise PermissionError

    add_download(home / "hub", REPO, {"x-Q4_0.gguf": LLAMA})
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", refuse)
        patch.setattr(logging.getLogger("huggingface_hub"), "handlers", [caplog.handler])
        status, _, stderr = run("rm", REPO, "-y")
    assert status == 1 and "Check its permissions" in stderr and not caplog.records


def test_rm_follows_no_link_out_of_the_cache(home, run):
    own = write(home / "mine" / "x.gguf", LLAMA)
    snapshot = add_download(home / "hub", REPO, {"x-Q8_0.gguf": QWEN})
    for quant in ("Q4_0", "Q5_0"):
        (snapshot / f"x-{quant}.gguf").symlink_to(own)
    (snapshot / "folder").symlink_to(own.parent)
    (home / "hub" / "models--org--moved").symlink_to(own.parent)
    assert [run("rm", name, "-y")[0] for name in (f"{REPO}:Q4_0", f"{REPO}:Q5_0", REPO, "org/moved")] == [
        0,
        0,
        0,
        2,
    ]
    assert own.read_bytes() == LLAMA and not snapshot.exists()


def test_rm_waits_for_no_download_and_removes_what_a_dead_one_left(home, run):
    part = add_part(home / "hub", REPO, "x-Q4_0.gguf")
    with filelock.FileLock(home / "hub" / ".locks" / part.parents[1].name / f"{'e' * 64}.lock"):
        status, _, stderr = run("rm", f"{REPO}:Q4_0", "-y")
    assert status == 1 and "Another process is downloading" in stderr and part.exists()
    assert run("rm", f"https://huggingface.co/{REPO}", "-y")[0] == 0 and listed(run) == []


def test_rm_removes_a_pack(home, run):
    folder = add_pack(home)
    assert run("rm", PACK, typed=b"y\n")[0] == 0 and not folder.exists()


def test_rm_leaves_other_programs_models_and_paths_alone(home, run):
    add_ollama(home / ".ollama/models", "qwen3/8b")
    add_ollama(home / ".ollama/models", f"hf.co/{REPO}/Q8_0")
    snapshot = add_download(home / "hub", REPO, {"x-Q8_0.gguf": LLAMA, "x-UD-Q4_0.gguf": QWEN})
    write(home / ".lmstudio/models/org/y/y-Q8_0.gguf", LLAMA)
    own = write(home / "mine.gguf", LLAMA)
    before = contents(home)
    for name, cause in [
        ("qwen3:8b", "ollama rm qwen3:8b"),
        (f"hf.co/{REPO}:Q8_0", "belongs to ollama"),
        ("org/y:Q8_0", "belongs to LM Studio"),
        (own, "is a path"),
        (snapshot, "is a path"),
        ("..", "is a path"),
        (f"{REPO}:Q4_0", f"There is: {REPO}:Q8_0, {REPO}:UD-Q4_0."),
        ("", "No download or pack"),
    ]:
        status, _, stderr = run("rm", name, "--yes")
        assert status == 2 and cause in stderr, name
    assert contents(home) == before
