"""The product for many tokens, where arithmetic is the limit: each weight is decoded once.

A band is the outputs whose sums fill the registers. A patch is the stored weights of one band by one span,
and becomes a tile in L1. A strip is a band's patches for a run of spans whose activations fit in L2.
A task is a panel of bands, which take each run of spans in turn.
"""

from typing import Any

from offload.device import Array
from offload.kernels.cpu.arithmetic import Arithmetic
from offload.kernels.cpu.jit import native
from offload.kernels.cpu.memory import LINE_NBYTES, address_of, clear, copy, float_pointer
from offload.kernels.cpu.pool import Body, kernel
from offload.kernels.cpu.target import target
from offload.kernels.cpu.vectors import F32, I32, Emitter, Value, Variable, emitted, transpose
from offload.sizes import KIB

PANEL_OUTPUTS = 128
MAX_TOKENS = 256

_STRIP_NBYTES = 2048  # of one token's packed activations
_SPARE, _STAGING, _TILE, _SUMS = 0, 32 * KIB, 48 * KIB, 112 * KIB  # offsets in a thread's workspace


@kernel
def multiply_tiles(arithmetic: Arithmetic, transposed: bool) -> Body:
    size, (step, num_vectors) = arithmetic.span_size, arithmetic.tile_shape
    band, format = num_vectors * target().lanes, arithmetic.format
    patch_rows, patch_nbytes = (size, format.nbytes(band)) if transposed else (band, format.nbytes(size))
    strip_spans = 1 if transposed else _STRIP_NBYTES // arithmetic.packed_nbytes
    unpack = (_column_unpacker if transposed else _row_unpacker)(arithmetic)
    multiply, fetch = _multiplier(arithmetic), _fetcher(patch_nbytes)

    def body(
        start: int, stop: int, workspace: int,
        data: Array, packed: Array, bias: Array, out: Array, column: int, add: bool,
    ) -> None:  # fmt: skip
        (num_spans, num_slots, slot_nbytes), row_nbytes = packed.shape, data.shape[1]
        num_outputs = row_nbytes * band // patch_nbytes if transposed else len(data)
        strides = patch_rows * row_nbytes, patch_nbytes
        band_stride, span_stride = (strides[1], strides[0]) if transposed else strides
        num_phases, sums_nbytes = num_vectors + num_slots // step, 4 * num_slots * band
        for panel in range(start, stop):
            first_band = panel * (PANEL_OUTPUTS // band)
            stop_band = min(first_band + PANEL_OUTPUTS // band, (num_outputs + band - 1) // band)
            clear(workspace + _SUMS, (stop_band - first_band) * sums_nbytes)
            for first_span in range(0, num_spans, strip_spans):
                stop_span = min(first_span + strip_spans, num_spans)
                for b in range(first_band, stop_band):
                    next_band, next_span = b + 1, first_span
                    if next_band == stop_band:
                        next_band, next_span = (
                            (first_band, stop_span) if stop_span < num_spans else (stop_band, 0)
                        )
                    # The next strip is fetched a little in each phase of this one, so that neither waits.
                    upcoming = address_of(data) + next_band * band_stride + next_span * span_stride
                    width, fetched = min(strip_spans, num_spans - next_span), 0
                    quota = patch_rows * width // ((stop_span - first_span) * num_phases) + 1
                    sums = workspace + _SUMS + (b - first_band) * sums_nbytes
                    for span in range(first_span, stop_span):
                        row, across = (span * size, b) if transposed else (b * band, span)
                        patch, stride = _patch(
                            data, row, across * patch_nbytes, patch_rows, patch_nbytes, workspace
                        )
                        for phase in range(num_phases):
                            fetch(
                                upcoming, row_nbytes, width, fetched, min(quota, patch_rows * width - fetched)
                            )
                            fetched += quota
                            if phase < num_vectors:
                                unpack(patch, stride, phase, workspace + _STAGING, workspace + _TILE)
                            else:
                                token = (phase - num_vectors) * step
                                x = address_of(packed) + (span * num_slots + token) * slot_nbytes
                                multiply(workspace + _TILE, x, sums + 4 * band * token)
            for b in range(first_band, stop_band):
                sums, count = (
                    workspace + _SUMS + (b - first_band) * sums_nbytes,
                    min(band, num_outputs - b * band),
                )
                _write(sums, band, count, bias[b * band :], out, column + b * band, add)

    return body


@native
def _patch(data: Array, row: int, offset: int, num_rows: int, nbytes: int, workspace: int) -> tuple[int, int]:
    """Its address and stride. One that overhangs the matrix is copied and padded with zeros."""
    address, stride = address_of(data) + row * data.shape[1] + offset, data.shape[1]
    if row + num_rows <= len(data) and offset + nbytes <= stride:
        return address, stride
    clear(workspace + _SPARE, num_rows * nbytes)
    for r in range(min(num_rows, len(data) - row)):
        copy(workspace + _SPARE + r * nbytes, address + r * stride, min(nbytes, stride - offset))
    return workspace + _SPARE, nbytes


@native
def _write(sums: int, band: int, count: int, bias: Array, out: Array, column: int, add: bool) -> None:
    for token in range(len(out)):
        totals = float_pointer(sums + 4 * band * token)
        results = float_pointer(address_of(out) + 4 * (token * out.shape[1] + column))
        for r in range(count):
            total = totals[r] + bias[r] if len(bias) else totals[r]
            results[r] = results[r] + total if add else total


def _fetcher(patch_nbytes: int) -> Any:
    """A band's strided rows defeat the hardware's prefetcher, so a strip is fetched along its rows."""

    @emitted()
    def fetch(e: Emitter, strip: Value, stride: Value, width: Value, first: Value, count: Value) -> None:
        with e.loop(count) as index:
            row = ((first + index).to(I32) // width.to(I32)).to(first.element)
            piece = strip + row * stride + (first + index - row * width) * patch_nbytes
            for offset in range(0, patch_nbytes, LINE_NBYTES):
                (piece + offset).prefetch(level=2)

    return fetch


def _word_address(arithmetic: Arithmetic, tile: Value, word: Value | int, vector: Value | int) -> Value:
    """A tile is [words, vectors of the band, lanes]."""
    return tile + (tile.like(word) * arithmetic.tile_shape[1] + vector) * (4 * target().lanes)


def _row_unpacker(arithmetic: Arithmetic) -> Any:
    lanes, row_nbytes = target().lanes, 4 * arithmetic.num_words

    @emitted()
    def unpack(e: Emitter, patch: Value, stride: Value, vector: Value, staging: Value, tile: Value) -> None:
        with e.loop(lanes) as lane:
            for index, words in enumerate(arithmetic.words(patch + (vector * lanes + lane) * stride)):
                (staging + lane * row_nbytes + 4 * lanes * index).store(words)
        with e.loop(arithmetic.num_words // lanes) as square:
            corner = staging + square * (4 * lanes)
            rows = [(corner + row * row_nbytes).load(I32, lanes) for row in range(lanes)]
            for index, words in enumerate(transpose(rows)):
                _word_address(arithmetic, tile, square * lanes + index, vector).store(words)

    return unpack


def _column_unpacker(arithmetic: Arithmetic) -> Any:
    """A transposed matrix already has one output a lane."""
    lanes, format = target().lanes, arithmetic.format

    @emitted()
    def unpack(e: Emitter, patch: Value, stride: Value, vector: Value, _: Value, tile: Value) -> None:
        with e.loop(arithmetic.num_words) as word:
            floats = target().load_floats(
                patch + word * stride + vector * format.nbytes(lanes), format, lanes
            )
            _word_address(arithmetic, tile, word, vector).store(floats)

    return unpack


def _multiplier(arithmetic: Arithmetic) -> Any:
    lanes, (num_tokens, num_vectors) = target().lanes, arithmetic.tile_shape

    @emitted()
    def multiply(e: Emitter, tile: Value, packed: Value, sums: Value) -> None:
        def word_at(word: Value | int, vector: int) -> Value:
            return _word_address(arithmetic, tile, word, vector).load(I32, lanes)

        homes = {
            (token, vector): sums + 4 * lanes * (token * num_vectors + vector)
            for token in range(num_tokens)
            for vector in range(num_vectors)
        }
        totals = {cell: Variable(home.load(F32, lanes)) for cell, home in homes.items()}
        arithmetic.multiply_tile(e, word_at, packed, totals)
        for cell, home in homes.items():
            home.store(totals[cell].value)

    return multiply
