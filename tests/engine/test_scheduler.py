"""Which requests share a sweep, which wait, and which are preempted."""

import numpy as np
import pytest

from offload.engine import scheduler
from offload.executor.runner import Runner
from offload.outputs import Finished, Logprobs
from offload.sampling_params import InternalParams
from tests import tiny
from tests.traffic import ask, assert_exact, finish, open_runtime, submit


@pytest.fixture
def batches(monkeypatch):
    seen = []
    run = Runner.execute
    monkeypatch.setattr(
        Runner, "execute", lambda self, batch, *rest: seen.append(batch) or run(self, batch, *rest)
    )
    return seen


def has_ended(sequence):
    return bool(sequence.outbox) and isinstance(sequence.outbox[-1], Finished)


def test_replies_without_a_limit_share_sweeps_until_the_cache_is_full(tiny_model, batches):
    folder, model = tiny_model("llama")
    with open_runtime(folder, context=704, contexts=1) as runtime:
        sequences = [submit(runtime, tiny.random_ids(20, seed)) for seed in range(2)]
        replies = finish(runtime, *sequences)
    assert [reply.usage.completion_tokens for reply in replies] == [684, 684]
    assert sum(len(batch.segments) == 2 for batch in batches) > 250
    for sequence in sequences:
        assert_exact(model, sequence)


def test_prefill_chunks_shorten_while_a_sequence_is_decoding(llama_folder, tmp_path, batches):
    policy = tmp_path / "policy.toml"
    policy.write_text("sweep.micro_batch_tokens = 128")
    with open_runtime(llama_folder, context=1024, policy=policy) as runtime:
        ask(runtime, tiny.random_ids(512), max_tokens=1)
        alone = max(map(len, batches))
        runtime._engine._runner.costs.mixed_chunk_tokens = 32
        decoding = submit(runtime, [1], max_tokens=200)
        while not decoding.stop_checker.token_ids:
            runtime.engine.step()
        batches.clear()
        ask(runtime, tiny.random_ids(512, 1), max_tokens=1)
    assert alone == 128 and 16 < max(map(len, batches)) <= 32
    assert all(batch.segments[0].sequence is decoding for batch in batches)


def test_a_foreground_request_preempts_those_in_the_background(tiny_model):
    folder, model = tiny_model("qwen3_5")
    with open_runtime(folder, contexts=1, sequences=1) as runtime:
        titles = [
            submit(runtime, tiny.random_ids(30, seed), background=True, max_tokens=40) for seed in range(2)
        ]
        while len(titles[0].stop_checker.token_ids) < 5:
            runtime.engine.step()
        chat = submit(runtime, tiny.random_ids(30, 9), max_tokens=10)
        while not has_ended(chat):
            runtime.engine.step()
        assert [len(title.stop_checker.token_ids) for title in titles] == [5, 0]
        finish(runtime, *titles)
    for sequence in (*titles, chat):
        assert_exact(model, sequence)


def test_the_background_does_not_starve(llama_folder):
    with open_runtime(llama_folder, contexts=1, sequences=1) as runtime:
        title = submit(runtime, [1], background=True, max_tokens=20)
        chats = [submit(runtime, [2], max_tokens=5)]
        while not has_ended(title):
            if chats[-1].stop_checker.token_ids:
                chats.append(submit(runtime, [2], max_tokens=5))
            runtime.engine.step()
            assert runtime.engine.status.num_sweeps < 2 * scheduler._BACKGROUND_DELAY_SWEEPS
        assert sum(map(has_ended, chats)) > 10


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_prompt_logprobs_cover_the_whole_prompt_even_if_it_is_cached(tiny_model, name):
    folder, model = tiny_model(name)
    prompt = tiny.random_ids(200)
    logits = tiny.reference_logits(model, prompt)[:-1, : len(tiny.TOKENS)]
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    with open_runtime(folder) as runtime:
        ask(runtime, prompt, max_tokens=1)
        (sequence,) = runtime.new_sequences(
            prompt, {"max_tokens": 1}, InternalParams(2, prompt_logprobs=True)
        )
        events = [event for event in runtime.events(sequence) if isinstance(event, Logprobs)]
    scores = [score for event in events if event.is_prompt for score in event.logprobs]
    assert [score.token_id for score in scores] == prompt[1:] and not events[-1].is_prompt
    np.testing.assert_allclose(
        [score.logprob for score in scores], expected[range(199), prompt[1:]], atol=5e-4
    )
    assert [score.top[0][0] for score in scores] == expected.argmax(1).tolist()


def test_the_status_tells_of_a_failure_until_a_sweep_works(llama_folder, monkeypatch):
    with open_runtime(llama_folder) as runtime:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Runner, "execute", lambda *_: 1 / 0)
            ask(runtime, [1, 2])
        assert runtime.engine.status.failure == "division by zero"
        ask(runtime, [1, 2], max_tokens=3)
        status = runtime.engine.status
    assert (status.failure, status.num_sweeps, status.generated_tokens, status.num_running) == (None, 3, 3, 0)
