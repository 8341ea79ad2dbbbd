import pytest

from tests.checkpoint.samples import CONFIG, write_json


@pytest.fixture
def folder(tmp_path):
    """A model's folder that still lacks its weights."""
    path = tmp_path / "model"
    path.mkdir()
    write_json(path / "config.json", CONFIG)
    return path
