import io
import re
import sys

import pytest

from offload.entrypoints.cli import commands


@pytest.fixture
def refused(monkeypatch, capsys):
    """Give a function that makes a bad call and returns stderr. It runs in this process, to save seconds."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["offload", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            commands.run()
        stdout, stderr = capsys.readouterr()
        assert (exit_info.value.code, stdout, len(re.findall(r"(?i)\berror:", stderr))) == (2, "", 1), stderr
        return stderr

    return call
