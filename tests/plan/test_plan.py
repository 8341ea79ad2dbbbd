"""Plans for a 32B model that exists only as a description."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offload import BudgetError, UsageError
from offload.device.limits import Limits
from offload.plan import Request, chunk_tokens, make_plan, ram_budget
from offload.sizes import GIB, MIB, parse_size
from offload.spec.families import build_spec
from offload.spec.pages import PageLayout
from offload.spec.placement import footprint
from offload.spec.tensors import F16, F32, Q4_K, TensorInfo


def large_spec():
    shapes = {"token_embd": (151936, 5120), "output": (151936, 5120), "output_norm": (5120,)}
    layer = {"attn_norm": (5120,), "ffn_norm": (5120,), "attn_q": (5120, 5120), "attn_output": (5120, 5120)}
    layer |= dict.fromkeys(["attn_k", "attn_v"], (1024, 5120)) | {"ffn_down": (5120, 27648)}
    layer |= dict.fromkeys(["ffn_gate", "ffn_up"], (27648, 5120))
    shapes |= {f"blk.{n}.{name}": shape for n in range(64) for name, shape in layer.items()}
    tensors = {
        f"{name}.weight": TensorInfo(name, Path(), 96, shape, Q4_K if len(shape) == 2 else F32)
        for name, shape in shapes.items()
    }
    sizes = {
        "embedding_length": 5120,
        "feed_forward_length": 27648,
        "block_count": 64,
        "context_length": 32768,
    }
    sizes |= {"attention.head_count": 40, "attention.head_count_kv": 8}
    return build_spec({"general.architecture": "llama", **sizes}, tensors, is_gguf=True)


SPEC = large_spec()
REQUEST = Request(8 * GIB, 200 * MIB, PageLayout.of(SPEC, F16), lambda tokens: tokens * 50_000)


def plan_for(ram_nbytes, context=None):
    return make_plan(SPEC, replace(REQUEST, ram_nbytes=ram_nbytes, context=context))


@settings(max_examples=150, deadline=None)
@given(st.integers(300, 30_000), st.none() | st.integers(1, 32768), st.floats(0, 1))
def test_nothing_overlaps_and_all_fits_however_full_the_context(ram_mib, context, fullness):
    try:
        plan = plan_for(ram_mib * MIB, context)
    except BudgetError as error:
        enough = parse_size(re.search(r"--ram (\w+)", str(error))[1])
        assert enough > ram_mib * MIB and plan_for(enough, context)
        with pytest.raises(BudgetError):
            plan_for(enough - 16 * MIB, context)
        return
    assert plan.arena_nbytes + REQUEST.process_nbytes < ram_mib * MIB
    assert plan.context == (context or plan.context) and plan.num_pages * 32 >= plan.context
    kv_nbytes = round(fullness * plan.num_pages) * plan.layout.page_nbytes
    placement = plan.place(kv_nbytes)
    spans = [(home, footprint(unit)) for unit, home in placement.homes.items()]
    spans += [(buffer, max(footprint(*stage) for stage in SPEC.stages)) for buffer in placement.buffers]
    assert all(start % 4096 == 0 for start, _ in spans)
    spans = sorted([(0, plan.ledger["shared"].start + kv_nbytes), *spans, (plan.arena_nbytes, 0)])
    assert all(start + nbytes <= following for (start, nbytes), (following, _) in itertools.pairwise(spans))
    assert bool(placement.buffers) == (len(placement.homes) < len(SPEC.units))


@pytest.mark.parametrize("ram_gib", [2, 4, 8, 12, 16])
def test_the_budget_is_used_and_resident_layers_are_spread(ram_gib):
    plan = plan_for(ram_gib * GIB, 1024)
    placement = plan.place(0)
    used = footprint(*placement.homes) + len(placement.buffers) * plan.residency.buffer_nbytes
    assert used + REQUEST.process_nbytes > 0.9 * ram_gib * GIB
    resident = [feed_forward in placement.homes for _, feed_forward in SPEC.layers]
    rarer = min(sum(resident), 64 - sum(resident))
    assert max(len(list(run)) for _, run in itertools.groupby(resident)) <= 2 * 66 / rarer


def test_a_growing_cache_displaces_weights_without_moving_many():
    plan = plan_for(8 * GIB)
    before, after = plan.place(0).homes, plan.place(GIB).homes
    assert 0.7 * GIB < footprint(*before) - footprint(*after) < 1.3 * GIB
    assert (
        footprint(*(unit for unit in after if before.get(unit) != after[unit])) < plan.residency.buffer_nbytes
    )


def test_the_default_context_is_the_most_that_fits():
    assert plan_for(12 * GIB).context == 32768
    context = plan_for(4 * GIB).context
    assert 8192 < context < 16384
    with pytest.raises(BudgetError, match="lower --context"):
        plan_for(4 * GIB, context + 1024)
    with pytest.raises(UsageError, match=r"40000 .* 32768"):
        plan_for(64 * GIB, 40000)


def test_a_chunk_is_just_long_enough_to_hide_the_reads():
    plan = plan_for(8 * GIB, 1024)
    assert chunk_tokens(plan, read_s=0, token_s=0.01) == plan.micro_batch_tokens
    assert 600 <= chunk_tokens(plan, read_s=6, token_s=0.01) < 900
    assert chunk_tokens(plan, read_s=1e4, token_s=0.01) == plan.max_sweep_tokens


def test_the_budget_follows_the_machine(caplog):
    limits = Limits(total_nbytes=16 * GIB, free_nbytes=10 * GIB, num_cores=4)
    assert ram_budget(None, limits, process_nbytes=GIB) == 10 * GIB
    assert ram_budget(16 * GIB, limits, GIB) == 16 * GIB and not caplog.messages
    assert ram_budget(64 * GIB, limits, GIB) == 10 * GIB and "16.0 GiB" in caplog.text
