import os

import pytest

from offload.checkpoint.parsing import MAX_HEADER_NBYTES, read_json
from offload.errors import ModelError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{"token": "🦊é"}', encoding=encoding)
    assert read_json(tmp_path / "a.json") == {"token": "🦊é"}


BAD_FILES = {
    "empty": (b"", "is empty"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
    "syntax": (b'{\n"a": 1,}', "line 2"),
    "list": (b"[1]", "not a valid JSON object"),
    "deep": (b"[" * 100_000, "nested too deeply"),
    "encoding": (b'{"a": "\xff"}', "not a valid JSON object"),
    "long number": (b'{"a": ' + b"1" * 10_000 + b"}", "not a valid JSON object"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_files_are_named(tmp_path, data, cause):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(ModelError, match=rf"a\.json.*{cause}"):
        read_json(tmp_path / "a.json")


def test_missing_file(tmp_path):
    with pytest.raises(ModelError, match=r"a\.json is missing"):
        read_json(tmp_path / "a.json")


def test_huge_file_is_not_read(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(MAX_HEADER_NBYTES + 1)
    with pytest.raises(ModelError, match=r"limit of 100\.0 MiB"):
        read_json(tmp_path / "a.json")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_pipe_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "a.json")
    with pytest.raises(ModelError, match="not a regular file"):
        read_json(tmp_path / "a.json")
