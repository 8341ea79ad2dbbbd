"""The self-test's cases. Each runs a kernel on a scaled-down layer and returns the arrays to compare."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from offload.backends.selftest.operands import Put, random_floats, random_norm, random_weights
from offload.ops.attention import AttentionWeights, Heads, IndexWeights
from offload.ops.batch import Batch, Segment
from offload.ops.device import Array
from offload.ops.kernels import Kernels
from offload.ops.linear import MLP, SCALE_BLOCK, Activation, Linear, Matrix, Norm, PerHeadLinear, WeightKind
from offload.ops.moe import ExpertBatch, Experts, ExpertWeights, Routing, RoutingWeights
from offload.ops.pages import PAGE_TOKENS, AttentionMetadata, PagedBatch, PageLayout, PageViews, pages_for
from offload.ops.recurrent import (
    Convolution,
    DeltaRule,
    RecurrentLayout,
    RecurrentState,
    RecurrentTables,
    RuleWeights,
)
from offload.quant.formats import FP8, Format
from offload.sizes import round_up
from offload.system import IO_ALIGNMENT

# These reach every shape of matmul tile.
_TOKEN_COUNTS = 1, 5, 40, 100
_GROUP_SIZES = (1, 2), (3, 17), (70, 9)

_TREE = [-1, 0, 0, -1, 2, 1]  # each draft token's parent
_MAX_TOKENS = 320
_MAX_GQA = 20
_WINDOW = 230
_LATE = _WINDOW + PAGE_TOKENS + 8  # a position whose window has left the first page
_TABLES = np.random.default_rng(0).permutation(2 * pages_for(_MAX_TOKENS)).astype(np.int32).reshape(2, -1)


def matmul(kind: WeightKind, kernels: Kernels, put: Put) -> list[Array]:
    linear = Linear.sample(kind, 96 if kind.transposed else 80, 768)
    matrix = _random_matrix(linear, put)
    biased = replace(matrix, bias=put(random_floats(linear.num_outputs) * 20))
    outs = []
    for count in _TOKEN_COUNTS:
        x = put(random_floats(count, linear.num_inputs))
        outs.append(put(random_floats(count, 2 * linear.num_outputs) * 20))
        kernels.linear(x, [matrix, biased], outs[-1], accumulate=count in _TOKEN_COUNTS[::2])
    return outs


def matmul_per_head(spec: PerHeadLinear, kernels: Kernels, put: Put) -> list[Array]:
    format = spec.stack.weight.format
    num_heads = 2
    height, width = min(spec.shape[0], SCALE_BLOCK if format == FP8 else 64), min(spec.shape[1], 256)
    stack = Linear.sample(WeightKind(format), num_heads * (spec.first_row + height), width)
    spec = replace(spec, stack=stack, shape=(height, width))
    matrix = _random_matrix(stack, put)
    outs = []
    for count in _TOKEN_COUNTS:
        x = put(random_floats(count, num_heads, spec.linear.num_inputs))
        outs.append(put(random_floats(count, num_heads, spec.linear.num_outputs)))
        kernels.linear_per_head(x, spec, matrix, outs[-1])
    return outs


def norms(norm: Norm, kernels: Kernels, put: Put) -> list[Array]:
    outs = [put(random_floats(3, 1200) + 1), put(random_floats(21, 128) + 1)]
    for x in outs:
        kernels.normalize(x, random_norm(norm, x.shape[1], put), x)
    return outs


def activations(activation: Activation, kernels: Kernels, put: Put) -> list[Array]:
    shapes = [(3, 2400, 1200)]
    if activation not in (Activation.CLAMPED, Activation.CLAMPED_PAIRS):
        shapes.append((3, 1200, 1200))  # ungated
    if activation is Activation.SIGMOID:
        shapes.append((21, 1, 1))  # a shared expert's gate
    outs = []
    for num_rows, num_inputs, num_outputs in shapes:
        outs.append(put(random_floats(num_rows, num_outputs)))
        kernels.activate(put(random_floats(num_rows, num_inputs) * 4), activation, outs[-1])
    return outs


def experts(mlp: MLP, kernels: Kernels, put: Put) -> list[Array]:
    """Run batches of two experts out of three. Some pairs are in no batch, and their rows must be ignored."""
    num_tokens, top_k = 48, 2
    rng = np.random.default_rng(0)
    spec = Experts(_small_mlp(mlp), ())
    hidden_size = spec.mlp.output.num_outputs
    stored: list[np.ndarray] = []  # each matrix of both experts, all different
    for linear in spec.linears:
        num_rows, width = linear.weight.shape
        both = random_weights(linear.weight.format, 2 * num_rows + len(stored), width)[len(stored) :]
        stored += [np.resize(data, round_up(data.size, IO_ALIGNMENT)) for data in np.split(both, 2)]
    offsets = np.cumsum([0, *map(len, stored[:-1])]).reshape(-1, 2).T
    biases = [linear.bias and put(random_floats(3 * linear.num_outputs)) for linear in spec.linears]
    scales = [_random_scales(linear, put, num_matrices=3) for linear in spec.linears]
    weights = ExpertWeights(spec, top_k, put(np.concatenate(stored)), biases, scales)
    x = put(random_floats(num_tokens, hidden_size) / hidden_size**0.5)
    outs = []
    for first, second in _GROUP_SIZES:
        pairs = rng.permutation(num_tokens * top_k)[: first + second].astype(np.int32)
        groups = np.array([[2, 0, first, *offsets[1]], [0, first, len(pairs), *offsets[0]]], np.int64)
        inner = put(random_floats(len(pairs), spec.mlp.inner_size))
        mixed = put(random_floats(len(pairs), spec.mlp.output.num_inputs))
        results = put(np.full((num_tokens * top_k, hidden_size), np.nan, np.float32))
        kernels.experts(x, weights, ExpertBatch(groups, put(groups), put(pairs)), inner, mixed, results)
        topk_weights = np.zeros((num_tokens, top_k), np.float32)
        topk_weights.flat[pairs] = rng.uniform(0.5, 1, len(pairs))
        outs.append(put(random_floats(num_tokens, hidden_size)))
        kernels.combine(results, put(topk_weights), outs[-1])
    return outs


def routing(spec: Routing, kernels: Kernels, put: Put) -> list[Array]:
    """Return only the top-k weights, since a wrong choice of experts changes those too."""
    bias, gains = random_floats(2, spec.num_experts) / 8
    weights = RoutingWeights(spec, spec.bias and put(bias), spec.gains and put(1 + gains))
    choices, topk_weights = (put(np.zeros((5, spec.top_k), dtype)) for dtype in (np.int32, np.float32))
    kernels.route(put(random_floats(5, spec.num_experts)), weights, choices, topk_weights)
    return [topk_weights]


def attention(heads: Heads, format: Format, bits: int | None, kernels: Kernels, put: Put) -> list[Array]:
    heads = _fewer_heads(heads)
    query_norm, key_norm = (
        random_norm(norm, heads.head_dim, put, seed) if norm else None
        for seed, norm in enumerate((heads.query_norm, heads.key_norm))
    )
    sinks = heads.sinks and put(random_floats(heads.num_heads) + 4)
    weights = AttentionWeights(heads, heads.rope and put(heads.rope.frequencies), query_norm, key_norm, sinks)
    outs = []
    for paged in _paged_batches(heads, format, bits, put):
        count = len(paged.batch)
        chosen = None
        if heads.indexer:
            groups = np.arange(_MAX_TOKENS // heads.indexer.group_tokens + 1)
            unfinished = groups >= paged.batch.positions[:, None] // heads.indexer.group_tokens
            chosen = put((unfinished | (random_floats(*unfinished.shape) > 0)).astype(np.float32))
        outs.append(put(random_floats(count, heads.output_size)))
        kernels.attend(put(random_floats(count, heads.input_size)), weights, paged, 0, outs[-1], chosen)
    if not heads.indexer:  # Attend without a causal mask, as DFlash does.
        block = _paged(paged.layout, paged.pages, [Segment(0, _LATE + 20, [0] * 5)], put)
        context = _paged(paged.layout, paged.pages, [Segment(0, _LATE + 17, [0] * 3)], put)
        kernels.write_kv(put(random_floats(3, heads.input_size - heads.output_size)), weights, context, 0)
        outs.append(put(random_floats(5, heads.output_size)))
        block = block._replace(
            unmasked=AttentionMetadata(*map(put, AttentionMetadata.unmasked(block.batch, _TABLES[:1])))
        )
        kernels.attend(put(random_floats(5, heads.input_size)), weights, block, 0, outs[-1])
    return outs


def indexer(heads: Heads, format: Format, bits: int | None, kernels: Kernels, put: Put) -> list[Array]:
    assert heads.indexer
    spec = replace(heads.indexer, num_groups=8)
    query_norm = random_norm(spec.query_norm, spec.head_dim, put)
    key_norm = random_norm(spec.key_norm, spec.head_dim, put, seed=1)
    weights = IndexWeights(spec, heads.rope, heads.rope and put(heads.rope.frequencies), query_norm, key_norm)
    outs = []
    for paged in _paged_batches(_fewer_heads(heads), format, bits, put):
        outs.append(put(random_floats(len(paged.batch), _MAX_TOKENS // spec.group_tokens + 1)))
        kernels.select_tokens(put(random_floats(len(paged.batch), spec.width)), weights, paged, 0, outs[-1])
    return outs


def convolution(spec: Convolution, kernels: Kernels, put: Put) -> list[Array]:
    layout = RecurrentLayout(1200, spec.num_taps, spec.dilation, 0, 0, len(_TREE))
    taps = put(random_floats(spec.num_taps, layout.width))
    floats = _random_state(layout, put)
    outs = []
    for recurrence in _recurrences(layout, floats, put):
        schedule, placed = recurrence.schedule, recurrence.placed
        x = put(random_floats(max(len(schedule.taps), 1), layout.width + 16))
        if len(schedule.taps):
            outs.append(put(np.zeros(x.shape, np.float32)))
            kernels.convolve(x, taps, recurrence, outs[-1])
        kernels.copy_state(x, layout.width, floats, schedule.shifts, placed.shifts)
    return [*outs, floats]


def delta_rule(spec: DeltaRule, kernels: Kernels, put: Put) -> list[Array]:
    spec = replace(spec, num_key_heads=2, num_heads=2 * min(spec.num_heads // spec.num_key_heads, 2))
    layout = RecurrentLayout(16, 2, 1, spec.input_size, spec.key_dim * spec.output_size, len(_TREE))
    decay, decay_bias = random_floats(2, spec.num_heads)
    weights = RuleWeights(spec, put(-np.exp(decay) / 8), put(decay_bias))
    floats = _random_state(layout, put)
    outs = []
    for recurrence in _recurrences(layout, floats, put):
        count = max(len(recurrence.schedule.taps), 1)
        x = put(random_floats(count, spec.input_size))
        outs.append(put(random_floats(count, spec.output_size)))
        kernels.delta_rule(x, weights, recurrence, outs[-1])
        kernels.copy_state(x, spec.input_size, floats, recurrence.schedule.logs, recurrence.placed.logs)
    return [*outs, floats]


def _random_matrix(linear: Linear, put: Put) -> Matrix:
    data = put(random_weights(linear.weight.format, *linear.weight.shape))
    return Matrix(linear, data, None, _random_scales(linear, put))


def _random_scales(linear: Linear, put: Put, num_matrices: int = 1) -> Array | None:
    count = num_matrices * math.prod(linear.scales_shape)
    return put(np.exp(random_floats(count) / 2)) if linear.weight.format == FP8 else None


def _small_mlp(mlp: MLP) -> MLP:
    size = max(64, *(linear.weight.format.block_size for linear in (*mlp.inputs, mlp.output)))

    def resized(linear: Linear, num_outputs: int) -> Linear:
        return replace(Linear.sample(linear.kind, num_outputs, size), bias=linear.bias)

    inputs = (resized(linear, linear.num_outputs // mlp.output.num_inputs * size) for linear in mlp.inputs)
    return MLP(tuple(inputs), resized(mlp.output, size), mlp.activation)


def _fewer_heads(heads: Heads) -> Heads:
    num_kv_heads = min(heads.num_kv_heads, 2)
    num_heads = num_kv_heads * min(heads.num_heads // heads.num_kv_heads, _MAX_GQA)
    return replace(heads, num_heads=num_heads, num_kv_heads=num_kv_heads, window=heads.window and _WINDOW)


def _paged_batches(heads: Heads, format: Format, bits: int | None, put: Put) -> Iterator[PagedBatch]:
    """Yield prefill and decode batches, early and late in the context, and then a draft tree."""
    layout = PageLayout.of(heads, format, bits)
    stored = _random_pages(layout, _TABLES.size)
    if heads.window:
        stored[_TABLES[0, 0]] = 0xFF  # NaN, in a page that the windows have left
    pages = put(stored.reshape(-1, *layout.shape))
    for segments in (
        [Segment(1, 9, [0] * 12)],
        [Segment(1, 21, [0])],
        [Segment(0, _LATE, [0] * 20)],
        [Segment(0, _LATE + 20, [0])],
        [Segment(0, _LATE + 21, [0] * len(_TREE), parents=_TREE), Segment(1, 0, [0] * 3)],
    ):
        yield _paged(layout, pages, segments, put)


def _paged(layout: PageLayout, pages: Array, segments: list[Segment], put: Put) -> PagedBatch:
    batch = Batch.pack(segments)
    tables = _TABLES[np.array([segment.sequence for segment in segments])]
    metadata = AttentionMetadata.of(batch, tables[:, : pages_for(int(batch.slots.max()) + 1)])
    return PagedBatch(batch, layout, pages, AttentionMetadata(*map(put, metadata)))


def _random_pages(layout: PageLayout, num_pages: int) -> np.ndarray:
    """Return pages of floats near 1. The same bytes serve as the quants of a quantized cache."""
    pages = random_weights(layout.format, num_pages, layout.page_nbytes // layout.format.block_nbytes)
    views = PageViews.of(layout, pages)
    for scales in (views.key_scales, views.value_scales):
        if scales.size:
            scales[:] = (random_floats(*scales.shape[:-1], 1) / 64).astype(np.float16).view(np.uint8)
    return pages


def _random_state(layout: RecurrentLayout, put: Put) -> Array:
    return put(random_floats(6 * layout.page_nbytes // 4))


def _recurrences(layout: RecurrentLayout, floats: Array, put: Put) -> Iterator[RecurrentState]:
    """Yield micro-batches that split a chain and a tree, then the replay that commits a path."""
    segments = Segment(0, 50, [0] * 7), Segment(1, 0, [0] * 2), Segment(2, 9, [0] * len(_TREE), parents=_TREE)
    batch = Batch.pack(segments)
    pages = [(0, 3), (4, 1), (2, 5)]
    schedules = [layout.schedule(batch, pages, tokens) for tokens in (range(6), range(6, 12), range(12, 15))]
    for schedule in (*schedules, layout.replay(9, [0, 2], pages[2])):
        yield RecurrentState(floats, schedule, RecurrentTables(*map(put, schedule)))
