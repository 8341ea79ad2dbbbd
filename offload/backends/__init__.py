"""The devices that compute, each with its kernels."""
