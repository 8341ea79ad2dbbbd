"""Lossless compression of a chunk: its bytes sorted into planes, in one zstd frame.

Weights repeat nothing that zstd could find, and their signs and mantissas are noise. But their exponents take
few values, so in a plane of their own Huffman's code alone shrinks them to a third, and decodes quickly.
"""

import numpy as np
import zstandard
from numpy.typing import NDArray

from offload.spec.tensors import Format

Bytes = NDArray[np.uint8]

_SIGN_AND_MANTISSA = np.uint16(0x807F).view(np.int16)  # of a bfloat16
# The search for repeats cannot be turned off, only made to find next to none.
_HUFFMAN_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=19, hash_log=6, min_match=7, target_length=0
)
_EXPECTED_SHARES = {"BF16": 0.67, "F16": 0.85, "F32": 0.84}


def width_of(format: Format) -> int:
    return format.block_nbytes if format.name in _EXPECTED_SHARES else 1


def expected_share(format: Format) -> float:
    """Of their size, what normally distributed weights keep."""
    return _EXPECTED_SHARES.get(format.name, 1.0)


def compress(data: Bytes, width: int) -> bytes:
    """Threads may call it at once."""
    stream = zstandard.ZstdCompressor(compression_params=_HUFFMAN_ONLY).compressobj(size=len(data))
    pieces = []
    for plane in _split(data, width):  # a block has one code, so no two planes share one
        pieces += [stream.compress(plane.data), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*pieces, stream.flush()])


def _split(data: Bytes, width: int) -> list[Bytes]:
    """Two planes for each 16-bit word of a value: bits 7 to 14, then bit 15 above bits 0 to 6."""
    if width == 1:
        return [data]
    words = data.view("<u2").reshape(-1, width // 2).T
    return [plane.astype(np.uint8) for word in words for plane in (word >> 7, word >> 8 & 0x80 | word & 0x7F)]


class Decompressor:
    """For one thread at a time. It allocates nothing: `scratch` holds twice the largest chunk."""

    def __init__(self, scratch: Bytes) -> None:
        self._planes, self._shifted = np.split(scratch, 2)
        self._context = zstandard.ZstdDecompressor(max_window_size=len(self._planes))

    def decompress(self, frame: memoryview, width: int, out: Bytes) -> None:
        """Raises `ValueError` unless the frame fills `out`."""
        planes = out if width == 1 else self._planes[: len(out)]
        try:
            if self._context.stream_reader(frame).readinto(planes.data) != len(out):
                raise ValueError("the frame is too short")
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from error
        if width > 1:
            self._join(planes.reshape(width // 2, 2, -1), out.view("<i2").reshape(-1, width // 2).T)

    def _join(self, planes: Bytes, words: NDArray[np.int16]) -> None:
        shifted = self._shifted.view(np.int16)[: words.shape[1]]
        for (exponents, rest), word in zip(planes, words, strict=True):
            # Plain copies widen faster than arithmetic on mixed types. The second spreads the sign upward.
            shifted[:], word[:] = exponents, rest.view(np.int8)
            shifted *= np.int16(1 << 7)
            word &= _SIGN_AND_MANTISSA
            word |= shifted
