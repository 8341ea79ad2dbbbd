"""The gate and the chooser without a model, over a vocabulary that is made to be awkward."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offload import UsageError
from offload.engine.chooser import Chooser
from offload.engine.gate import Gate, Stopping
from offload.engine.penalties import Penalties
from offload.engine.sampling import Sampling
from offload.events import Reasoning, Score, Scores, Text, ToolCall
from offload.text import Detokenizer
from tests.sampling import examples

WORDS = [b"", b"", b"a", b"b", b"c", b"A", b"ab", b"ba", b"cab", b"\xc3", b"\xa9", b"a\xc3", b"\x89b", b"."]
END = 0


class MarkerParser:
    """Reasoning lasts up to "c". After that "." opens a call, which takes the rest."""

    def __init__(self):
        self.kind, self.call, self.holding = Reasoning, "", False

    def feed(self, text):
        parts = []
        for each in text:
            if self.holding:
                self.call += each
            elif each == ".":
                self.holding = True
            elif each == "c":
                self.kind = Text
            else:
                parts.append(self.kind(each))
        return parts

    def finish(self):
        return [ToolCall(self.call, "{}")] if self.holding else []


def new_gate(banned=(), stop=(), max_tokens=12, parser=None, **stopping):
    plain = SimpleNamespace(feed=lambda text: [Text(text)] if text else [], finish=list, holding=False)
    detokenizer = Detokenizer(lambda i: WORDS[i % len(WORDS)], (), prefix_space=False)
    return Gate(
        Stopping(max_tokens, frozenset([END]), tuple(stop), **stopping), detokenizer, parser or plain, banned
    )


def new_chooser(sampler=None, banned_ids=(), allowed=None):
    """`allowed` gives the words that may follow some bytes."""
    grammar = SimpleNamespace(allowed=lambda reply: np.isin(range(len(WORDS)), ids(*allowed(spelled(reply)))))
    penalties = Penalties({}, np.int32([2]), len(WORDS), WORDS.__getitem__)
    return Chooser(sampler or Sampling(), 1, penalties, banned_ids, allowed and grammar)


def ids(*words):
    return [WORDS.index(each) for each in words]


def spelled(token_ids):
    return b"".join(WORDS[each] for each in token_ids)


def admit(gate, *words):
    return [event for each in ids(*words) for event in gate.admit(each)]


def preferring(*words):
    logits = np.zeros(len(WORDS), np.float32)
    logits[ids(*words)] = range(len(words), 0, -1)
    return logits


def run(gate, chooser, model):
    """Checks what holds after every token, and returns the number of sweeps."""
    settled, scores, text = [], [], ""
    for num_sweeps in range(1, 2000):
        token_id = chooser(model(gate.token_ids), gate)
        events = gate.admit(token_id, Score(token_id, -len(gate.token_ids), ()))
        assert not any(isinstance(each, Scores) for each in events[1:])
        scores += [score for each in events if isinstance(each, Scores) for score in each.scores]
        text += "".join(each.text for each in events if isinstance(each, Text))
        assert [(each.token_id, -each.logprob) for each in scores] == [
            (each, position) for position, each in enumerate(gate.token_ids[: len(scores)])
        ]
        assert len(settled) <= gate.num_settled <= len(scores) and gate.token_ids[: len(settled)] == settled
        settled = gate.token_ids[: gate.num_settled]
        assert text == gate.text and text.startswith(
            spelled(settled).decode(errors="replace").rstrip("\ufffd")
        )
        if gate.finish_reason:
            assert len(scores) == len(gate.token_ids)
            return num_sweeps
    raise AssertionError("the reply never ends")


@settings(max_examples=examples(300), deadline=None)
@given(
    st.lists(st.text("aabbcBé\ufffd", min_size=1, max_size=4), max_size=6),
    st.lists(st.text("abcé", min_size=2, max_size=3), max_size=2),
    st.sampled_from([0, 1]),
    st.integers(0, 999),
)
def test_no_banned_string_appears_and_the_text_is_that_of_the_tokens(banned, stop, temperature, seed):
    def model(token_ids):
        logits = np.random.default_rng([seed, *token_ids[-2:]]).standard_normal(len(WORDS), np.float32)
        return logits + preferring(b"a", b"b") / 2 - preferring(b"")

    gate = new_gate(banned, stop)
    run(gate, new_chooser(Sampling(temperature, seed=seed)), model)
    whole = spelled(gate.token_ids).decode(errors="replace")
    cut = min((whole.find(each) for each in stop if each in whole), default=None)
    assert gate.text == whole[:cut] and not any(each.lower() in gate.text.lower() for each in banned)
    assert not any(each in spelled(gate.token_ids[:-1]).decode(errors="replace") for each in stop)
    if cut is None:
        assert gate.num_settled == len(gate.token_ids)
        assert gate.token_ids[-1] == END if gate.finish_reason == "stop" else len(gate.token_ids) == 12
    else:
        assert len(spelled(gate.token_ids[: gate.num_settled + 1]).decode(errors="replace")) > cut


def test_a_ban_goes_back_to_the_token_in_which_it_began():
    gate = new_gate(["Abc"])
    assert admit(gate, b".", b"ba", b"b") == [Text(".")] and gate.num_settled == 1
    assert gate.why_silent == "holding text that may begin a banned string"
    assert admit(gate, b"cab") == [] and gate.why_silent == "took back a banned string"
    assert gate.token_ids == ids(b".") and new_chooser()(preferring(b"ba", b"c"), gate) == ids(b"c")[0]
    assert admit(gate, b"c", b"ba", b".") == [Text("c"), Text("ba.")]


def test_a_ban_goes_back_to_the_first_byte_of_a_character():
    gate = new_gate(["éb"])
    assert admit(gate, b"c", b"a\xc3", b"\x89b") == [Text("c")] and gate.token_ids == ids(b"c")
    assert admit(gate, b"\xc3", b"\xa9", b".") == [Text("é.")]


def test_a_stop_string_may_go_on_from_where_a_ban_goes_back_to():
    gate = new_gate(["ab"], stop=["c."])
    assert admit(gate, b"c", b"a", b"b", b".") == [] and gate.finish_reason == "stop"


def test_a_banned_string_that_a_stop_string_cuts_off_does_not_count():
    gate = new_gate(["cab"], stop=["b"])
    assert admit(gate, b"cab") == [Text("ca")] and gate.num_settled == 0


def test_a_token_that_holds_a_banned_string_costs_no_sweep():
    gate = new_gate(["a", "b", "c", "\ufffd"], max_tokens=1)
    assert run(gate, new_chooser(), lambda _: preferring(*WORDS[2:])) == 1 and gate.text == "."


def test_retries_at_a_position_are_bounded():
    gate, chooser, logits = new_gate(["ab"]), new_chooser(), np.zeros(99 * len(WORDS), np.float32)
    (a, b), num_retries = ids(b"a", b"b"), 0
    logits[a :: len(WORDS)] = 1  # 99 tokens spell "a"
    while not gate.admit(chooser(logits, gate)) and not gate.forbids(b):
        gate.admit(b)
        num_retries += 1
    assert num_retries == 8 and len(gate.token_ids) == 1


def one_of(*choices):
    return lambda text: [w for w in WORDS[2:] if any(c.startswith(text + w) for c in choices)] or [b""]


def test_a_ban_finds_another_way_through_a_grammar():
    gate = new_gate([".ab"])
    run(gate, new_chooser(allowed=one_of(b".abc", b".c")), lambda _: preferring(b"a", b"ab"))
    assert (gate.text, gate.finish_reason) == (".c", "stop")


def test_a_grammar_that_needs_a_banned_string_is_an_error():
    with pytest.raises(UsageError, match="banned string"):
        run(new_gate(["abc"]), new_chooser(allowed=one_of(b".abc")), lambda _: preferring())


def test_banned_ids_and_min_tokens_give_way_to_a_grammar():
    gate = new_gate(min_tokens=5)
    chooser = new_chooser(Sampling(1, top_p=0.5), ids(b".", b"a"), one_of(b".a", b".c"))
    run(gate, chooser, lambda _: preferring(b"a"))
    assert (gate.text, gate.finish_reason) == (".c", "stop")


def test_parts_are_gathered_and_nothing_after_a_stop_is_parsed():
    seen = []
    gate = new_gate(stop=["bac"], parser=MarkerParser(), when=seen.append)
    assert admit(gate, b"a", b"c", b"A", b".", b"a") == [Reasoning("a"), Text("A")]
    assert gate.why_silent == "holding a marker or a tool call" and seen == ["", "", "A", "A", "A"]
    assert admit(gate, b"ba", b"cab") == gate.tool_calls == [ToolCall("a", "{}")]
    assert (gate.reasoning, gate.text, gate.num_settled) == ("a", "A", 5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-320, 1, 1e30])
@pytest.mark.parametrize("share", [0, 0.5, 1 - 1e-16])
def test_extreme_settings_leave_a_token(temperature, share):
    options = {"repetition_penalty": 100, "frequency_penalty": 100, "dry_multiplier": 1e30, "dry_base": 100}
    penalties = Penalties(options, np.int32([2] * 99), len(WORDS), WORDS.__getitem__)
    sampler = Sampling(temperature, 1e30 * share, 3, share, share, share, 1, share)
    for logits in (preferring(), preferring(b"a", b"b") * 1e38, preferring(b"a", b"b") * -1e38):
        assert Chooser(sampler, 99, penalties, range(4, 99))(logits, new_gate(min_tokens=1)) in (1, 2, 3)


@pytest.mark.parametrize("spread", [0, 3])
def test_every_sampler_at_once_stays_within_what_is_planned(spread):
    count, rng = 100_000, np.random.default_rng(0)
    logits = rng.standard_normal(count, np.float32) * spread
    options = {"repetition_penalty": 1.1, "presence_penalty": 1, "dry_multiplier": 1}
    penalties = Penalties(options, np.int32([2] * 99), count, WORDS.__getitem__)
    grammar = SimpleNamespace(allowed=lambda _: np.ones(count, bool))
    chooser = Chooser(Sampling(1, 50, count - 9, 0.999, 1e-9, 0.99, 1), 99, penalties, [5], grammar)
    gate = new_gate(["a", "b", "c"], min_tokens=1)
    tracemalloc.start()
    try:
        chooser(logits, gate)
        assert tracemalloc.get_traced_memory()[1] <= 48 * count
    finally:
        tracemalloc.stop()
