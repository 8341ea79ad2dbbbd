"""The `Kernels` contract in plain torch.

The other back ends are tested against it, and a GPU falls back to it. It therefore works in bounded pieces
and never reads a result back to the host.
"""
