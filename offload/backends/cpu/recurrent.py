"""Recurrent layers. `Schedule` describes their tables."""

import math

from numba import types

from offload.backends.cpu.jit import native
from offload.backends.cpu.memory import LINE_NBYTES, address_of, clear, copy, fetch_lines, float_pointer
from offload.backends.cpu.pointwise import RUN, silu
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import along, sum_along, target
from offload.backends.cpu.vectors import F32, Emitter, Value, Variable, emitted
from offload.ops.device import Array
from offload.ops.recurrent import LENGTH_EPS, NOWHERE, DeltaRule, IntTable

_STEP_NBYTES = 16  # its rates of decay and of writing, and the scales of its key and its query


@native
def _address(place: int, x: Array, floats: Array) -> int:
    return address_of(floats) + 4 * place if place >= 0 else address_of(x) + ~place * x.strides[0]  # type: ignore[no-any-return]


@kernel
def convolve() -> Body:
    """A task is a `RUN` of one token's channels."""

    @emitted()
    def add(e: Emitter, sums: Value, inputs: Value, taps: Value, count: Value) -> None:
        for offset, lanes in along(e, count):
            x, tap, total = ((each + offset).load(F32, lanes) for each in (inputs, taps, sums))
            (sums + offset).store(x.fma(tap, total))

    @emitted()
    def finish(e: Emitter, sums: Value, out: Value, count: Value) -> None:
        for offset, lanes in along(e, count):
            (out + offset).store(silu((sums + offset).load(F32, lanes)))

    def body(
        start: int,
        stop: int,
        workspace: int,
        x: Array,
        taps: Array,
        floats: Array,
        places: IntTable,
        out: Array,
    ) -> None:
        width = taps.shape[1]
        num_runs = (width + RUN - 1) // RUN
        for task in range(start, stop):
            token, first = task // num_runs, task % num_runs * RUN
            count, results = min(RUN, width - first), address_of(out) + token * out.strides[0]
            clear(workspace, 4 * count)
            for tap in range(len(taps)):
                if places[token, tap] != NOWHERE:
                    inputs = _address(places[token, tap], x, floats) + 4 * first
                    add(workspace, inputs, address_of(taps) + 4 * (tap * width + first), count)
            finish(workspace, results + 4 * first, count)
            if first == 0:
                others = address_of(x) + token * x.strides[0] + 4 * width
                copy(results + 4 * width, others, 4 * (x.shape[1] - width))

    return body


def strip_width(spec: DeltaRule) -> int:
    """Three rows of a strip stay in registers."""
    return math.gcd(spec.value_dim, target().lanes * target().num_registers // 8)


def rule_workspace_nbytes(spec: DeltaRule, num_steps: int) -> int:
    return 4 * strip_width(spec) * (spec.key_dim + 2) + _STEP_NBYTES * num_steps


@kernel
def delta_rule(width: int) -> Body:
    """A task is one head of a run.

    The state's value channels are independent. So a strip of `width` of them stays in L1 for the whole run,
    and one pass over it updates it, answers the query, and recalls what it holds for the next key.
    """
    line = 4 * width

    def factor(vector: Value, channel: Value) -> Value:
        return (vector + channel * 4).load(F32).splat(width)

    @emitted()
    def fetch(
        e: Emitter, strip: Value, key_dim: Value, state: Value, stride: Value, key: Value, recalled: Value
    ) -> None:
        total = Variable(e.zeros(F32, width))
        with e.loop(key_dim) as channel:
            for offset in range(line, 2 * line, LINE_NBYTES):  # of the next strip
                (state + channel * stride + offset).prefetch(level=2)
            row = (state + channel * stride).load(F32, width)
            (strip + channel * line).store(row)
            total.value = row.fma(factor(key, channel), total.value)
        recalled.store(total.value)

    @emitted()
    def advance(e: Emitter, strip: Value, key_dim: Value, rates: Value, *vectors: Value) -> None:
        query, key, value, next_key, recalled, result = vectors
        decay, write, key_scale, query_scale = (factor(rates, rates.like(n)) for n in range(4))
        written = (value.load(F32, width) - recalled.load(F32, width) * decay * key_scale) * write * key_scale
        answer, recall = Variable(e.zeros(F32, width)), Variable(e.zeros(F32, width))
        with e.loop(key_dim) as channel:
            row = written.fma(factor(key, channel), (strip + channel * line).load(F32, width) * decay)
            (strip + channel * line).store(row)
            answer.value = row.fma(factor(query, channel), answer.value)
            recall.value = row.fma(factor(next_key, channel), recall.value)
        recalled.store(recall.value)
        result.store(answer.value * query_scale)

    @emitted()
    def put_back(e: Emitter, strip: Value, key_dim: Value, state: Value, stride: Value) -> None:
        with e.loop(key_dim) as channel:
            (state + channel * stride).store((strip + channel * line).load(F32, width))

    def body(
        start: int, stop: int, workspace: int, x: Array, floats: Array, runs: IntTable, steps: IntTable,
        num_key_heads: int, key_dim: int, value_dim: int, tiled: bool, decay: Array, bias: Array, out: Array,
    ) -> None:  # fmt: skip
        num_heads, stride = len(decay), 4 * value_dim
        recalled, spare, strip = workspace, workspace + line, workspace + 2 * line
        rates = strip + key_dim * line
        for task in range(start, stop):
            run, head = task // num_heads, task % num_heads
            before, after, first, last = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3] - 1
            # Offsets in a step's input, and in a state.
            query = 4 * key_dim * (head % num_key_heads if tiled else head // (num_heads // num_key_heads))
            key, values = query + 4 * key_dim * num_key_heads, 8 * key_dim * num_key_heads
            own = address_of(floats) + head * key_dim * stride
            for step in range(first, last + 1):
                row = _address(steps[step, 0], x, floats)
                raw, ready = float_pointer(row + values + num_heads * stride), float_pointer(rates)
                rate, at = raw[num_heads + head] + bias[head], 4 * (step - first)
                ready[at] = math.exp(decay[head] * (rate if rate > 20 else math.log1p(math.exp(rate))))
                ready[at + 1] = 1 / (1 + math.exp(-raw[head]))
                ready[at + 2] = _inverse_length(row + key, key_dim)
                ready[at + 3] = _inverse_length(row + query, key_dim) / math.sqrt(key_dim)
            for column in range(0, stride, line):
                row = _address(steps[first, 0], x, floats) if first <= last else strip - key
                if before == NOWHERE:
                    clear(workspace, rates - workspace)
                else:
                    fetch(strip, key_dim, own + 4 * before + column, stride, row + key, recalled)
                for step in range(first, last + 1):
                    following, at = _address(steps[min(step + 1, last), 0], x, floats), head * stride + column
                    token = steps[step, 1]
                    result = address_of(out) + token * out.strides[0] + at if token >= 0 else spare
                    ahead = _address(steps[min(step + 2, last), 0], x, floats)  # rows are pages apart
                    for vector in (ahead + query, ahead + key):
                        fetch_lines(vector, 4 * key_dim // LINE_NBYTES)
                    for vector in (ahead + values + at, result + out.strides[0]):
                        fetch_lines(vector, line // LINE_NBYTES)
                    advance(
                        strip, key_dim, rates + _STEP_NBYTES * (step - first), row + query, row + key,
                        row + values + at, following + key, recalled, result,
                    )  # fmt: skip
                    row = following
                if after != NOWHERE:
                    put_back(strip, key_dim, own + 4 * after + column, stride)

    return body


@emitted(types.float32)
def _inverse_length(e: Emitter, vector: Value, size: Value) -> Value:
    def square(offset: Value, lanes: int) -> Value:
        values = (vector + offset).load(F32, lanes)
        return values * values

    length = (sum_along(e, size, square) + LENGTH_EPS).sqrt()
    return length.like(1.0) / length
