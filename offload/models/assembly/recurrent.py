"""The mixers whose state has a fixed size: DeltaNet and the n-gram memory."""

import numpy as np
from numpy.typing import NDArray

from offload.errors import ModelError
from offload.layers.deltanet import DeltaNet
from offload.layers.ngram_memory import NgramMemory, NgramTable
from offload.models.architecture import DeltaShape, NgramShape
from offload.models.assembly.claims import SELF_CONTAINED, Scope
from offload.models.assembly.junctions import residual
from offload.ops.linear import Norm, Vector
from offload.ops.recurrent import Convolution, DeltaRule
from offload.quant.formats import TensorInfo


def delta_net(scope: Scope, shape: DeltaShape) -> DeltaNet:
    arch, num_heads = scope.arch, shape.num_heads
    if num_heads % shape.num_key_heads:
        raise ModelError(f"{num_heads} DeltaNet heads cannot share {shape.num_key_heads} key heads evenly.")
    hidden, output_size = arch.hidden_size, num_heads * shape.value_dim
    qkv_size = 2 * shape.num_key_heads * shape.key_dim + output_size
    qkv, gate = scope.apart("delta_qkv_gate", hidden, delta_qkv=qkv_size, delta_gate=output_size)
    rates = scope.side_by_side("delta_rates", hidden, delta_write_rate=num_heads, delta_decay_rate=num_heads)
    rule = DeltaRule(
        num_key_heads=shape.num_key_heads,
        num_heads=num_heads,
        key_dim=shape.key_dim,
        value_dim=shape.value_dim,
        tiled=arch.tiled_heads,
        decay=scope.vector("delta_decay", num_heads, adjust=_negated_exp if arch.log_decay else None),
        decay_bias=scope.vector("delta_decay_bias", num_heads),
    )
    return DeltaNet(
        name=f"layer {scope.layer} linear attention",
        residual=residual(scope, "attention"),
        convolution=_convolution(scope, "delta_convolution", shape.num_taps, qkv_size),
        rule=rule,
        inputs=(qkv, *rates),
        gate=gate,
        gate_activation=shape.gate_activation,
        # Unlike the model's other norms, this one is never stored less one.
        head_norm=Norm(Vector(scope.tensor("delta_norm", shape.value_dim)), None, arch.norm_eps),
        output=scope.linear("delta_output", hidden, output_size),
    )


def ngram_memory(scope: Scope, shape: NgramShape) -> NgramMemory:
    arch = scope.arch
    size = arch.num_streams * arch.hidden_size
    shards = _shards(scope, shape)
    constants = _hash_constants(scope, shape, sum(shard.shape[0] for shard in shards))
    return NgramMemory(
        name=f"layer {scope.layer} n-grams",
        table=NgramTable(shards, shape.ngram_size, shape.num_rows, shape.end_id, constants),
        key=scope.linear("ngram_key", size, shape.width),
        value=scope.linear("ngram_value", arch.hidden_size, shape.width),
        norm=Norm(None, None, arch.norm_eps),
        key_weight=scope.norm_weight("ngram_key_norm", size),
        query_weight=scope.norm_weight("ngram_query_norm", size),
        value_weight=scope.norm_weight("ngram_value_norm", size),
        convolution=_convolution(scope, "ngram_convolution", shape.num_taps, size, shape.ngram_size),
    )


def _shards(scope: Scope, shape: NgramShape) -> tuple[TensorInfo, ...]:
    def claim(name: str, formats: list[str]) -> TensorInfo:
        num_rows = max(scope.claims.peek(name).shape[:1], default=1)
        return scope.claims.claim(name, num_rows, shape.width // shape.num_rows, formats=formats)

    name = scope.name("ngram_table")
    alike = [claim(name.replace("*", "0"), SELF_CONTAINED).format.name]  # their rows are decoded together
    count = shape.num_shards if "*" in name else 1
    return tuple(claim(name.replace("*", str(n)), alike) for n in range(count))


def _hash_constants(
    scope: Scope, shape: NgramShape, table_rows: int
) -> tuple[TensorInfo | tuple[int, ...], ...]:
    sizes = {
        "ngram_multipliers": shape.ngram_size,
        "ngram_moduli": shape.num_rows,
        "ngram_firsts": shape.num_rows,
    }
    if (constants := scope.arch.ngram_constants) is None:
        return tuple(
            scope.claims.claim(scope.name(role, ("",)), n, formats=["I64"]) for role, n in sizes.items()
        )
    _, moduli, firsts = constants
    if [*map(len, constants)] != [*sizes.values()] or not all(
        0 < modulus <= table_rows - first for modulus, first in zip(moduli, firsts, strict=True)
    ):
        raise ModelError(
            "The constants of the model's n-gram hash do not fit its table. Get its files again."
        )
    return constants


def _convolution(scope: Scope, role: str, num_taps: int, width: int, dilation: int = 1) -> Convolution:
    return Convolution(Vector(scope.tensor(role, width, num_taps), np.transpose), num_taps, width, dilation)


def _negated_exp(logarithms: NDArray[np.float32]) -> NDArray[np.float32]:
    return -np.exp(logarithms)
