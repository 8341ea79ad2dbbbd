"""The CUDA back end: Triton kernels that work on weights as they lie in the file."""
