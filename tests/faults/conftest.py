import pytest

from tests.faults.commands import Place
from tests.reciter import save_reciter


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    return save_reciter(tmp_path_factory.mktemp("reciter"))


@pytest.fixture
def place(reciter, tmp_path):
    return Place(reciter, tmp_path)
