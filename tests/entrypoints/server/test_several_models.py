"""Real loads and unloads: the command's flags, and what a model leaves behind."""

import contextlib
import gc
import re
import shutil
import signal
import sys
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import anthropic
import psutil
import pytest

from offload.checkpoint import hub
from offload.config import EngineConfig
from offload.entrypoints.cli.serve import model_names, offer, parse_idle_unload
from offload.entrypoints.reply_defaults import ReplyDefaults
from offload.entrypoints.server.service import Service
from offload.errors import ModelError, OffloadError, UsageError
from offload.executor.runner import Runner
from offload.sizes import MIB
from tests.entrypoints.server.in_process import CHAT, HELLO, TEXT, InProcessServer, call
from tests.entrypoints.server.processes import SMOL, ServerProcess, client_of, wait_until
from tests.reciter import ANSWER, REASONING, save_reciter

GPT2 = "openai-community/gpt2"
SWITCHED_TEMPLATE = """\
{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}
{% if add_generation_prompt %}<|reply|>
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def config_of(**keywords):
    return replace(EngineConfig.from_keywords(dtype="float32", draft="none", **keywords), with_extras=True)


def serving(named, runtime, monkeypatch, *, defaults=None, idle_unload_s=None, **keywords):
    service = Service(offer(named, config_of(**keywords), defaults or ReplyDefaults()), idle_unload_s)
    service.models.start()
    return InProcessServer(runtime, monkeypatch, service=service)


@pytest.mark.parametrize(
    ("text", "seconds"), [("30s", 30), ("10m", 600), ("1h30m", 5400), ("0.5s", 0.5), ("never", None)]
)
def test_durations(text, seconds):
    assert parse_idle_unload(text) == seconds


@pytest.mark.parametrize("text", ["", "10", "-1s", "5ms", "m", "infs"])
def test_bad_durations(text):
    with pytest.raises(UsageError, match="--idle-unload takes a duration"):
        parse_idle_unload(text)


@pytest.mark.parametrize(
    ("models", "aliases", "message"),
    [
        (["o/a", "o/b"], ["b"], "Give one each, in order"),
        (["o/a", "o/b"], ["x", "x"], "Two models are named 'x'"),
        (["o/a", "o/a"], [], "Two models are named 'o/a'"),
        (["o/a"], [""], "--alias takes a name"),
        (["o/a"], ["a\x1b[2J"], "--alias takes a name"),
    ],
)
def test_bad_names(models, aliases, message):
    with pytest.raises(UsageError, match=message):
        model_names(models, aliases)


def test_every_model_is_checked_at_the_start(reciter, tmp_path):
    with pytest.raises(ModelError, match="No such path exists: /no/such/model"):
        offer({"a": str(reciter), "b": "/no/such/model"}, config_of(), ReplyDefaults())
    with pytest.raises(ModelError, match="holds no weights"):
        offer({"a": str(reciter), "b": str(tmp_path)}, config_of(), ReplyDefaults())
    with pytest.raises(UsageError, match=re.escape(f"{reciter} cannot be served. --draft mtp")):
        offer({"a": str(reciter), "b": str(reciter)}, replace(config_of(), draft="mtp"), ReplyDefaults())


def test_an_idle_model_leaves_nothing_and_its_conversation_resumes(reciter, runtime, monkeypatch, tmp_path):
    def state():
        return local.get("/status")[2]["state"]

    def threads():
        return {each for each in threading.enumerate() if not each.name.startswith("parser")}

    body = {"messages": [{"role": "user", "content": "Hello " * 20}], "max_tokens": 2, "temperature": 0}
    body["response_format"] = {"type": "json_object"}
    named = {"a": str(reciter)}
    with serving(named, runtime, monkeypatch, idle_unload_s=0.05, prompt_cache=tmp_path) as local:
        before = threads()
        turn = local.service.models.take_turn(local.service.models.offered[0])
        first = local.post(CHAT, body)[2]
        loaded = turn.model.runtime
        parts = [loaded, loaded.engine, loaded.input_processor.grammars, loaded.input_processor.tokenizer]
        parts = list(map(weakref.ref, parts))
        del loaded
        local.service.models.end_turn(turn)
        wait_until(lambda: state() == "unloaded")
        gc.collect()
        assert [part() for part in parts] == [None] * 4
        wait_until(lambda: threads() <= before, 30)

        second = local.post(CHAT, body)[2]
        assert second["choices"] == first["choices"]
        assert (
            second["usage"]["prompt_tokens_details"]["cached_tokens"] == first["usage"]["prompt_tokens"] - 1
        )
        assert b"offload_generated_tokens_total 4.0" in local.get("/metrics")[2]


def test_a_model_that_fails_goes_or_changes_between_loads(reciter, runtime, monkeypatch, tmp_path):
    def ask(name):
        return local.post(CHAT, {"model": name, "messages": HELLO, "temperature": 0})[2]

    def fail(*_):
        raise OffloadError("The drive failed.")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "HubRepo", lambda repo: pytest.fail(f"{repo} was looked for on the hub"))
    folder = shutil.copytree(reciter, tmp_path / "models" / "mine")
    with serving({"a": "models/mine", "b": str(reciter)}, runtime, monkeypatch) as local:
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "execute", fail)
            assert ask("a")["error"]["message"] == "The drive failed." and local.get("/health")[0] == 503
        assert ask("b")["choices"][0]["message"]["content"] == ANSWER and local.get("/health")[0] == 200

        shutil.rmtree(folder)
        assert "models/mine is no longer on this machine" in ask("a")["error"]["message"]
        folder.mkdir()
        save_reciter(folder, SWITCHED_TEMPLATE)
        assert ask("a")["choices"][0]["message"]["content"] == ANSWER
        assert local.get("/props")[2]["chat_template"] == SWITCHED_TEMPLATE


def test_defaults_for_reasoning_yield_to_requests_and_to_models(runtime, monkeypatch, tmp_path, caplog):
    named = {}
    for name, template in ("switched", SWITCHED_TEMPLATE), ("base", None):
        (tmp_path / name).mkdir()
        named[name] = str(save_reciter(tmp_path / name, template))

    def reasoning(**fields):
        body = {"model": "switched", "messages": HELLO, "temperature": 0} | fields
        return local.post(CHAT, body)[2]["choices"][0]["message"].get("reasoning_content")

    with serving(named, runtime, monkeypatch, defaults=ReplyDefaults(think="off"), context=5000) as local:
        assert (reasoning(), reasoning(enable_thinking=True)) == (None, REASONING)
        assert local.post(TEXT, {"model": "base", "prompt": "x", "max_tokens": 1})[0] == 200
        assert local.get("/status")[2]["context"] == 1024
    assert "base cannot follow --think" in caplog.text

    with serving(named, runtime, monkeypatch, defaults=ReplyDefaults(think_budget=0)) as local:
        assert (reasoning(), reasoning(think_budget=9), reasoning(think_budget=-1)) == (
            None,
            *[REASONING] * 2,
        )

    with (
        serving(named, runtime, monkeypatch, defaults=ReplyDefaults(think="on")) as local,
        anthropic.Anthropic(base_url=local.url, api_key="none") as client,
    ):
        for fields, kinds in ({}, ["thinking", "text"]), ({"thinking": {"type": "disabled"}}, ["text"]):
            reply = client.messages.create(model="switched", messages=HELLO, max_tokens=99, **fields)
            assert [block.type for block in reply.content] == kinds
            counted = client.messages.count_tokens(model="switched", messages=HELLO, **fields)
            assert counted.input_tokens == reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_a_default_schema_yields_to_a_request(reciter, runtime, monkeypatch):
    def content(**fields):
        body = {"messages": HELLO, "temperature": 0, "max_tokens": 30} | fields
        return local.post(CHAT, body)[2]["choices"][0]["message"]["content"]

    defaults = ReplyDefaults(schema={"const": 7})
    with serving({"a": str(reciter)}, runtime, monkeypatch, defaults=defaults) as local:
        assert (content().strip(), content(response_format={"type": "text"})) == ("7", ANSWER)


def test_one_model_must_follow_the_defaults(tmp_path):
    (offered,) = offer({"a": str(save_reciter(tmp_path, None))}, config_of(), ReplyDefaults(think="on"))
    with pytest.raises(UsageError, match="no chat template"), offered.open():
        pass


@pytest.mark.full
def test_a_template_is_for_one_model(reciter, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(SWITCHED_TEMPLATE)
    with ServerProcess(reciter, SMOL, "--chat-template", template) as served:
        assert served.wait() == 2 and "Serve that model alone" in served.log
    flags = "--chat-template", template, "--think", "off", "--alias", "mine"
    with ServerProcess(reciter, *flags) as served, client_of(served.url) as client:
        reply = client.chat.completions.create(model="any", messages=HELLO, temperature=0)
        assert (reply.model, reply.choices[0].message.to_dict()) == (
            "mine",
            {"role": "assistant", "content": ANSWER},
        )


@pytest.mark.full
@on_linux
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_broken_first_model_and_a_signal_during_a_load(reciter, tmp_path, sent, status):
    broken = shutil.copytree(reciter, tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{")
    with ServerProcess(broken, SMOL) as served, contextlib.ExitStack() as stack:
        assert call(served.url, "GET", "/status")[2]["state"] == "unloaded"
        assert "broken cannot be loaded" in served.log
        answers = []
        body = {"model": SMOL, "prompt": "x"}
        asking = threading.Thread(target=lambda: answers.append(call(served.url, "POST", TEXT, body)[0]))
        asking.start()
        stack.callback(asking.join)
        wait_until(lambda: f"Loading {SMOL}" in served.log)
        served.process.send_signal(sent)
        assert served.wait() == status and "Traceback" not in served.log
    assert answers == [503]


@on_linux
@pytest.mark.parametrize("num_switches", [2, pytest.param(50, marks=pytest.mark.full)])
def test_switching_keeps_the_budget_the_plan_and_the_conversations(tmp_path, num_switches):
    budget_mib = 480
    flags = ["--ram", f"{budget_mib}M", "--threads", "2", "--device", "cpu", "--prompt-cache", tmp_path]
    visits = {"smol": [], "gpt2": []}
    with ServerProcess(SMOL, GPT2, "--alias", "smol", "--alias", "gpt2", *flags) as served:
        process = psutil.Process(served.process.pid)
        for index in range(num_switches + 1):
            name = list(visits)[index % 2]
            body = {"model": name, "prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
            reply = call(served.url, "POST", TEXT, body)[2]
            status = call(served.url, "GET", "/status")[2]
            visits[name].append(
                {
                    "text": reply["choices"][0]["text"],
                    "cached": reply["usage"]["prompt_tokens_details"]["cached_tokens"],
                    "context": status["context"],
                    "weights": status["tiers"]["cpu"]["weight_bytes"],
                    "resident": process.memory_info().rss,
                    "threads": process.num_threads(),
                    "files": process.num_fds() - len(process.net_connections()),
                }
            )
            assert status["model"] == name and status["tiers"]["disk"]["weight_bytes"]
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    print(
        f"Peak: {int(peak[1]) / 1024:.1f} MiB",
        *(f"{name}: {each}" for name, each in visits.items()),
        sep="\n",
    )
    assert int(peak[1]) <= budget_mib * 1024
    for text, (first, *later) in zip((" Paris.", " the capital"), visits.values(), strict=True):
        assert (first["text"], first["cached"]) == (text, 0)
        for visit in later:
            second = later[0]  # By then the process has both models' kernels.
            assert (visit["text"], visit["cached"]) == (text, 4)
            assert visit["context"] >= 0.99 * first["context"]
            assert visit["weights"] >= second["weights"] - 10 * MIB  # GPT-2's smallest unit takes 9 MiB.
            assert visit["resident"] <= second["resident"] + 10 * MIB
            assert visit["threads"] <= first["threads"] and visit["files"] <= second["files"] + 1
