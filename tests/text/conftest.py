"""Real tokenizers and templates, from the hub and from installed packages, and GGUF metadata of them."""

import functools
import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from sentencepiece import SentencePieceProcessor
from tokenizers.pre_tokenizers import ByteLevel

from offload.tokenizer.loading import load_tokenizer

TOKENIZER_FILES = ["tokenizer*.json", "special_tokens_map.json", "vocab.json", "merges.txt"]


def package_folder(name):
    """Find a package without importing it. These are installed only for their data."""
    return Path(find_spec(name).submodule_search_locations[0])


@pytest.fixture(scope="session")
def smollm_folder():
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=TOKENIZER_FILES))


@pytest.fixture(scope="session")
def gpt2_folder():
    return Path(snapshot_download("openai-community/gpt2", allow_patterns=TOKENIZER_FILES))


@pytest.fixture(scope="session")
def mistral_data():
    return package_folder("mistral_common") / "data"


@pytest.fixture(scope="session")
def templates():
    paths = (package_folder("trl") / "chat_templates").glob("*.jinja")
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


@pytest.fixture(scope="session")
def mistral_folder(tmp_path_factory, mistral_data, templates):
    folder = tmp_path_factory.mktemp("mistral")
    shutil.copy(mistral_data / "tokenizer.model.v1", folder / "tokenizer.model")
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "chat_template": templates["mistral"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def smollm(smollm_folder):
    return load_tokenizer(smollm_folder, None)


@pytest.fixture(scope="session")
def mistral(mistral_folder):
    return load_tokenizer(mistral_folder, None)


@pytest.fixture(scope="session")
def mistral_pieces(mistral_data):
    return SentencePieceProcessor(model_file=str(mistral_data / "tokenizer.model.v1"))


@pytest.fixture(scope="session")
def mistral_gguf(mistral_pieces, templates):
    pieces, ids = mistral_pieces, range(mistral_pieces.vocab_size())
    types = [
        2 if pieces.is_unknown(i) else 3 if pieces.is_control(i) else 6 if pieces.is_byte(i) else 1
        for i in ids
    ]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [pieces.id_to_piece(i) for i in ids],
        "tokenizer.ggml.scores": np.array([pieces.get_score(i) for i in ids], np.float32),
        "tokenizer.ggml.token_type": np.array(types, np.int32),
        "tokenizer.chat_template": templates["mistral"],
    }
    return load_tokenizer(Path("mistral.gguf"), metadata)


@pytest.fixture(scope="session")
def tiny_gguf():
    """Return a maker of byte-level tokenizers: a token per byte, the merges, then `added` (text to type)."""

    def make(added=(), merges=(), template=None, **fields):
        tokens = (
            dict.fromkeys(sorted(ByteLevel.alphabet()), 1)
            | {m.replace(" ", ""): 1 for m in merges}
            | dict(added)
        )
        fields = {
            "model": "gpt2",
            "pre": "gpt-2",
            "tokens": list(tokens),
            "token_type": np.array(list(tokens.values()), np.int32),
            "merges": list(merges),
        } | fields
        metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}
        return load_tokenizer(Path("tiny.gguf"), metadata | {"tokenizer.chat_template": template})

    return make


@pytest.fixture(scope="session")
def render(tiny_gguf, templates):
    """Return a function that renders a chat as text, given a template's name or source."""

    @functools.cache
    def tokenizer(name):
        return tiny_gguf(template=templates.get(name, name))

    def render(name, chat, tools=(), **variables):
        variables |= {"bos_token": "BOS", "eos_token": "EOS"}
        ids, _ = tokenizer(name).encode_chat(chat, max_tokens=10**6, tools=tools, variables=variables)
        return tokenizer(name).decode(ids)

    return render


@pytest.fixture(scope="session")
def chat_tokenizer(tiny_gguf, templates):
    """Return a maker of tiny tokenizers that have a real template, and its family's markers as tokens."""

    @functools.cache
    def make(name):
        source = templates[name]
        controls = re.findall(r"<[|｜][^\s<>{}'+]+>|<\w+\|>|\[/?[A-Z_]{4,}\]", source)
        added = {"<s>": 3, "</s>": 3} | dict.fromkeys(controls, 3)
        added |= dict.fromkeys(re.findall("</?(?:think|tool_call)>", source), 4)
        merges = ["Ċ Ċ", ". Ċ", ". ĊĊ", "Ġ s", "Ġs o", "B e"]
        first = 256 + len(merges)
        return tiny_gguf(added, merges, source, pre="qwen2", bos_token_id=first, eos_token_id=first + 1)

    return make


@pytest.fixture(scope="session")
def texts():
    """Return prompts that tell tokenizers apart."""
    return [
        "",
        "Hello world",
        " leading space",
        "trailing spaces  ",
        "line one\n\n\tline two\r\n \n",
        "I'M sure it's 3.14159, they've 1234567 of them!!!",
        "a🦊龘b \ufffd naïve cafe\u0301 Привет 你好，世界",
        "def f(x):\n\treturn x ** 2 # CamelCase/snake_case\n",
    ]


@pytest.fixture(scope="session")
def decode():
    def decode(tokenizer, ids, prompt_ids=()):
        detokenizer = tokenizer.detokenizer(prompt_ids)
        return "".join(map(detokenizer.push, ids)) + detokenizer.flush()

    return decode
