"""How much of each matrix of cases is run."""

import pytest

full = False  # set by `--full`


def examples(count):
    """Of a property."""
    return 5 * count if full else count


def sampled(cases, *chosen):
    """Parameters for a test, of which all but the chosen are left to `--full`. A tuple holds several."""
    assert all(each in cases for each in chosen)
    return [
        pytest.param(
            *each if isinstance(each, tuple) else [each], marks=() if each in chosen else pytest.mark.full
        )
        for each in cases
    ]
