"""The CPU back end: numba kernels that work on weights as they lie in the file."""
