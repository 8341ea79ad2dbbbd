"""Making queries and keys ready for attention, and writing a token into its page."""

import math
from typing import Any

import numpy as np

from offload.backends.cpu.jit import native
from offload.backends.cpu.kv_pages import Pages, group_writer, hadamard, home_of
from offload.backends.cpu.memory import address_of, clear, float_pointer, or_absent, padded
from offload.backends.cpu.pointwise import NormParts, normalize_row
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import along, target
from offload.backends.cpu.vectors import F32, Emitter, Value, emitted
from offload.ops.attention import Rope
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.pages import PAGE_TOKENS, row_nbytes_of
from offload.quant.formats import Format

Rotation = tuple[Array, float, bool]  # frequencies, amplitude, and whether pairs are neighbours


def rotation_of(rope: Rope | None, frequencies: Array | None) -> Rotation:
    return (frequencies, float(rope.amplitude), rope.interleaved) if rope else (or_absent(None), 1.0, False)


@native
def find_turns(rotation: Rotation, position: int, turns: int) -> None:
    """Each pair's cosine, then each one's sine."""
    (frequencies, amplitude, _), values = rotation, float_pointer(turns)
    for pair in range(len(frequencies)):
        angle = np.float32(position) * frequencies[pair]
        values[pair] = math.cos(angle) * amplitude
        values[len(frequencies) + pair] = math.sin(angle) * amplitude


@emitted()
def rotate(e: Emitter, vector: Value, turns: Value, num_pairs: Value, interleaved: Value) -> None:
    def turned(a: Value, b: Value, offset: Value) -> tuple[Value, Value]:
        cos, sin = ((turns + offset + num_pairs * side).load(F32, len(a)) for side in (0, 4))
        return a * cos - b * sin, b * cos + a * sin

    for offset, lanes in along(e, num_pairs * interleaved):
        both = (vector + offset * 2).load(F32, 2 * lanes)
        a, b = turned(both.pick(range(0, 2 * lanes, 2)), both.pick(range(1, 2 * lanes, 2)), offset)
        (vector + offset * 2).store(a.pick((n // 2 + n % 2 * lanes for n in range(2 * lanes)), b))
    for offset, lanes in along(e, num_pairs * (interleaved ^ 1)):
        low, high = vector + offset, vector + offset + num_pairs * 4
        a, b = turned(low.load(F32, lanes), high.load(F32, lanes), offset)
        low.store(a)
        high.store(b)


@emitted()
def scale_row(e: Emitter, source: Value, size: Value, factor: Value, out: Value) -> None:
    for offset, lanes in along(e, size):
        (out + offset).store((source + offset).load(F32, lanes) * factor.splat(lanes))


def narrowing(format: Format) -> Any:
    """Copies floats to places `stride` apart."""

    @emitted()
    def put(e: Emitter, first: Value, stride: Value, floats: Value, count: Value) -> None:
        with e.loop(count) as index:
            (first + index * stride).store(target().narrow((floats + index * 4).load(F32), format))

    return put


def _plain_writer(format: Format) -> Any:
    value_nbytes, row_nbytes, put = format.nbytes(1), format.nbytes(PAGE_TOKENS), narrowing(format)

    def write(home: int, index: int, key: int, value: int, head_dim: int, order: int, spare: int) -> None:
        put(home + index * value_nbytes, row_nbytes, key, head_dim)
        for channel in range(0, head_dim if value else 0, PAGE_TOKENS):
            line = home + (head_dim + channel + index) * row_nbytes
            clear(line, row_nbytes)
            put(line, value_nbytes, value + 4 * channel, min(head_dim - channel, PAGE_TOKENS))

    return write


def _compressing_writer(format: Format, bits: int) -> Any:
    row_nbytes = row_nbytes_of(format, bits)
    put_keys, put_values = group_writer(bits, keys=True), group_writer(bits, keys=False)

    def write(home: int, index: int, key: int, value: int, head_dim: int, order: int, spare: int) -> None:
        width = (head_dim + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS
        hadamard(key, head_dim, order)
        hadamard(value, head_dim if value else 0, order)
        for channel in range(0, head_dim, PAGE_TOKENS):
            panel, nbytes = home + channel * row_nbytes, 4 * (head_dim - channel)
            put_keys(padded(key + 4 * channel, nbytes, 4 * PAGE_TOKENS, spare), panel, index)
            if value:
                floats = padded(value + 4 * channel, nbytes, 4 * PAGE_TOKENS, spare)
                put_values(floats, panel + width * row_nbytes, index)

    return write


def _token_writer(format: Format, bits: int | None) -> Any:
    """Writes a token's key and value into a head's part of a page. `value` is 0 if there is none."""
    write = _compressing_writer(format, bits) if bits else _plain_writer(format)
    write.__qualname__ = f"write_{format}_{bits}"  # symbols from the cache share one namespace
    return native(write)


@kernel
def write_tokens(format: Format, bits: int | None) -> Body:
    """Normalize and rotate queries and keys in place, then write keys and values.

    A task is a token's KV head. `num_normalized` counts from the queries, through the keys, to the values.
    """
    write, compressed = _token_writer(format, bits), bool(bits)

    def body(
        start: int, stop: int, workspace: int, qkv: Array, num_heads: int, head_dim: int, hadamard_order: int,
        query_norm: NormParts, key_norm: NormParts, num_normalized: int,
        rotation: Rotation, growth: float, growth_tokens: int,
        pages: Pages, tables: Indices, seq_ids: Indices, positions: Indices, slots: Indices, first: int,
    ) -> None:  # fmt: skip
        num_kv_heads, size = pages[1], 4 * head_dim
        group, has_values = num_heads // num_kv_heads, qkv.shape[1] > (num_heads + num_kv_heads) * head_dim
        for task in range(start, stop):
            token, head = first + task // num_kv_heads, task % num_kv_heads
            if task == start or head == 0:
                find_turns(rotation, positions[token], workspace)
            row = address_of(qkv) + (token - first) * qkv.strides[0]
            key = row + size * (num_heads + head)
            for member in range(group + 1):
                vector = row + size * (group * head + member) if member < group else key
                if num_normalized:
                    normalize_row(vector, vector, head_dim, query_norm if member < group else key_norm)
                rotate(vector, workspace, len(rotation[0]), rotation[2])
            queries, value = row + size * group * head, key + size * num_kv_heads if has_values else 0
            if growth:
                factor = math.log1p(positions[token] // growth_tokens)
                scale_row(queries, group * head_dim, 1 + growth * factor, queries)
            if compressed:
                hadamard(queries, group * head_dim, hadamard_order)
            if has_values and num_normalized > 2:
                plain = key_norm[0][:0], key_norm[1][:0], key_norm[2], False
                normalize_row(value, value, head_dim, plain)
            home = home_of(pages, tables[seq_ids[token], slots[token] // PAGE_TOKENS], head)
            write(home, slots[token] % PAGE_TOKENS, key, value, head_dim, hadamard_order, workspace + size)

    return body
