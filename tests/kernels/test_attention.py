"""Paged attention and its indexer against the torch reference."""

from dataclasses import replace

import numpy as np
import pytest

from offload.kernels.interface import AttentionWeights, IndexWeights, Lookup, PagedBatch
from offload.kernels.reference import ReferenceKernels
from offload.spec.batch import Batch, Segment
from offload.spec.mixers import Heads, Indexer
from offload.spec.pages import PAGE_TOKENS, PageLayout
from offload.spec.rope import Rope
from offload.spec.tensors import BF16, F16, F32
from tests.kernels.operands import random_norm, randoms

TOLERANCES = {F32: 2e-5, F16: 2e-3, BF16: 2e-2}
TREE = [-1, 0, 0, 1, -1, 3, 2, 5, 4, 7, 9, 10]
BATCHES = [
    [Segment("a", 0, [0] * 290), Segment("b", 0, [0] * 3)],
    [Segment("a", 290, [0]), Segment("b", 3, [0] * 40)],
    [Segment("a", 291, [0] * len(TREE), parents=TREE), Segment("b", 43, [0])],
    [Segment("a", 291, [0])],
]
NOBODYS = 24  # a page of NaN


def weights_of(num_heads, num_kv_heads, head_dim, *, rope=None, normed=False, sinks=False, **others):
    rope = {"pairs": head_dim // 2, "amplitude": 1.1, **(rope or {})}
    rope = Rope(np.geomspace(1, 1e-3, rope.pop("pairs"), dtype=np.float32), **rope)
    spec = replace(Heads.sample(num_heads, num_kv_heads, head_dim), rope=rope, **others)
    norms = (random_norm(head_dim, seed) if normed else None for seed in (1, 2))
    return AttentionWeights(spec, rope.frequencies, *norms, randoms(num_heads) + 2 if sinks else None)


def micro_batches(layout):
    """Over scattered pages, where unwritten slots hold NaN, as do pages that a window has left."""
    pages = np.full((NOBODYS + 1, *layout.shape), 0xFF, np.uint8)
    tables = np.random.default_rng(0).permutation(NOBODYS).astype(np.int32).reshape(2, -1)
    for batch in map(Batch.pack, BATCHES):
        for table, segment in zip(tables, batch.segments, strict=False):
            table[: max(segment.num_past + 1 - (layout.window or 1000), 0) // PAGE_TOKENS] = NOBODYS
        for first in range(0, len(batch), 100):
            yield (
                PagedBatch(batch, layout, pages, Lookup.of(batch, tables)),
                first,
                min(len(batch) - first, 100),
            )
    assert (pages[NOBODYS] == 0xFF).all()


def check_attention(cpu, weights, format, choose=lambda *_: None):
    spec, results = weights.spec, []
    for kernels in (cpu, ReferenceKernels()):
        outs = []
        for paged, first, count in micro_batches(PageLayout.of(spec, format)):
            outs.append(np.empty((count, spec.output_size), np.float32))
            chosen = choose(paged.batch.positions[first : first + count, None])
            kernels.attend(randoms(count, spec.input_size), weights, paged, first, outs[-1], chosen)
        results.append(np.concatenate(outs))
    assert np.isfinite(results[0]).all()
    np.testing.assert_allclose(*results, atol=TOLERANCES[format])


CASES = {
    "plain": weights_of(2, 2, 64),
    "normed": weights_of(14, 2, 36, rope={"interleaved": True}, normed=True, window=270),
    "sinks": weights_of(50, 1, 8, sinks=True, window=5),
    "wide": weights_of(1, 1, 1024, rope={"pairs": 19}, normed=True, normalizes_values=True),
    "growing": weights_of(4, 2, 20, rope={"query_growth": 0.3, "growth_tokens": 50}),
}


@pytest.mark.parametrize("format", TOLERANCES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_attention(cpu, case, format):
    check_attention(cpu, CASES[case], format)


@pytest.mark.parametrize("format", [F32, F16], ids=str)
def test_keys_that_are_values(cpu, format):
    check_attention(cpu, weights_of(20, 1, 72, rope={"pairs": 4}, keys_are_values=True), format)


def test_only_chosen_groups_are_seen(cpu):
    def choose(positions):
        groups = np.arange(101)
        scattered = (randoms(len(positions), len(groups)) > 1) & (
            groups // 25 != 1
        )  # with whole pages unseen
        return (scattered | (groups >= positions // 3)).astype(np.float32)

    check_attention(cpu, weights_of(4, 2, 16, indexer=Indexer(1, 8, 3, 5, None, None)), F32, choose)


@pytest.mark.parametrize(("num_heads", "group_tokens"), [(1, 3), (5, 4)], ids=["with ties", "without"])
def test_selection(cpu, num_heads, group_tokens):
    indexer = Indexer(num_heads, 20, group_tokens, 40, None, None)
    spec, results = weights_of(3, 3, 16, indexer=indexer).spec, []
    weights = IndexWeights(indexer, spec.rope, spec.rope.frequencies, random_norm(20, 1), random_norm(20, 2))
    for kernels in (cpu, ReferenceKernels()):
        marks = []
        for paged, first, count in micro_batches(PageLayout.of(spec, F32)):
            marks.append(np.full((count, 101), np.nan, np.float32))
            kernels.select(randoms(count, indexer.width), weights, paged, first, marks[-1])
        results.append(np.concatenate(marks))
    assert not results[0].all()
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("has_values", [False, True])
def test_moving_a_slot(cpu, has_values):
    layout = PageLayout(2, 40, F16, None, has_values, 6)
    before = np.random.default_rng(0).integers(0, 100, (3, *layout.shape), np.uint8)
    pages, expected = before.copy(), before.copy()
    cpu.move_slot(layout, pages, 70, 31)
    ReferenceKernels().move_slot(layout, expected, 70, 31)
    assert (pages == expected).all() and (pages != before).any()
