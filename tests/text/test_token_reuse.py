"""Raw prompts reuse generated ids wherever their text matches."""

import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offload.tokenizer.loading import load_tokenizer
from offload.tokenizer.token_reuse import Transcript, common_prefix_len, reuse_generated_ids
from tests.sampling import examples

PIECES = [".", "\n", "\n\n", " ", "  ", " the", "re", "a", "ing", "12", "é", "🦊", "龘", "\ufffd", "!", "'s"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
OPENING = st.sampled_from(["Hi", "Hi ", "Hi.", "Hi\n\n", "unbeliev", "🦊"])


class FakeModel:
    """Generates text in arbitrary tokens, not only in those that the tokenizer would choose."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.ids = {tokenizer.token_bytes(i): i for i in range(tokenizer.vocab_size)}
        self.end = min(tokenizer.end_ids)

    def say(self, *pieces):
        return [self.ids[piece if isinstance(piece, bytes) else piece.encode()] for piece in pieces]

    def random_ids(self, text, random, noise):
        """Tokenize text at random. `noise` adds stray control tokens and bytes that are not UTF-8."""
        data, ids = text.encode(), []
        while data:
            if noise and random.random() < 0.15:
                ids.append(random.choice([self.end, *self.say(b"\xc3", b"\xe9", b"\x80")]))
            count = random.choice([n for n in range(1, min(9, len(data) + 1)) if data[:n] in self.ids])
            ids.append(self.ids[data[:count]])
            data = data[count:]
        return ids

    def decode(self, ids, before=()):
        detokenizer = self.tokenizer.detokenizer(before)
        return "".join(map(detokenizer.push, ids)) + detokenizer.flush()

    def encode(self, text):
        return self.tokenizer.encode(text, max_tokens=10**6)

    def next_prompt(self, text, *known):
        ids = self.encode(text)
        result = reuse_generated_ids(ids, known, self.tokenizer, self.tokenizer.end_ids, None)
        assert self.decode(result.token_ids.tolist()) == self.decode(ids)
        return result


@pytest.fixture(scope="module", params=["smollm", "gpt2", "mistral"])
def model(request):
    return FakeModel(load_tokenizer(request.getfixturevalue(f"{request.param}_folder"), None))


@given(OPENING, st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), st.booleans(), st.randoms())
@settings(deadline=None, max_examples=examples(30))
def test_replies_sent_back_keep_their_ids(model, text, turns, noise, random):
    prompt = model.next_prompt(text)
    for reply, addition in turns:
        # A digit ends a token in every vocabulary, where a letter follows it.
        ids = model.random_ids(f"{reply} 7", random, noise)
        known = prompt.with_reply([*ids, model.end])
        text += f"{model.decode(ids, prompt.token_ids.tolist())}Q{addition}"
        prompt = model.next_prompt(text, known)
        assert common_prefix_len(prompt.token_ids, known.token_ids) == len(known.token_ids) - 1
        assert prompt.replies == (*known.replies[:-1], known.replies[-1][:-1])
        canonical = model.encode(text)
        rest = prompt.token_ids[prompt.replies[-1].stop :].tolist()
        assert rest == canonical[len(canonical) - len(rest) :]


@given(OPENING, st.lists(st.tuples(TEXT, TEXT, st.integers(0, 40)), min_size=1, max_size=4), st.randoms())
@settings(deadline=None, max_examples=examples(30))
def test_edited_replies_read_right_and_the_same_twice(model, text, turns, random):
    prompt, history = model.next_prompt(text), []
    for reply, addition, num_kept in turns:
        ids = model.random_ids(reply, random, noise=True)
        history.append(prompt.with_reply(ids))
        text += model.decode(ids, prompt.token_ids.tolist())[:num_kept] + addition
        prompt = model.next_prompt(text, *history)
        regenerated = prompt.with_reply(model.random_ids(reply, random, noise=True))
        for known in [regenerated], [*history, regenerated]:
            assert model.next_prompt(text, *known).token_ids.tolist() == prompt.token_ids.tolist()


def test_an_edit_keeps_what_precedes_it(model):
    opening = model.encode("Hi")
    known = Transcript.from_ids(opening).with_reply(model.say(" t", "he", "\n", "\n", "c", "at", " sat"))
    result = model.next_prompt("Hi the\n\ncat ran", known)
    assert result.token_ids.tolist() == [*known.token_ids[:-1], *model.say(" ran")]
    assert result.replies == (range(len(opening), len(opening) + 6),)


def test_a_prompt_whose_end_merges_with_the_reply(model):
    for opening, pieces in ("Hi\n\n", ["a", "t"]), ("Hi ", ["t", "he"]), ("Hi th", ["e", "re"]):
        known = Transcript.from_ids(model.encode(opening)).with_reply(model.say(*pieces))
        result = model.next_prompt(f"{opening}{''.join(pieces)} now", known)
        assert common_prefix_len(result.token_ids, known.token_ids) == len(known.token_ids)


def test_only_generated_ids_are_reused(model):
    odd = [*model.encode("Hi"), *model.say(" t", "he", " cat")]
    for known in Transcript.from_ids(odd), Transcript.from_ids(odd).with_reply(model.say(" s", "at")):
        result = model.next_prompt("Hi the cat sat", known)
        assert (result.token_ids.tolist(), result.replies) == (model.encode("Hi the cat sat"), ())


def test_control_tokens(model):
    spelling, opening = (
        model.tokenizer.token_to_piece(model.end).decode(),
        Transcript.from_ids(model.encode("Hi")),
    )
    spelled = opening.with_reply(model.say(" t", "he", *spelling))
    assert model.next_prompt(f"Hi the{spelling}", spelled).token_ids.tolist()[-3:] == [
        *model.say(" t", "he"),
        model.end,
    ]
    ended = opening.with_reply([*model.say(" t", "he"), model.end])
    assert model.end not in model.next_prompt("Hi the cat", ended).token_ids
    assert model.next_prompt(f"Hi the{spelling}", ended).replies == ended.replies


def test_the_longest_match_wins(model):
    first = Transcript.from_ids(model.encode("Hi")).with_reply(model.say(" t", "he"))
    asked = model.next_prompt("Hi the cat", first)
    regenerated = [
        asked.with_reply(model.say(*pieces)) for pieces in ([" r", "an"], [" s", "a", "t"], [" s", "o"])
    ]
    other = Transcript.from_ids(model.encode("Bye")).with_reply(model.say(" t", "he"))
    result = model.next_prompt("Hi the cat sat", other, first, *regenerated)
    assert (result.token_ids.tolist(), result.replies) == (
        regenerated[1].token_ids.tolist(),
        regenerated[1].replies,
    )


def test_sentencepiece_has_no_space_before_the_first_word(mistral):
    model = FakeModel(mistral)
    known = Transcript.from_ids([1]).with_reply(model.say("H", "i"))
    assert model.next_prompt("Hi there", known).token_ids.tolist() == [*known.token_ids, *model.say(" there")]


@pytest.mark.parametrize("nfc", [False, True])
def test_accents_that_the_tokenizer_composes(tiny_gguf, nfc):
    model = FakeModel(tiny_gguf({"</s>": 3}, **{"normalizer.nfc": nfc}))
    known = Transcript.from_ids(model.encode("caf")).with_reply(model.say("e", b"\xcc", b"\x81", "s"))
    ids = reuse_generated_ids(model.encode("cafés!"), [known], model.tokenizer, (), None).token_ids.tolist()
    assert model.decode(ids) == unicodedata.normalize("NFD" if nfc else "NFC", "cafés!")


@pytest.mark.parametrize("count", [0, 1023, 1024, 5120, 6000])
def test_common_prefix_len(count):
    first = np.arange(6000, dtype=np.int32)
    assert common_prefix_len(first, np.append(first[:count], np.int32(-1))) == count
