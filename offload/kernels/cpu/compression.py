"""Compressed keys and values. `PageLayout` describes them.

Attention decodes a panel to float32 in the processor's cache, once for all the queries of a tile.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from numba import types

from offload.kernels.cpu.target import target
from offload.kernels.cpu.vectors import F32, I8, I32, ROUNDER, Emitter, Value, Variable, emitted, join
from offload.spec.pages import LEVELS, PAGE_TOKENS, REACHES, SCALE_NBYTES, row_nbytes_of
from offload.spec.tensors import F16

DECODED_ROW_NBYTES = 4 * PAGE_TOKENS

_HALF = PAGE_TOKENS // 2
_SCALES_NBYTES = PAGE_TOKENS * SCALE_NBYTES  # with which a panel begins


@emitted()
def spread(e: Emitter, floats: Value, count: Value, order: Value) -> None:
    """The Hadamard transform of each run of `2 ** order`, in place."""
    size, one = order.like(1) << order, e.zeros(F32).like(1.0)
    factor = one / size.to(F32).sqrt()
    for lanes, relation in ((target().lanes, ">="), (1, "<")):
        inner_order = lanes.bit_length() - 1
        with e.when(size.compare(relation, target().lanes)):
            with e.loop(count // lanes) as index:
                address = floats + index * (4 * lanes)
                x = address.load(F32, lanes) * factor.splat(lanes)
                for bit in (1 << step for step in range(inner_order)):
                    signs = [-1.0 if lane & bit else 1.0 for lane in range(lanes)]
                    x = x.fma(signs, x.pick(lane ^ bit for lane in range(lanes)))
                address.store(x)
            with e.loop(order - inner_order) as step, e.loop(count // (2 * lanes)) as index:
                distance, offset = order.like(4 * lanes) << step, index * (4 * lanes)
                low = floats + offset + (offset & distance * -1)  # a zero bit goes in at `distance`
                a, b = low.load(F32, lanes), (low + distance).load(F32, lanes)
                low.store(a + b)
                (low + distance).store(a - b)


def group_writer(bits: int, *, keys: bool) -> Any:
    """Quantizes `PAGE_TOKENS` floats, as those of the token with that index in a panel."""
    nbytes = PAGE_TOKENS * bits // 8

    @emitted()
    def write(e: Emitter, floats: Value, panel: Value, index: Value) -> None:
        x = floats.load(F32, PAGE_TOKENS)
        most, least = x.reduce(Value.at_least), x.reduce(Value.at_most)
        extreme = most.where(most.compare(">=", least * -1.0), least)
        y = x / extreme.where(extreme.compare("!=", 0.0), 1.0).splat(PAGE_TOKENS)
        if bits == 8:
            data = (y * float(REACHES[8][0]) + ROUNDER).view(I32).to(I8)
            levels = data.to(F32)
        else:
            reached = y * _best_reach(e, y).splat(PAGE_TOKENS)
            low, high = _nearest(reached, e.zeros(I32, PAGE_TOKENS), range(len(LEVELS))).split(_HALF)
            data, levels = (low | high << 4).to(I8), _nearest(reached, y, LEVELS)
        scale = extreme * ((y * y).reduce() / (y * levels).reduce().at_least(1.0))
        (panel + index * SCALE_NBYTES).store(target().narrow(scale, F16))
        if keys:
            for row, byte in enumerate(data.split(1)):
                (panel + index + (_SCALES_NBYTES + row * PAGE_TOKENS)).store(byte)
        else:
            (panel + index * nbytes + _SCALES_NBYTES).store(data)

    return write


def _best_reach(e: Emitter, y: Value) -> Value:
    reaches = int.from_bytes(bytes(REACHES[4]), "little", signed=True)
    best, best_fit = Variable(e.zeros(F32)), Variable(e.zeros(F32))
    with e.loop(len(REACHES[4])) as index:
        reach = (index.like(reaches) >> index * 8 & 0xFF).to(F32)
        levels = _nearest(y * reach.splat(len(y)), y, LEVELS)
        overlap = (y * levels).reduce()
        fit = overlap * overlap / (levels * levels).reduce()
        better = fit.compare(">", best_fit.value)
        best.value, best_fit.value = reach.where(better, best.value), fit.where(better, best_fit.value)
    return best.value


def _nearest(x: Value, like: Value, labels: Sequence[int]) -> Value:
    """The label of the level that is nearest to each lane."""
    found = like.like(labels[0])
    for (below, above), label in zip(pairwise(LEVELS), labels[1:], strict=True):
        found = like.like(label).where(x.compare(">", (below + above) / 2), found)
    return found


def panel_reader(bits: int | None, *, keys: bool) -> Any:
    """Gives the address of `count` panels as rows of floats: `spare`, if they had to be decoded."""

    @emitted(types.int64)
    def read(e: Emitter, panels: Value, count: Value, spare: Value) -> Value:
        if not bits:
            return panels
        with e.loop(count) as index:
            panel = panels + index * (PAGE_TOKENS * row_nbytes_of(F16, bits))
            decode = _decode_keys if keys else _decode_values
            decode(e, bits, panel, spare + index * (PAGE_TOKENS * DECODED_ROW_NBYTES))
        return spare

    return read


def _decode_keys(e: Emitter, bits: int, panel: Value, out: Value) -> None:
    scales = target().load_floats(panel, F16, PAGE_TOKENS)
    with e.loop(_HALF) as row:
        line = panel + row * PAGE_TOKENS + _SCALES_NBYTES
        pair = _unpacked(line) if bits == 4 else [_widened(line), _widened(line + _HALF * PAGE_TOKENS)]
        for half, levels in enumerate(pair):
            (out + (row + half * _HALF) * DECODED_ROW_NBYTES).store(levels * scales)


def _decode_values(e: Emitter, bits: int, panel: Value, out: Value) -> None:
    scales = out + (PAGE_TOKENS - 1) * DECODED_ROW_NBYTES  # in the last row, until its own turn comes
    scales.store(target().load_floats(panel, F16, PAGE_TOKENS))
    with e.loop(_HALF) as index:  # two tokens at a time
        line = panel + index * (PAGE_TOKENS * bits // 4) + _SCALES_NBYTES
        if bits == 4:
            pair = [join(each) for each in zip(*(half.split(_HALF) for half in _unpacked(line)), strict=True)]
        else:
            pair = [_widened(line), _widened(line + PAGE_TOKENS)]
        factors = [(scales + (index * 2 + n) * 4).load(F32).splat(PAGE_TOKENS) for n in range(2)]
        for n, (levels, factor) in enumerate(zip(pair, factors, strict=True)):
            (out + (index * 2 + n) * DECODED_ROW_NBYTES).store(levels * factor)


def _widened(line: Value) -> Value:
    return line.load(I8, PAGE_TOKENS).to(F32)


def _unpacked(line: Value) -> list[Value]:
    """The levels of the low halves of `PAGE_TOKENS` bytes, and those of the high halves."""
    data, lanes = line.load(I8, PAGE_TOKENS), target().lanes
    if lanes == len(LEVELS):  # one register holds them all as floats, and a permutation reads four bits
        words = data.to(I32, signed=False)
        table = Emitter(line.builder).zeros(F32, lanes).like(LEVELS)
        return [
            join([table.call("llvm.x86.avx512.permvar.sf.512", part) for part in codes.split(lanes)])
            for codes in (words, words >> 4)
        ]
    return [
        join([target().look_up(LEVELS, part).view(I8) for part in codes.split(4 * lanes)]).to(F32)
        for codes in (data & 15, data >> 4)
    ]
