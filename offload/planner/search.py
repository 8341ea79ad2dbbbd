"""Choosing the context, and the tuning that the cost model finds fastest."""

import bisect
import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from offload.errors import BudgetError, UsageError
from offload.layers.model import ModelSpec
from offload.memory.kv_layout import KVCapacity
from offload.memory.placement import Split
from offload.ops.batch import MAX_CPU_TOKENS
from offload.ops.device import Tier
from offload.ops.pages import PAGE_TOKENS, pages_for
from offload.planner import ledger
from offload.planner.draft import DraftPlan
from offload.planner.forecast import MAX_NODES, drafted, forecast, sustained_s
from offload.planner.hardware import Hardware
from offload.planner.placer import NoRoom
from offload.planner.plan import Plan
from offload.planner.policy import LARGEST_MICRO_BATCH, Policy
from offload.planner.request import PlanRequest, Tuning, Workload
from offload.sizes import MIB, format_size

_MIN_DEFAULT_CONTEXT = 256
_CONTEXT_SHARE = 0.05  # of RAM, the most that a default context may set aside for prompts that may never come
_DRIFT_NBYTES = 8 * MIB  # between two runs, added to a suggested budget

_MICRO_BATCHES = (16, 32, 64, 128, 256, 512, LARGEST_MICRO_BATCH)
_SWEEPS = tuple(16 << n for n in range(11))
_DEPTHS = (1, 2, 3, 4, 6)
_DRAFTING_DEPTHS = (*_DEPTHS, 8, 12)  # reads go on while the draft runs
_SEQUENCES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_MIN_GAIN = 0.002  # less is not worth memory
_CLEAR_GAIN = 0.05  # what is worth making each reply wait for more others, or the host wait for each layer
_JOB_GAIN = 0.01  # nobody waits for one reply of a job, but those in flight are lost if it is stopped
# Whatever the workload, long prompts come too: reading them 5% faster is worth 1% of its time.
_LONG_PROMPT_TOKENS, _LONG_PROMPT_WEIGHT = 8192, 0.2


def check_context(spec: ModelSpec, context: int | None) -> None:
    if context and context > spec.max_context:
        raise UsageError(f"A context of {context} tokens is over the model's limit of {spec.max_context}.")


def fitting_context(request: PlanRequest) -> int:
    """Needs no rates. Refuses a request that no plan can meet, and says what would do."""
    spec, policy, lean = request.spec, request.policy, _leanest(request)
    if Tier.GPU not in request.budgets and (use := next(policy.gpu_uses(), None)):
        raise UsageError(f"The policy {use}, but no GPU is in use. Move that part to the CPU or the disk.")
    check_context(spec, request.context)
    limit = request.context or request.context_cap or spec.max_context
    wanted = 0 if policy.num_requests else (policy.prompt_tokens or 1) + (policy.max_tokens or 1)
    if wanted > limit and (policy.prompt_tokens or policy.max_tokens):
        raise UsageError(
            f"The workload's {wanted} tokens of prompt and reply are over the context of {limit}."
        )
    least = request.context or min(limit, max(_MIN_DEFAULT_CONTEXT, wanted))
    if tier := _short_tier(request, lean, least):
        raise _shortfall(request, lean, least, tier)
    ram = request.budgets[Tier.CPU]
    limit = min(
        limit, int((ram.nbytes - ram.process_nbytes) * _CONTEXT_SHARE) // ledger.HEAP_NBYTES_PER_TOKEN
    )
    contexts = range(least // PAGE_TOKENS * PAGE_TOKENS, max(limit, least) + PAGE_TOKENS, PAGE_TOKENS)
    # A longer context must not cost a useful micro-batch, nor room for overlapping requests.
    sizes = _fixed(request, micro_batch_tokens=MAX_CPU_TOKENS, sweep_tokens=8 * MAX_CPU_TOKENS)
    tunings = lean, _consistent(request, replace(lean, **sizes))
    counts = {tuning: _most_sequences(request, tuning, least) for tuning in tunings}

    def clamped(context: int) -> int:
        return max(min(context, limit), least)

    def too_long(context: int) -> bool:
        return any(
            count and _most_sequences(request, tuning, clamped(context)) < count
            for tuning, count in counts.items()
        )

    return clamped(contexts[bisect.bisect(contexts, False, key=too_long) - 1])


def make_plan(request: PlanRequest, hardware: Hardware, draft: DraftPlan | None = None) -> Plan:
    """From the leanest tuning, change one choice at a time for as long as that helps."""
    context = fitting_context(request)

    @functools.cache
    def slowness(tuning: Tuning) -> float:
        try:
            plan = Plan.lay_out(request, tuning, context)
        except NoRoom:
            return float("inf")
        return _slowness(plan, hardware, draft)

    best, before = _with_trees(request, context), None
    least_tokens = best.sweep_tokens
    while best != before:
        before = best
        for change, gain in _changes(request, context):
            candidate = _consistent(request, replace(best, **change))
            if candidate.sweep_tokens >= least_tokens and slowness(candidate) < slowness(best) * (1 - gain):
                best = candidate
    return Plan.lay_out(request, best, context)


def _slowness(plan: Plan, hardware: Hardware, draft: DraftPlan | None) -> float:
    """In proportion to the time that each request takes."""
    policy, count, usual = (
        plan.request.policy,
        plan.tuning.num_sequences,
        forecast(plan, hardware, plan.workload),
    )
    seconds = usual.seconds_with(drafted(plan, hardware, usual, draft))
    if policy.goal == "throughput":  # only the last requests have none behind them
        last_share = min(count / (policy.num_requests or math.inf), 1)
        seconds = last_share * seconds + (1 - last_share) * min(sustained_s(plan, usual), seconds)
    if not policy.num_requests:
        long = Workload(1, min(plan.context, _LONG_PROMPT_TOKENS), 1)
        seconds *= forecast(plan, hardware, long).seconds ** _LONG_PROMPT_WEIGHT
    return seconds / count


def _sequence_counts(policy: Policy) -> tuple[int, ...]:
    if policy.goal != "throughput":
        return ()
    return tuple(dict.fromkeys(min(count, policy.num_requests or count) for count in _SEQUENCES))


def _fixed(request: PlanRequest, **defaults: Any) -> dict[str, Any]:
    """Those fields of a tuning, with the policy's values where it has any."""
    return {name: getattr(request.policy, name, None) or value for name, value in defaults.items()}


def _leanest(request: PlanRequest) -> Tuning:
    counts = _fixed(request, num_sequences=1, micro_batch_tokens=_MICRO_BATCHES[0], sweep_tokens=_SWEEPS[0])
    split = request.policy.activations or (Split(1, 0) if Tier.GPU in request.budgets else Split(0, 1))
    depths = _fixed(request, read_ahead=2, upload_ahead=2)
    return _consistent(request, Tuning(**counts, **depths, activations=split, gpu_cache_share=1))


def _with_trees(request: PlanRequest, context: int) -> Tuning:
    """The leanest whose sweep holds a drafter's whole tree, or as much of it as there is room for."""
    lean = _leanest(request)
    if _has_drafter(request) and not request.policy.sweep_tokens:
        for count in reversed([each for each in _SWEEPS if each <= 1 + MAX_NODES]):
            tuning = _consistent(request, replace(lean, sweep_tokens=count))
            if count // 2 < request.wanted_outputs and not _short_tier(request, tuning, context):
                return tuning
    return lean


def _has_drafter(request: PlanRequest) -> bool:
    return bool(request.draft_nbytes or request.spec.draft_head)


def _consistent(request: PlanRequest, tuning: Tuning) -> Tuning:
    """A sweep holds a micro-batch, and a token of every sequence with room for one more."""
    most = 1 << 30 if Tier.GPU in request.budgets else MAX_CPU_TOKENS
    micro_batch = min(tuning.micro_batch_tokens, most, request.policy.sweep_tokens or most)
    sweep = max(tuning.sweep_tokens, micro_batch, request.max_running(tuning) + 1)
    return replace(tuning, micro_batch_tokens=micro_batch, sweep_tokens=sweep)


def _changes(request: PlanRequest, context: int) -> Iterator[tuple[dict[str, Any], float]]:
    """Each that is worth trying on a tuning, with the share of the time that it must save."""
    policy, has_gpu = request.policy, Tier.GPU in request.budgets
    choices: dict[str, tuple[Any, ...]] = {
        "sweep_tokens": _SWEEPS,
        "micro_batch_tokens": _MICRO_BATCHES,
        "read_ahead": _DRAFTING_DEPTHS if _has_drafter(request) else _DEPTHS,
        "upload_ahead": _DEPTHS if has_gpu else (),
        "activations": (Split(1, 0), Split(0, 1), Split(0, 0))[not has_gpu :],
        "gpu_cache_share": (1, 0.5, 0) if has_gpu and not policy.kv_cache else (),
        "num_sequences": _sequence_counts(policy),
    }
    if policy.goal == "latency":  # an ordinary reply writes nothing to disk
        choices["activations"] = choices["activations"][:-1]
    gains = {
        "num_sequences": _JOB_GAIN if policy.num_requests else _CLEAR_GAIN,
        "gpu_cache_share": _CLEAR_GAIN,
    }
    free = {name: values for name, values in choices.items() if getattr(policy, name, None) is None}
    for name, values in free.items():
        yield from (({name: value}, gains.get(name, _MIN_GAIN)) for value in values)
    if "sweep_tokens" in free:  # more sequences need longer sweeps, and often neither helps alone
        _, prompt, reply = request.workload(_leanest(request), context)
        for count in free.get("num_sequences", ()):
            index = bisect.bisect(_SWEEPS, count * (prompt + reply) / reply, hi=len(_SWEEPS) - 1)
            yield {"num_sequences": count, "sweep_tokens": _SWEEPS[index]}, gains["num_sequences"]


def _short_tier(request: PlanRequest, tuning: Tuning, context: int) -> Tier | None:
    try:
        Plan.lay_out(request, tuning, context)
    except NoRoom as error:
        return error.tier
    return None


def _most_sequences(request: PlanRequest, tuning: Tuning, context: int) -> int:
    with contextlib.suppress(NoRoom):
        return Plan.lay_out(request, tuning, context).max_running
    return 0


def _shortfall(request: PlanRequest, tuning: Tuning, context: int, tier: Tier) -> BudgetError:
    def granted(short: Tier, mib: int) -> PlanRequest:
        budget = request.budgets[short]._replace(nbytes=mib * MIB)
        return replace(request, budgets={**request.budgets, short: budget})

    # What the disk cannot take, RAM must. With the GPU short, RAM is looked at once that is mended.
    short = Tier.CPU if tier is Tier.DISK else tier
    faults = {Tier.GPU} if short is Tier.GPU else {Tier.CPU, Tier.DISK}
    mibs = range(1 << 23)
    enough = bisect.bisect(
        mibs, False, key=lambda n: _short_tier(granted(short, n), tuning, context) not in faults
    )
    if enough == len(mibs):
        return BudgetError(
            f"The policy puts more on disk than the {format_size(request.spill_nbytes)} free there. "
            "Give --offload-dir a folder on a drive with more room, or lower --context."
        )
    flag, memory = ("--vram", "GPU memory") if short is Tier.GPU else ("--ram", "memory")
    policy, kv_size = (
        request.policy,
        format_size(sum(request.layout.sizes(KVCapacity(pages_for(context)), 0))),
    )
    fixed = any(split and split.share(short) for split in (policy.weights, policy.kv_cache))
    remedies = {
        "Allow more": True,
        f"lower --context: its KV cache takes {kv_size}": request.context,
        "use a smaller --draft": _has_drafter(request),
        "put less there": fixed,
        "plan for fewer sequences": tuning.num_sequences > 1,
        "lower the sizes in the policy's [sweep]": max(
            policy.micro_batch_tokens or 0, policy.sweep_tokens or 0
        )
        > MAX_CPU_TOKENS,
        "give --offload-dir a drive with more room": tier is Tier.DISK,
        "use --device cpu": short is Tier.GPU,
    }
    subject, advice = "this split" if fixed else "this model", ", or ".join(filter(remedies.get, remedies))
    has = format_size(request.budgets[short].nbytes)
    return BudgetError(
        f"The {memory} allowed is too little for {subject} with a context of {context} tokens. It needs "
        f"{flag} {enough + _DRIFT_NBYTES // MIB}M or more, and has {has}. {advice}."
    )
