"""Checks a back end's kernels against the reference, on random operands."""
