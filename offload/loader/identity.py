"""Hashes that identify a model's weights, and the KV state that they produce under given settings.

The prompt cache and resumed batch jobs are keyed by them, so a change to what is hashed loses them all.
"""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offload import system
from offload.checkpoint.locate import Checkpoint
from offload.config import EngineConfig
from offload.errors import ModelError
from offload.layers.base import LayerLayout
from offload.layers.model import ModelSpec
from offload.memory.kv_layout import KVLayout
from offload.ops.pages import PAGE_TOKENS, PageLayout
from offload.pack.contents import LOSSLESS
from offload.quant.formats import TensorInfo

_SAMPLE_NBYTES = 4096
_MAX_TENSOR_SAMPLES, _MAX_MODEL_SAMPLES = 4, 4096  # Every tensor still gives at least one.
_IGNORED_KEY_PREFIXES = "tokenizer.", "split.", "_name_or_path", "transformers_version"


def state_identity(checkpoint: Checkpoint, spec: ModelSpec, config: EngineConfig) -> bytes:
    """Return a hash for KV state. It covers a draft head's layers, but no path, budget or device.

    `checkpoint` is the pack, if the weights are compressed.
    """
    layout = KVLayout.of(spec, config.cache_format, bits=config.cache_bits)
    return _digest(
        *_config_and_weights(checkpoint), config.dtype, PAGE_TOKENS, list(map(_geometry, layout.layers))
    )


def model_identity(source: Checkpoint, compression: str | None) -> bytes:
    """Return a hash of the weights that a run computes with. No pack need have been made."""
    return _digest(*_config_and_weights(source), None if compression == LOSSLESS else compression)


def _config_and_weights(checkpoint: Checkpoint) -> tuple[object, object]:
    items = checkpoint.config.items()
    config = {key: value for key, value in items if not key.startswith(_IGNORED_KEY_PREFIXES)}
    if manifest := checkpoint.manifest:  # A pack's checksums cover every byte.
        return config, [manifest.files[name].checksum for name in sorted(manifest.weights)]
    return config, _hash_tensors(checkpoint.tensors)


def _digest(*facts: object) -> bytes:
    text = json.dumps(facts, sort_keys=True, default=np.ndarray.tolist)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _geometry(layer: LayerLayout) -> tuple[Any, ...]:
    if isinstance(layer, PageLayout):
        heads = layer.num_kv_heads, layer.head_dim, layer.head_nbytes, layer.has_values, layer.index_dim
        return *heads, layer.format.name, layer.bits, layer.window, layer.page_nbytes
    return layer.width, layer.num_taps, layer.dilation, layer.state_size


def _hash_tensors(tensors: Mapping[str, TensorInfo]) -> str:
    """Hash samples of every tensor. The hashes are XORed, so that it does not matter how they are sharded."""
    count = min(max(_MAX_MODEL_SAMPLES // len(tensors), 1), _MAX_TENSOR_SAMPLES)
    total = 0
    for path in {tensor.path for tensor in tensors.values()}:
        in_file = [tensor for tensor in tensors.values() if tensor.path == path]
        try:
            with system.open_random_access(path) as file:
                total ^= _hash_file(file, sorted(in_file, key=lambda tensor: tensor.offset), count)
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}. Restore it.") from error
    return f"{total:032x}"


def _hash_file(file: io.FileIO, tensors: list[TensorInfo], count: int) -> int:
    total = 0
    for tensor in tensors:
        description = json.dumps((tensor.name, tensor.shape, tensor.format.name))
        digest = hashlib.blake2b(description.encode(), digest_size=16)
        for offset, nbytes in _samples(tensor, count):
            file.seek(offset)
            digest.update(file.read(nbytes))
            start = offset - offset % system.IO_ALIGNMENT
            system.drop_page_cache(file, start, _SAMPLE_NBYTES + system.IO_ALIGNMENT)
        total ^= int.from_bytes(digest.digest())
    return total


def _samples(tensor: TensorInfo, count: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and size of a sample from the middle of each of a tensor's `count` equal parts."""
    for index in range(count):
        start, stop = tensor.nbytes * index // count, tensor.nbytes * (index + 1) // count
        nbytes = min(stop - start, _SAMPLE_NBYTES)
        yield tensor.offset + (start + stop - nbytes) // 2, nbytes
