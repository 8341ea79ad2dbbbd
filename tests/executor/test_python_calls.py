"""Python does almost nothing for a decoded token."""

import sys

import pytest

from offload import LLM

MAX_CALLS = 500
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "seed": 1}


def calls_in(llm, num_tokens, params):
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(profile)
    try:
        llm.generate([1, 2, 3], max_tokens=num_tokens, ignore_eos=True, cache_prompt=False, **params)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("draft", ["none", "auto"])
@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "qwen3_moe", "qwen3_5_moe", "gpt_oss"]
)
def test_a_decoded_token_of_a_resident_model_takes_few_calls(tiny_model, name, params, draft):
    with LLM(name if "/" in name else tiny_model(name)[0], draft=draft, context=256) as llm:
        # Each new shape of draft tree builds a program once, which the best of a few runs leaves out.
        long, short = (min(calls_in(llm, count, params) for _ in range(3)) for count in (74, 10))
    per_token = (long - short) / 64
    assert 0 < per_token <= MAX_CALLS
