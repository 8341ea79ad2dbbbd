"""The residual connection around each block, with its norms and its variants."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from offload.layers.base import Unit
from offload.layers.builder import Per, UnitBuilder
from offload.layers.loading import Scope
from offload.ops.device import Array
from offload.ops.linear import Activation, Linear, Norm, Vector


@dataclass(frozen=True, eq=False)
class HyperConnections:
    """The hidden state is `count` streams. Learned gates blend them into a block and feed its result back."""

    count: int
    weight: Vector  # the norm's, over all streams
    down: Linear
    feed: Linear | None
    up: Linear

    def blend(self, build: UnitBuilder, norm: Norm, first: int, x: Array, out: Array | str) -> Array:
        size = x.shape[1] // self.count
        normed = build.normalize(x, norm, "inner", size)
        build.kernels.multiply(normed, build.vectors[self.weight])
        if self.feed:
            gates = build.linear(normed, (self.feed,), stream_gates(build, first, len(x), self.count))
            build.kernels.multiply(build.activate(gates, Activation.SIGMOID, 1 / self.count), 2.0)
        low = build.activate(build.linear(normed, (self.down,), "mixed"), Activation.SILU, 1 / self.count)
        weights = build.activate(build.linear(low, (self.up,), "gate"), Activation.SIGMOID)
        build.kernels.multiply(normed, weights)

        mean = build.scratch(out, len(x), size) if isinstance(out, str) else out
        build.kernels.copy(mean, normed[:, :size])
        for start in range(size, self.count * size, size):
            build.kernels.add(mean, normed[:, start : start + size])
        build.kernels.multiply(mean, 1 / self.count)
        return mean


def stream_gates(build: UnitBuilder, first: int, num_tokens: int, num_streams: int) -> Array:
    """Return the buffer for how much of a result goes to each stream. It lasts between a unit's visits."""
    return build.scratch("stream gates", first + num_tokens, num_streams, Per.SWEEP_TOKEN)[first:]


def to_streams(build: UnitBuilder, result: Array, gates: Array) -> Array:
    """Repeat a result for each stream, multiplied by that stream's gate."""
    out = build.scratch("gate", len(result), gates.shape[1] * result.shape[1])
    by_stream = out.reshape(*gates.shape, -1)
    build.kernels.copy(by_stream, result[:, None])
    build.kernels.multiply(by_stream, gates[:, :, None])
    return out


@dataclass(frozen=True, eq=False)
class DynamicConv:
    """Convolves a block's input, and later its result, along one chain. Nothing precedes its first token."""

    num_taps: int
    taps: Vector  # [input or result, taps, channels], newest first
    changes: Linear  # adjusts the taps by each token's input, for groups of channels

    def convolve(self, build: UnitBuilder, x: Array, *, of_result: bool) -> None:
        kernels = build.kernels
        count = len(x)
        side = 1 if of_result else 0
        changes = build.scratch("changes", count, self.changes.num_outputs)
        if not of_result:
            build.linear(x, (self.changes,), changes)
        changes = changes.reshape(count, 2, self.num_taps, -1)

        shape = count, changes.shape[-1], -1  # by groups of channels
        taps = build.vectors[self.taps].reshape(2, self.num_taps, *shape[1:])
        before = build.scratch("gate", *x.shape).reshape(shape)
        terms = build.scratch("spare", *x.shape).reshape(shape)
        sums = x.reshape(shape)
        kernels.copy(before, sums)
        kernels.copy(sums, 0.0)
        for back in range(min(self.num_taps, count)):
            term = terms[back:]
            kernels.copy(term, changes[back:, side, back, :, None])
            kernels.add(term, taps[side, back])
            kernels.multiply(term, before[: count - back])
            kernels.add(sums[back:], term)


@dataclass(frozen=True, eq=False)
class Residual:
    """hidden = (hidden + gain * output_norm(block(norm(hidden)))) * sum_gain"""

    norm: Norm
    post_norm: bool = False  # normalize the sum rather than the input
    output_norm: Norm | None = None
    gain: float = 1.0
    sum_gain: Vector | None = None
    streams: HyperConnections | None = None
    conv: DynamicConv | None = None

    @classmethod
    def load(cls, scope: Scope, block: str) -> Self:
        """`block` is the start of its roles: "attention", "ffn", or "final" for the merging of streams."""
        arch = scope.arch
        if arch.num_streams > 1:
            return cls(Norm(None, None, arch.norm_eps), streams=_load_streams(scope, block))
        return cls(
            norm=scope.norm(f"{block}_norm", arch.hidden_size),
            post_norm=arch.post_norm,
            output_norm=scope.optional_norm(f"{block}_output_norm", arch.hidden_size),
            gain=arch.residual_gain,
            sum_gain=scope.optional_vector(f"{block}_sum_gain", 1),
        )

    def pre_norm(self, build: UnitBuilder, first: int, x: Array, out: Array | str = "normed") -> Array:
        """Return the block's input, given the hidden state of the rows from `first` on."""
        if self.streams:
            return self.streams.blend(build, self.norm, first, x, out)
        normed = x if self.post_norm else build.normalize(x, self.norm, out)
        if self.conv:
            self.conv.convolve(build, normed, of_result=False)
        return normed

    def add_projection(self, build: UnitBuilder, first: int, x: Array, mixed: Array, output: Linear) -> None:
        """Multiply `mixed` by the block's last matrix, and add the result to the hidden state."""
        if self._is_plain_sum:
            build.linear(mixed, (output,), x, add=True)
            self._finish(build, x)
        else:
            self.add_residual(build, first, x, build.linear(mixed, (output,), "normed"))

    def add_residual(self, build: UnitBuilder, first: int, x: Array, result: Array) -> None:
        """Add a block's result to the hidden state. This overwrites `result`."""
        if self.conv:
            self.conv.convolve(build, result, of_result=True)
        if self.output_norm:
            build.normalize(result, self.output_norm, result)
        if self.gain != 1:
            build.kernels.multiply(result, self.gain)
        if self.streams:
            result = to_streams(build, result, stream_gates(build, first, len(x), self.streams.count))
        build.kernels.add(x, result)
        self._finish(build, x)

    @cached_property
    def _is_plain_sum(self) -> bool:
        return self.gain == 1 and not self.output_norm and not self.streams and not self.conv

    def _finish(self, build: UnitBuilder, x: Array) -> None:
        if self.post_norm:
            build.normalize(x, self.norm, x)
        if self.sum_gain:
            build.kernels.multiply(x, build.vectors[self.sum_gain])


@dataclass(frozen=True, eq=False)
class ResidualBlock(Unit):
    residual: Residual


def _load_streams(scope: Scope, block: str) -> HyperConnections:
    arch = scope.arch
    stem = f"{block}_streams"
    size = arch.num_streams * arch.hidden_size
    outputs = {f"{stem}_down": arch.stream_rank}
    if block != "final":
        outputs[f"{stem}_feed"] = arch.num_streams
    down, *feeds = scope.apart(f"{stem}_down_feed", size, **outputs)
    return HyperConnections(
        count=arch.num_streams,
        weight=scope.norm_weight(f"{stem}_norm", size),
        down=down,
        feed=feeds[0] if feeds else None,
        up=scope.linear(f"{stem}_up", size, arch.stream_rank),
    )
