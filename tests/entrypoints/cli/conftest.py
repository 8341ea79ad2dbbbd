import io
import sys

import pytest

from offload.entrypoints.cli import commands


@pytest.fixture
def refused(monkeypatch, capsys):
    """From a bad call to what it says. It runs in this process, which saves seconds each time."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["offload", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            commands.run()
        answer, said = capsys.readouterr()
        assert (ending.value.code, answer, said.lower().count("error:")) == (2, "", 1), said
        return said

    return call
