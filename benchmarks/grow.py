"""Growing a small Llama GGUF into a large one that costs as much to run as its size says, and says the same.

The additions are random blocks. Where they feed the residual stream (the added columns of `ffn_down`, and
`attn_output` in added layers) their scales are zero, so they are read and multiplied but add nothing.
"""

import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.blocks import random_weights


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
        shape = gguf.quant_shape_to_byte_shape(_grown_shape(name, tensor, ffn_size), tensor.tensor_type)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    rng = np.random.default_rng(0)
    for name, tensor, is_real in recipe:
        if tensor.tensor_type == gguf.GGMLQuantizationType.F32 or not name.startswith("blk."):
            writer.write_tensor_data(np.asarray(tensor.data))
            continue
        std = 0 if "ffn_down" in name or "attn_output" in name else 0.02
        data = random_weights(tensor.tensor_type, _grown_shape(name, tensor, ffn_size), std, rng)
        if is_real:
            data[: tensor.data.shape[0], : tensor.data.shape[1]] = tensor.data
        writer.write_tensor_data(data)
    writer.close()


def _grown_shape(name: str, tensor: Any, ffn_size: int) -> tuple[int, ...]:
    shape = tuple(map(int, reversed(tensor.shape)))  # GGUF lists the columns first
    if "ffn_gate" in name or "ffn_up" in name:
        return ffn_size, shape[1]
    return (shape[0], ffn_size) if "ffn_down" in name else shape


if __name__ == "__main__":
    grow(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
