import pytest

from offload import LLM
from tests.entrypoints.batch.jobs import KEYWORDS, MODEL


@pytest.fixture(scope="module")
def solo():
    with LLM(MODEL, draft="none", **KEYWORDS) as llm:
        yield llm


@pytest.fixture
def source(tmp_path):
    return tmp_path / "my requests é.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "results" / "out.jsonl"
