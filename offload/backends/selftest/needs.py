"""Which kernels the self-test runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from offload.backends.selftest.operands import PRESENT
from offload.layers.base import find, signature
from offload.layers.model import ModelSpec
from offload.layers.outline import outline
from offload.ops.attention import Heads, Indexer, Rope
from offload.ops.linear import MLP, Activation, Linear, Norm, PerHeadLinear, Vector, WeightKind
from offload.ops.moe import Routing
from offload.ops.program import Launch, RunExperts
from offload.ops.recurrent import Convolution, DeltaRule
from offload.quant.formats import (
    BF16,
    F16,
    F32,
    MXFP4,
    Q4_0,
    Q4_K,
    Q5_0,
    Q5_K,
    Q6_K,
    Q8_0,
    Format,
)

T = TypeVar("T")

# Each takes seconds to compile. The others are tested with a model that has them.
_COMMON_FORMATS = F32, F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K, MXFP4


class KernelNeeds(NamedTuple):
    """One operand of each sort. A case keeps what chooses its kernel, and scales down the rest."""

    cache_format: Format
    kinds: Sequence[WeightKind] = ()
    norms: Sequence[Norm] = ()
    activations: Sequence[Activation] = ()
    heads: Sequence[Heads] = ()
    by_heads: Sequence[PerHeadLinear] = ()
    convolutions: Sequence[Convolution] = ()
    rules: Sequence[DeltaRule] = ()
    experts: Sequence[MLP] = ()
    routings: Sequence[Routing] = ()
    bits: int | None = None  # set if the KV cache is compressed

    @classmethod
    def of(cls, spec: ModelSpec, cache_format: Format, bits: int | None = None) -> "KernelNeeds":
        """Collect the operands of everything that the model launches."""
        ops = outline(spec, [mixer.kv_layout(cache_format, bits, 0) for mixer in spec.mixers]).ops
        operands = [op.arguments for op in ops if isinstance(op, Launch)]
        experts = [op.weights.spec.mlp for op in ops if isinstance(op, RunExperts)]

        def distinct(kind: type[T], parts: object = operands) -> list[T]:
            return list({signature(part, shapes=False): part for part in find(kind, parts)}.values())

        return cls(
            cache_format,
            kinds=spec.kinds,
            norms=distinct(Norm),
            activations=distinct(Activation, (operands, experts)),
            heads=distinct(Heads),
            by_heads=distinct(PerHeadLinear),
            convolutions=distinct(Convolution, spec.mixers),
            rules=distinct(DeltaRule),
            experts=distinct(MLP, experts),
            routings=distinct(Routing),
            bits=bits,
        )

    @classmethod
    def all(cls, cache_format: Format, bits: int | None = None) -> "KernelNeeds":
        norm = Norm(PRESENT, None, 1e-6)
        rope = Rope(np.geomspace(1, 1e-4, 32, dtype=np.float32), 1.1, query_growth=0.1, growth_tokens=100)
        plain = replace(Heads.sample(4, 2, 64), rope=rope, window=128, sinks=PRESENT)
        normed = replace(Heads.sample(4, 2, 128), query_norm=norm, key_norm=norm, normalizes_values=True)
        sparse = replace(normed, rope=rope, indexer=Indexer(4, 64, 4, 8, norm, norm))
        latent = replace(Heads.sample(4, 1, 576), rope=replace(rope, interleaved=True), keys_are_values=True)
        by_heads = [(Q8_0, False), (BF16, True)]
        return cls(
            cache_format,
            [WeightKind(format) for format in _COMMON_FORMATS],
            [norm, Norm(PRESENT, PRESENT, 1e-5, centred=True)],
            list(Activation),
            [plain, sparse, latent],
            [
                PerHeadLinear(Linear.sample(WeightKind(format), 1, 1), 8, (64, 256), turned)
                for format, turned in by_heads
            ],
            [Convolution(PRESENT, 4, 1)],
            [DeltaRule(2, 4, 128, 128, False, PRESENT, PRESENT)],
            [
                sample_expert([WeightKind(Q4_K), WeightKind(Q4_K), WeightKind(Q6_K)], Activation.SILU),
                sample_expert([WeightKind(MXFP4), WeightKind(MXFP4)], Activation.CLAMPED_PAIRS, PRESENT),
            ],
            [Routing(32, 4), Routing(32, 4, True, False, 2.5, 4, 2, PRESENT, PRESENT)],
            bits,
        )


def sample_expert(kinds: Sequence[WeightKind], activation: Activation, bias: Vector | None = None) -> MLP:
    """Return a gated expert. `kinds` are those of its input matrices and then of its output matrix."""
    *inputs, output = kinds
    first = (replace(Linear.sample(kind, 512 // len(inputs), 256), bias=bias) for kind in inputs)
    return MLP(tuple(first), replace(Linear.sample(output, 256, 256), bias=bias), activation)
