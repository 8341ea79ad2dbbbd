"""Decoding with one row in each lane, at every vector width, whichever this processor has."""

import numba
import numpy as np
import pytest

from offload.backends.cpu.dequantize import SpansByLane, can_decode_by_lane
from offload.backends.cpu.vectors import F32, emitted
from offload.quant.blocks import LAYOUTS
from offload.quant.formats import Q4_K, Q6_K, Q8_0
from tests.backends.operands import random_weights
from tests.sampling import sampled

# Formats with a codebook are left out, because its lookup works only at the processor's own width.
CASES = [
    (f, n)
    for f, layout in LAYOUTS.items()
    if can_decode_by_lane(f) and not layout.codebook
    for n in (4, 8, 16)
]


@pytest.mark.parametrize(("format", "lanes"), sampled(CASES, (Q4_K, 16), (Q6_K, 16), (Q8_0, 4)), ids=str)
def test_spans_by_lane_decode_to_the_gguf_packages_weights(format, lanes):
    @emitted()
    def decode(e, data, stride, quants, coefficients):
        spans = SpansByLane([data + stride * row for row in range(lanes)], format)
        for index, word in spans.quants():
            (quants + 4 * lanes * index).store(word)
        for index, (factors, multiples) in enumerate(spans.factored()):
            (coefficients + 4 * lanes * index).store(
                factors if multiples is None else multiples.to(F32) * factors
            )

    layout, (data, weights) = LAYOUTS[format], random_weights(format, lanes, 256)
    quants = np.empty((64, lanes, 4), np.uint8)
    coefficients = np.zeros((2, 256 // layout.group_size, lanes), np.float32)
    run = numba.njit(lambda a, b, c, d: decode(a, b, c, d))
    run(data.ctypes.data, data.strides[0], quants.ctypes.data, coefficients.ctypes.data)
    scales, minimums = coefficients.transpose(0, 2, 1).repeat(layout.group_size, 2)
    levels = quants.transpose(1, 0, 2).reshape(lanes, 256).astype(np.float32) - layout.zero
    np.testing.assert_array_equal(levels * scales - minimums, weights)
