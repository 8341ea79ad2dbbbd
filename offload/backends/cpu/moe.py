"""Choosing experts, and summing their results."""

import functools
import math
from typing import Any

import numpy as np

from offload.backends.cpu.jit import cached, native
from offload.backends.cpu.memory import address_of, clear, float_pointer, integer_pointer
from offload.backends.cpu.pointwise import exp, sigmoid
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import along, sum_along
from offload.backends.cpu.vectors import F32, I8, Emitter, Value, Variable, emitted
from offload.ops.batch import Indices
from offload.ops.device import Array

# Making MXFP4 blocks from the two tensors that safetensors keeps them in.


@functools.cache
def joiner() -> Any:
    """Not the pool's: blocks must be made in order, each behind the quants that are still to be read."""
    return cached(_join)


def _join(scales: Array, quants: Array, out: Array) -> None:
    _make_blocks(address_of(scales), address_of(quants), address_of(out), len(scales))


@emitted()
def _make_blocks(e: Emitter, scales: Value, quants: Value, out: Value, count: Value) -> None:
    with e.loop(count) as block:
        neighbours = (quants + block * 16).load(I8, 16)
        even, odd = neighbours & 15, neighbours >> 4
        low, high = (even.pick((first + n // 2 + n % 2 * 16 for n in range(16)), odd) for first in (0, 8))
        (out + block * 17).store((scales + block).load(I8))
        (out + block * 17 + 1).store(low | high << 4)


EXPERT_NBYTES = 16  # of a thread's workspace


@kernel
def route(by_sigmoid: bool) -> Body:
    """A task is a token."""
    to_shares = _sigmoids if by_sigmoid else _softmax

    def body(
        start: int, stop: int, workspace: int, scores: Array, bias: Array, gains: Array,
        num_groups: int, num_open: int, normalized: bool, gain: float, choices: Indices, shares: Array,
    ) -> None:  # fmt: skip
        count, top_k = scores.shape[1], choices.shape[1]
        every, ranks = float_pointer(workspace), float_pointer(workspace + 4 * count)
        best, size = integer_pointer(workspace + 8 * count), count // num_groups
        group_ranks = float_pointer(workspace + 12 * count)
        for token in range(start, stop):
            to_shares(address_of(scores) + 4 * token * count, count, workspace)
            for expert in range(count):
                rank = every[expert] + bias[expert] if len(bias) else every[expert]
                ranks[expert] = math.inf if math.isnan(rank) else rank  # chosen, so that it is reported
            if num_open < num_groups:
                for group in range(num_groups):
                    _find_best(ranks, group * size, size, best, 2)
                    group_ranks[group] = ranks[best[0]] + ranks[best[1]]
                _find_best(group_ranks, 0, num_groups, best, num_groups)
                for place in range(num_open, num_groups):
                    for member in range(size):
                        ranks[best[place] * size + member] = -math.inf
            _find_best(ranks, 0, count, best, top_k)
            total = np.float32(1e-20)
            for place in range(top_k):
                total += every[best[place]]
            for place in range(top_k):
                expert = choices[token, place] = best[place]
                share = gain * (every[expert] / total if normalized else every[expert])
                shares[token, place] = share * gains[expert] if len(gains) else share

    return body


@native
def _find_best(values: Any, first: int, count: int, best: Any, wanted: int) -> None:
    """Their indices, the largest first, and the lower of equals."""
    for index in range(first, first + count):
        place = min(index - first, wanted)  # `best` has room for one that falls out
        while place and values[index] > values[best[place - 1]]:
            best[place] = best[place - 1]
            place -= 1
        best[place] = index


@emitted()
def _sigmoids(e: Emitter, scores: Value, count: Value, shares: Value) -> None:
    for offset, lanes in along(e, count):
        (shares + offset).store(sigmoid((scores + offset).load(F32, lanes)))


@emitted()
def _softmax(e: Emitter, scores: Value, count: Value, shares: Value) -> None:
    peak = Variable(scores.load(F32))
    for offset, lanes in along(e, count):
        peak.value = peak.value.at_least((scores + offset).load(F32, lanes).reduce(Value.at_least))
    for offset, lanes in along(e, count):
        (shares + offset).store(exp((scores + offset).load(F32, lanes) - peak.value.splat(lanes)))
    total = sum_along(e, count, lambda offset, lanes: (shares + offset).load(F32, lanes))
    for offset, lanes in along(e, count):
        (shares + offset).store((shares + offset).load(F32, lanes) / total.splat(lanes))


@kernel
def combine() -> Body:
    """A task is a token."""

    @emitted()
    def add(e: Emitter, sums: Value, row: Value, share: Value, width: Value) -> None:
        for offset, lanes in along(e, width):
            total = (sums + offset).load(F32, lanes)
            (sums + offset).store((row + offset).load(F32, lanes).fma(share.splat(lanes), total))

    def body(start: int, stop: int, workspace: int, results: Array, shares: Array, out: Array) -> None:
        top_k, width = shares.shape[1], out.shape[1]
        for token in range(start, stop):
            sums = address_of(out) + 4 * token * width
            clear(sums, 4 * width)
            for choice in range(top_k):
                if shares[token, choice] != 0:
                    row = address_of(results) + 4 * (token * top_k + choice) * width
                    add(sums, row, shares[token, choice], width)

    return body
