"""Helpers that make packs, and read them as docs/memory.md specifies, without offload's reader."""

import json

import gguf
import numpy as np
import safetensors
import torch
import xxhash
import zstandard

from offload.checkpoint.locate import open_checkpoint
from offload.pack.contents import PackContents
from offload.pack.packer import PackBudget, make_pack
from offload.sizes import GIB

MANIFEST, WEIGHTS = "offload-pack.json", "packed-00001-of-00001.safetensors"


def pack(model, compression, folder, threads=1, **options):
    make_pack(
        PackContents.of(open_checkpoint(model), compression), folder, PackBudget(64 * GIB, threads), **options
    )
    return folder


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def stored_tensors(folder):
    """Return each tensor's format, shape and plain bytes, by name."""
    tensors = {}
    for path in folder.glob("packed-*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            records, names = json.loads(file.metadata()["offload.tensors"]), file.offset_keys()
            *parts, table = (
                file.get_tensor(name).flatten().view(torch.uint8).numpy().tobytes() for name in names
            )
        stored, plain, at = b"".join(parts), b"", 0
        for nbytes, stored_nbytes, width, checksum in np.frombuffer(table, "<u8").reshape(-1, 4).tolist():
            chunk, at = stored[at : at + stored_nbytes], at + stored_nbytes
            assert xxhash.xxh3_64_intdigest(chunk) == checksum
            plain += (chunk := _join_planes(zstandard.decompress(chunk), width) if width else chunk)
            assert len(chunk) == nbytes
        assert at == len(stored)
        for name, record in records.items():
            format, shape, offset = record["format"], record["shape"], record["offset"]
            size, nbytes = (
                (1, 1) if format in ("U8", "F8_E4M3") else gguf.GGML_QUANT_SIZES[_gguf_type(format)]
            )
            assert offset % 4096 == 0
            tensors[name] = format, shape, plain[offset:][: int(np.prod(shape)) // size * nbytes]
    return tensors


def dequantized(format, shape, data):
    return gguf.dequantize(np.frombuffer(data, np.uint8).copy(), _gguf_type(format)).reshape(shape)


def _gguf_type(format):
    return gguf.GGMLQuantizationType[format]


def _join_planes(planes, width):
    if width == 1:
        return planes
    middle, rest = np.frombuffer(planes, np.uint8).astype("<u2").reshape(width // 2, 2, -1).transpose(1, 2, 0)
    return (rest >> 7 << 15 | middle << 7 | rest & 0x7F).tobytes()
