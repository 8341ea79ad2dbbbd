"""Parsing request bodies as real clients send them."""

import contextlib
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextFields

from offload.engine.sampling.penalties import Penalties
from offload.entrypoints.protocols.completions import TextLogprobs, chat_logprobs
from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.protocols.reasoning import with_reasoning
from offload.entrypoints.protocols.requests import chat_request, completion_request
from offload.errors import UsageError
from offload.outputs import Logprob
from offload.parsers.dialect import Constraint, Dialect
from offload.parsers.forms import Choice, FreeText, Regex
from offload.parsers.gbnf import Gbnf
from tests.replies import tokenizer

END_IDS = {2}
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
CITY = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
# What SillyTavern's text mode sends for samplers that are off.
NEUTRAL = {
    **dict.fromkeys(("tfs", "guidance_scale", "num_beams", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("top_a", "skew", "mirostat_mode", "smoothing_factor", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("negative_prompt", "grammar_string", "custom_token_bans"), ""),
    **{"mirostat_tau": 5, "seed": -1, "n_predict": -1, "do_sample": True, "ban_eos_token": False},
    **{"adaptive_target": -0.01, "adaptive_decay": 0.9, "rep_pen_slope": 1, "min_keep": 0},
    **{"length_penalty": 1, "smoothing_curve": 1, "truncation_length": 8192, "include_reasoning": True},
    **{"max_tokens_second": 0, "num_ctx": 8192, "early_stopping": False, "dynatemp_exponent": 1},
}


def text(**body):
    return completion_request({"prompt": "x", **body}, END_IDS)


def chat(**body):
    return chat_request({"messages": HELLO, **body}, END_IDS)


def test_samplers_that_are_off_are_accepted():
    assert text(**NEUTRAL).params == {}
    assert text(n=2, best_of=2, add_bos_token=True, skip_special_tokens=True).params == {}


@pytest.mark.parametrize(
    ("field", "value"),
    {
        **{"mirostat_mode": 2, "top_a": 0.2, "tfs": 0.9, "dynatemp_range": 0.5, "adaptive_target": 0.5},
        **{"num_beams": 2, "best_of": 3, "guidance_scale": 1.5, "no_repeat_ngram_size": 3, "min_keep": 5},
        **{"think": False, "bad_words": ["a"], "allowed_token_ids": [1], "grammar_lazy": True},
        **{"web_search_options": {}, "verbosity": "low", "reasoning_budget": 0, "tools": TOOLS},
    }.items(),
)
def test_an_unsupported_field_that_is_on_is_refused_by_name(field, value):
    with pytest.raises(UsageError, match=f"^{field} is not supported") as caught:
        text(**NEUTRAL | {field: value})
    assert APIError.from_exception(caught.value).param == field


@pytest.mark.parametrize(("read", "fields"), [(chat, ChatFields), (text, TextFields)])
def test_each_of_openais_fields_is_checked_or_harmless(read, fields):
    passed = set()
    for name in fields.__annotations__:
        with contextlib.suppress(UsageError):
            read(**{name: [[0.5]]})
            passed.add(name)
    assert passed <= {
        *("model", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }


def test_a_range_of_zero_is_off_in_llama_cpps_fields():
    penalties = {"repeat_penalty": 1.3, "presence_penalty": 1, "dry_multiplier": 0.8}
    history = np.array([1, 2, 3, 1, 2], np.int32)

    def penalized(**fields):
        params = text(**penalties, **fields).params
        return Penalties(params, history[:2], 5, lambda _: b"a")(np.ones(5, np.float32), history[2:]).tolist()

    assert penalized(repeat_last_n=0, dry_penalty_last_n=0) == [1] * 5
    assert [logit < 1 for logit in penalized(repeat_last_n=0)] == [False, False, False, True, False]
    assert penalized(repeat_last_n=-1, dry_penalty_last_n=-1) == penalized() != [1] * 5
    # SillyTavern's 0 is the whole context, and it sends that under every name.
    names = ("rep_pen_range", "repetition_penalty_range", "repeat_last_n", "dry_penalty_last_n")
    assert penalized(**dict.fromkeys(names, 0)) == penalized()


def test_an_order_of_samplers_is_followed_or_refused():
    ours = ["dry", "temperature", "top_k", "top_p", "tfs", "typical_p", "min_p", "xtc"]
    settings = {"temperature": 2, "top_p": 0.9, "min_p": 0.1}
    assert text(sampler_priority=ours, **settings).params == settings
    last = text(samplers=["top_k", "typ_p", "top_p", "min_p", "temperature"], **settings).params
    assert last == text(temperature_last=True, **settings).params == settings | {"temperature_last": True}
    for order in ["min_p", "top_k"], ["top_p", "temperature", "min_p"]:
        with pytest.raises(UsageError, match=r"^samplers asks for an order"):
            text(samplers=order, top_k=5, **settings)


def test_llama_cpps_order_turns_off_what_it_does_not_list():
    params = text(samplers=["min_p"], temperature=2, top_p=0.9, min_p=0.1).params
    assert params == {"temperature": 1, "top_p": 1, "min_p": 0.1}
    penalties = {"temperature": 0, "repetition_penalty": 1.5, "dry_multiplier": 0.5}
    assert text(samplers=["dry"], **penalties).params == penalties | {"repetition_penalty": 1}
    assert text(samplers=["penalties", "top_k"], **penalties).params == penalties | {"dry_multiplier": 0}


def test_llama_cpps_other_names_for_its_samplers():
    settings = {"temperature": 2, "top_k": 5, "top_p": 0.9, "typical_p": 0.9, "min_p": 0.1}
    assert text(samplers=["Top-K", "temp", "typ", "nucleus", "minp"], **settings).params == settings


@pytest.mark.parametrize(
    ("field", "value", "instead"),
    [
        ("system", "Be brief.", "messages"),
        ("maxTokens", 5, "max_tokens"),
        ("max_token", 5, "max_tokens"),
        ("temprature", 0, "temperature"),
        ("top-p", 0.5, "top_p"),
        ("stop_sequences", ["a"], "stop"),
        ("format", "json", "response_format"),
        ("options", {"temperature": 0}, "what it holds"),
        ("extra_body", {"guided_json": CITY}, "what it holds"),
    ],
)
def test_a_misnamed_field_is_refused_with_the_right_name(field, value, instead):
    for read in chat, text:
        with pytest.raises(UsageError, match=f"no field {field}. Send {instead}"):
            read(**{field: value})


def test_a_datasets_other_columns_are_ignored():
    columns = {
        "options": {"A": "x"},
        "format": "essay",
        "message": "x",
        "system": "",
        "metadata": {"seed": 1},
    }
    assert chat(**columns) == chat()


def prompt_for(family, **body):
    tokens = tokenizer(family)
    request = with_reasoning(chat(**body), SimpleNamespace(tokenizer=tokens, dialect=Dialect.detect(tokens)))
    return tokens.decode(
        tokens.encode_chat(HELLO, max_tokens=9999, variables=request.params["chat_template_kwargs"])[0]
    )


@pytest.mark.parametrize(
    ("family", "body", "variables"),
    [
        ("gemma4_v10", {"reasoning_effort": "high"}, {"enable_thinking": True}),
        ("deepseekv3_v6", {"enable_thinking": True}, {"thinking": True}),
        ("mistral_medium_3_5", {"think": True}, {"reasoning_effort": "high"}),
        ("kimi_k25", {"enable_thinking": False}, {"thinking": False}),
        ("deepseek_v4", {"reasoning_effort": "high"}, {"thinking": True}),
        ("muse_glimmer", {"reasoning_effort": "low"}, {"reasoning_strength": "low"}),
        ("qwen3", {"reasoning_effort": "none"}, {"enable_thinking": False}),
        ("gptoss", {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ("gptoss", {"reasoning_effort": "xhigh"}, {"reasoning_effort": "high"}),
        ("qwen3_8", {"reasoning_effort": "minimal"}, {"reasoning_effort": "low"}),
        ("glm5_3", {"reasoning_effort": "medium"}, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", {"reasoning_effort": "medium"}, {"reasoning_effort": "high"}),
    ],
)
def test_reasoning_is_asked_for_in_the_templates_own_terms(family, body, variables):
    assert (
        prompt_for(family, **body) == prompt_for(family, chat_template_kwargs=variables) != prompt_for(family)
    )


@pytest.mark.parametrize(
    ("family", "body", "reason"),
    [
        ("gptoss", {"enable_thinking": False}, "always reasons"),
        ("gptoss", {"reasoning_effort": "none"}, "always reasons"),
        ("deepseekv3", {"think": False}, "always reasons"),
        ("muse_glimmer", {"think": False}, "always reasons"),
        ("phi4_mini_reasoning", {"think": False}, "always reasons"),
        ("smollm2", {"enable_thinking": True}, "does not reason"),
        ("qwen3", {"reasoning_effort": "low"}, "no levels"),
    ],
)
def test_reasoning_that_the_template_cannot_follow_is_refused(family, body, reason):
    with pytest.raises(UsageError, match=f"^{next(iter(body))} .*{reason}"):
        prompt_for(family, **body)


def test_reasoning_fields_that_ask_for_what_the_model_does_anyway_are_accepted():
    for body in {"enable_thinking": False}, {"reasoning_effort": "none"}, {"reasoning_effort": "medium"}:
        assert prompt_for("smollm2", **body) == prompt_for("smollm2")
    for family in "qwen3", "qwen3_8", "nemotron_3_super":  # Qwen3.8 has no high, and its default is xhigh.
        assert prompt_for(family, reasoning_effort="high") == prompt_for(family)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ({"max_new_tokens": 3, "rep_pen": 1.1}, {"max_tokens": 3, "repetition_penalty": 1.1}),
        ({"max_new_tokens": 3, "max_tokens": 4, "stop": None}, {"max_tokens": 3}),
        ({"stop": "a", "stopping_strings": ["b", "a"]}, {"stop": ["a", "b"]}),
        (
            {"top_k": -1, "repeat_last_n": -1, "nsigma": -1},
            {"top_k": 0, "repetition_range": 0, "top_n_sigma": 0},
        ),
        (
            {"stopping_strings": ["", "a", "a"], "banned_strings": "b"},
            {"stop": ["a"], "banned_strings": ["b"]},
        ),
        ({"dry_sequence_breakers": '["\\n", ","]'}, {"dry_sequence_breakers": ["\n", ","]}),
        ({"dry_sequence_breakers": '"\\n", ","'}, {"dry_sequence_breakers": ["\n", ","]}),
        ({"dry_sequence_breakers": ":,*"}, {"dry_sequence_breakers": [":", "*"]}),
        (
            {"logit_bias": {"5": 1.5}, "custom_token_bans": "7,8"},
            {"logit_bias": {5: 1.5, 7: -math.inf, 8: -math.inf}},
        ),
        ({"logit_bias": [[5, 0], [7, False]]}, {"logit_bias": {5: 0, 7: -math.inf}}),
        ({"ban_eos_token": True}, {"logit_bias": {2: -math.inf}}),
        ({"do_sample": False, "temperature": 1, "stop_when": "x"}, {"temperature": 0}),
    ],
)
def test_aliases_and_forms(body, options):
    assert text(**body).params == options


@pytest.mark.parametrize(
    ("prompt", "prompts"), [("a", ["a"]), ([1, 2], [[1, 2]]), (["a", [1]], ["a", [1]]), ([], [[]])]
)
def test_prompts(prompt, prompts):
    assert text(prompt=prompt).prompts == prompts


def test_scoring_is_verbatim_and_whole_replies_are_in_the_background():
    extras = text(echo=True, logprobs=0).extras
    assert (extras.num_top_logprobs, extras.prompt_logprobs, extras.verbatim, extras.background) == (
        0,
        True,
        True,
        True,
    )
    assert text(stream=True).extras == type(extras)()
    assert chat(stream=True).extras == type(extras)(stream_calls=True)


def test_template_variables():
    options = chat(reasoning_effort="low", think=False, chat_template_kwargs={"a": 1}).params
    assert options["chat_template_kwargs"] == {"reasoning_effort": "low", "enable_thinking": False, "a": 1}


def test_vllms_fields_decide_whether_a_final_reply_is_continued():
    def variables(**fields):
        messages = [*HELLO, {"role": "assistant", "content": "Hi"}]
        return chat(messages=messages, **fields).params["chat_template_kwargs"]

    assert variables() == variables(continue_final_message=True, add_generation_prompt=False) == {}
    opened = {"add_generation_prompt": True}
    assert variables(continue_final_message=False) == variables(add_generation_prompt=True) == opened


@pytest.mark.parametrize(("stated", "expected"), [(None, False), (True, True)])
def test_no_effort_turns_thinking_off(stated, expected):
    variables = chat(reasoning_effort="none", enable_thinking=stated).params["chat_template_kwargs"]
    assert variables == {"reasoning_effort": "none", "enable_thinking": expected}


@pytest.mark.parametrize(
    ("body", "constraint"),
    [
        ({}, None),
        ({"tool_choice": "required", "parallel_tool_calls": False}, Constraint(None, ("f", "g"), False)),
        ({"tool_choice": TOOLS[1]}, Constraint(None, ("g",), False)),
        ({"response_format": {"type": "json_object"}}, Constraint({"type": "object"}, ("f", "g"))),
        ({"json_schema": {"type": "array"}, "tool_choice": "none"}, Constraint({"type": "array"})),
        ({"parallel_tool_calls": False}, Constraint(FreeText(), ("f", "g"), False, {"f", "g"})),
        (
            {"tools": [TOOLS[0], {"function": {"name": "g", "strict": True}}]},
            Constraint(FreeText(), ("f", "g"), True, {"f"}),
        ),
        (
            {"tools": None, "functions": [{"name": "f"}], "function_call": {"name": "f"}},
            Constraint(None, ("f",), False),
        ),
    ],
)
def test_constraints(body, constraint):
    assert chat(**{"tools": TOOLS} | body).extras.constraint == constraint


@pytest.mark.parametrize(
    ("body", "form"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": CITY}}}, CITY),
        ({"response_format": {"type": "json_schema", "json_schema": CITY | {"strict": True}}}, CITY),
        ({"response_format": {"type": "json_schema", "schema": CITY}}, CITY),
        ({"response_format": {"type": "json_object"}, "json_schema": CITY}, CITY),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": CITY}}}, CITY),
        ({"json_schema": {"name": "s", "schema": CITY}}, CITY),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"type": "object", "schema": CITY}}},
            CITY,
        ),
        ({"guided_json": json.dumps(CITY), "structured_outputs": {"json": CITY}}, CITY),
        ({"structured_outputs": {"json_object": True, "regex": None}}, {"type": "object"}),
        ({"guided_choice": ["a", "b"]}, Choice(("a", "b"))),
        ({"structured_outputs": {"choice": ["a"]}}, Choice(("a",))),
        ({"guided_regex": "a+", "grammar": ""}, Regex("a+")),
        ({"structured_outputs": {"regex": "a+"}}, Regex("a+")),
        *(({name: "g"}, Gbnf("g")) for name in ("grammar", "grammar_string", "guided_grammar")),
        ({"structured_outputs": {"grammar": "g"}}, Gbnf("g")),
    ],
)
def test_every_way_to_ask_for_a_form(body, form):
    assert chat(**body).extras.constraint == text(**body).extras.constraint == Constraint(form)


def test_a_tool_without_a_type_is_a_function():
    assert chat(tools=[{"function": {"name": "f"}}]).params["tools"] == TOOLS[:1]


@pytest.mark.parametrize(
    ("read", "body", "wanted"),
    [
        (text, {"prompt": None}, "prompt is missing"),
        (text, {"prompt": HELLO}, "prompt must be"),
        (text, {"prompt": ["a"] * 9, "n": 16}, "144 choices"),
        (text, {"suffix": "a"}, "suffix"),
        (text, {"max_tokens": -2}, "max_tokens"),
        (text, {"stop": list(map(str, range(257)))}, "256 strings"),
        (text, {"banned_strings": ["a" * 257]}, "256 characters"),
        (text, {"stop_token_ids": list(range(4097))}, "4096"),
        (text, {"logit_bias": {"word": 1}}, "token ids"),
        (chat, {"messages": [1, 2]}, "messages must be"),
        (chat, {"n": 17}, "1 to 16"),
        (chat, {"logprobs": True, "top_logprobs": 21}, "0 to 20"),
        (chat, {"top_logprobs": 2}, "needs logprobs"),
        (chat, {"tool_choice": "required"}, "no tools"),
        (chat, {"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "'g'"),
        (chat, {"tools": [{"type": "web_search"}]}, r"tools\[0\] is not a function"),
        (chat, {"tools": TOOLS[:1] * 2}, "2 tools are named 'f'"),
        (chat, {"response_format": {"type": "xml"}}, "json_object"),
        (chat, {"response_format": {"type": "json_schema"}}, "no json_schema"),
        (chat, {"response_format": {"type": "json_schema", "json_schema": {"shema": CITY}}}, "no schema"),
        (chat, {"json_schema": CITY, "guided_json": {"type": "array"}}, "json_schema and guided_json"),
        (chat, {"response_format": {"type": "json_object"}, "grammar": "g"}, "response_format and grammar"),
        (chat, {"guided_choice": []}, "guided_choice must be"),
        (chat, {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs must be"),
        (chat, {"tools": TOOLS, "functions": [{"name": "f"}]}, "tools and functions"),
        (chat, {"tools": TOOLS, "tool_choice": "auto", "function_call": "none"}, "differ"),
        (chat, {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "contradicts"),
        (chat, {"continue_final_message": True}, "final assistant message"),
        (text, {"rep_pen": 1.1, "repeat_penalty": 1.2}, "rep_pen is 1.1 and repeat_penalty is 1.2"),
        (text, {"custom_token_bans": "1," * 5000}, "4096"),
    ],
)
def test_refusals(read, body, wanted):
    with pytest.raises(UsageError, match=wanted):
        read(**body)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("n", "2"), ("n", 2.0), ("n", True), ("stream", 1), ("stream", "true"), ("temperature", "1")),
        *(("prompt", [True]), ("prompt", None), ("stream_options", {"include_usage": 1})),
    ],
)
def test_nothing_is_coerced_and_the_error_names_the_field(field, value):
    with pytest.raises(UsageError, match=f"^{field} .*must be") as caught:
        text(**{field: value})
    assert APIError.from_exception(caught.value).body["error"]["param"] == field


def test_a_null_is_no_field_at_any_depth():
    nulls = {"n": None, "tools": None, "top_p": None, "stream_options": {"include_usage": None}}
    assert chat(**nulls) == chat()


def test_logprobs_stay_json_and_offsets_skip_what_the_tokenizer_added():
    spellings = [b"<s>", b" red", b" \xc3", b"\xa9", b"!"]
    tokenizer = SimpleNamespace(token_to_piece=spellings.__getitem__, token_bytes=spellings.__getitem__)
    scores = [Logprob(each, -math.inf, ((4, -math.inf),)) for each in (1, 2, 3, 4)]
    columns = TextLogprobs(tokenizer, "red é", [0, 1, 2, 3]).columns(scores)
    assert columns["text_offset"] == [0, 0, 3, 4, 5] and columns["tokens"][3] == "bytes:\\xa9"
    assert "-9999" in json.dumps([columns, chat_logprobs(tokenizer, scores)], allow_nan=False)


def test_the_newer_limit_wins_and_minus_one_is_none():
    assert chat(max_tokens=2, max_completion_tokens=1).params["max_tokens"] == 1
    assert "max_tokens" not in text(max_tokens=-1, max_new_tokens=-1, max_completion_tokens=-1).params
