import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from offload.errors import ModelError
from offload.text import bpe, load_tokenizer

FRAGMENTS = [
    " ",
    "  ",
    " " * 7,
    "\n",
    "\t",
    "a",
    "the",
    "ing",
    "Hello",
    "'s",
    "12",
    "3",
    ".",
    "==",
    "é",
    "🦊",
    "你",
]
TEXT = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8", exclude_characters="▁<")).map(
    "".join
)


@pytest.fixture(scope="module", params=[("smollm", "smollm"), ("gpt2", "gpt-2")], ids=lambda pair: pair[0])
def converted(request):
    """A tokenizer.json, and our tokenizer for the metadata that a converter writes from it."""
    name, pre = request.param
    path = request.getfixturevalue(f"{name}_folder") / "tokenizer.json"
    source = json.loads(path.read_bytes())
    tokens = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
    types = np.ones(len(tokens), np.int32)
    types[[token["id"] for token in source["added_tokens"]]] = 3
    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": types,
        "merges": source["model"]["merges"],
    }
    ours = load_tokenizer(
        Path("model.gguf"), {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    )
    return ours, tokenizers.Tokenizer.from_file(str(path))


@given(text=TEXT)
@settings(deadline=None)
def test_byte_level_equals_its_tokenizer_json(converted, decode, text):
    ours, reference = converted
    ids = ours.encode(f"{text}<|endoftext|>{text}", max_tokens=9999)
    assert ids == reference.encode(f"{text}<|endoftext|>{text}").ids
    assert decode(ours, ids) == reference.decode(ids)


@given(text=TEXT)
@settings(deadline=None, max_examples=300)
def test_sentencepiece_equals_the_library(mistral_gguf, mistral_pieces, decode, text):
    ids = mistral_gguf.encode(text, max_tokens=9999)
    assert ids == [1, *mistral_pieces.encode(text)]
    assert decode(mistral_gguf, ids) == text


def test_every_run_of_spaces(mistral_gguf, mistral_pieces):
    for text in (f"a{' ' * n}{word}" for n in range(70) for word in ("", "the", "1", "\n")):
        assert mistral_gguf.encode(text, max_tokens=99)[1:] == mistral_pieces.encode(text)


@pytest.mark.parametrize("space", ["", " "])
def test_one_space_follows_a_control_token(mistral_gguf, mistral_pieces, space):
    # Mistral's templates write the space and Llama 2's do not; both were trained with one.
    assert mistral_gguf.encode(f"<s>{space}[INST] Hi", max_tokens=99) == [
        1,
        *mistral_pieces.encode("[INST] Hi"),
    ]


def test_sentencepiece_without_prefix_space_or_bos(tiny_gguf, decode):
    tokens, types = ["<unk>", "<s>", "</s>", "▁", "a", "▁a"], np.array([2, 3, 3, 1, 1, 1])
    flags = {"add_space_prefix": False, "add_bos_token": False}
    ours = tiny_gguf(model="llama", tokens=tokens, token_type=types, scores=np.zeros(6), **flags)
    assert ours.encode("a a?", max_tokens=9) == [4, 5, 0]
    assert decode(ours, [5, 4]) == " aa"


def test_tekken_pattern_is_mistrals(mistral_data):
    with (mistral_data / "tekken_240911.json").open(encoding="utf-8") as file:
        assert json.dumps(bpe.TEKKEN.patterns[0]) in file.read(2000)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["1234", "(", "a", "B"]),
        ("smollm", ["1", "2", "3", "4", "(", "a", "B"]),
        ("llama-bpe", ["123", "4", "(a", "B"]),
        ("qwen2", ["1", "2", "3", "4", "(a", "B"]),
        ("tekken", ["1", "2", "3", "4", "(a", "B"]),
        (None, ["123", "4", "(", "a", "B"]),
    ],
)
def test_pre_tokenizers(tiny_gguf, decode, pre, words):
    ours = tiny_gguf(merges=["1 2", "12 3", "123 4", "( a"], pre=pre)
    assert [decode(ours, [i]) for i in ours.encode("1234(aB", max_tokens=9)] == words


def test_llama3_takes_whole_words_and_adds_bos(tiny_gguf):
    fields = {"added": {"word": 1, "<|begin_of_text|>": 3}, "pre": "llama3", "bos_token_id": 257}
    assert tiny_gguf(**fields).encode("word", max_tokens=9) == [257, 256]
    assert tiny_gguf(**fields, add_bos_token=False).encode("word", max_tokens=9) == [256]


def test_token_types_and_end_tokens(tiny_gguf, decode):
    added = {"<|a|>": 3, "<think>": 4, "<|im_end|>": 4, "</s>": 1, "<|b|>": 3, "<|c|>": 3, "[PAD262]": 5}
    ours = tiny_gguf(added, eos_token_id=260, eom_token_id=261, padding_token_id=2**32 - 1)
    assert ours.encode("<|a|><think><|im_end|>", max_tokens=9) == [256, 257, 258]
    assert ours.end_ids == {258, 260, 261}
    assert ours.vocab_size == 262
    assert [ours.control_id(text) for text in ("<|a|>", "<think>")] == [256, None]
    assert decode(ours, range(256, 264)) == "<think></s>"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pre": "deepseek-llm"}, "'deepseek-llm' is not supported"),
        ({"model": "bert"}, "'bert'"),
        ({"tokens": None}, "no tokenizer.ggml.tokens"),
        ({"model": "llama"}, "no tokenizer.ggml.scores"),
        ({"token_type": np.ones(3, np.int32)}, "tiny.gguf is damaged"),
        ({"merges": ["missing parts"]}, "tiny.gguf is damaged"),
    ],
)
def test_refusals(tiny_gguf, fields, message):
    with pytest.raises(ModelError, match=message):
        tiny_gguf(**fields)
