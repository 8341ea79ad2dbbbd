import pytest

from offload.loader import calibration


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path))


def test_figures_are_kept_by_key_until_a_larger_sample_is_wanted():
    calibration.save_figures(("a", 1), 100, [1.5, 2])
    assert calibration.load_figures(("a", 1), 100) == [1.5, 2]
    assert calibration.load_figures(("a", 1), 101) is None and calibration.load_figures(("a", 2), 0) is None


@pytest.mark.parametrize("figures", ["[0]", "[NaN]", '["fast"]', "[]", "[1"])
def test_a_damaged_file_is_a_miss(tmp_path, figures):
    calibration.save_figures("a", 100, [1])
    (path,) = tmp_path.glob("*/*")
    path.write_text(f'{{"sample_nbytes": 100, "figures": {figures}}}')
    assert calibration.load_figures("a", 0) is None
