"""A real process and a real model, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from huggingface_hub import hf_hub_download
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from tests.entrypoints.server.in_process import call
from tests.entrypoints.server.processes import SMOL, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client deprecates `completions`.

GREETING = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello! How can I help you today?"
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def reference():
    return Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))


def metrics(server):
    families = text_string_to_metric_families(call(server.url, "GET", "/metrics")[2].decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_streamed_and_whole_replies_agree(client):
    request = {"model": "any", "messages": CAPITAL, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    chunks = list(
        client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    )
    ChatCompletion.model_validate(whole.to_dict(), strict=True)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)

    (choice,), pieces = whole.choices, [chunk.choices[0] for chunk in chunks[:-1]]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop" and whole.model == SMOL
    assert "".join(each.delta.content or "" for each in pieces) == choice.message.content
    assert [each.delta.role for each in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
    assert [each.finish_reason for each in pieces] == [None] * (len(pieces) - 1) + ["stop"]
    assert len({chunk.id for chunk in chunks}) == 1 and not any(chunk.usage for chunk in chunks[:-1])

    scores, streamed = (
        choice.logprobs.content,
        [s for each in pieces if each.logprobs for s in each.logprobs.content],
    )
    assert "".join(each.token for each in scores) == choice.message.content + "<|im_end|>"
    assert [each.logprob for each in streamed] == pytest.approx([each.logprob for each in scores], abs=1e-3)
    assert all(each.logprob == each.top_logprobs[0].logprob > each.top_logprobs[1].logprob for each in scores)

    usage, timings = chunks[-1].usage, chunks[-1].timings
    assert chunks[-1].choices == [] and usage.completion_tokens == whole.usage.completion_tokens == len(
        scores
    )
    assert usage.prompt_tokens == whole.usage.prompt_tokens == timings["prompt_n"] + timings["cache_n"]
    assert usage.prompt_tokens_details.cached_tokens == timings["cache_n"] >= usage.prompt_tokens - 1


def test_replies_that_share_sweeps_are_those_made_alone(client):
    def complete(prompt, **options):
        return client.completions.create(model="", prompt=prompt, max_tokens=5, temperature=1, **options)

    prompts = ["Once upon a", "def main():"]
    together = complete(prompts, n=2, seed=7)
    with ThreadPoolExecutor(4) as pool:
        singly = list(pool.map(lambda i: complete(prompts[i // 2], seed=7 + i % 2), range(4)))
    assert [each.index for each in together.choices] == [0, 1, 2, 3]
    assert [each.text for each in together.choices] == [each.choices[0].text for each in singly]
    assert len({each.text for each in together.choices}) == 4
    assert together.usage.prompt_tokens == singly[0].usage.prompt_tokens + singly[2].usage.prompt_tokens
    assert together.usage.completion_tokens == sum(each.usage.completion_tokens for each in singly)


def test_scoring_as_lm_eval_does_it(client, reference):
    texts = ["The capital of France is Paris", GREETING]
    prompts = [reference.encode(text).ids for text in texts]
    request = {"model": "", "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
    cold, warm, bare = (client.completions.create(**request, max_tokens=n).choices for n in (1, 1, 0))
    for ids, text, first, again, alone in zip(prompts, texts, cold, warm, bare, strict=True):
        columns = first.logprobs
        assert len(columns.token_logprobs) == len(columns.top_logprobs) == len(ids) + 1
        assert columns.token_logprobs[0] is None and columns.top_logprobs[0] is None
        assert columns.token_logprobs[-1] == max(columns.top_logprobs[-1].values())
        assert again.logprobs.token_logprobs[1:] == pytest.approx(columns.token_logprobs[1:], abs=1e-3)
        assert alone.text == text == "".join(alone.logprobs.tokens) and alone.finish_reason == "length"
        assert alone.logprobs.text_offset == [start for start, _ in reference.encode(text).offsets]
    is_greedy = cold[0].logprobs.token_logprobs[-2] == max(cold[0].logprobs.top_logprobs[-2].values())
    assert is_greedy and cold[1].logprobs.tokens[-1] == "<|im_end|>"


@pytest.mark.full
def test_logprobs_match_transformers(client, reference):
    import torch
    import transformers

    ids = reference.encode("A fox 🦊 is not a wolf, though both are canids.").ids
    logits = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(
        torch.tensor([ids])
    ).logits
    expected = logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
    (choice,) = client.completions.create(model="", prompt=ids, echo=True, logprobs=0, max_tokens=0).choices
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)


def test_a_format_and_a_named_tool_are_obeyed(client):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    request = {"model": "", "messages": CAPITAL, "temperature": 0, "max_tokens": 60}
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    (choice,) = client.chat.completions.create(**request, response_format=response_format).choices
    jsonschema.validate(json.loads(choice.message.content), schema)

    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in ("go", "see")]
    named = {"type": "function", "function": {"name": "see"}}
    (choice,) = client.chat.completions.create(**request, tools=tools, tool_choice=named).choices
    (made,) = choice.message.tool_calls
    assert (choice.finish_reason, made.function.name) == ("tool_calls", "see")
    jsonschema.validate(json.loads(made.function.arguments), schema)


def test_what_cannot_be_done_is_refused_before_a_stream_begins(client):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for content, wanted in (([image], "only text"), ("word " * 3000, r"30\d\d tokens.* 2048")):
        with pytest.raises(openai.BadRequestError, match=wanted):
            client.chat.completions.create(
                model="", messages=[{"role": "user", "content": content}], stream=True
            )


def test_the_routes_that_clients_probe(server, client, reference):
    def ask(path, body=None):
        status, _, content = call(server.url, "POST" if body else "GET", path, body)
        assert status == 200
        return content

    assert [each.id for each in client.models.list()] == [SMOL] == [client.models.retrieve("a/b").id]
    assert ask("/v1/internal/model/info") == {"model_name": SMOL}
    props, info = ask("/props"), ask("/tokenizer_info")
    assert props["default_generation_settings"]["n_ctx"] == 2048 and "<|im_start|>" in props["chat_template"]
    assert (info["bos_token"], info["eos_token"]) == ("<|im_start|>", "<|im_end|>")

    text = "A 🦊<|im_end|>" + " again" * 2500  # more than the context
    ids = reference.encode(text).ids
    assert (
        ask("/tokenize", {"prompt": text})["tokens"] == ask("/tokenize", {"content": text})["tokens"] == ids
    )
    assert ask("/v1/internal/encode", {"text": text})["length"] == len(ids)
    assert ask("/tokenize", {"prompt": ""})["count"] == 0
    assert ask("/detokenize", {"tokens": ids})["prompt"] == text


def test_a_request_is_counted_and_logged_without_its_text(server, client):
    wait_until(lambda: not call(server.url, "GET", "/status")[2]["running"])
    before, logged = metrics(server), len(server.log)
    usage = client.completions.create(model="", prompt="Private words", max_tokens=2, temperature=0).usage
    line = wait_until(
        lambda: [each for each in server.log[logged:].splitlines() if "reply 2 tokens" in each]
    )[0]
    assert line.startswith("POST /v1/completions 200") and "Private" not in server.log

    grown = {name: value - before.get(name, 0) for name, value in metrics(server).items()}
    assert grown["offload_generated_tokens_total",] == grown["offload_sweeps_total",] == 2
    assert grown["offload_prompt_tokens_computed_total",] == usage.prompt_tokens
    assert grown["offload_request_seconds_count", "/v1/completions", "200"] == 1
    tiers = call(server.url, "GET", "/status")[2]["tiers"]
    assert (
        250e6
        < tiers["cpu"]["weight_bytes"]
        == before["offload_weight_bytes", "cpu"]
        < tiers["cpu"]["budget_bytes"]
    )
