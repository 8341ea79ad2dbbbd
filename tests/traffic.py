"""Requests driven through one engine, step by step, and what each should give."""

import contextlib
import dataclasses
import random

import numpy as np
import pytest

from offload.config import EngineConfig
from offload.engine.speculative import speculator
from offload.loader import planning
from offload.memory.kv_layout import KVCapacity
from offload.ops.pages import pages_for
from offload.outputs import Finished, Logprobs
from offload.runtime import Runtime
from offload.sampling_params import InternalParams
from tests import tiny

SAMPLED = {"temperature": 1.0, "seed": 3, "ignore_eos": True}
LETTERS = {each: -100 for each in range(len(tiny.TOKENS)) if each not in range(64, 90)}  # as a logit bias


@contextlib.contextmanager
def open_runtime(model, *, change=None, contexts=None, sequences=8, **keywords):
    """In float32, and with no draft unless one is named.

    `change` alters the plan. With `contexts`, the cache holds just so many.
    """
    make_plan = planning.make_plan

    def planned(*arguments):
        plan = make_plan(*arguments)
        if contexts:
            most = KVCapacity(int(contexts * pages_for(plan.context)), sequences)
            plan = dataclasses.replace(plan, placer=dataclasses.replace(plan.placer, max_capacity=most))
        return change(plan) if change else plan

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "make_plan", planned)
        settings = EngineConfig.from_keywords(
            **{"dtype": "float32", "context": 256, "draft": "none", **keywords}
        )
        runtime = Runtime(model, dataclasses.replace(settings, with_extras=True))
    with contextlib.closing(runtime):
        yield runtime


def set_prompt_cache(runtime, prompt_cache):
    """Swap the prompt cache, and drop the prefixes in memory, as a restart would."""
    engine = runtime.engine
    engine._kv_manager.release_prefixes()
    engine._prompt_cache = prompt_cache
    engine._prefix_cache._disk_entries = prompt_cache.own_entries


def submit(runtime, prompt, background=False, **options):
    extras = InternalParams(num_top_logprobs=0, background=background)
    (sequence,) = runtime.new_sequences(prompt, {**SAMPLED, **options}, extras)
    runtime.engine.submit(sequence)
    return sequence


def finish(runtime, *sequences):
    """The reply of each, once the engine is idle."""
    while not runtime.engine.idle:
        runtime.engine.step()
    for sequence in sequences:
        if not isinstance(sequence.outbox[-1], Finished):
            raise sequence.outbox[-1]
    return [sequence.outbox[-1].reply for sequence in sequences]


def ask(runtime, prompt, **options):
    return finish(runtime, submit(runtime, prompt, **options))[0]


def logprobs(sequence):
    return [
        each.logprob for event in sequence.outbox if isinstance(event, Logprobs) for each in event.logprobs
    ]


def assert_exact(model, sequence):
    """Its tokens have the probabilities that transformers gives them. Any wrong state would show."""
    token_ids, count = sequence.transcript.token_ids.tolist(), len(sequence.prompt_ids)
    logits = tiny.reference_logits(model, token_ids)[count - 1 : -1, : len(tiny.TOKENS)].astype(np.float64)
    expected = logits[range(len(logits)), token_ids[count:]] - np.log(np.exp(logits).sum(1))
    found = logprobs(sequence)
    assert len(found) == len(expected) or sequence.cancelled
    np.testing.assert_allclose(found, expected[: len(found)], atol=5e-4)


def draw_start(rng, earlier):
    """For a prompt: mostly all of a recent request, its prompt, or some of its tokens. Otherwise nothing."""
    if not (earlier and rng.random() < 0.85):
        return []
    sequence = rng.choice(earlier[-4:])
    token_ids = sequence.transcript.token_ids.tolist()
    return token_ids[: rng.choice([len(token_ids), len(sequence.prompt_ids), rng.randrange(len(token_ids))])]


def play(runtime, seed, count, **options):
    """Overlapping requests that repeat, continue and branch from earlier ones. Some are cancelled."""
    rng, sequences = random.Random(seed), []
    for number in range(count):
        prompt = draw_start(rng, sequences)
        prompt += tiny.random_ids(rng.choice([0, 1, 5, 40, 70]) if prompt else 90, seed=seed + number)
        limit, background = rng.choice([1, 3, 20, 45]), rng.random() < 0.3
        sequences.append(
            submit(
                runtime, prompt[: runtime.context - 2], background, max_tokens=limit, seed=number, **options
            )
        )
        for _ in range(rng.choice([0, 1, 2, 10, 60])):
            runtime.engine.step()
        if rng.random() < 0.2:
            runtime.engine.cancel(rng.choice(sequences[-3:]))
    finish(runtime, *(sequence for sequence in sequences if not sequence.cancelled))
    return sequences


def check_for_free(patch):
    """As if sweeps waited for the disk, and drafting took next to no time."""
    patch.setattr(speculator, "verify_times", lambda *most: [1e3 + n for n in range(most[-1] + 1)])


@pytest.fixture
def free_checking(monkeypatch):
    check_for_free(monkeypatch)
