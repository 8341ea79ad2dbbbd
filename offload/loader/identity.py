"""Hashes that identify a model's weights, and the KV state that they produce under given settings.

The prompt cache and resumed batch jobs are keyed by them, so a change to what is hashed loses them all.
None depends on a path, a file's time or the sharding, so a copy of a model is the same model.
"""

import functools
import hashlib
import io
import itertools
import json
import logging
import operator
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from offload import system
from offload.cache_records import load_record, save_record
from offload.checkpoint.locate import Checkpoint
from offload.checkpoint.pack_format import Manifest
from offload.config import EngineConfig
from offload.errors import ModelError
from offload.layers.base import LayerLayout
from offload.memory.kv_layout import KVLayout
from offload.ops.pages import PAGE_TOKENS, PageLayout
from offload.ops.sparse import SparseLayout
from offload.pack.contents import LOSSLESS
from offload.quant.formats import TensorInfo
from offload.sizes import GIB, MIB, format_size

logger = logging.getLogger(__name__)

_CHUNK_NBYTES = 4 * MIB
_QUICK_NBYTES = 4 * GIB  # Reading no more than this needs no notice.
_CLOCK_TICK_S = 2  # FAT's, which is the coarsest. Two writes within one tick leave a file the same time.
_SAMPLE_NBYTES = 4096
_MAX_TENSOR_SAMPLES, _MAX_MODEL_SAMPLES = 4, 4096  # Every tensor still gives at least one.
_IGNORED_KEY_PREFIXES = "tokenizer.", "split.", "_name_or_path", "transformers_version"
_ONCE_MISREAD_KEYS = (
    *(".rope.scaling.yarn_attn_factor", ".rope.scaling.mscale_all_dim", ".rope.scaling_beta"),
    *(".rope.scaling.beta_fast", ".rope.scaling.beta_slow", "original_max_position_embeddings"),
)


def weights_digest(checkpoint: Checkpoint) -> bytes:
    """Return a hash of every byte of the weights. A file is read again only if its size or time changes."""
    if checkpoint.manifest:
        return _digest(_pack_checksums(checkpoint.manifest))
    nbytes = sum(_map_files(checkpoint.tensors, _unhashed_nbytes))
    if nbytes > _QUICK_NBYTES:
        logger.warning("Reading %s of weights once, to identify the model.", format_size(nbytes))
    return _combine(_map_files(checkpoint.tensors, _remembered_hash)).to_bytes(16)


class StateIdentity(NamedTuple):
    """Hashes for KV state. They cover a draft head's layers, but no budget or device."""

    whole: bytes
    # Older entries of the prompt cache have this hash, which covers only samples of the weights. It is None
    # if their state is not what this model computes now.
    sampled: bytes | None


def state_identity(
    checkpoint: Checkpoint, layout: KVLayout, config: EngineConfig, *, has_long_rope: bool = False
) -> StateIdentity:
    """`checkpoint` is the pack, if the weights are compressed."""
    geometry = list(map(_geometry, layout.layers))
    sampled = _digest(*_config_and_weights(checkpoint), config.dtype, PAGE_TOKENS, geometry)
    if has_long_rope:
        sampled = _digest(sampled.hex(), "long RoPE")
    whole = _digest(sampled.hex(), weights_digest(checkpoint).hex())
    return StateIdentity(whole, None if _was_misread(checkpoint.config) else sampled)


def _was_misread(config: Mapping[str, Any]) -> bool:
    """Return whether the release that wrote the older entries computed this model differently."""
    if config.get("deepseek2.expert_count") == 256 and not config.get("deepseek2.expert_group_count"):
        return True
    if not config.get("qwen3moe.norm_top_k_prob", True):
        return True
    return any(key.endswith(_ONCE_MISREAD_KEYS) for key in config)


def model_identity(source: Checkpoint, compression: str | None) -> bytes:
    """Return a hash of the config, the compression and samples of the weights. See also `weights_digest`."""
    return _digest(*_config_and_weights(source), None if compression == LOSSLESS else compression)


def _config_and_weights(checkpoint: Checkpoint) -> tuple[object, object]:
    items = checkpoint.config.items()
    config = {key: value for key, value in items if not key.startswith(_IGNORED_KEY_PREFIXES)}
    if checkpoint.manifest:
        return config, _pack_checksums(checkpoint.manifest)
    count = min(max(_MAX_MODEL_SAMPLES // len(checkpoint.tensors), 1), _MAX_TENSOR_SAMPLES)
    total = _combine(_map_files(checkpoint.tensors, functools.partial(_hash_samples, count=count)))
    return config, f"{total:032x}"


def _pack_checksums(manifest: Manifest) -> list[object]:
    return [manifest.files[name].checksum for name in sorted(manifest.weights)]


def _digest(*facts: object) -> bytes:
    text = json.dumps(facts, sort_keys=True, default=np.ndarray.tolist)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _geometry(layer: LayerLayout) -> tuple[Any, ...]:
    if isinstance(layer, PageLayout):
        heads = layer.num_kv_heads, layer.head_dim, layer.head_nbytes, layer.has_values, layer.index_dim
        return *heads, layer.format.name, layer.bits, layer.window, layer.page_nbytes
    if isinstance(layer, SparseLayout):
        return layer.format.name, *((part.width, part.window, part.group_tokens) for part in layer.parts)
    return layer.width, layer.num_taps, layer.dilation, layer.state_size


def _combine(hashes: Iterable[int]) -> int:
    """XOR the hashes of the files, each of which XORs its tensors', so that sharding does not matter."""
    return functools.reduce(operator.xor, hashes, 0)


def _map_files(
    tensors: Mapping[str, TensorInfo], function: Callable[[io.FileIO, list[TensorInfo]], int]
) -> Iterator[int]:
    """Call a function with each open file and its tensors, in their order."""
    ordered = sorted(tensors.values(), key=lambda tensor: (str(tensor.path), tensor.offset))
    for path, in_file in itertools.groupby(ordered, key=lambda tensor: tensor.path):
        try:
            with system.open_random_access(path) as file:
                yield function(file, list(in_file))
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}. Restore it.") from error


def _record_key(file: io.FileIO, tensors: list[TensorInfo]) -> object:
    status = os.fstat(file.fileno())
    stamp = status.st_size, status.st_mtime_ns, system.change_time_ns(file.fileno())
    return "weights", str(tensors[0].path.absolute()), stamp, _digest(*map(_describe, tensors)).hex()


def _unhashed_nbytes(file: io.FileIO, tensors: list[TensorInfo]) -> int:
    status = os.fstat(file.fileno())
    return 0 if isinstance(load_record(_record_key(file, tensors)), int) else status.st_size


def _remembered_hash(file: io.FileIO, tensors: list[TensorInfo]) -> int:
    """Hash a file's tensors whole, or take the hash from the cache folder if the file has not changed."""
    is_settled = time.time() - system.change_time_ns(file.fileno()) / 1e9 > _CLOCK_TICK_S
    key = _record_key(file, tensors)
    if isinstance(known := load_record(key), int):
        return known
    total = _hash_whole(file, tensors)
    if is_settled:
        save_record(key, total)
    return total


def _hash_whole(file: io.FileIO, tensors: list[TensorInfo]) -> int:
    total = 0
    buffer = memoryview(system.map_memory(_CHUNK_NBYTES))
    for tensor in tensors:
        digest = xxhash.xxh3_128(_describe(tensor).encode())
        offset = tensor.offset
        stop = offset + tensor.nbytes
        while offset < stop and (count := system.read_at(file, offset, buffer[: stop - offset])):
            digest.update(buffer[:count])
            start = offset - offset % system.IO_ALIGNMENT
            system.drop_page_cache(file, start, offset + count - start)
            offset += count
        total ^= digest.intdigest()
    return total


def _describe(tensor: TensorInfo) -> str:
    return json.dumps((tensor.name, tensor.shape, tensor.format.name))


def _hash_samples(file: io.FileIO, tensors: list[TensorInfo], count: int) -> int:
    total = 0
    for tensor in tensors:
        digest = hashlib.blake2b(_describe(tensor).encode(), digest_size=16)
        for offset, nbytes in _samples(tensor, count):
            sample = memoryview(bytearray(nbytes))
            digest.update(sample[: system.read_at(file, offset, sample)])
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
