"""One unit's turn in a sweep, and the operations that all blocks are made of."""

from offload.executor.forward.sweep import Sweep
from offload.layers.base import UnitWeights
from offload.layers.residual import DynamicConv, HyperConnections, Residual
from offload.memory.context import DeviceContexts
from offload.ops.device import Array, Tier
from offload.ops.linear import MLP, Activation, Linear, Norm, total_outputs
from offload.quant.formats import TensorInfo


class Step:
    """Where a result's place is a string, that names one of the site's buffers. `Unit.widths` sizes them."""

    def __init__(self, sweep: Sweep, sites: DeviceContexts, lease: UnitWeights) -> None:
        self.sweep, self.sites, self.site, self.matrices = sweep, sites, sites[lease.site], lease.matrices
        self.kernels, self.buffer = self.site.kernels, self.site.buffer

    def embedded(self, table: TensorInfo, first: int, num_tokens: int) -> Array:
        """The table's rows for so many of the batch's tokens."""
        host = self.sites[Tier.CPU]
        rows = host.buffer("normed", num_tokens, table.shape[1])
        self.sweep.rows.fetch(table, self.sweep.batch.token_ids[first : first + num_tokens].tolist(), rows)
        return self.sites.bring(rows, host, self.site, "normed")

    def linear(self, x: Array, linears: tuple[Linear, ...], out: Array | str, *, add: bool = False) -> Array:
        if isinstance(out, str):
            out = self.buffer(out, len(x), total_outputs(linears))
        self.kernels.linear(x, [self.matrices[linear] for linear in linears], out, accumulate=add)
        return out

    def normalize(self, x: Array, norm: Norm, out: Array | str, width: int = 0) -> Array:
        """With a `width`, each run of so many channels by itself."""
        if isinstance(out, str):
            out = self.buffer(out, *x.shape)
        rows, results = (x.reshape(-1, width), out.reshape(-1, width)) if width else (x, out)
        self.kernels.normalize(rows, self.site.norm(norm), results)
        return out

    def activated(self, x: Array, activation: Activation, gain: float = 1.0) -> Array:
        """In place."""
        if gain != 1:
            x *= gain
        self.kernels.activate(x, activation, x)
        return x

    def expand(self, x: Array, mlp: MLP) -> Array:
        """All of it but the output matrix."""
        mixed = self.buffer("mixed", len(x), mlp.output.num_inputs)
        self.kernels.activate(self.linear(x, mlp.inputs, "inner"), mlp.activation, mixed)
        return mixed

    def enter(self, residual: Residual, first: int, x: Array, out: Array | str = "normed") -> Array:
        """A block's input, from the hidden state of the tokens from `first` on."""
        if residual.streams:
            return self._blend(residual, residual.streams, first, x, out)
        normed = x if residual.post_norm else self.normalize(x, residual.norm, out)
        if residual.filter:
            self.linear(normed, (residual.filter.changes,), "changes")
            self._filter(residual.filter, 0, normed)
        return normed

    def leave(self, residual: Residual, first: int, x: Array, mixed: Array, output: Linear) -> None:
        """Join the product of `mixed` and `output` to the hidden state."""
        if residual.only_adds:
            self.linear(mixed, (output,), x, add=True)
            self._finish(residual, x)
        else:
            self.join(residual, first, x, self.linear(mixed, (output,), "normed"))

    def join(self, residual: Residual, first: int, x: Array, result: Array) -> None:
        """Overwrites `result`."""
        if residual.filter:
            self._filter(residual.filter, 1, result)
        if residual.output_norm:
            self.normalize(result, residual.output_norm, result)
        if residual.gain != 1:
            result *= residual.gain
        if residual.streams:
            result = self.spread(result, self.feeds(first, len(x), residual.streams.count), "gate")
        x += result
        self._finish(residual, x)

    def feeds(self, first: int, num_tokens: int, num_streams: int) -> Array:
        """How much of a result goes to each stream. They last from one visit to the next."""
        return self.buffer("feeds", first + num_tokens, num_streams)[first:]

    def spread(self, result: Array, feeds: Array, name: str) -> Array:
        out = self.buffer(name, len(result), feeds.shape[1] * result.shape[1])
        by_stream = out.reshape(*feeds.shape, -1)
        by_stream[:] = result[:, None]
        by_stream *= feeds[:, :, None]
        return out

    def _blend(
        self, residual: Residual, streams: HyperConnections, first: int, x: Array, out: Array | str
    ) -> Array:
        count, size = streams.count, x.shape[1] // streams.count
        normed = self.normalize(x, residual.norm, "inner", size)
        normed *= self.site.vectors[streams.weight]
        if streams.feed:
            feeds = self.linear(normed, (streams.feed,), self.feeds(first, len(x), count))
            self.activated(feeds, Activation.SIGMOID, 1 / count)
            feeds *= 2
        low = self.activated(self.linear(normed, (streams.down,), "mixed"), Activation.SILU, 1 / count)
        normed *= self.activated(self.linear(low, (streams.up,), "gate"), Activation.SIGMOID)
        mean = self.buffer(out, len(x), size) if isinstance(out, str) else out
        mean[:] = normed[:, :size]
        for start in range(size, count * size, size):
            mean += normed[:, start : start + size]
        mean *= 1 / count
        return mean

    def _filter(self, spec: DynamicConv, side: int, x: Array) -> None:
        """In place, over a whole chain. `side` is 0 for the block's input and 1 for its result."""
        count = len(x)
        changes = self.buffer("changes", count, spec.changes.num_outputs).reshape(count, 2, spec.num_taps, -1)
        shape = count, changes.shape[-1], -1  # by groups of channels
        taps = self.site.vectors[spec.taps].reshape(2, spec.num_taps, *shape[1:])
        before, terms = (self.buffer(name, *x.shape).reshape(shape) for name in ("gate", "spare"))
        before[:] = sums = x.reshape(shape)
        sums[:] = 0
        for back in range(min(spec.num_taps, count)):
            term = terms[back:]
            term[:] = changes[back:, side, back, :, None]
            term += taps[side, back]
            term *= before[: count - back]
            sums[back:] += term

    def _finish(self, residual: Residual, x: Array) -> None:
        if residual.post_norm:
            self.normalize(x, residual.norm, x)
        if residual.sum_gain:
            x *= self.site.vectors[residual.sum_gain]
