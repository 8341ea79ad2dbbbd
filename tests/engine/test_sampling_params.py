"""Sampling parameters given to `LLM` produce the same replies as in transformers."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch

from offload import LLM, Text, UsageError
from offload.checkpoint.locate import Checkpoint
from offload.engine.input_processor import InputProcessor
from offload.engine.sampling.grammar import GrammarCompiler
from tests import tiny

PROMPT = tiny.random_ids(45)  # longer than the windows
NOT_ASCII = [i for i, token in enumerate(tiny.TOKENS) if not token.isascii()]
PADDING = list(range(len(tiny.TOKENS), tiny.VOCAB_SIZE))


@pytest.fixture(scope="module")
def llm(llama_folder):
    with LLM(llama_folder, context=96, dtype="float32") as llm:
        yield llm


def reference_reply(model, **options):
    options = {"suppress_tokens": PADDING, "max_new_tokens": 20, "do_sample": False, **options}
    return model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()


def test_a_models_own_repetition_penalty_applies_as_in_transformers(tiny_model, llm, tmp_path):
    folder, model = tiny_model("llama")
    folder = shutil.copytree(folder, tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", repetition_penalty=1.5)
    with LLM(folder, context=96, dtype="float32") as penalized:
        token_ids = penalized.generate(PROMPT, max_tokens=20).token_ids
        plain = penalized.generate(PROMPT, max_tokens=20, repetition_penalty=1).token_ids
    assert reference_reply(model, repetition_penalty=1.5) == token_ids != plain == reference_reply(model)


def test_min_tokens_and_logit_bias_equal_transformers(tiny_model, llm):
    first = llm.generate(PROMPT, max_tokens=1).token_ids[0]
    reply = llm.generate(PROMPT, min_tokens=5, logit_bias={tiny.END_ID: 50, first: -100})
    bias = {(tiny.END_ID,): 50.0, (first,): -np.inf}
    assert reply.token_ids == reference_reply(tiny_model("llama")[1], min_new_tokens=5, sequence_bias=bias)
    assert len(reply.token_ids) == 6


@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_model_may_suppress_tokens(tiny_model, llm, monkeypatch, is_gguf):
    (folder, model), runtime = tiny_model("llama"), llm._runtime
    ids = [llm.generate(PROMPT, max_tokens=1).token_ids[0], 2**31 - 1]
    in_gguf, in_json = {"tokenizer.ggml.suppress_tokens": np.array(ids, np.int32)}, {"suppress_tokens": ids}
    config, generation = (in_gguf, {}) if is_gguf else ({}, in_json)
    checkpoint = Checkpoint(folder, is_gguf=is_gguf, config=config, generation_config=generation, tensors={})
    input_processor = InputProcessor.of(
        checkpoint, runtime.input_processor.tokenizer, tiny.VOCAB_SIZE, with_grammars=False
    )
    monkeypatch.setattr(runtime, "input_processor", input_processor)
    expected = reference_reply(model, max_new_tokens=3, suppress_tokens=[ids[0], *PADDING])
    assert llm.generate(PROMPT, max_tokens=3).token_ids == expected


def test_a_banned_string_may_spell_a_control_token(llm):
    options = {"max_tokens": 2, "logit_bias": {tiny.END_ID: 50}}
    assert tiny.END_ID not in llm.generate(PROMPT, banned_strings="<|end|>", **options).token_ids


def test_a_real_grammar_follows_a_reply_that_rolls_back(llm):
    runtime, words = llm._runtime, ["apple", "apply", "pear"]
    grammars = GrammarCompiler(runtime.input_processor.tokenizer, [tiny.END_ID])
    for word in words:
        (sequence,) = runtime.new_sequences(PROMPT, {"banned_strings": set(words) - {word}})
        grammar = grammars.compile('start: "[" ("apple" | "apply" | "pear") "]"')
        sequence.sampler = dataclasses.replace(sequence.sampler, grammar=grammar)
        *_, last = runtime.events(sequence)
        assert last.reply.text == f"[{word}]"


def test_a_bias_for_no_token_is_refused(llm):
    with pytest.raises(UsageError, match="logit_bias holds 9999"):
        llm.stream(PROMPT, logit_bias={9999: 1})


def recomputed(model, banned, max_tokens):
    """Decode greedily without a cache. Return the reply and how often it rolled back several tokens."""
    reply, rejected, num_rollbacks = [], {}, 0
    while len(reply) < max_tokens:
        logits = tiny.reference_logits(model, PROMPT + reply)[-1]
        logits[[*NOT_ASCII, *range(tiny.END_ID, tiny.VOCAB_SIZE), *rejected.get(tuple(reply), ())]] = -np.inf
        reply.append(int(logits.argmax()))
        starts = [n for n in range(len(reply)) if any(s in text(reply[n:]).lower() for s in banned)]
        if starts:
            num_rollbacks += len(reply) - starts[-1] > 1
            rejected.setdefault(tuple(reply[: starts[-1]]), []).append(reply[starts[-1]])
            del reply[starts[-1] :]
    return reply, num_rollbacks


def text(token_ids):
    return "".join(tiny.TOKENS[token_id] for token_id in token_ids)


@pytest.mark.parametrize("case", ["llama", "mistral-window", "qwen3_5"])
def test_banned_strings_equal_recomputing_from_scratch(tiny_model, case):
    folder, model = tiny_model(case)
    bias = dict.fromkeys([*NOT_ASCII, tiny.END_ID, tiny.END_ID + 1], -100)
    with LLM(folder, context=96, dtype="float32") as llm:
        banned = []
        # Ban what the reply would otherwise say at its very start, in the middle and at the limit.
        for where in (slice(0, 3), slice(4, 10), slice(12, 14)):
            reply = llm.generate(PROMPT, max_tokens=14, logit_bias=bias, banned_strings=banned)
            banned.append(text(reply.token_ids[where]).lower())
        *events, last = llm.stream(PROMPT, max_tokens=14, logit_bias=bias, banned_strings=banned)
        expected, num_rollbacks = recomputed(model, banned, 14)
        assert last.reply.token_ids == expected and num_rollbacks >= 3
        assert "".join(event.text for event in events if isinstance(event, Text)) == text(expected)
        # What stays cached is the reply that was kept.
        following = llm.generate(PROMPT + expected, max_tokens=4).token_ids
        assert following == llm.generate(PROMPT + expected, max_tokens=4, cache_prompt=False).token_ids
