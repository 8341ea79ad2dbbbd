"""Growing a small Llama GGUF into a large one that costs as much to run as its size says, and says the same.

The additions are random blocks. Where they feed the residual stream (the added columns of `ffn_down`, and
`attn_output` in added layers) their scales are zero, so they are read and multiplied but add nothing.
"""

import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

_KIND = gguf.GGMLQuantizationType
_FACTOR_BYTES = {_KIND.Q4_K: slice(0, 4), _KIND.Q6_K: slice(208, 210)}  # float16 factors in a block
_FACTORS = {_KIND.Q4_K: [1e-4, 7.5e-4], _KIND.Q6_K: [1e-5]}  # give weights of about a trained model's size
_POOL_BLOCKS = 1 << 21


def grow(source: Path, target: Path, num_layers: int, ffn_size: int) -> None:
    reader = gguf.GGUFReader(source)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    real_layers = reader.fields["llama.block_count"].contents()
    writer = gguf.GGUFWriter(target, "llama")
    changes = {"llama.block_count": num_layers, "llama.feed_forward_length": ffn_size}
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            item_type = field.types[-1] if len(field.types) > 1 else None
            writer.add_key_value(key, changes.get(key, field.contents()), field.types[0], item_type)

    # Each tensor of the large model: its name, its counterpart, and whether that one's values are kept.
    parts = [name.removeprefix("blk.0.") for name in tensors if name.startswith("blk.0.")]
    recipe = [(name, tensor, True) for name, tensor in tensors.items() if not name.startswith("blk.")]
    recipe += [
        (f"blk.{layer}.{part}", tensors[f"blk.{layer % real_layers}.{part}"], layer < real_layers)
        for layer in range(num_layers)
        for part in parts
    ]
    for name, tensor, _ in recipe:
        shape, dtype = _grown_shape(name, tensor, ffn_size), tensor.data.dtype
        writer.add_tensor_info(name, shape, dtype, int(np.prod(shape)) * dtype.itemsize, tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    rng = np.random.default_rng(0)
    pools = {kind: _random_blocks(kind, rng) for kind in _FACTORS}
    for name, tensor, is_real in recipe:
        if tensor.tensor_type == _KIND.F32 or not name.startswith("blk."):
            writer.write_tensor_data(np.asarray(tensor.data))
            continue
        shape, pool = _grown_shape(name, tensor, ffn_size), pools[tensor.tensor_type]
        count = int(np.prod(shape)) // pool.shape[1]
        blocks = pool[rng.integers(len(pool) - count) :][:count].copy()
        if "ffn_down" in name or "attn_output" in name:
            blocks[:, _FACTOR_BYTES[tensor.tensor_type]] = 0
        data = blocks.reshape(shape)
        if is_real:
            data[: tensor.data.shape[0], : tensor.data.shape[1]] = tensor.data
        writer.write_tensor_data(data)
    writer.close()


def _grown_shape(name: str, tensor: Any, ffn_size: int) -> tuple[int, ...]:
    """In the elements of the tensor's array, which are bytes if it is quantized."""
    if "ffn_gate" in name or "ffn_up" in name:
        return ffn_size, tensor.data.shape[1]
    if "ffn_down" in name:
        block_size, block_nbytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
        return tensor.data.shape[0], ffn_size // block_size * block_nbytes
    return tuple(tensor.data.shape)


def _random_blocks(kind: Any, rng: np.random.Generator) -> np.ndarray:
    blocks = rng.integers(0, 256, (_POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    blocks[:, _FACTOR_BYTES[kind]] = np.array(_FACTORS[kind], np.float16).view(np.uint8)
    return blocks


if __name__ == "__main__":
    grow(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
