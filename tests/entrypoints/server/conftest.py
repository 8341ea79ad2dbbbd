import pytest

from tests.entrypoints.server.in_process import InProcessServer, small_runtime
from tests.entrypoints.server.processes import SMOL, ServerProcess, client_of
from tests.reciter import save_reciter


@pytest.fixture(scope="session")
def server():
    """Serve a real model in a real process, in float32 so that batching and caching change no token."""
    with ServerProcess(SMOL, "--context", "2048", "--dtype", "float32") as served:
        assert served.url
        yield served
    assert "Traceback" not in served.log, served.log


@pytest.fixture(scope="session")
def client(server):
    with client_of(server.url) as client:
        yield client


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    return save_reciter(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(scope="module")
def runtime(reciter):
    with small_runtime(reciter) as runtime:
        yield runtime


@pytest.fixture
def local(runtime, monkeypatch):
    with InProcessServer(runtime, monkeypatch) as local:
        yield local
