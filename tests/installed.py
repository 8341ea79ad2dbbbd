"""Installs the project as a user would, in a new environment outside the checkout, and uses it there.

    python tests/installed.py wheel    # built from the working tree
    python tests/installed.py git      # the last commit

It needs only the standard library.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


class Environment:
    def __init__(self, folder):
        venv.create(folder / "env", with_pip=True)
        self.folder, self.programs = folder, folder / "env" / ("Scripts" if os.name == "nt" else "bin")
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        self.variables["OFFLOAD_CACHE"] = str(folder / "cache")

    def start(self, program, *arguments, **pipes):
        command = [self.programs / program, *arguments]
        return subprocess.Popen(
            command, cwd=self.folder, env=self.variables, stdin=subprocess.DEVNULL, encoding="utf-8", **pipes
        )

    def run(self, *command):
        process = self.start(*command, stdout=subprocess.PIPE)
        output, _ = process.communicate()
        assert process.returncode == 0, (command, output)
        return output


def wheel(environment):
    """From a copy, since a build would pick up what earlier ones left in the tree."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, encoding="utf-8").split("\0")
    names, source = [name for name in names if (ROOT / name).is_file()], environment.folder / "source"
    for name in names:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    environment.run("pip", "wheel", "--quiet", "--no-deps", source)
    shutil.rmtree(source)

    (path,) = environment.folder.glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    wanted = {name for name in names if name.startswith("offload/")}
    wanted |= {f"offload/{name}" for name in names if name.startswith("policies/")}
    assert held == wanted, held ^ wanted
    return path


def repository(_):
    return f"git+{ROOT.as_uri()}"


def check_generate(environment):
    flags = "--policy", "low-memory", "--max-tokens", "12", "--json"
    reply = json.loads(environment.run("offload", "generate", MODEL, QUESTION, *flags))
    assert "Paris" in reply["text"] and reply["stats"]["disk_bytes"] > 2e8, reply
    plan = json.loads(environment.run("offload", "plan", MODEL, "--hardware", "rtx-3060-12g", "--json"))
    assert plan["weight_bytes"]["gpu"] > 2e8, plan


def check_serve(environment):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with environment.start("offload", "serve", MODEL, "--port", "0", stderr=subprocess.PIPE) as server:
        try:
            log = ""
            while not (found := re.search(r" at (http\S+)", log)):
                line = server.stderr.readline()
                assert line, log
                log += line

            def fetch(path, body=None):
                request = urllib.request.Request(found[1] + path, body, {"content-type": "application/json"})
                with opener.open(request, timeout=120) as response:
                    return response.read()

            for file in (ROOT / "offload/entrypoints/server/page").iterdir():
                assert fetch("/" + file.name.removesuffix("index.html")) == file.read_bytes(), file
            chat = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 12}
            (choice,) = json.loads(fetch("/v1/chat/completions", json.dumps(chat).encode()))["choices"]
            assert "Paris" in choice["message"]["content"], choice
        finally:
            server.kill()


def main(way):
    with tempfile.TemporaryDirectory(prefix="offload café ") as folder:
        environment = Environment(Path(folder))
        source = {"wheel": wheel, "git": repository}[way](environment)
        environment.run("pip", "install", "--quiet", "--no-compile", "-c", ROOT / "constraints.txt", source)
        check_generate(environment)
        check_serve(environment)
    print(f"Installed from {way}, it generates and serves.")


if __name__ == "__main__":
    main(*sys.argv[1:])
