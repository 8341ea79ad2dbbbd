"""The CPU backend: numba kernels that compute on weights as the file encodes them."""
