"""Whatever a model's files hold, it starts or is refused."""

import functools
import io
import itertools
import json
import pickle
import pickletools
import struct
import zipfile

import pytest
import torch

from offload.checkpoint.locate import open_checkpoint
from offload.checkpoint.pytorch import parse_torch
from offload.tokenizer.loading import load_tokenizer
from tests.checkpoint.samples import cursor_over
from tests.fuzz import models
from tests.fuzz.harness import fuzz
from tests.fuzz.mutations import damaged, mutated, odd_value

pytestmark = pytest.mark.filterwarnings("ignore:invalid .*escape")  # in a pickle's strings

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
GGUF_KEYS = [
    *("general.alignment", "split.no", "split.count", "tokenizer.chat_template", "eos_token_id"),
    *(f"general.sampling.{key}" for key in ("temp", "top_k", "min_p", "penalty_repeat", "penalty_last_n")),
    *(f"tokenizer.ggml.{key}" for key in ("add_bos_token", "eot_token_id", "scores", "normalizer.nfc")),
]
TOKENIZER_CONFIG = {
    "added_tokens_decoder": {"263": {"content": "<|end|>", "special": True, "lstrip": False}},
    "bos_token": {"content": "<|end|>"},
    "eos_token": "<|end|>",
    "additional_special_tokens": ["<|end|>"],
    "add_bos_token": True,
    "add_prefix_space": False,
    "tokenizer_class": "Qwen2Tokenizer",
    "chat_template": [{"name": "default", "template": "{{ bos_token }}{{ messages[0].content }}"}],
}
NORMALIZERS = [{"type": "NFC"}, {"type": "Replace", "pattern": {"String": " "}, "content": "a"}]


@pytest.fixture
def folder(tmp_path):
    models.save_folder(tmp_path)
    return tmp_path


def test_gguf_headers(tmp_path):
    @functools.cache
    def sample(source):
        checkpoint = open_checkpoint(source)
        keys = models.settings_read(checkpoint.config, checkpoint.tensors, True)
        return *models.gguf_parts(source), [*keys, *GGUF_KEYS]

    def attempt(rng):
        metadata, table, data, keys = sample(rng.choice(models.GGUFS))
        if (kind := rng.random()) < 0.7:
            metadata = mutated(rng, metadata, keys)
        elif kind < 0.9:
            table = mutated(rng, table)
        header = models.gguf_header(metadata, table)
        (path := tmp_path / "model.gguf").write_bytes((header if kind < 0.9 else damaged(rng, header)) + data)
        models.start(path)
        if rng.random() < 0.1:
            models.plan(path)

    fuzz(attempt, 80)


def test_safetensors_headers_and_their_index(tmp_path):
    header, shard = models.save_folder(tmp_path), tmp_path / "shard"
    data, index = (tmp_path / "model.safetensors").rename(shard).read_bytes(), dict.fromkeys(header, "shard")

    def attempt(rng):
        kind = rng.random()
        text = json.dumps(mutated(rng, header, ["__metadata__", "a"]) if kind < 0.7 else header).encode()
        shard.write_bytes((damaged(rng, models.framed(text)) if kind > 0.9 else models.framed(text)) + data)
        listed = mutated(rng, {"weight_map": index}) if 0.7 < kind < 0.9 else {"weight_map": index}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(listed))
        models.start(tmp_path)

    fuzz(attempt, 100)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickles(is_zip):
    state = torch.nn.Linear(2, 3).state_dict() | {"tied": torch.nn.Parameter(torch.zeros(4).half()[1:])}
    torch.save(state, saved := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    files = {"": saved.getvalue()}
    if is_zip:
        files = {name: zipfile.ZipFile(saved).read(name) for name in zipfile.ZipFile(saved).namelist()}
    name = "archive/data.pkl" if is_zip else ""
    stream = io.BytesIO(files[name])
    starts = [start for _ in range(1 if is_zip else 5) for *_, start in pickletools.genops(stream)]
    instructions = [files[name][a:b] for a, b in itertools.pairwise([*starts, None])]

    def attempt(rng):
        program = instructions[:]
        for _ in range(rng.choice([1, 1, 2, 3])):
            literal = pickletools.optimize(pickle.dumps(odd_value(rng), 2))[2:-1]
            new, at = (
                rng.choice([b"", literal, literal, rng.choice(instructions)]),
                rng.randrange(len(program)),
            )
            program[at : at + rng.choice([1, 1, 0])] = [new]
        data = b"".join(program)
        if is_zip:
            with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
                for each, contents in {**files, name: data}.items():
                    writer.writestr(zipfile.ZipInfo(each), contents)
            data = archive.getvalue()
        data = damaged(rng, saved.getvalue()) if rng.random() < 0.3 else data
        for tensor in parse_torch(cursor_over(data)).values():
            assert 0 <= tensor.offset <= tensor.offset + tensor.nbytes <= len(data)

    fuzz(attempt, 200)


@pytest.mark.parametrize("source", ["tokenizer.json", "vocab.json"])
def test_the_files_beside_the_weights(folder, source):
    config, tokenizer = (
        json.loads((folder / name).read_bytes()) for name in ("config.json", "tokenizer.json")
    )
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": NORMALIZERS}
    files = {
        "config.json": config,
        "generation_config.json": {**SAMPLING, "eos_token_id": [1, 263], "suppress_tokens": [2]},
        "tokenizer_config.json": TOKENIZER_CONFIG,
        "special_tokens_map.json": {"pad_token": "<|end|>"},
        source: tokenizer if source == "tokenizer.json" else tokenizer["model"]["vocab"],
    }
    merges = "\n".join(map(" ".join, tokenizer["model"]["merges"])).encode()
    (folder / "tokenizer.json").unlink()

    def attempt(rng):
        changed, contents = rng.choice([*files, source, "merges.txt"]), {"merges.txt": merges}
        for name, value in files.items():
            keys = ["text_config", "quantization_config", "architectures", "unk_token"]
            contents[name] = json.dumps(mutated(rng, value, keys) if name == changed else value).encode()
        for name, data in contents.items():
            is_damaged = name == changed and (name == "merges.txt" or rng.random() < 0.1)
            (folder / name).write_bytes(damaged(rng, data) if is_damaged else data)
        models.start(folder)

    fuzz(attempt, 50)


def test_sentencepiece_models(tmp_path):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    kinds = {"<unk>": 2, "<s>": 3, "</s>": 3, "<0x0A>": 6, **dict.fromkeys(["▁", "F", "i", "Fi", "▁Fi"], 1)}
    pieces = [
        field(1, text.encode()) + struct.pack("<BfBB", 21, -1, 24, kind) for text, kind in kinds.items()
    ]
    data = b"".join(field(1, each) for each in pieces) + field(2, b"\x18\x02") + field(3, b"\x20\x00")

    def attempt(rng):
        (tmp_path / "tokenizer.model").write_bytes(damaged(rng, data))
        tokenizer = load_tokenizer(tmp_path, None)
        token_ids = tokenizer.encode(models.TEXT, max_tokens=99)
        assert max(token_ids, default=0) < tokenizer.vocab_size and isinstance(
            tokenizer.decode(token_ids), str
        )

    fuzz(attempt, 200)
