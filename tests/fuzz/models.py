"""Model files to start from, and all that a start does with one short of computing."""

import json
import math
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from offload.checkpoint.gguf import GGML_TYPES, parse_gguf
from offload.checkpoint.locate import open_checkpoint
from offload.checkpoint.parsing import open_model_file
from offload.config import EngineConfig
from offload.engine.input_processor import InputProcessor
from offload.entrypoints.cli.plan_report import build_report, format_report
from offload.loader.identity import state_identity
from offload.loader.planning import dry_run
from offload.memory.kv_layout import KVLayout
from offload.models.config import Config
from offload.models.registry import architecture_of, build_spec
from offload.sampling_params import InternalParams
from offload.tokenizer.loading import load_tokenizer
from tests.tiny_cases import CASES

FIXTURES = Path(__file__).parents[1] / "fixtures"
MACHINE = FIXTURES.parents[1] / "policies" / "hardware" / "rtx-3060-12g.toml"
PACKS = sorted(FIXTURES.glob("packs/v1-*"))
GGUFS = sorted(
    path for path in FIXTURES.rglob("*.gguf") if not path.match("*-of-*") and path.parent not in PACKS
)
CONFIGS = {
    name: {"model_type": family, "vocab_size": 40, "eos_token_id": 1, **settings}
    for name, (family, settings) in CASES.items()
}
TEXT = "Fine.\n é🦊 <|end|>"

_TYPE_NUMBERS = {format: number for number, format in GGML_TYPES.items()}
_NUMBER_KINDS = {"b": 7, "u": 10, "i": 11, "f": 12}


def settings_read(config, tensors, is_gguf):
    """Each key that is looked for, whether or not it is there, with the test of its value."""
    found, get = {}, Config._get

    def noted(self, key, default, wanted, valid):
        if not is_gguf or hasattr(self, "family"):
            found[f"{self.family}.{key}" if is_gguf else key] = valid
        return get(self, key, default, wanted, valid)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Config, "_get", noted)
        architecture_of(config, tensors, is_gguf=is_gguf)
    return found


def save_folder(folder):
    """A Llama of zeros. Returns its header."""
    source = FIXTURES / "packs" / "v1-zstd"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*pack*"), dirs_exist_ok=True)
    header, end = {}, 0
    for name, tensor in open_checkpoint(source).tensors.items():
        span = [end, end := end + 2 * math.prod(tensor.shape)]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": span}
    (folder / "model.safetensors").write_bytes(framed(json.dumps(header).encode()) + bytes(end))
    return header


def framed(data):
    return struct.pack("<Q", len(data)) + data


def gguf_parts(path):
    """Its metadata, its table of tensors, and its data."""
    with open_model_file(path) as cursor:
        config, tensors = parse_gguf(cursor)
    start = min(tensor.offset for tensor in tensors.values())
    metadata = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in config.items()}
    table = {
        name: {"shape": list(each.shape), "type": _TYPE_NUMBERS[each.format], "offset": each.offset - start}
        for name, each in tensors.items()
    }
    return metadata, table, path.read_bytes()[start:]


def gguf_header(metadata, table):
    """Without what GGUF has no way to say."""
    keys = [_string(key) + data for key, value in metadata.items() if (data := _value(value))]
    rows = [_string(name) + data for name, row in table.items() if (data := _row(row))]
    header = b"GGUF" + struct.pack("<IQQ", 3, len(rows), len(keys)) + b"".join(keys + rows)
    return header + bytes(-len(header) % 32)


def start(model):
    """As far as the choice of a token, for a raw prompt and for a chat."""
    checkpoint = open_checkpoint(model)
    spec = build_spec(checkpoint.config, checkpoint.tensors, is_gguf=checkpoint.is_gguf)
    tokenizer = load_tokenizer(checkpoint.path, checkpoint.config if checkpoint.is_gguf else None)
    input_processor = InputProcessor.of(checkpoint, tokenizer, spec.vocab_size, with_grammars=True)
    config = EngineConfig.from_keywords()
    state_identity(checkpoint, KVLayout.of(spec, config.cache_format), config)
    logits = np.linspace(0, 1, min(tokenizer.vocab_size, spec.vocab_size), dtype=np.float32)
    for prompt in TEXT, [{"role": "user", "content": TEXT}]:
        encoded = input_processor.encode(prompt, 256, {}, ())
        sequence = input_processor.new_sequence(encoded, 256, {}, InternalParams())
        assert 0 <= sequence.sampler(logits, sequence.stop_checker) < len(logits)
        assert all(0 <= each < spec.vocab_size for each in sequence.prompt_ids)


def plan(model, hardware="laptop-16g", **keywords):
    report = build_report(dry_run(model, EngineConfig.from_keywords(**keywords), hardware))
    assert format_report(report) and json.dumps(report, allow_nan=False)
    return report


def _string(text):
    return framed(text.encode(errors="surrogatepass"))


def _value(value):
    items = value if isinstance(value, list) else [value]
    if all(isinstance(each, str) for each in items):
        kind, data = 8, b"".join(map(_string, items))
    elif all(isinstance(each, int | float) for each in items):
        kind, data = _NUMBER_KINDS.get((numbers := np.array(items)).dtype.kind), numbers.tobytes()
    else:
        return None
    return (
        kind
        and (struct.pack("<IIQ", 9, kind, len(items)) if items is value else struct.pack("<I", kind)) + data
    )


def _row(row):
    match row:
        case {"shape": [*shape], "type": kind, "offset": offset}:
            numbers = len(shape), *shape[::-1], kind, offset
            if all(type(each) is int and 0 <= each < 1 << 64 for each in numbers):
                return struct.pack(f"<I{len(shape)}QIQ", *numbers[:-2], kind % (1 << 32), offset)
    return None
