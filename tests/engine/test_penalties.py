import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from offload import UsageError
from offload.engine.sampling.penalties import Penalties
from offload.sampling_params import MAX_DRY_REPEAT, validate_params
from tests.sampling import examples

WORDS = [b"a", b"b", b"c", b".\n", b"ab", b"x", b"y", b"z"]
LOGITS = np.float32([2, -1, 0.5, -3, 1, 0, 4, -2])


def penalized(prompt_ids, reply_ids, **options):
    logits = LOGITS.copy()
    result = Penalties(validate_params(options), np.int32(prompt_ids), 10, WORDS.__getitem__)(
        logits, reply_ids
    )
    assert (logits == LOGITS).all()
    return result


def test_neutral_settings_copy_nothing():
    options = {"repetition_penalty": 1, "presence_penalty": 0, "dry_multiplier": 0, "logit_bias": {}}
    assert Penalties(options, np.int32([1]), 10, WORDS.__getitem__)(LOGITS, [1]) is LOGITS


@pytest.mark.parametrize("last_n", [0, 1, 4, 99])
@pytest.mark.parametrize("factor", [0.7, 1.3])
def test_bias_and_repetition_penalty_equal_those_of_transformers(factor, last_n):
    prompt_ids, reply_ids, bias = [6, 1, 1, 2], [3, 0, 3], {1: 2.5, 7: -1.0}
    seen = torch.tensor([(prompt_ids + reply_ids)[-last_n:]])
    expected = transformers.SequenceBiasLogitsProcessor({(i,): amount for i, amount in bias.items()})(
        seen, torch.tensor(LOGITS)[None]
    )
    expected = transformers.RepetitionPenaltyLogitsProcessor(factor)(seen, expected)[0]
    options = {"logit_bias": bias, "repetition_penalty": factor, "repetition_range": last_n}
    np.testing.assert_allclose(penalized(prompt_ids, reply_ids, **options), expected, rtol=1e-6)


def test_presence_and_frequency_count_the_reply_alone():
    options = {"presence_penalty": 0.5, "frequency_penalty": -2}
    assert (penalized([0, 1], [1, 2, 2], **options) - LOGITS).tolist() == [0, 1.5, 3.5, 0, 0, 0, 0, 0]
    assert (penalized([0, 1], [], **options) == LOGITS).all()


def test_ids_that_only_pad_the_vocabulary_change_nothing():
    assert (penalized([9], [], repetition_penalty=2, logit_bias={8: 1}) == LOGITS).all()


def plain_dry(history, allowed_length, breakers):
    """A token's repeat is the longest end of the history, free of breakers, that it has followed before."""

    def is_unbroken(length):
        text = b"".join(WORDS[i] for i in history)
        start = len(text) - sum(len(WORDS[each]) for each in history[-length:])
        return not any(text[:end].endswith(breakers) for end in range(start + 1, len(text) + 1))

    penalties = np.zeros(len(WORDS))
    for length in filter(is_unbroken, range(allowed_length, len(history))):
        for index in range(length, len(history)):
            is_breaker = any(breaker in WORDS[history[index]] for breaker in breakers)
            if history[index - length : index] == history[-length:] and not is_breaker:
                penalties[history[index]] = 0.8 * 1.5 ** (length - allowed_length)
    return penalties


@settings(max_examples=examples(150), deadline=None)
@given(
    st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, 3, 4]), min_size=2, max_size=24),
    st.integers(0, 8),
    st.integers(1, 3),
    st.sampled_from([0, 0, 1, 9]),
    st.sampled_from([(), ("\n",), ("\n", "bc"), ("ab",)]),
)
def test_dry_equals_its_plain_definition(start, num_repeated, allowed_length, last_n, breakers):
    history = start + start[:num_repeated]
    result = penalized(
        history[:2], history[2:], dry_multiplier=0.8, dry_base=1.5, dry_allowed_length=allowed_length,
        dry_range=last_n, dry_sequence_breakers=breakers,
    )  # fmt: skip
    expected = plain_dry(history[-last_n:], allowed_length, tuple(map(str.encode, breakers)))
    np.testing.assert_allclose(LOGITS - result, expected, rtol=1e-5)


@pytest.mark.filterwarnings("error")
def test_dry_is_bounded_on_an_endless_repeat():
    result = penalized([0, 1] * 50_000, [], dry_multiplier=1, dry_base=1.1)
    assert (LOGITS - result).tolist() == pytest.approx([1.1 ** (MAX_DRY_REPEAT - 2)] + [0] * 7)
    assert np.isfinite(penalized([0, 1] * 50_000, [], dry_multiplier=1e30, dry_base=100)).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("repetition_penalty", 0),
        ("presence_penalty", float("nan")),
        ("logit_bias", {"1": 1}),
        ("logit_bias", {1: float("inf")}),
        ("logit_bias", [1]),
        ("dry_base", 0.5),
        ("dry_allowed_length", 0),
        ("banned_strings", [""]),
        ("min_tokens", -1),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, value):
    with pytest.raises(UsageError, match=f"{name} must be"):
        validate_params({name: value})
