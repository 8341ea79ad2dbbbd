"""Units whose state has a fixed size. The products run at the weights' site, and the rest at the state's."""

import numpy as np

from offload.executor.forward.hidden import Hidden
from offload.executor.forward.step import Step
from offload.executor.forward.sweep import Sweep
from offload.layers.deltanet import DeltaNet
from offload.layers.ngram_memory import NgramMemory, NgramTable
from offload.memory.context import DeviceContext
from offload.ops.device import Array, Tier
from offload.ops.linear import Activation
from offload.ops.recurrent import Convolution, RecurrentState


def delta_net(step: Step, unit: DeltaNet, layer: int, hidden: Hidden) -> None:
    cache, rule = step.sweep.cache, unit.rule
    with cache.visit(layer) as data:
        beside = step.sites[cache.site(layer)]
        for first, x in hidden.visit(step.site.tier):
            state = cache.recurrence(layer, data, _tokens(step, first, x))
            normed = step.enter(unit.residual, first, x)
            inputs = _convolve(
                step, unit.convolution, beside, state, step.linear(normed, unit.inputs, "spare")
            )
            if len(state.schedule.logs):
                beside.kernels.copy_state(
                    inputs, rule.input_size, state.floats, state.schedule.logs, state.placed.logs
                )
            mixed = beside.buffer("mixed", len(x), rule.output_size)
            beside.kernels.delta_rule(inputs, beside.rule(rule), state, mixed)
            mixed = step.sites.bring(mixed, beside, step.site, "mixed")
            step.normalize(mixed, unit.head_norm, mixed, rule.value_dim)
            mixed *= step.activated(step.linear(normed, (unit.gate,), "gate"), unit.gate_activation)
            step.leave(unit.residual, first, x, mixed, unit.output)


def ngram_memory(step: Step, unit: NgramMemory, layer: int, hidden: Hidden) -> None:
    cache, vectors, host, size = (
        step.sweep.cache,
        step.site.vectors,
        step.sites[Tier.CPU],
        unit.value.num_outputs,
    )
    with cache.visit(layer) as data:
        beside = step.sites[cache.site(layer)]
        for first, x in hidden.visit(step.site.tier):
            tokens, rows = _tokens(step, first, x), host.buffer("normed", len(x), unit.key.num_inputs)
            step.sweep.rows.fetch_ngrams(unit.table, _ngrams(step.sweep, unit.table, tokens), rows)
            rows = step.sites.bring(rows, host, step.site, "normed")

            products = step.linear(rows, (unit.key,), "inner")
            step.normalize(products, unit.norm, products, size)
            products *= step.normalize(x, unit.norm, "spare", size)
            products *= vectors[unit.key_weight]
            products *= vectors[unit.query_weight]
            feeds = step.feeds(first, len(x), x.shape[1] // size)
            feeds[:] = products.reshape(*feeds.shape, size).sum(-1)
            step.activated(feeds, Activation.ROOT_SIGMOID, size**-0.5)

            values = step.spread(step.linear(rows, (unit.value,), "mixed"), feeds, "gate")
            x += values
            normed = step.normalize(values, unit.norm, "spare", size)
            normed *= vectors[unit.value_weight]
            echo = _convolve(step, unit.convolution, beside, cache.recurrence(layer, data, tokens), normed)
            x += step.sites.bring(echo, beside, step.site, "inner")


def _tokens(step: Step, first: int, x: Array) -> range:
    """Of the cache's batch."""
    return range(first + step.sweep.num_done, first + step.sweep.num_done + len(x))


def _convolve(step: Step, spec: Convolution, beside: DeviceContext, state: RecurrentState, x: Array) -> Array:
    """The result stays `beside` the state."""
    x, out = step.sites.bring(x, step.site, beside, "spare"), beside.buffer("inner", *x.shape)
    beside.kernels.convolve(x, beside.vectors[spec.taps].reshape(spec.num_taps, spec.width), state, out)
    beside.kernels.copy_state(x, spec.width, state.floats, state.schedule.shifts, state.placed.shifts)
    return out


def _ngrams(sweep: Sweep, table: NgramTable, tokens: range) -> np.ndarray:
    """Each token, then those before it. From an end token or the start on, all are the end token."""
    batch, ngrams = sweep.cache.batch, np.full((len(tokens), table.ngram_size), table.end_id, np.int64)
    for row, token in zip(ngrams, tokens, strict=True):
        ids, node = list[int](), token
        while node >= 0 and len(ids) < table.ngram_size:
            ids.append(int(batch.token_ids[node]))
            node = batch.parents[node]
        ids += reversed(sweep.cache.recent_ids(batch.segments[batch.seq_ids[token]].sequence))
        count = min([*ids, table.end_id].index(table.end_id, 1), table.ngram_size)
        row[:count] = ids[:count]
    return ngrams
