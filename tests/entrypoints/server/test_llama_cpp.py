"""llama.cpp's `/completion`."""

import json

import pytest

from offload.entrypoints.protocols.llama_cpp import llama_cpp_request
from tests.entrypoints.protocols.test_requests import NEUTRAL

PATH = "/completion"
# What SillyTavern adds for llama.cpp to its text mode's fields.
SILLY_TAVERN = NEUTRAL | {
    **dict.fromkeys(("n_predict", "num_predict", "max_tokens", "max_new_tokens"), 20),
    **dict.fromkeys(("rep_pen", "repeat_penalty", "repetition_penalty"), 1.1),
    **dict.fromkeys(("rep_pen_range", "repeat_last_n", "repetition_penalty_range", "mirostat"), 0),
    **dict.fromkeys(("stop", "stopping_strings"), ("\nYou:",)),
    **{"logit_bias": [[5, False]], "grammar": "", "cache_prompt": True, "dry_sequence_breakers": ["\n"]},
    **{
        "temperature": 0.7,
        "top_p": 0.9,
        "min_p": 0.05,
        "ignore_eos": False,
        "n": 1,
        "n_probs": 2,
        "logprobs": 2,
    },
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
}


def streamed(local, body):
    *lines, rest = local.post(PATH, body | {"stream": True})[2].decode().split("\n\n")
    assert rest == ""
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def test_silly_taverns_request_whole_and_streamed(local):
    local.script_reply("a🦊.\nYou: b")
    body = SILLY_TAVERN | {"prompt": "Story:"}
    whole, chunks = local.post(PATH, body)[2], streamed(local, body)
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"] == "a🦊."
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    for last in whole, chunks[-1]:
        assert (last["stop_type"], last["stopping_word"]) == ("word", "\nYou:")
        assert (last["tokens_evaluated"], last["tokens_predicted"]) == (6, 11)
    assert chunks[-1]["tokens_cached"] == chunks[-1]["timings"]["cache_n"] == 5
    for entries in (
        whole["completion_probabilities"],
        [entry for chunk in chunks for entry in chunk.get("completion_probabilities", ())],
    ):
        assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "a🦊.\nYou:"
        assert {len(entry["top_logprobs"]) for entry in entries} == {2}


@pytest.mark.parametrize(
    ("n_predict", "text", "stop_type"), [(-1, "ab", "eos"), (1, "a", "limit"), (0, "", "limit")]
)
def test_how_a_reply_ends(local, n_predict, text, stop_type):
    local.script_reply("ab")
    reply = local.post(PATH, {"prompt": [1, 2], "n_predict": n_predict, "return_tokens": True})[2]
    assert (reply["content"], reply["stop_type"], reply["truncated"]) == (text, stop_type, False)
    assert (
        local.post("/detokenize", {"tokens": reply["tokens"]})[2]["content"].removesuffix("<|end|>") == text
    )


def test_several_replies_are_a_list_and_prefill_is_reported(local):
    local.script_reply("ab")
    body = {"prompt": ["one", "two"], "n_cmpl": 2, "cache_prompt": False}
    assert [(each["index"], each["content"]) for each in local.post(PATH, body)[2]] == list(
        enumerate(["ab"] * 4)
    )
    chunks = streamed(local, body | {"return_progress": True})
    assert sorted(chunk["index"] for chunk in chunks if chunk["stop"]) == [0, 1, 2, 3]
    assert next(chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk)["total"] == 3


def test_a_reply_that_fills_the_context_is_truncated(local):
    local.script_reply("a" * 20)
    reply = local.post("/completions", {"prompt": "x" * 1020})[2]
    assert (reply["stop_type"], reply["truncated"]) == ("limit", True)


def test_a_stream_has_its_tokens_and_all_the_timings(local):
    local.script_reply("abc")
    chunks = streamed(local, {"prompt": "x"})
    tokens = [token for chunk in chunks for token in chunk["tokens"]]
    assert local.post("/detokenize", {"tokens": tokens[:3]})[2]["content"] == "abc"
    timings = chunks[-1]["timings"]
    for phase in "prompt", "predicted":
        assert timings[f"{phase}_per_token_ms"] * timings[f"{phase}_per_second"] == pytest.approx(1000)


def test_llama_cpps_default_seed_is_random():
    assert "seed" not in llama_cpp_request({"prompt": "x", "seed": 4294967295}, ()).params


def test_errors(local):
    assert local.post("/completions", {"prompt": "x", "preserved_tokens": ["a"]})[2]["error"]["code"] == 400
    error = local.post(PATH, {"prompt": "x" * 1024})[2]["error"]
    assert (error["code"], error["type"]) == (400, "exceed_context_size_error")
    assert local.post(PATH, {"prompt": "x", "n_indent": 4})[2]["error"]["message"].startswith(
        "n_indent is not"
    )
