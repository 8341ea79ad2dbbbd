"""Decoding the block formats in registers.

A thread takes a strip of 16 weights, which share a scale in every format. It reads their quants as four words
and works on a word's four bytes at once.
"""

import triton
import triton.language as tl

STRIP = tl.constexpr(16)

_ONES, _SIGNS = tl.constexpr(0x01010101), tl.constexpr(0x80808080 - (1 << 32))
# A quant is read as a subnormal float16, this many times too small: converting an integer is far slower.
_SUBNORMALS = tl.constexpr(2.0**24)


@triton.jit
def load_strips(
    data: tl.tensor, top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor,
    FORMAT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's quants as [rows, strips, 16], and each strip's scale and offset: `quant * scale - offset`.

    Past the matrix's edges, the last row and strip repeat.
    """
    STRIPS: tl.constexpr = WIDTH // STRIP
    index = tl.arange(
        0, HEIGHT * STRIPS
    )  # on one axis, so that neighbouring threads read neighbouring strips
    row = tl.minimum(index // STRIPS + top, height - 1).to(tl.int64)
    strip = tl.minimum(index % STRIPS + left // STRIP, width // STRIP - 1)
    half, part = strip & 1, strip >> 1 & 7  # of 32 weights, and which 32 of 256
    if FORMAT == "Q4_K" or FORMAT == "Q5_K":
        NBYTES: tl.constexpr = 144 if FORMAT == "Q4_K" else 176
        block = data + row * (width // 256) * NBYTES + (strip >> 4) * NBYTES
        low = _aligned_words(block + ((part >> 1) * 32 + half * 16 + (NBYTES - 128)))
        words = _bits(low, (part & 1) * 4, 4)
        if FORMAT == "Q5_K":
            words |= _bits(_aligned_words(block + (16 + half * 16)), part, 1) << 4
        scale, offset = _scale_and_minimum(_aligned_words(block), part)
    elif FORMAT == "Q6_K":
        block = data + row * (width // 256) * 210 + (strip >> 4) * 210
        low = _bits(_words(block + ((part >> 2) * 64 + (strip & 3) * 16)), (part & 2) * 2, 4)
        words = low | _bits(_words(block + (128 + (part >> 2) * 32 + half * 16)), (part & 3) * 2, 2) << 4
        scale = _half(block + 208) * tl.load(block + (192 + (strip & 15))).to(tl.int8).to(tl.float32)
        offset = 32 * scale
    elif FORMAT == "Q8_0":
        block = data + row * (width // 32) * 34 + (strip >> 1) * 34
        words, scale = _words(block + (2 + half * 16)) ^ _SIGNS, _half(block)
        offset = 128 * scale
    elif FORMAT == "Q4_0":
        block = data + row * (width // 32) * 18 + (strip >> 1) * 18
        words, scale = _bits(_words(block + 2), half * 4, 4), _half(block)
        offset = 8 * scale
    elif FORMAT == "Q5_0":
        block = data + row * (width // 32) * 22 + (strip >> 1) * 22
        high = tl.load(block.to(tl.pointer_type(tl.uint16)) + (1 + half)).to(tl.int32)[:, None]
        high = (high >> tl.arange(0, 4)[None, :] * 4 & 15) * 0x204081 & _ONES  # a bit to each byte
        words, scale = _bits(_words(block + 6), half * 4, 4) | high << 4, _half(block)
        offset = 16 * scale
    else:
        tl.static_assert(FORMAT == "MXFP4")
        block = data + row * (width // 32) * 17 + (strip >> 1) * 17
        words = _doubled_fp4(_bits(_words(block + 1), half * 4, 4))
        scale = (tl.load(block).to(tl.int32) << 23).to(tl.float32, bitcast=True) * 0.5
        offset = 16 * scale
    even, odd = words & 0x00FF00FF, words >> 8 & 0x00FF00FF
    quants = _four(_low_half(even), _low_half(odd), _low_half(even >> 16), _low_half(odd >> 16))
    return (
        tl.reshape(quants, (HEIGHT, STRIPS, STRIP)),
        tl.reshape(scale * _SUBNORMALS, (HEIGHT, STRIPS)),
        tl.reshape(offset, (HEIGHT, STRIPS)),
    )


@triton.jit
def load_beside_strips(
    source: tl.tensor, left: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Floats as [1, strips, 16]. One wide load would deal a strip to four threads, and need shared memory."""
    start = (tl.arange(0, WIDTH // STRIP) * STRIP + left)[:, None]
    first, inside = source[:, None] + start + tl.arange(0, 4)[None, :], start < width
    a, b = tl.load(first, inside, 0.0), tl.load(first + 4, inside, 0.0)
    c, d = tl.load(first + 8, inside, 0.0), tl.load(first + 12, inside, 0.0)
    return tl.reshape(tl.permute(_four(a, b, c, d), (0, 2, 3, 1)), (1, WIDTH // STRIP, STRIP))


@triton.jit
def _scale_and_minimum(header: tl.tensor, part: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """After two float16 factors, twelve bytes hold eight scales and eight minimums, of six bits each."""
    even, odd = tl.split(tl.reshape(header, (header.shape[0], 2, 2)))
    factors, minimums = tl.split(even)
    scales, nibbles = tl.split(odd)
    shift = (part & 3) * 8
    scale, minimum, nibbles = scales >> shift, minimums >> shift, nibbles >> shift
    scale = tl.where(part < 4, scale & 63, nibbles & 15 | scale >> 2 & 48)
    minimum = tl.where(part < 4, minimum & 63, nibbles >> 4 & 15 | minimum >> 2 & 48)
    return _low_half(factors) * scale.to(tl.float32), _low_half(factors >> 16) * minimum.to(tl.float32)


@triton.jit
def _doubled_fp4(codes: tl.tensor) -> tl.tensor:
    """In each byte, a sign and an index into 0, 1, 2, 3, 4, 6, 8, 12 become that number plus 16."""
    sign, over_four = codes >> 3 & _ONES, codes & (codes >> 2 & _ONES) * 3
    size = (codes & 0x07070707) + over_four + (over_four & over_four >> 1 & _ONES) * 2
    return ((size | 0x10101010) ^ sign * 31) + sign


@triton.jit
def _aligned_words(address: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, 4)[None, :])


@triton.jit
def _words(address: tl.tensor) -> tl.tensor:
    """Sixteen bytes from anywhere, out of the aligned words that hold them."""
    excess = address.to(tl.int64).to(tl.int32) & 3
    start, shift = (address + -excess).to(tl.pointer_type(tl.uint32)), (excess * 8).to(tl.uint64)
    a, b, c, d = tl.load(start), tl.load(start + 1), tl.load(start + 2), tl.load(start + 3)
    e = tl.load(start + 4, excess > 0, 0)
    words = _four(_funnel(a, b, shift), _funnel(b, c, shift), _funnel(c, d, shift), _funnel(d, e, shift))
    return tl.reshape(words, (address.shape[0], 4))


@triton.jit
def _funnel(low: tl.tensor, high: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return ((high.to(tl.uint64) << 32 | low.to(tl.uint64)) >> shift).to(tl.int32)


@triton.jit
def _bits(words: tl.tensor, shift: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The same bits of every byte."""
    return words >> shift[:, None] & _ONES * ((1 << WIDTH) - 1)


@triton.jit
def _four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """In that order once the two new axes are flattened. Joining keeps them in one thread."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _half(address: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _low_half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
