"""Compiling, or loading from the cache, every kernel that a model will use, so that its memory is known."""

from dataclasses import replace

import numpy as np

from offload.backends.cpu.kernels import CpuKernels
from offload.layers.base import find
from offload.layers.deltanet import DeltaNet
from offload.layers.model import ModelSpec
from offload.layers.moe import MoE
from offload.layers.ngram_memory import NgramMemory
from offload.memory.kv_layout import KVLayout
from offload.ops.attention import AttentionWeights, Heads, IndexWeights
from offload.ops.batch import Batch, Segment
from offload.ops.device import Array
from offload.ops.linear import Linear, Matrix, Norm, NormWeights, PerHeadLinear, WeightKind
from offload.ops.moe import RoutingWeights
from offload.ops.pages import AttentionMetadata, PagedBatch, PageLayout
from offload.ops.recurrent import RecurrentLayout, RecurrentState, RuleWeights
from offload.quant.formats import MXFP4

_SIZE = 256  # whole blocks in every format
_MANY_TOKENS = 16
_NORM = NormWeights(Norm(None, None, 1.0), None, None)


def warm_up(kernels: CpuKernels, spec: ModelSpec, layout: KVLayout) -> None:
    """Runs each on zeros. Experts and matrices by head use the kernels of dense products."""
    by_heads = list(find(PerHeadLinear, spec.mixers))
    linears = set(spec.linears) - {each.stack for each in by_heads} | {each.linear for each in by_heads}
    for kind in {linear.kind for linear in linears}:
        _multiply(kernels, kind)
    for format in {tensor.format for tensor in spec.row_tensors}:
        kernels.dequantize(np.zeros((1, format.nbytes(_SIZE)), np.uint8), format, _zeros(1, _SIZE))
    kernels.normalize(_zeros(1, 1), _NORM, _zeros(1, 1))
    for activation in {each for unit in spec.all_units for each in unit.activations}:
        kernels.activate(_zeros(1, 2), activation, _zeros(1, 1))
    for mixer, layer in zip(spec.mixers, layout.layers, strict=True):
        if isinstance(mixer, DeltaNet | NgramMemory):
            _recur(kernels, mixer)
        else:
            assert isinstance(layer, PageLayout)
            _attend(kernels, mixer.heads, layer)
    for mixture in spec.moe_layers:
        _route(kernels, mixture)


def _multiply(kernels: CpuKernels, kind: WeightKind) -> None:
    linear = Linear.sample(kind, _SIZE, _SIZE)
    matrix = Matrix(linear, np.zeros((_SIZE, linear.weight.row_nbytes), np.uint8), None)
    kernels.use_scratch(np.zeros(kernels.scratch_nbytes([linear], _MANY_TOKENS), np.uint8))
    for num_tokens in (1, _MANY_TOKENS):
        kernels.linear(_zeros(num_tokens, _SIZE), [matrix], _zeros(num_tokens, _SIZE))


def _attend(kernels: CpuKernels, heads: Heads, layout: PageLayout) -> None:
    heads = replace(heads, num_heads=1, num_kv_heads=1, rope=None)
    layout, batch, chosen = PageLayout.of(heads, layout.format, layout.bits), _one_token(), _zeros(1, 1)
    pages = np.zeros((1, *layout.shape), np.uint8)
    paged = PagedBatch(batch, layout, pages, AttentionMetadata.of(batch, np.zeros((1, 1), np.int32)))
    if heads.indexer:
        weights = IndexWeights(heads.indexer, None, None, _NORM, _NORM)
        kernels.select_tokens(_zeros(1, heads.indexer.width), weights, paged, 0, chosen)
    qkv, out = _zeros(1, heads.input_size), _zeros(1, heads.output_size)
    kernels.attend(qkv, AttentionWeights(heads), paged, 0, out, chosen)


def _recur(kernels: CpuKernels, mixer: DeltaNet | NgramMemory) -> None:
    rule = replace(mixer.rule, num_key_heads=1, num_heads=1) if isinstance(mixer, DeltaNet) else None
    layout = RecurrentLayout(1, 1, 1, 0, rule.key_dim * rule.value_dim if rule else 0, 0)
    schedule = layout.schedule(_one_token(), [(0, 0)], range(1))
    recurrence = RecurrentState(_zeros(layout.page_nbytes // 4), schedule, schedule)
    kernels.convolve(_zeros(1, 1), _zeros(1, 1), recurrence, _zeros(1, 1))
    if rule:
        weights = RuleWeights(rule, _zeros(1), _zeros(1))
        kernels.delta_rule(_zeros(1, rule.input_size), weights, recurrence, _zeros(1, rule.output_size))


def _route(kernels: CpuKernels, mixture: MoE) -> None:
    routing = mixture.routing
    shares, choices = _zeros(1, routing.top_k), np.zeros((1, routing.top_k), np.int32)
    kernels.route(_zeros(1, routing.num_experts), RoutingWeights(routing), choices, shares)
    kernels.combine(_zeros(routing.top_k, 1), shares, _zeros(1, 1))
    if any(len(parts) > 1 for parts in mixture.experts.stored):
        block = np.zeros(MXFP4.block_nbytes, np.uint8)
        kernels.join_mxfp4(block[:1], block[1:], block.copy())


def _one_token() -> Batch:
    return Batch.pack([Segment(None, 0, [0])])


def _zeros(*shape: int) -> Array:
    return np.zeros(shape, np.float32)
