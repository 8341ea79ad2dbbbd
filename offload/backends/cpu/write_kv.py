"""Applying QK norms and RoPE, and writing each token's key and value into its KV page."""

import math
from typing import Any

import numpy as np

from offload.backends.cpu.jit import native
from offload.backends.cpu.kv_pages import Pages, group_quantizer, hadamard, head_address
from offload.backends.cpu.memory import address_of, clear, float_pointer, or_empty, zero_padded
from offload.backends.cpu.pointwise import NormArgs, normalize_row, scale_row
from offload.backends.cpu.pool import Body, kernel
from offload.backends.cpu.target import target, vector_loops
from offload.backends.cpu.vectors import F32, Emitter, Value, emitted
from offload.ops.attention import Rope
from offload.ops.batch import Indices
from offload.ops.device import Array
from offload.ops.pages import PAGE_TOKENS, row_nbytes_of
from offload.quant.formats import Format

RopeArgs = tuple[Array, float, bool]  # frequencies, amplitude, and whether pairs are interleaved


def rope_args(rope: Rope | None, frequencies: Array | None) -> RopeArgs:
    return (frequencies, float(rope.amplitude), rope.interleaved) if rope else (or_empty(None), 1.0, False)


@kernel
def write_tokens(format: Format, bits: int | None) -> Body:
    """Normalize and rotate queries and keys in place, then write keys and values.

    A task is a token's KV head. `num_normalized` is 0, or 2 for queries and keys, or 3 for values too.
    """
    write = _token_writer(format, bits)
    compressed = bool(bits)

    def body(
        start: int, stop: int, workspace: int, qkv: Array, num_heads: int, head_dim: int, hadamard_order: int,
        query_norm: NormArgs, key_norm: NormArgs, num_normalized: int,
        rope: RopeArgs, growth: float, growth_tokens: int,
        pages: Pages, tables: Indices, seq_ids: Indices, positions: Indices, slots: Indices, first: int,
    ) -> None:  # fmt: skip
        num_kv_heads = pages[1]
        size = 4 * head_dim
        gqa = num_heads // num_kv_heads  # query heads per KV head
        has_values = qkv.shape[1] > (num_heads + num_kv_heads) * head_dim
        for task in range(start, stop):
            token, head = first + task // num_kv_heads, task % num_kv_heads
            if task == start or head == 0:
                fill_cos_sin(rope, positions[token], workspace)
            row = address_of(qkv) + (token - first) * qkv.strides[0]
            key = row + size * (num_heads + head)
            for member in range(gqa + 1):
                vector = row + size * (gqa * head + member) if member < gqa else key
                if num_normalized:
                    normalize_row(vector, vector, head_dim, query_norm if member < gqa else key_norm)
                apply_rope(vector, workspace, len(rope[0]), rope[2])
            queries = row + size * gqa * head
            value = key + size * num_kv_heads if has_values else 0
            if growth:
                factor = math.log1p(positions[token] // growth_tokens)
                scale_row(queries, gqa * head_dim, 1 + growth * factor, queries)
            if compressed:
                hadamard(queries, gqa * head_dim, hadamard_order)
            if has_values and num_normalized > 2:
                unweighted = key_norm[0][:0], key_norm[1][:0], key_norm[2], False
                normalize_row(value, value, head_dim, unweighted)
            address = head_address(pages, tables[seq_ids[token], slots[token] // PAGE_TOKENS], head)
            write(address, slots[token] % PAGE_TOKENS, key, value, head_dim, hadamard_order, workspace + size)

    return body


@native
def fill_cos_sin(rope: RopeArgs, position: int, cos_sin: int) -> None:
    """Write RoPE's cosine for every pair of channels at `position`, and then the sines."""
    frequencies, amplitude, _ = rope
    values = float_pointer(cos_sin)
    for pair in range(len(frequencies)):
        angle = np.float32(position) * frequencies[pair]
        values[pair] = math.cos(angle) * amplitude
        values[len(frequencies) + pair] = math.sin(angle) * amplitude


@emitted()
def apply_rope(e: Emitter, vector: Value, cos_sin: Value, num_pairs: Value, interleaved: Value) -> None:
    def rotated(a: Value, b: Value, offset: Value) -> tuple[Value, Value]:
        cos, sin = ((cos_sin + offset + num_pairs * side).load(F32, len(a)) for side in (0, 4))
        return a * cos - b * sin, b * cos + a * sin

    # `interleaved` is 0 or 1 at run time, so only one of these loops has any steps.
    for offset, lanes in vector_loops(e, num_pairs * interleaved):
        both = (vector + offset * 2).load(F32, 2 * lanes)
        a, b = rotated(both.shuffle(range(0, 2 * lanes, 2)), both.shuffle(range(1, 2 * lanes, 2)), offset)
        (vector + offset * 2).store(a.shuffle((n // 2 + n % 2 * lanes for n in range(2 * lanes)), b))
    for offset, lanes in vector_loops(e, num_pairs * (interleaved ^ 1)):
        low, high = vector + offset, vector + offset + num_pairs * 4
        a, b = rotated(low.load(F32, lanes), high.load(F32, lanes), offset)
        low.store(a)
        high.store(b)


def strided_writer(format: Format) -> Any:
    """Return a function that converts floats to `format` and stores them `stride` bytes apart."""

    @emitted()
    def put(e: Emitter, first: Value, stride: Value, floats: Value, count: Value) -> None:
        with e.loop(count) as index:
            (first + index * stride).store(target().narrow((floats + index * 4).load(F32), format))

    return put


def _token_writer(format: Format, bits: int | None) -> Any:
    """Return a function that writes a key and a value (0 if there is none) into a head's part of a page."""
    write = _compressing_writer(format, bits) if bits else _plain_writer(format)
    write.__qualname__ = f"write_{format}_{bits}"  # Symbols from the cache share one namespace.
    return native(write)


def _plain_writer(format: Format) -> Any:
    value_nbytes, row_nbytes = format.nbytes(1), format.nbytes(PAGE_TOKENS)
    put = strided_writer(format)

    def write(address: int, index: int, key: int, value: int, head_dim: int, order: int, spare: int) -> None:
        put(address + index * value_nbytes, row_nbytes, key, head_dim)
        for channel in range(0, head_dim if value else 0, PAGE_TOKENS):
            line = address + (head_dim + channel + index) * row_nbytes
            clear(line, row_nbytes)
            put(line, value_nbytes, value + 4 * channel, min(head_dim - channel, PAGE_TOKENS))

    return write


def _compressing_writer(format: Format, bits: int) -> Any:
    row_nbytes = row_nbytes_of(format, bits)
    put_keys, put_values = group_quantizer(bits, keys=True), group_quantizer(bits, keys=False)

    def write(address: int, index: int, key: int, value: int, head_dim: int, order: int, spare: int) -> None:
        width = (head_dim + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS
        hadamard(key, head_dim, order)
        hadamard(value, head_dim if value else 0, order)
        for channel in range(0, head_dim, PAGE_TOKENS):
            panel, nbytes = address + channel * row_nbytes, 4 * (head_dim - channel)
            put_keys(zero_padded(key + 4 * channel, nbytes, 4 * PAGE_TOKENS, spare), panel, index)
            if value:
                floats = zero_padded(value + 4 * channel, nbytes, 4 * PAGE_TOKENS, spare)
                put_values(floats, panel + width * row_nbytes, index)

    return write
