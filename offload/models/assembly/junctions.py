"""How each block joins the hidden state."""

from offload.layers.residual import HyperConnections, Residual, StreamMerge
from offload.models.assembly.claims import Scope
from offload.ops.linear import Norm


def residual(scope: Scope, block: str) -> Residual:
    """`block` starts its roles: "attention" or "ffn"."""
    arch = scope.arch
    if arch.num_streams > 1:
        return _of_streams(scope, block, feeds=True)
    return Residual(
        norm=scope.norm(f"{block}_norm", arch.hidden_size),
        post_norm=arch.post_norm,
        output_norm=scope.optional_norm(f"{block}_output_norm", arch.hidden_size),
        gain=arch.residual_gain,
        sum_gain=scope.optional_vector(f"{block}_sum_gain", 1),
    )


def merge(model: Scope) -> StreamMerge:
    return StreamMerge("merge", _of_streams(model, "final", feeds=False))


def _of_streams(scope: Scope, block: str, *, feeds: bool) -> Residual:
    arch, stem = scope.arch, f"{block}_streams"
    count, rank, size = arch.num_streams, arch.stream_rank, arch.num_streams * arch.hidden_size
    outputs = {f"{stem}_down": rank} | ({f"{stem}_feed": count} if feeds else {})
    down, *feed = scope.apart(f"{stem}_down_feed", size, **outputs)
    weight, up = scope.norm_weight(f"{stem}_norm", size), scope.linear(f"{stem}_up", size, rank)
    streams = HyperConnections(count, weight, down, feed[0] if feeds else None, up)
    return Residual(Norm(None, None, arch.norm_eps), streams=streams)
