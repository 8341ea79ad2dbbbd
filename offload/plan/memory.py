"""The ledger: every large allocation at its worst case, within the budget or refused."""

import bisect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from offload.errors import BudgetError, UsageError
from offload.plan.residency import Residency
from offload.sizes import MIB, ceil_div, format_size, round_up
from offload.spec.model import ModelSpec
from offload.spec.pages import PAGE_TOKENS, PageLayout
from offload.spec.placement import Placement
from offload.system import IO_ALIGNMENT

_MICRO_BATCHES = (128, 64, 32, 16)
_MAX_SWEEP_TOKENS = 4096
_MIN_DEFAULT_CONTEXT = 256
# Activations take memory that would hold weights, so where not all of those fit, they get these shares.
_MICRO_BATCH_SHARE, _SWEEP_SHARE = 0.05, 0.01

# What the Python heap may grow by: a fixed part, the sampler's arrays, and a prompt being tokenized.
_HEAP_NBYTES, _HEAP_NBYTES_PER_WORD, _HEAP_NBYTES_PER_TOKEN = 12 * MIB, 48, 768
_PAGE_TABLE_SHARE = 1 / 256  # the system's own bookkeeping, which a cgroup counts
_DRIFT_NBYTES = 8 * MIB  # between two runs, added to a suggested budget


@dataclass(frozen=True)
class Request:
    """What a plan is asked to fit."""

    ram_nbytes: int
    process_nbytes: int  # held outside the arena before the first sweep: libraries, kernels, the tokenizer
    layout: PageLayout
    kernel_scratch: Callable[[int], int]  # bytes, by the tokens in a micro-batch
    context: int | None = None  # None is the most that fits, up to the model's limit and `context_cap`
    context_cap: int | None = None
    max_outputs: int = 8  # rows of logits in one sweep


@dataclass(frozen=True)
class Plan:
    context: int
    micro_batch_tokens: int
    max_sweep_tokens: int
    max_outputs: int
    layout: PageLayout
    residency: Residency
    # The arena's parts in order. In the last, "shared", KV pages grow up from the start and displace the
    # weights, which fill it from the end.
    ledger: Mapping[str, slice]

    @property
    def arena_nbytes(self) -> int:
        return int(self.ledger["shared"].stop)

    @property
    def num_pages(self) -> int:
        """All that fit beside one buffer, which is at least a full context."""
        room = self.arena_nbytes - int(self.ledger["shared"].start) - self.residency.buffer_nbytes
        return room // self.layout.page_nbytes

    def place(self, kv_nbytes: int) -> Placement:
        return self.residency.place(self.ledger["shared"].start + kv_nbytes, self.arena_nbytes)


def make_plan(spec: ModelSpec, request: Request) -> Plan:
    if (request.context or 0) > spec.max_context:
        raise UsageError(
            f"A context of {request.context} tokens is over the model's limit of {spec.max_context}."
        )
    residency, layout = Residency(spec), request.layout
    usable = int(request.ram_nbytes * (1 - _PAGE_TABLE_SHARE))

    def outside(context: int) -> int:
        heap = _HEAP_NBYTES + _HEAP_NBYTES_PER_WORD * spec.vocab_size + _HEAP_NBYTES_PER_TOKEN * context
        return request.process_nbytes + heap

    def need(context: int, micro_batch: int, sweep: int) -> int:
        fixed = sum(_fixed_parts(spec, request, micro_batch, sweep).values())
        shared = round_up(layout.nbytes(context), IO_ALIGNMENT) + residency.buffer_nbytes
        return outside(context) + fixed + shared + IO_ALIGNMENT

    least_context = request.context or min(spec.max_context, _MIN_DEFAULT_CONTEXT)
    smallest = _MICRO_BATCHES[-1]
    least = need(least_context, smallest, smallest)
    if least > usable:
        raise _shortfall(request, least_context, least)

    # With room for every weight, activations may have what is left. Otherwise they have their shares.
    spare = usable - least
    surplus = spare - residency.total_nbytes + residency.buffer_nbytes
    micro_batch = next(
        tokens
        for tokens in _MICRO_BATCHES
        if need(least_context, tokens, tokens) - least <= max(spare * _MICRO_BATCH_SHARE, surplus / 2)
    )
    extra = int(spare * _SWEEP_SHARE) // (8 * spec.hidden_size)
    sweep = min(micro_batch + extra // micro_batch * micro_batch, _MAX_SWEEP_TOKENS)

    limit = request.context_cap or spec.max_context
    contexts = range(PAGE_TOKENS, limit + PAGE_TOKENS, PAGE_TOKENS)
    fitting = bisect.bisect(contexts, usable, key=lambda context: need(context, micro_batch, sweep))
    context = request.context or min(max(fitting * PAGE_TOKENS, least_context), limit)

    parts = _fixed_parts(spec, request, micro_batch, sweep)
    useful = round_up(residency.total_nbytes + request.max_outputs * layout.nbytes(context), IO_ALIGNMENT)
    room = usable - outside(context) - sum(parts.values())
    parts["shared"] = min(room // IO_ALIGNMENT * IO_ALIGNMENT, useful)
    stops = itertools.accumulate(parts.values())
    ledger = {
        name: slice(stop - nbytes, stop) for (name, nbytes), stop in zip(parts.items(), stops, strict=True)
    }
    return Plan(context, micro_batch, sweep, request.max_outputs, layout, residency, ledger)


def _fixed_parts(spec: ModelSpec, request: Request, micro_batch: int, sweep: int) -> dict[str, int]:
    blocks = [unit for layer in spec.layers for unit in layer]
    widest = max(spec.hidden_size, spec.token_embedding.shape[1])
    floats = {
        "vectors": sum(vector.shape[0] for vector in spec.vectors),
        "hidden": sweep * spec.hidden_size,
        "embedded": sweep * spec.token_embedding.shape[1] if spec.project_in else 0,
        "normed": micro_batch * widest,
        "inner": micro_batch * max(unit.inner_size for unit in blocks),
        "mixed": micro_batch * max(unit.output.num_inputs for unit in blocks),
        "final": request.max_outputs * spec.hidden_size,
        "projected": request.max_outputs * widest if spec.project_out else 0,
        "logits": request.max_outputs * spec.vocab_size,
        "rows": max(micro_batch * widest, *(vector.shape[0] for vector in spec.vectors), 0),  # still encoded
    }
    parts = {name: 4 * count for name, count in floats.items()} | {
        "packed": request.kernel_scratch(micro_batch)
    }
    return {name: round_up(nbytes, IO_ALIGNMENT) for name, nbytes in parts.items()}


def _shortfall(request: Request, context: int, least_nbytes: int) -> BudgetError:
    enough = ceil_div(int(least_nbytes / (1 - _PAGE_TABLE_SHARE)) + _DRIFT_NBYTES, MIB)
    kv_nbytes = request.layout.nbytes(context)
    shorter = f", or lower --context: its KV cache takes {format_size(kv_nbytes)}" if request.context else ""
    return BudgetError(
        f"The memory allowed is too little for this model with a context of {context} tokens. "
        f"It needs --ram {enough}M or more, and has {format_size(request.ram_nbytes)}. Allow more{shorter}."
    )
