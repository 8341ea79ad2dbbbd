import struct
import time

import gguf
import numpy as np
import pytest

from offload.checkpoint.gguf import GGML_TYPES, parse_gguf
from offload.checkpoint.locate import open_checkpoint
from offload.errors import ModelError
from offload.quant.formats import FORMATS
from offload.sizes import GIB
from tests.checkpoint.samples import (
    assert_holds,
    assert_survives_damage,
    cursor_over,
    matrices,
    refusal,
    stored_bytes,
    write_gguf,
)


def string(data):
    return struct.pack("<Q", len(data)) + data


def row(shape=(2,), ggml_type=0, offset=0):
    return string(b"w") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, ggml_type, offset)


def header(*, version=3, keys=(), rows=()):
    data = b"GGUF" + struct.pack("<IQQ", version, len(rows), len(keys)) + b"".join([*keys, *rows])
    return data + bytes(-len(data) % 32)


def test_types_match_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        format = GGML_TYPES[kind.value]
        assert format.name == kind.name
        if kind.name != "Q8_1":  # the package gives it float32 scales, where ggml has float16
            assert (format.block_size, format.block_nbytes) == sizes
    assert set(FORMATS.values()) <= set(GGML_TYPES.values())


def test_metadata(tmp_path):
    integers = {
        f"{sign}int{bits}": -bits if not sign else 2**bits - 1
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    }
    scalars = {**integers, "float32": 0.5, "float64": 0.1, "bool": True, "string": "🦊"}

    def describe(writer):
        for kind, value in scalars.items():
            getattr(writer, f"add_{kind}")(kind, value)
        writer.add_array("tokens", ["a", "", "龘"])
        writer.add_array("scores", [0.5, -1.0])

    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", {}, describe))
    assert checkpoint.is_gguf and checkpoint.generation_config == {}
    for kind, value in scalars.items():
        assert (type(checkpoint.config[kind]), checkpoint.config[kind]) == (type(value), value)
    assert checkpoint.config["tokens"] == ["a", "", "龘"]
    np.testing.assert_array_equal(checkpoint.config["scores"], np.float32([0.5, -1.0]), strict=True)


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_alignment(tmp_path, alignment):
    path = write_gguf(tmp_path / "m.gguf", matrices(3), lambda writer: writer.add_custom_alignment(alignment))
    assert_holds(open_checkpoint(path), matrices(3))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q2_K", "IQ4_XS"])
def test_quantized_tensors_keep_their_names(tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    block_size, block_nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(3, 2 * block_nbytes), dtype=np.uint8)
    path = write_gguf(tmp_path / "m.gguf", {}, lambda writer: writer.add_tensor("w", blocks, raw_dtype=kind))
    tensor = open_checkpoint(path).tensors["w"]
    assert (tensor.format.name, tensor.shape) == (name, (3, 2 * block_size))
    assert stored_bytes(tensor) == blocks.tobytes()


def test_version_2_with_offsets_past_4_gib(tmp_path):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(header(version=2, rows=[row(offset=5 * GIB)]))
        file.seek(5 * GIB, 1)
        file.write(b"far away")
    assert stored_bytes(open_checkpoint(tmp_path / "m.gguf").tensors["w"]) == b"far away"


def test_large_vocabulary_is_quick():
    tokens = struct.pack("<IIQ", 9, 8, 150_000) + b"".join(string(b"token%d" % i) for i in range(150_000))
    cursor = cursor_over(header(keys=[string(b"tokens") + tokens, string(b"merges") + tokens]))
    start = time.thread_time()
    metadata, _ = parse_gguf(cursor)
    assert time.thread_time() - start < 0.5
    assert metadata["merges"][-1] == "token149999"


BAD_HEADERS = {
    "magic": (b"<html>", "not a GGUF file"),
    "version 1": (header(version=1), "version 1"),
    "big-endian": (header(version=3 << 24), "big-endian"),
    "long string": (header(keys=[struct.pack("<Q", 1 << 60)]), "truncated"),
    "long array": (header(keys=[string(b"k") + struct.pack("<IIQ", 9, 8, 1 << 40)]), "items in 'k'"),
    "nested array": (header(keys=[string(b"k") + struct.pack("<IIQ", 9, 9, 1)]), "'k'.*invalid type"),
    "duplicate key": (header(keys=[string(b"k") + struct.pack("<II", 4, 1)] * 2), "'k' twice"),
    "no alignment": (header(keys=[string(b"general.alignment") + struct.pack("<II", 4, 0)]), "power of two"),
    "duplicate tensor": (header(rows=[row(), row()]), "'w' twice"),
    "misaligned": (header(rows=[row(offset=4)]), "'w' is not aligned"),
    "ragged": (header(rows=[row(shape=(16, 2), ggml_type=8)]), "'w' are not whole Q8_0 blocks"),
    "unknown type": (header(rows=[row(ggml_type=999)]), "'w'.*ggml type 999"),
    "truncated": (header(rows=[row(shape=(17,))]), "truncated.*'w'"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_HEADERS.values(), ids=BAD_HEADERS)
def test_bad_headers(data, cause):
    with pytest.raises(ModelError, match=cause):
        parse_gguf(cursor_over(data + bytes(64)))


def test_huge_string_is_not_read(tmp_path):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(header(keys=[struct.pack("<Q", GIB)]))
        file.truncate(2 * GIB)
    assert "more metadata than the limit" in refusal(tmp_path / "m.gguf")


def test_damage(tmp_path):
    def describe(writer):
        writer.add_custom_alignment(8)
        writer.add_array("tokens", ["a", "b"])
        writer.add_array("types", [1, 2])

    data = write_gguf(tmp_path / "m.gguf", matrices(2), describe).read_bytes()
    assert_survives_damage(lambda cursor: parse_gguf(cursor)[1], data)
