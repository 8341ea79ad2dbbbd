"""The manual's examples run, and its links and flags exist."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from offload import system
from offload.entrypoints.cli.commands import app
from offload.entrypoints.server.app import Server
from offload.loader import packing
from offload.planner.policy import Policy
from offload.sizes import MIB
from tests import tiny
from tests.reciter import save_reciter

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
COMMANDS = typer.main.get_command(app).commands
MODEL = r"MODEL|qwen3:8b|\S+\.gguf|(HuggingFaceTB|openai-community|facebook)/\S+"


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [
        pytest.param(code, id=path.name) for path, text in PAGES.items() for code in pattern.findall(text)
    ]


def command_lines(text):
    """Without synopses, and what needs a cluster."""
    lines = re.findall(r"^(?:    |\$ )offload (.*)", text.replace("\\\n", " "), re.MULTILINE)
    return [line for line in lines if not re.search(r"\[| WG |--ray", line)]


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and len(result.stdout) > 20, result.stderr


@pytest.mark.parametrize("text", blocks("toml"))
def test_an_example_of_a_policy_loads(text, tmp_path):
    (path := tmp_path / "policy.toml").write_text(text)
    assert Policy.load(path) != Policy()


@pytest.mark.parametrize(
    "page", [path for path, text in PAGES.items() if command_lines(text)], ids=lambda p: p.name
)
def test_a_pages_commands_run_in_turn(page, tmp_path, monkeypatch):
    """On a tiny model, in this process, which is taken to be as small as the command's own."""
    (model := tmp_path / "model").mkdir()
    tiny.edit_json(save_reciter(model) / "config.json", max_position_embeddings=8192)
    for name in ("notes.txt", "prompts.txt"):
        (tmp_path / name).write_text("Hello\n")
    (tmp_path / "requests.jsonl").write_text(json.dumps({"prompt": "Hello"}))
    (tmp_path / "schema.json").write_text(json.dumps({"enum": ["yes", "no"]}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(system, "resident_nbytes", lambda: 150 * MIB)
    monkeypatch.setattr(packing, "packs_folder", lambda: tmp_path / "packs")
    monkeypatch.setattr(Server, "main_loop", lambda server: server.on_tick(0))
    for line in command_lines(PAGES[page]):
        line, _, piped = line.partition(" < ")
        words = [
            str(model) if re.fullmatch(MODEL, word) else word for word in shlex.split(line, comments=True)
        ]
        words += ["--port", "0"] * (words[0] == "serve")
        stdin = (tmp_path / piped).read_text() if piped else "Hello\n" * (words[0] == "chat")
        result = CliRunner().invoke(app, words, stdin, catch_exceptions=False)
        assert result.exit_code == 0 and result.output, (line, result.output)


def test_the_manual_lists_exactly_the_commands_options():
    options = PAGES[ROOT / "docs/command-line.md"].split("## Options")[1].split("## ")[0]
    flags = {name for each in COMMANDS["generate"].params for name in each.opts if name.startswith("--")}
    assert set(re.findall(r"`(--[a-z-]+)", options)) == flags


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", PAGES[path], re.MULTILINE)
        return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            found = (path.parent / target).resolve() if target else path
            assert found.exists() and (not anchor or anchor in anchors(found)), (path.name, target, anchor)
    assert all(f"(docs/{path.name})" in PAGES[ROOT / "README.md"] for path in ROOT.glob("docs/*.md"))
