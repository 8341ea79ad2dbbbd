import pytest

from tests.server.processes import SMOL, Served, client_of


@pytest.fixture(scope="session")
def server():
    """One real process on a real model. In float32, so that batching and caching change no token."""
    with Served(SMOL, "--context", "2048", "--dtype", "float32") as served:
        assert served.url
        yield served
    assert "Traceback" not in served.log, served.log


@pytest.fixture(scope="session")
def client(server):
    with client_of(server.url) as client:
        yield client
