"""The CUDA backend: Triton kernels that work on weights in their file format."""
