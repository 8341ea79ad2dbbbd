import pytest

from tests.checkpoint.samples import CONFIG, write_json


@pytest.fixture
def folder(tmp_path):
    """Return a model's folder that has a config but no weights yet."""
    path = tmp_path / "model"
    path.mkdir()
    write_json(path / "config.json", CONFIG)
    return path
