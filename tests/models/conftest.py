import shutil

import pytest


@pytest.fixture
def copy_of(tiny_model, tmp_path):
    return lambda name: shutil.copytree(tiny_model(name)[0], tmp_path / "a modèl")
