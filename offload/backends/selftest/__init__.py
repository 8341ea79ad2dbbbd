"""Checks a backend's kernels against the reference backend, on random operands."""
