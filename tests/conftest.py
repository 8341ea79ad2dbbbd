import gc
import os
import traceback
from pathlib import Path

import hypothesis
import pytest

from tests import sampling

_ERROR_PRIVILEGE_NOT_HELD = 1314
_PACKAGE = Path(__file__).parents[1] / "offload"

# Compiled kernels are kept between runs, but out of the developer's own cache.
os.environ.setdefault("OFFLOAD_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "offload"))

# The same examples on every run; `--hypothesis-profile default` tries new ones.
hypothesis.settings.register_profile("repeatable", derandomize=True)
hypothesis.settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run tests/gpu on a real card, not in simulation")
    parser.addoption("--full", action="store_true", help="run whole matrices of cases, not a sample")
    parser.addoption("--minutes", type=float, help="go on drawing tests/combinations for that long")
    parser.addoption("--first-seed", type=int, default=0, help="of tests/combinations")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    # The longest goes first, or it would run alone at the end.
    items.sort(key=lambda item: item.path.name != "test_targets.py")


def pytest_configure(config):
    sampling.full = config.getoption("--full")
    config.addinivalue_line("markers", "full: too slow for every run, and left to --full")
    if not config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the same results on a machine that has a card
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On Windows, skip a test once it turns out to need symbolic links, which most users may not make."""
    try:
        return (yield)
    except OSError as error:
        files = (Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__))
        is_products = any(file.is_relative_to(_PACKAGE) for file in files)
        if getattr(error, "winerror", None) == _ERROR_PRIVILEGE_NOT_HELD and not is_products:
            pytest.skip("it makes symbolic links")
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(scope="module", autouse=True)
def settled_heap():
    """Each start of a model collects garbage, which would otherwise walk all of torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def tmp_path(tmp_path):
    """It has no neighbours, in which a model would find another test's draft."""
    (own := tmp_path / "own").mkdir()
    return own


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """From the name of a case in `tests.tiny` to its saved folder and its transformers model."""
    from tests import tiny

    made = {}

    def get(name):
        if name not in made:
            model = tiny.build(name)
            made[name] = tiny.save(model, tmp_path_factory.mktemp(name) / name), model
        return made[name]

    return get


@pytest.fixture(scope="session")
def llama_folder(tiny_model):
    return tiny_model("llama")[0]
