"""What a client sends back is not computed again, however it would be tokenized or the template writes it."""

import json
import shutil

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from offload.engine.sampling.sampler import Sampler
from tests import replies, sampling, tiny
from tests.entrypoints.server.in_process import InProcessServer, small_runtime
from tests.entrypoints.server.processes import SMOL
from tests.text.chats import RESULT, TOOLS, say

TOPICS = ["tides", "bread", "chess", "bees", "maps", "comets", "paper", "sleep", "glass", "rain"]
BETWEEN_REPLIES = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"

QWEN = ["<|im_end|>", "<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
LLAMA = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
CALL = '<tool_call>{"name":"weather","arguments":{"city":"Oslo"}}</tool_call>'
# A template, its markers with the end token first, the pieces of a reply, and what the client adds to it.
SCRIPTS = {
    "reasoning": ("qwen3_8", QWEN, ["Hm.", "\n\n", "</think>", "\n", "Fi", "ne."], say("user", "And?")),
    "call": ("qwen2_5", QWEN, [CALL], RESULT),
    "trimmed": ("llama3_1", LLAMA, ["\n ", "Fine.", " \n"], say("user", "And?")),
}


@pytest.fixture(scope="module")
def smol():
    return tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))


@pytest.fixture(scope="module")
def letter_sampling(smol):
    """Return sampling options that favour single letters, which the tokenizer would join."""
    bias = {smol.token_to_id(letter): 12 for letter in "est"}
    return {"temperature": 1, "logit_bias": bias, "extra_body": {"top_k": 0}}


def cached(usage):
    return usage.prompt_tokens_details.cached_tokens


def stream_chat(client, messages, **fields):
    """Return the message as a client keeps it, its usage, and the tokens of any logprobs."""
    with client.chat.completions.stream(
        model="", messages=messages, stream_options={"include_usage": True}, **fields
    ) as stream:
        reply = stream.until_done().current_completion_snapshot
    (choice,) = reply.choices
    tokens = [entry.token for entry in choice.logprobs.content] if choice.logprobs else []
    return choice.message.model_dump(exclude_none=True), reply.usage, tokens


def ask_for_a_title(client, messages):
    request = say("user", f"Give this chat a title: {messages[-1].get('content', '')[:40]}")
    client.chat.completions.create(model="", messages=[request], max_tokens=1)


def is_unusual(smol, text, tokens):
    usual = [smol.decode([each]) for each in smol.encode(text).ids]
    return text.isascii() and usual != tokens[: len(usual)]


def test_each_turn_of_a_sampled_chat_computes_only_what_is_new(client, smol, letter_sampling):
    topics, max_tokens = (2 * TOPICS, 60) if sampling.full else (TOPICS[:6], 16)
    messages, last, unusual = [], None, []
    for seed, topic in enumerate(topics):
        messages.append(say("user", question := f"Tell me about {topic}."))
        message, usage, tokens = stream_chat(
            client, messages, seed=seed, max_tokens=max_tokens, logprobs=True, **letter_sampling
        )
        if last:
            assert cached(usage) == last.total_tokens - 1  # A reply's last token has no KV yet.
            assert usage.prompt_tokens - cached(usage) <= 1 + len(
                smol.encode(BETWEEN_REPLIES.format(question))
            )
        messages.append(message)
        unusual.append(is_unusual(smol, message["content"], tokens))
        last = usage
        ask_for_a_title(client, messages)
    assert any(unusual[:-1])

    regenerated = stream_chat(client, messages[:-1], max_tokens=1)[1]
    assert regenerated.prompt_tokens == last.prompt_tokens == cached(regenerated) + 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client deprecates `completions`.
def test_a_raw_continuation_keeps_the_generated_tokens_and_an_echo_does_not(client, smol, letter_sampling):
    def complete(prompt, **fields):
        return client.completions.create(model="", prompt=prompt, logprobs=0, **fields)

    first = complete(prompt := "The lighthouse keeper wrote:", max_tokens=12, seed=0, **letter_sampling)
    (choice,) = first.choices
    assert is_unusual(smol, choice.text, choice.logprobs.tokens)

    prompt += choice.text
    usage = complete(prompt, max_tokens=1).usage
    assert usage.prompt_tokens == first.usage.total_tokens == cached(usage) + 1
    echoed = complete(prompt, max_tokens=0, echo=True).choices[0].logprobs.tokens
    assert echoed == [smol.decode([each]) for each in smol.encode(prompt).ids]


def save_chat_model(source, folder, template, markers):
    """Save a tiny model with a real template, whose markers replace its own control tokens."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tiny.edit_json(folder / "config.json", max_position_embeddings=2048)
    tiny.edit_json(folder / "tokenizer.json", added_tokens=[])
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(each, special="|" in each) for each in markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": replies.template(template)}))
    return tokenizer


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen3_5"], ids=["full", "windowed", "recurrent"])
def test_a_reply_that_the_template_writes_otherwise_is_kept(name, script, tiny_model, tmp_path, monkeypatch):
    template, markers, pieces, follow_up = SCRIPTS[script]
    tokenizer = save_chat_model(tiny_model(name)[0], tmp_path, template, markers)
    reply_ids = [each for piece in (*pieces, markers[0]) for each in tokenizer.encode(piece).ids]
    monkeypatch.setattr(
        Sampler, "__call__", lambda _, logits, stop_checker: reply_ids[len(stop_checker.token_ids)]
    )
    messages, last, tools = [say("user", "Rain?")], None, TOOLS if script == "call" else []

    with small_runtime(tmp_path) as runtime, InProcessServer(runtime, monkeypatch) as local:
        for _ in range(3):
            message, usage, _ = stream_chat(local.client, messages, tools=tools)
            assert message.get("reasoning_content", "").strip() == "Hm." * (script == "reasoning")
            assert len(message.get("tool_calls", ())) == len(tools)
            if last:
                rendered = replies.render(template, messages, tools or None, add_generation_prompt=True)
                new = markers[0] + markers[0].join(rendered.split(markers[0])[-2:])
                assert cached(usage) == last.total_tokens - 1
                assert usage.prompt_tokens - cached(usage) == len(tokenizer.encode(new))
            messages, last = [*messages, message, follow_up], usage
            ask_for_a_title(local.client, messages)

        regenerated = stream_chat(local.client, messages[:-2], tools=tools)[1]
        assert regenerated.prompt_tokens == last.prompt_tokens and cached(regenerated) >= cached(last) + len(
            follow_up["content"]
        )
        usual = stream_chat(local.client, messages[:-2], tools=tools, extra_body={"cache_prompt": False})[1]
        assert usual.prompt_tokens != last.prompt_tokens
