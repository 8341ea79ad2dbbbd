"""The time to sample one token from a large vocabulary. It needs no model."""

import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.rows import Row
from offload.engine.sampling.penalties import Penalties
from offload.engine.sampling.sampler import Sampler, make_sampler_chain
from offload.engine.sampling.stopping import StopChecker, StopConditions
from offload.parsers.parser import ReplyParser, TextCursor
from offload.tokenizer.tokenizer import Detokenizer

_VOCAB_SIZE = 248_000
_USUAL = {"top_k": 40, "top_p": 0.95}
_SETTINGS: list[tuple[str, dict[str, Any], float | None]] = [  # each with its limit in ms
    ("`top_k` 40 and `top_p`", _USUAL, 1),
    (
        "The same, with `min_p` and `repetition_penalty`",
        {**_USUAL, "min_p": 0.05, "repetition_penalty": 1.1},
        1,
    ),
    ("No filter", {}, 2),
    ("Only `top_p`", {"top_p": 0.95}, 2),
    ("Only `min_p`", {"min_p": 0.05}, 2),
    ("Only `typical_p`", {"typical_p": 0.95}, None),
]


def sampling(bench: Bench) -> Iterator[Row]:
    """Sampling one token of 248,000, from peaked logits or flat ones, whichever is slower."""
    rng = np.random.default_rng(0)
    flat = rng.standard_normal(_VOCAB_SIZE, np.float32)
    peaked = 2 * flat
    peaked[rng.choice(_VOCAB_SIZE, 50)] = 24 - 3 * np.log(np.arange(1, 51))
    prompt_ids = rng.integers(_VOCAB_SIZE, size=1000, dtype=np.int32)
    for name, filters, limit_ms in _SETTINGS:
        params = {"temperature": 0.7, **filters}
        penalties = Penalties(params, prompt_ids, _VOCAB_SIZE, bytes)
        sampler = Sampler(make_sampler_chain({}, params), len(prompt_ids), penalties)
        seconds = max(
            min(timeit.repeat(partial(sampler, logits, _empty_reply()), number=1, repeat=200))
            for logits in (peaked, flat)
        )
        yield Row(name, "ms", 1000 * seconds, target=(None, limit_ms))


def _empty_reply() -> StopChecker:
    parser = ReplyParser(lambda cursor, output: (None for _ in ()), TextCursor())  # It is never fed.
    return StopChecker(StopConditions(max_tokens=1), Detokenizer(bytes, (), prefix_space=False), parser)
