"""The `Kernels` protocol in plain torch.

The other backends are tested against it, and a GPU falls back to it. It therefore works in bounded chunks
and never reads a result back to the host.
"""
