"""GPT-2 drafts for SmolLM2, and the reverse."""

from types import SimpleNamespace

import numpy as np
import pytest

from offload.checkpoint.locate import open_checkpoint
from offload.engine.speculative.cross_tokenizer import CrossTokenizer
from offload.engine.speculative.tree import DraftNode
from offload.tokenizer.loading import load_tokenizer
from offload.tokenizer.token_reuse import Transcript
from offload.tokenizer.vocabulary import ByteCodec, same_vocabulary
from tests.entrypoints.server.in_process import InProcessServer
from tests.traffic import ask, free_checking, open_runtime

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TEXT = (
    "In 1987 the rainbow trout's photosynthesis failed.\n\nA 🦊 wrote 龘 and café:\n\n"
    "def f(x):\n    y = x ** 2\n    z = y + 1024\n    return z\n\nSo photosynthesis is unbelievably hard."
)


@pytest.fixture(scope="module")
def tokenizers():
    return {name: load_tokenizer(open_checkpoint(name).path, None) for name in (SMOL, GPT2)}


@pytest.fixture(scope="module")
def byte_codecs(tokenizers):
    return {name: ByteCodec(tokenizer, tokenizer.vocab_size) for name, tokenizer in tokenizers.items()}


class FakeSequence:
    """The parts of a `Sequence` that `CrossTokenizer` reads."""

    num_history_tokens = 0

    def set_tokens(self, token_ids):
        self.transcript, self.num_tokens = Transcript.from_ids(token_ids), len(token_ids)
        self.num_settled, self.token_ids = len(token_ids), lambda start, stop: token_ids[start:stop]
        return self


def test_vocabularies_are_told_apart_by_their_tokens(tokenizers):
    smol = tokenizers[SMOL]
    shifted = SimpleNamespace(vocab_size=smol.vocab_size, token_bytes=lambda i: smol.token_bytes(i ^ 1))
    extended = SimpleNamespace(vocab_size=smol.vocab_size + 9, token_bytes=smol.token_bytes)
    assert same_vocabulary(smol, extended)
    assert not same_vocabulary(smol, shifted) and not same_vocabulary(smol, tokenizers[GPT2])


@pytest.mark.parametrize(("model", "draft"), [(SMOL, GPT2), (GPT2, SMOL)])
def test_a_draft_that_knows_the_text_is_understood(tokenizers, byte_codecs, model, draft):
    """At every token, an oracle draft continues the text with its own tokenization of the whole."""
    ours, theirs = (tokenizers[name].encode_text(TEXT) for name in (model, draft))
    translator, sequence, hits = CrossTokenizer(byte_codecs[model], byte_codecs[draft]), FakeSequence(), []
    for count in range(3, len(ours)):
        text = translator.text(sequence.set_tokens(ours[:count]))
        assert byte_codecs[draft].decode(text.token_ids) == byte_codecs[model].decode(ours[:count])
        stable = text.token_ids[: text.num_stable].tolist()
        assert stable == theirs[: len(stable)] and len(text.token_ids) - len(stable) < 12

        def oracle_forward(paths, stable=stable):
            rows = np.zeros((len(paths), tokenizers[draft].vocab_size), np.float32)
            for row, path in zip(rows, paths, strict=True):
                if [*stable, *path] == theirs[: (place := len(stable) + len(path))]:
                    row[theirs[place]] = 20
            return rows

        (proposal,) = translator.propose(sequence, [DraftNode(ours[count - 1])], oracle_forward)
        hits.append(ours[count] in proposal.token_ids[np.argsort(-proposal.logits)[:2]])
    assert np.mean(hits) > 0.85
    rewritten = [*ours[:9], *ours[30:40]]
    text = translator.text(sequence.set_tokens(rewritten))
    assert byte_codecs[draft].decode(text.token_ids) == byte_codecs[model].decode(rewritten)


def test_control_tokens_cross_only_if_both_have_them(tokenizers, byte_codecs):
    token_ids = tokenizers[SMOL].encode("<|im_start|>user\nHi<|endoftext|>there<|im_end|>", max_tokens=99)
    text = CrossTokenizer(byte_codecs[SMOL], byte_codecs[GPT2]).text(FakeSequence().set_tokens(token_ids))
    assert tokenizers[GPT2].decode(text.token_ids.tolist()) == "user\nHi<|endoftext|>there"


@pytest.mark.usefixtures(free_checking.__name__)
@pytest.mark.parametrize(("model", "draft"), [(SMOL, GPT2), pytest.param(GPT2, SMOL, marks=pytest.mark.full)])
def test_replies_are_the_plain_ones_through_the_server_too(monkeypatch, caplog, model, draft):
    prompt, options = "In 1969, Neil Armstrong became the first", {"max_tokens": 12, "temperature": 0}
    with open_runtime(model, draft=draft) as runtime:
        drafted = ask(runtime, prompt, **options)
        stop = drafted.text.split()[3]
        with InProcessServer(runtime, monkeypatch) as local:
            _, _, served = local.post("/v1/completions", {"prompt": prompt, "stop": stop, **options})
        runtime.engine._speculator = None
        plain, stopped = (
            ask(runtime, prompt, cache_prompt=False, **options, stop=strings) for strings in ([], stop)
        )
    assert drafted.token_ids == plain.token_ids and drafted.stats.decode_sweeps <= 6
    assert served["choices"][0]["text"] == stopped.text != plain.text
    assert served["usage"]["completion_tokens"] == stopped.usage.completion_tokens
    assert "draft failed" not in caplog.text
