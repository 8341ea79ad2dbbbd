import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from offload.cli import app

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_example_runs(page):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and len(result.stdout) > 20, result.stderr


def test_the_manual_lists_exactly_the_commands_options():
    options = (ROOT / "docs/command-line.md").read_text("utf-8").split("## Options")[1].split("## ")[0]
    parameters = typer.main.get_command(app).commands["generate"].params
    flags = {name for parameter in parameters for name in parameter.opts if name.startswith("--")}
    assert set(re.findall(r"`(--[a-z-]+)", options)) == flags
