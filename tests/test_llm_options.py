"""What Python shares with the server, and asyncio."""

import asyncio
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pydantic
import pytest
import torch

from offload import LLM, BudgetError, Finished, OffloadError, Text, UsageError
from offload.api import runtime
from offload.api.options import CallOptions
from offload.api.runtime import ApiRuntime
from offload.engine.engine import Engine
from offload.entrypoints.protocols.requests import chat_request
from offload.ops.device import Tier
from tests import tiny
from tests.reciter import ANSWER, REASONING, SWITCHED_TEMPLATE, save_reciter

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Hello"}]
PROMPTS = [tiny.random_ids(count, seed=count) for count in (5, 30, 41, 7)]
LONG = {"ignore_eos": True, "max_tokens": 400}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}
    for name in ("left", "right")
]


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    is_ripe: bool


@pytest.fixture
def llm(llama_folder):
    with LLM(llama_folder, dtype="float32", draft="none") as llm:
        yield llm


@pytest.fixture
def reciter(tmp_path):
    with LLM(save_reciter(tmp_path, SWITCHED_TEMPLATE)) as llm:
        yield llm


@pytest.fixture
def without_spare(monkeypatch):
    monkeypatch.setattr(
        ApiRuntime, "has_room_for_grammars", property(lambda self: bool(self.input_processor.grammars))
    )


def test_logprobs_are_those_of_transformers(llm, tiny_model):
    reply = llm.generate(PROMPTS[0], max_tokens=6, ignore_eos=True, temperature=0.5, seed=1, logprobs=3)
    logits = tiny.reference_logits(tiny_model("llama")[1], PROMPTS[0] + reply.token_ids)
    rows = torch.as_tensor(logits)[len(PROMPTS[0]) - 1 : -1, : len(tiny.TOKENS)].log_softmax(-1)
    assert [each.token_id for each in reply.logprobs] == reply.token_ids
    for each, row in zip(reply.logprobs, rows, strict=True):
        assert each.logprob == pytest.approx(row[each.token_id].item(), abs=1e-4)
        assert [top.token_id for top in each.top_logprobs] == row.topk(3).indices.tolist()
        assert [top.logprob for top in each.top_logprobs] == pytest.approx(
            row.topk(3).values.tolist(), abs=1e-4
        )

    same = {
        "max_tokens": 6,
        "ignore_eos": True,
        "temperature": 0.5,
        "seed": 1,
        "logprobs": True,
        "top_logprobs": 3,
    }
    assert llm.generate_many(PROMPTS[:1], **same)[0].logprobs == reply.logprobs
    assert asyncio.run(llm.agenerate(PROMPTS[0], **same)).logprobs == reply.logprobs
    assert list(llm.stream(PROMPTS[0], **same))[-1].reply.logprobs == reply.logprobs
    assert llm.generate(PROMPTS[0], max_tokens=1).logprobs is None


def test_think_switches_reasoning_and_a_budget_ends_it(reciter):
    replies = [reciter.generate(HELLO, think=think) for think in (True, "on", "high", False, "off")]
    assert [reply.reasoning for reply in replies] == [REASONING] * 3 + [""] * 2
    assert {reply.text for reply in replies} == {ANSWER}
    assert not reciter.generate(HELLO, think_budget=0).reasoning


def test_a_pydantic_class_shapes_the_reply_and_parses_it(reciter, caplog):
    reply = reciter.generate(HELLO, response_format=Verdict)
    assert (reply.reasoning, reply.parsed) == (REASONING, Verdict(**json.loads(reply.text)))
    closed = Verdict.model_json_schema() | {"additionalProperties": False}
    as_dict = {"type": "json_schema", "json_schema": {"name": "v", "schema": closed}}
    assert reciter.generate_many([HELLO], response_format=as_dict)[0].parsed == reply.parsed.model_dump()

    class Picky(Verdict):
        @pydantic.model_validator(mode="after")
        def refuse(self):
            raise ValueError("never ripe enough")

    assert reciter.generate(HELLO, response_format=Verdict, max_tokens=6).parsed is None
    refused = reciter.generate(HELLO, response_format=Picky)
    assert (refused.parsed, refused.text) == (None, reply.text)
    assert "cut short" in caplog.text and "never ripe enough" in caplog.text


def test_tool_choice_forces_a_call(reciter):
    named = {"type": "function", "function": {"name": "right"}}
    reply = reciter.generate(HELLO, tools=TOOLS, tool_choice=named, max_tokens=99)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("right", "{}")]
    assert reciter.generate(HELLO, tools=TOOLS, tool_choice="none").text == ANSWER


def test_a_strict_tool_is_enforced_as_in_the_server(reciter):
    def tools(strict):
        return [TOOLS[0], {"type": "function", "function": TOOLS[1]["function"] | {"strict": strict}}]

    def sequence(strict):
        return CallOptions({"tools": tools(strict)}).new_sequence(reciter._runtime, HELLO)

    assert sequence(False).sampler.grammar is None and not reciter._runtime.input_processor.grammars
    served = chat_request({"messages": HELLO, "tools": tools(True)}, ())
    source = sequence(True).sampler.grammar.source
    assert (
        source
        == reciter._runtime.new_sequences(HELLO, served.params, served.extras)[0].sampler.grammar.source
    )
    with pytest.raises(UsageError, match="strict must be"):
        asyncio.run(reciter.agenerate(HELLO, tools=tools("yes")))


def test_bad_options_are_refused_by_name(reciter):
    for prompt, options, message in [
        (HELLO, {"think": "max"}, "think must be"),
        (HELLO, {"think": "low"}, "think is low, but this model has no levels"),
        (HELLO, {"think": True, "chat_template_kwargs": {"enable_thinking": False}}, "both set"),
        ("Raw", {"think": False}, "think needs a prompt that is a list of messages"),
        (HELLO, {"response_format": "json"}, "response_format must be a pydantic class"),
        (HELLO, {"response_format": Verdict.model_json_schema()}, "response_format must be .*json_schema"),
        (HELLO, {"tool_choice": "required"}, "there are no tools"),
        (HELLO, {"logprobs": 21}, "logprobs must be"),
        (HELLO, {"top_logprobs": 2}, "needs logprobs"),
        (HELLO, {"schema": {}}, "no option schema.*response_format"),
    ]:
        with pytest.raises(UsageError, match=message):
            reciter.generate(prompt, **options)
        with pytest.raises(UsageError, match=message):
            asyncio.run(reciter.agenerate(prompt, **options))


def test_making_room_for_the_first_grammar_loses_nothing(tmp_path, without_spare):
    (model := tmp_path / "model").mkdir()
    with LLM(save_reciter(model), ram="8G", trace=tmp_path / "trace.json") as llm:
        first = llm._runtime.engine._plan
        unread = llm.stream(HELLO)
        begun = llm.stream(HELLO)
        next(begun)
        llm.generate(HELLO)
        llm._runtime._blueprint.trace._file.flush()
        traced = (tmp_path / "trace.json").read_text()
        shutil.rmtree(model)
        assert isinstance(llm.generate(HELLO, response_format=Verdict).parsed, Verdict)
        assert [list(stream)[-1].reply.text for stream in (begun, unread)] == [ANSWER] * 2
        second = llm._runtime.engine._plan
    free, less = (plan.request.budgets[Tier.CPU].free_nbytes for plan in (first, second))
    assert (free - less, second.context) == (llm._runtime._grammars_nbytes, first.context)
    assert traced and (tmp_path / "trace.json").read_text().startswith(traced)


def test_threads_and_tasks_go_on_while_room_is_made(tmp_path, without_spare):
    forms = [None, None, Verdict, None, Verdict, None]

    async def tasks():
        return await asyncio.gather(*(llm.agenerate(HELLO, response_format=form) for form in forms))

    def one_by_one():
        return [llm.generate(HELLO, response_format=form) for form in forms]

    with LLM(save_reciter(tmp_path), ram="8G") as llm, ThreadPoolExecutor() as pool:
        jobs = [pool.submit(job) for job in [one_by_one, lambda: asyncio.run(tasks())] * 2]
        for job in jobs:
            for form, reply in zip(forms, job.result(60), strict=True):
                assert isinstance(reply.parsed, form) if form else reply.text == ANSWER


def test_an_llm_that_cannot_make_room_goes_on_without(tmp_path, without_spare, monkeypatch):
    rebuild = runtime.rebuild

    def interrupted(blueprint):
        monkeypatch.setattr(runtime, "rebuild", rebuild)
        rebuild(blueprint)
        raise KeyboardInterrupt

    with LLM(save_reciter(tmp_path), ram="8G") as llm:
        monkeypatch.setattr(runtime, "rebuild", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(HELLO, response_format=Verdict)
        engine = llm._runtime.engine
        llm._runtime._grammars_nbytes = 8 << 30
        with pytest.raises(BudgetError, match="strict tools take 8"):
            llm.generate(HELLO, response_format=Verdict)
        assert llm.generate(HELLO).text == ANSWER and llm._runtime.engine is engine


@pytest.mark.full
def test_the_budget_holds_through_that_second_plan():
    schema = Verdict.model_json_schema() | {"additionalProperties": False}
    code = f"""if True:
        import offload
        with offload.LLM({SMOL!r}, ram="420M", context=2048) as llm:
            first = llm._runtime.engine._plan
            llm.generate({HELLO}, max_tokens=4)
            form = {{"type": "json_schema", "schema": {schema}}}
            reply = llm.generate({HELLO}, response_format=form)
            is_new = llm._runtime.engine._plan is not first
            print(is_new, ",".join(reply.parsed), reply.stats.peak_ram_bytes)"""
    is_reloaded, keys, peak = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert (is_reloaded, keys) == ("True", "colour,is_ripe")
    assert int(peak) <= 420 * 2**20


def test_tasks_share_sweeps_on_another_thread(llm, monkeypatch):
    options = {"ignore_eos": True, "max_tokens": 40, "cache_prompt": False}
    expected = [llm.generate(prompt, **options).text for prompt in PROMPTS * 3]
    threads = set()
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: threads.add(threading.current_thread()) or step(self))

    async def streamed(prompt):
        return "".join(
            [event.text async for event in llm.astream(prompt, **options) if isinstance(event, Text)]
        )

    async def whole(prompt):
        return (await llm.agenerate(prompt, **options)).text

    async def main():
        return await asyncio.gather(*map(streamed, PROMPTS), *map(whole, PROMPTS * 2))

    before = llm._runtime.engine.status.num_sweeps
    assert asyncio.run(main()) == expected
    assert llm._runtime.engine.status.num_sweeps - before < 4 * 40  # One by one, they would take 12 times 40.
    assert threading.main_thread() not in threads


@pytest.mark.parametrize("how", ["cancel", "break", "close"])
def test_an_async_request_ends_with_its_task(llm, how):
    began = threading.Event()
    go_on = threading.Event()

    def hold(_):  # The engine waits here while the event loop runs.
        began.set()
        go_on.wait(60)

    async def leave():
        async for _ in llm.astream(PROMPTS[0], stop_when=hold, **LONG):
            await asyncio.to_thread(began.wait)
            break

    async def main():
        task = asyncio.create_task(
            leave() if how == "break" else llm.agenerate(PROMPTS[0], stop_when=hold, **LONG)
        )
        await asyncio.to_thread(began.wait)
        if how == "cancel":
            task.cancel()
        elif how == "close":
            go_on.set()
            llm.close()
        (outcome,) = await asyncio.gather(task, return_exceptions=True)
        for _ in range(3):  # asyncio closes an abandoned generator in a task of its own.
            await asyncio.sleep(0)
        go_on.set()
        await asyncio.to_thread(llm._driver.join)
        return outcome

    engine = llm._runtime.engine
    outcome = asyncio.run(main())
    assert type(outcome) is {"cancel": asyncio.CancelledError, "break": type(None), "close": UsageError}[how]
    if how != "close":
        assert engine.status.generated_tokens == 1
        assert (
            asyncio.run(llm.agenerate(PROMPTS[1], max_tokens=2, ignore_eos=True)).usage.completion_tokens == 2
        )


def test_no_task_waits_for_ever_when_a_callback_exits(llm):
    async def main():
        with pytest.raises(OffloadError, match="interrupted by SystemExit"):
            await asyncio.wait_for(llm.agenerate(PROMPTS[0], stop_when=sys.exit, **LONG), 60)
        return await llm.agenerate(PROMPTS[1], max_tokens=2, ignore_eos=True)

    assert asyncio.run(main()).usage.completion_tokens == 2


def test_a_request_ends_with_its_event_loop(llm):
    began = threading.Event()
    loop_closed = threading.Event()

    def hold(_):
        began.set()
        loop_closed.wait(60)

    loop = asyncio.new_event_loop()
    task = loop.create_task(llm.agenerate(PROMPTS[0], stop_when=hold, **LONG))
    loop.run_until_complete(asyncio.to_thread(began.wait))
    loop.close()
    loop_closed.set()
    llm._driver.join()
    assert llm._runtime.engine.status.generated_tokens == 1
    with pytest.raises(RuntimeError, match="loop is closed"):  # The garbage collector would only warn.
        task.get_coro().throw(asyncio.CancelledError())


def test_one_tasks_error_spares_the_others(llm):
    async def main():
        calls = llm.agenerate(PROMPTS[0], stop_when=lambda _: 1 / 0), llm.agenerate([]), last(PROMPTS[1])
        return await asyncio.gather(*calls, return_exceptions=True)

    async def last(prompt):
        return [event async for event in llm.astream(prompt, max_tokens=3)][-1]

    assert list(map(type, asyncio.run(main()))) == [ZeroDivisionError, UsageError, Finished]
