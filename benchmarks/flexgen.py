"""Prints the manual's predictions for FlexGen's published case: `python -m benchmarks.flexgen`."""

import json
import math
import struct
import tempfile
from dataclasses import replace
from pathlib import Path

from offload.config import EngineConfig
from offload.entrypoints.cli.plan_report import build_report
from offload.loader.planning import dry_run
from offload.sizes import GIB

_PROMPT_TOKENS, _MAX_TOKENS, _THEIR_BATCH = 512, 32, 144
_LAYERS, _HIDDEN, _HEADS, _WORDS, _POSITIONS = 48, 7168, 56, 50_272, 2048  # OPT-30B's
# The T4's datasheet, and the memory and drive in FlexGen's paper. The CPU's rates are assumed.
_MACHINE = """
gpu = { memory = "16GB", memory_gb_per_s = 320, tflops = 65, bus_gb_per_s = 15.75 }
cpu = { memory = "208G", memory_gb_per_s = 128, tflops = 2 }
disk = { read_gb_per_s = 2 }
"""


def write_hollow_opt(folder: Path) -> None:
    """In float16. It can be planned, but not run."""
    config = {"model_type": "opt", "hidden_size": _HIDDEN, "ffn_dim": 4 * _HIDDEN, "vocab_size": _WORDS}
    config |= {
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "max_position_embeddings": _POSITIONS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    layer: dict[str, tuple[int, ...]] = {
        f"self_attn.{x}_proj": (_HIDDEN, _HIDDEN) for x in ("q", "k", "v", "out")
    }
    layer |= {"fc1": (4 * _HIDDEN, _HIDDEN), "fc2": (_HIDDEN, 4 * _HIDDEN)}
    layer |= dict.fromkeys(("self_attn_layer_norm", "final_layer_norm"), (_HIDDEN,))
    modules = {f"layers.{n}.{name}": shape for n in range(_LAYERS) for name, shape in layer.items()}
    shapes: dict[str, tuple[int, ...]] = {
        "embed_tokens.weight": (_WORDS, _HIDDEN),
        "embed_positions.weight": (_POSITIONS + 2, _HIDDEN),
    }
    for name, shape in (modules | {"final_layer_norm": (_HIDDEN,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    header, stop = {}, 0
    for name, shape in shapes.items():
        start, stop = stop, stop + 2 * math.prod(shape)
        header[f"model.decoder.{name}"] = {"dtype": "F16", "shape": shape, "data_offsets": [start, stop]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + stop)


def main() -> None:
    print("| Sequences | GiB of KV cache on GPU / RAM / disk | One batch, tok/s | A long job, tok/s |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        write_hollow_opt(folder := Path(name))
        (machine := folder / "t4.toml").write_text(_MACHINE)
        settings = EngineConfig.from_keywords(goal="throughput", context=1024, draft="none")
        for given in (_THEIR_BATCH, None):
            policy = settings.policy.with_workload(given, _PROMPT_TOKENS, _MAX_TOKENS)
            plan = build_report(dry_run(folder, replace(settings, policy=policy), machine))
            seconds = (
                _PROMPT_TOKENS / plan["prefill_tokens_per_s"]
                + (_MAX_TOKENS - 1) / plan["decode_tokens_per_s"]
            )
            cache = " / ".join(f"{nbytes / GIB:.0f}" for nbytes in plan["kv_cache_bytes"].values())
            rates = f"{_MAX_TOKENS / seconds:.1f} | {plan['sustained_tokens_per_s']:.1f}"
            print(f"| {plan['workload']['sequences']} | {cache} | {rates} |")


if __name__ == "__main__":
    main()
