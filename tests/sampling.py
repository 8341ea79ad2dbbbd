"""How much of each matrix of cases is run."""

full = False  # set by `--full`


def examples(count):
    """Of a property."""
    return 5 * count if full else count
