"""The header of a GGUF file: typed metadata, then a table of tensors, then padding up to the data."""

from typing import Any

import numpy as np

from offload.checkpoint.parsing import MAX_DIMS, MAX_HEADER_NBYTES, ByteCursor, SharedArray, is_count
from offload.errors import ModelError
from offload.quant import formats
from offload.quant.formats import Format, TensorInfo
from offload.sizes import round_up

MAGIC = b"GGUF"
MAX_ENTRIES = 1 << 16  # metadata keys in one file, and also tensors
MAX_ARRAY_ITEMS = 1 << 22  # in all of a file's arrays. Gemma 4's tokenizer has 1.3 million

GGML_TYPES = {
    0: formats.F32,
    1: formats.F16,
    2: formats.Q4_0,
    3: formats.Q4_1,
    6: formats.Q5_0,
    7: formats.Q5_1,
    8: formats.Q8_0,
    9: Format("Q8_1", 32, 36),
    10: formats.Q2_K,
    11: formats.Q3_K,
    12: formats.Q4_K,
    13: formats.Q5_K,
    14: formats.Q6_K,
    15: Format("Q8_K", 256, 292),
    16: formats.IQ2_XXS,
    17: formats.IQ2_XS,
    18: formats.IQ3_XXS,
    19: formats.IQ1_S,
    20: formats.IQ4_NL,
    21: formats.IQ3_S,
    22: formats.IQ2_S,
    23: formats.IQ4_XS,
    24: Format("I8", 1, 1),
    25: Format("I16", 1, 2),
    26: Format("I32", 1, 4),
    27: Format("I64", 1, 8),
    28: Format("F64", 1, 8),
    29: formats.IQ1_M,
    30: formats.BF16,
    34: Format("TQ1_0", 256, 54),
    35: Format("TQ2_0", 256, 66),
    39: formats.MXFP4,
    40: formats.NVFP4,
    41: formats.Q1_0,
    42: formats.Q2_0,
    43: formats.FP8,
}

_OLLAMA_MXFP4 = 4  # ggml had retired this number.

_STRING, _ARRAY = 8, 9
_NUMBER_DTYPES = {
    0: "u1",
    1: "i1",
    2: "u2",
    3: "i2",
    4: "u4",
    5: "i4",
    6: "f4",
    7: "?",
    10: "u8",
    11: "i8",
    12: "f8",
}
_DEFAULT_ALIGNMENT = 32
_MIN_SHARED_ITEMS = 1 << 14  # Only the arrays of a vocabulary are this long.
_COMPARED_NBYTES = 256
_TENSOR_COUNT = slice(8, 16)  # where the header has it


def parse_gguf(cursor: ByteCursor) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """Return the metadata and tensors of one file, which may be one part of a split model."""
    metadata, num_tensors = _read_metadata(cursor)
    table = [_read_tensor_entry(cursor) for _ in range(num_tensors)]

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not is_count(alignment) or alignment.bit_count() != 1:
        raise cursor.damaged("general.alignment is not a power of two")
    data_offset = round_up(cursor.stream.tell(), alignment)
    tensors = {}
    for name, shape, format, offset in table:
        if name in tensors:
            raise cursor.damaged(f"its header lists {name!r:.200} twice")
        if offset % alignment:
            raise cursor.damaged(f"tensor {name!r:.200} is not aligned to {alignment} bytes")
        tensors[name] = cursor.tensor(name, data_offset + offset, shape, format)
    return metadata, tensors


def without_tensors(cursor: ByteCursor) -> bytes:
    """Return the bytes of a GGUF file that has the same metadata and no tensors."""
    _read_metadata(cursor)
    nbytes = cursor.stream.tell()
    cursor.stream.seek(0)
    header = bytearray(cursor.read(nbytes))
    header[_TENSOR_COUNT] = bytes(8)
    return bytes(header)


def peek_gguf(cursor: ByteCursor) -> tuple[dict[str, Any], int]:
    """Return the metadata that comes before the vocabulary, and the number of tokens, or 0 if it has none."""
    _check_version(cursor)
    _read_count(cursor, MAX_ENTRIES, "tensors")
    metadata: dict[str, Any] = {}
    num_items = 0
    for _ in range(_read_count(cursor, MAX_ENTRIES, "metadata keys")):
        [key] = _read_strings(cursor, 1)
        if key in ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
            cursor.read(8)  # the types of the array and of its items
            return metadata, cursor.uint(8)
        value = metadata[key] = _read_value(cursor, key, num_items)
        num_items += len(value) if isinstance(value, list | np.ndarray) else 0
    return metadata, 0


def _read_metadata(cursor: ByteCursor) -> tuple[dict[str, Any], int]:
    """Return the metadata and the number of tensors, whose table comes next."""
    _check_version(cursor)
    num_tensors = _read_count(cursor, MAX_ENTRIES, "tensors")
    metadata: dict[str, Any] = {}
    num_items = 0
    for _ in range(_read_count(cursor, MAX_ENTRIES, "metadata keys")):
        [key] = _read_strings(cursor, 1)
        if key in metadata:
            raise cursor.damaged(f"its header lists {key!r:.200} twice")
        value = metadata[key] = _read_value(cursor, key, num_items)
        num_items += len(value) if isinstance(value, list | np.ndarray) else 0
    return metadata, num_tensors


def _check_version(cursor: ByteCursor) -> None:
    if cursor.read(4) != MAGIC:
        raise ModelError(
            f"{cursor.path} is not a GGUF file. If it should be one, it is damaged. {cursor.remedy}"
        )
    version = cursor.uint(4)
    if version and not version & 0xFFFF:  # a small number with its bytes swapped
        raise ModelError(f"{cursor.path} is a big-endian GGUF file. Use a little-endian one.")
    if version not in (2, 3):
        raise ModelError(f"{cursor.path} is GGUF version {version}. Use a file of version 2 or 3.")


def _read_count(cursor: ByteCursor, limit: int, what: str, num_earlier: int = 0) -> int:
    count = cursor.uint(8)
    if (total := num_earlier + count) > limit:
        cause = f"declares {total:,} {what}, over the limit of {limit:,}"
        if count > cursor.file_nbytes:
            raise cursor.damaged(f"it {cause}")
        raise ModelError(f"{cursor.path} {cause}. Check that it is the right file.")
    return count


def _read_value(cursor: ByteCursor, key: str, num_earlier: int) -> Any:
    value_type = cursor.uint(4)
    if value_type != _ARRAY:
        items = _read_items(cursor, key, value_type, 1)
        return items[0] if value_type == _STRING else items.item()
    value_type = cursor.uint(4)
    what = f"items in {key!r:.200} and the arrays before it"
    count = _read_count(cursor, MAX_ARRAY_ITEMS, what, num_earlier)
    if cursor.shared_arrays is None or count < _MIN_SHARED_ITEMS:
        return _read_items(cursor, key, value_type, count)

    # An array that ends as a known one does, and at the same distance, is taken to be that one.
    start = cursor.stream.tell()
    if known := cursor.shared_arrays.get((key, value_type, count)):
        cursor.stream.seek(start + known.nbytes - _COMPARED_NBYTES)
        if cursor.stream.read(_COMPARED_NBYTES) == known.last_bytes:
            return known.value
        cursor.stream.seek(start)
    items = _read_items(cursor, key, value_type, count)
    stop = cursor.stream.tell()
    cursor.stream.seek(stop - _COMPARED_NBYTES)
    last_bytes = cursor.read(_COMPARED_NBYTES)
    cursor.shared_arrays[key, value_type, count] = SharedArray(stop - start, last_bytes, items)
    return items


def _read_items(cursor: ByteCursor, key: str, value_type: int, count: int) -> Any:
    if value_type == _STRING:
        return _read_strings(cursor, count)
    if value_type not in _NUMBER_DTYPES:  # this includes arrays of arrays, which llama.cpp refuses too
        raise cursor.damaged(f"{key!r:.200} holds values of the invalid type {value_type}")
    dtype = np.dtype("<" + _NUMBER_DTYPES[value_type])
    return np.frombuffer(cursor.read(count * dtype.itemsize), dtype)


def _read_strings(cursor: ByteCursor, count: int) -> list[str]:
    """Read `count` strings. Every key and tensor name passes here, which bounds the size of the header.

    Nearly all of a header is its vocabulary, so this loop checks its own bounds to save calls.
    """
    read, from_bytes = cursor.stream.read, int.from_bytes
    end = cursor.stream.tell()
    limit = min(cursor.file_nbytes, MAX_HEADER_NBYTES)
    strings = []
    for _ in range(count):
        nbytes = from_bytes(read(8), "little")
        end += 8 + nbytes
        if end > limit:
            cursor.require(end, "its header")
            raise cursor.oversized()
        # Some converters write a few tokens that are not UTF-8, which is no reason to refuse a model.
        strings.append(read(nbytes).decode("utf-8", "replace"))
    return strings


def _read_tensor_entry(cursor: ByteCursor) -> tuple[str, list[int], Format, int]:
    [name] = _read_strings(cursor, 1)
    num_dims = cursor.uint(4)
    if num_dims > MAX_DIMS:
        raise cursor.damaged(f"tensor {name!r:.200} has no valid shape")
    shape = [cursor.uint(8) for _ in range(num_dims)][::-1]  # ggml lists the innermost dimension first
    ggml_type = cursor.uint(4)
    offset = cursor.uint(8)
    if ggml_type == _OLLAMA_MXFP4:
        raise ModelError(
            f"Tensor {name!r:.200} in {cursor.path} is MXFP4 as early versions of ollama stored it, which is "
            "not supported. Use the file that ollama publishes now, or one from llama.cpp."
        )
    if ggml_type not in GGML_TYPES:
        raise ModelError(
            f"Tensor {name!r:.200} in {cursor.path} has the unknown ggml type {ggml_type}. "
            "Use another quantization, such as Q4_K_M or Q8_0."
        )
    return name, shape, GGML_TYPES[ggml_type], offset
