import pytest

from offload import UsageError
from offload.sizes import parse_size


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("8G", 8 << 30),
        ("8gib", 8 << 30),
        ("8GB", 8 * 10**9),
        ("8gb", 8 * 10**9),
        ("1.5 G", 3 << 29),
        ("1500M", 1500 << 20),
    ],
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["8", 8, "", "G", "-1G", "1,5G", "8GG", "1e3M", "8 gigs"])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(UsageError, match="such as 8G"):
        parse_size(text)
