"""A reply's text, finish reason and counts always agree. A scripted sampler supplies the tokens."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offload import LLM, Finished, Progress, Text
from offload.engine import input_processor
from offload.executor.runner import Runner
from tests import tiny

END = tiny.END_ID


@pytest.fixture(scope="module")
def llm(llama_folder):
    with LLM(llama_folder, context=64, draft="none") as llm:
        yield llm


def ids(llm, text):
    return llm._runtime.input_processor.tokenizer.encode(text, max_tokens=99)


def generate(llm, script, prompt=(1, 2), **options):
    """Generate the scripted tokens, check what holds for every stream, and return the reply and events."""
    script = ids(llm, script) if isinstance(script, str) else script
    sweeps = []
    run = Runner.execute
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            input_processor,
            "make_sampler_chain",
            lambda *_: lambda _, position: script[position - len(prompt)],
        )
        patch.setattr(Runner, "execute", lambda *arguments: sweeps.append(1) or run(*arguments))
        *events, last = llm.stream(prompt, cache_prompt=False, **options)
    reply = last.reply
    texts = [event.text for event in events if isinstance(event, Text)]
    assert all(texts) and "".join(texts) == reply.text and not any(isinstance(e, Finished) for e in events)
    assert reply.token_ids == script[: reply.usage.completion_tokens]
    assert reply.usage.prompt_tokens == len(prompt)
    assert len(sweeps) == len(reply.token_ids) == reply.stats.decode_sweeps + 1
    assert llm._runtime.engine._runner.kv_manager.usage.capacity.num_pages == 0
    return reply, events


def test_a_stop_string_may_begin_and_end_inside_tokens(llm):
    reply, events = generate(llm, "Fine.\nYou: next", stop=["\nYou:"])
    assert (reply.text, reply.finish_reason) == ("Fine.", "stop")
    assert [tiny.TOKENS[token_id] for token_id in reply.token_ids] == ["Fine", ".Ċ", "Yo", "u:Ġ"]
    assert events[-1] == Progress("decode", 3, 62, "holding text that may begin a stop string")


def test_held_text_is_released_at_the_limit_and_at_an_end_token(llm):
    reply, _ = generate(llm, "Fine.\nYo", stop="\nYou:", max_tokens=3)
    assert (reply.text, reply.finish_reason) == ("Fine.\nYo", "length")
    reply, _ = generate(llm, "Fine.\nYo<|end|>x", stop="\nYou:")
    assert (reply.text, reply.finish_reason, reply.token_ids[-1]) == ("Fine.\nYo", "stop", END)


@pytest.mark.parametrize(("script", "options"), [("ab<|end|>", {}), ("abc", {"stop": "c"})])
def test_a_stop_on_the_last_allowed_token_is_a_stop(llm, script, options):
    reply, _ = generate(llm, script, max_tokens=3, **options)
    assert (reply.text, reply.finish_reason) == ("ab", "stop")


def test_the_context_is_a_limit(llm):
    for max_tokens in (None, 1000):
        reply, _ = generate(llm, "abcdefgh", prompt=[1] * 60, max_tokens=max_tokens)
        assert (reply.text, reply.finish_reason) == ("abcd", "length")


def test_stop_ids_and_control_tokens_as_stop_strings(llm):
    assert generate(llm, "abcd", stop_token_ids=ids(llm, "c"))[0].text == "ab"
    assert generate(llm, "a<|turn|>b<|end|>", stop="<|turn|>")[0].text == "a"
    assert generate(llm, "a<|turn|>b<|end|>")[0].text == "ab"


def test_ignore_eos_goes_on_but_still_stops_for_the_rest(llm):
    reply, _ = generate(llm, "a<|end|>bc", ignore_eos=True, stop="c")
    assert (reply.text, len(reply.token_ids)) == ("ab", 4)


def test_stop_strings_count_only_after_min_tokens(llm):
    assert generate(llm, "a.b.c.", stop=".", min_tokens=2)[0].text == "a.b"
    assert generate(llm, "a.b.c.", stop=".b", min_tokens=2)[0].text == "a"


def test_stop_when_sees_the_reply_so_far(llm):
    assert generate(llm, "abcd", stop="cx", stop_when=lambda text: text.endswith("c"))[0].text == "abc"
    reply, _ = generate(llm, "abcd", stop_when=lambda reply: len(reply.token_ids) == 2 and reply.text == "ab")
    assert (reply.text, reply.finish_reason) == ("ab", "stop")


def test_characters_split_between_tokens(llm):
    reply, events = generate(llm, "a🦊龘\ufffdb<|end|>")
    assert [event.text for event in events if isinstance(event, Text)] == ["a", "🦊", "龘", "\ufffd", "b"]
    assert generate(llm, "a🦊龘b", stop="龘")[0].text == "a🦊" and reply.finish_reason == "stop"


def test_end_tokens_are_the_union_of_every_source(llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    tiny.edit_json(folder / "config.json", eos_token_id=10)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[11, 12, -1, 1 << 70])
    tiny.edit_json(folder / "tokenizer_config.json", eos_token="<|turn|>")
    with LLM(folder, draft="none") as llm:
        for end in (10, 11, 12, END + 1):
            reply, _ = generate(llm, [*ids(llm, "a"), end, 0], min_tokens=1)
            assert (reply.text, reply.finish_reason, len(reply.token_ids)) == ("a", "stop", 2)


@settings(max_examples=200, deadline=None)
@given(st.text("ab", min_size=1, max_size=12), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_overlapping_stop_strings_cut_where_a_plain_search_does(llm, text, stops):
    reply, _ = generate(llm, text, stop=stops, max_tokens=len(text))
    ends = [n for n in range(len(text) + 1) if any(stop in text[:n] for stop in stops)]
    cut = min(text.find(stop) for stop in stops if stop in text[: ends[0]]) if ends else len(text)
    assert (reply.text, reply.finish_reason) == (text[:cut], "stop" if ends else "length")
