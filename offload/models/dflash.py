"""DFlash and DFlash 2: a few layers like Qwen3's, which draft for the model that they were trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from offload.errors import ModelError, UsageError
from offload.layers.base import Unit
from offload.layers.dflash import DFlashInput, Selector
from offload.layers.model import DraftHead, ModelSpec
from offload.layers.residual import DynamicConv, ResidualBlock
from offload.models import architecture
from offload.models.architecture import AttentionShape
from offload.models.assembly.attention import Ropes, attention, stored_ropes
from offload.models.assembly.claims import Claims, Scope
from offload.models.assembly.feed_forward import feed_forward
from offload.models.config import Config
from offload.models.llama import FULL, SLIDING
from offload.models.qwen import qwen3
from offload.quant.formats import TensorInfo

B = TypeVar("B", bound=ResidualBlock)

_FIRST, _SECOND = "DFlashDraftModel", "DFlash2DraftModel"
_HIT_RATE = 0.8
_NAMES = {
    "taps": "fc",
    "taps_norm": "hidden_norm",
    **architecture.in_layer(
        attention_taps="attention_conv.base_kernel",
        attention_tap_changes="attention_conv.kernel_projection",
        ffn_taps="mlp_conv.base_kernel",
        ffn_tap_changes="mlp_conv.kernel_projection",
    ),
    "selector": "candidate_selector.hidden_projection",
    "predecessors": "candidate_selector.predecessor_codebook",
    "successors": "candidate_selector.successor_codebook",
}
_IGNORED = r"rotary_emb\.inv_freq$|^(embed_tokens|lm_head)\."  # the model's own are used


def is_dflash(config: Mapping[str, Any]) -> bool:
    """Also of the relatives that `with_dflash` refuses."""
    kinds = config.get("architectures"), config.get("general.architecture")
    return "dflash_config" in config or "dflash" in str(kinds).lower()


def with_dflash(spec: ModelSpec, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> ModelSpec:
    """The model with that draft for its sidecar."""
    settings, is_second = _settings(config)
    arch, claims = qwen3(settings), Claims(tensors)
    model, size = Scope(replace(arch, names={**arch.names, **_NAMES}), claims, ""), arch.hidden_size
    taps = _taps(settings, len(spec.layers), len(arch.layers))
    _check_fit(spec, settings, taps)
    block = DFlashInput(
        "draft input",
        settings.integer("block_size", 16, least=2),
        settings.integer("mask_token_id", least=0, most=spec.vocab_size - 1),
        model.linear("taps", size, len(taps) * size),
        model.norm("taps_norm", size),
    )
    ropes, cap = stored_ropes(model), "final_logit_softcapping"
    own = replace(
        spec,
        position_embedding=None,
        project_in=block,
        layers=tuple(_layer(model.at(n), settings, ropes, block, is_second) for n in range(len(arch.layers))),
        final_norm=model.norm("final_norm", size),
        head=(*spec.head, _selector(model, settings)) if is_second else spec.head,
        embedding_gain=spec.embedding_gain * settings.number("input_embedding_scale", 1.0),
        logit_gain=settings.number("output_multiplier", 1.0),
        logit_cap=settings.number(cap) if settings.values.get(cap) else None,
        draft_head=None,
    )
    claims.refuse_the_rest("DFlash", _IGNORED)
    return replace(spec, draft_head=DraftHead(own, _HIT_RATE, aux_layers=tuple(taps)))


def _settings(values: Mapping[str, Any]) -> tuple[Config, bool]:
    """Those in its own section count first. Also whether it is DFlash 2."""
    if "general.architecture" in values:
        raise ModelError("A DFlash draft in a GGUF file is not supported. Use its original safetensors.")
    if (kinds := values.get("architectures") or [_FIRST]) not in ([_FIRST], [_SECOND]):
        raise ModelError(
            f"The draft's architecture {kinds!r:.80} is not supported. Supported: {_FIRST}, {_SECOND}."
        )
    section = Config(values).section("dflash_config")
    for key in ("use_swa", "causal"):  # other runtimes' ways to set the mask
        section.require(key, False)
    return Config(values).but(**{**section.values, "model_type": "qwen3"}), kinds == [_SECOND]


def _taps(settings: Config, num_layers: int, num_own: int) -> Sequence[int]:
    """Unless they are given, evenly from the second layer to the third from last."""
    if num_own == 1:
        return settings.integers("target_layer_ids", [num_layers // 2])
    spread = [round(1 + index * (num_layers - 4) / (num_own - 1)) for index in range(num_own)]
    return settings.integers("target_layer_ids", spread)


def _check_fit(spec: ModelSpec, settings: Config, taps: Sequence[int]) -> None:
    num_layers = len(spec.layers)
    sizes = {
        "hidden_size": spec.residual_size,
        "vocab_size": spec.vocab_size,
        "num_target_layers": num_layers,
    }
    faults = [
        f"its {key} is {theirs} where the model has {ours}"
        for key, ours in sizes.items()
        if (theirs := settings.integer(key, ours)) != ours
    ]
    if not taps or not all(0 <= layer < num_layers for layer in taps):
        faults.append(f"its target_layer_ids are {taps!r:.80} where the model has {num_layers} layers")
    if spec.project_in or spec.project_out:
        faults.append("the model's embeddings are not as wide as its hidden state")
    if faults:
        raise UsageError(
            f"This DFlash draft does not fit the model: {faults[0]}. Give --draft one trained for it."
        )


def _layer(
    scope: Scope, settings: Config, ropes: Ropes, block: DFlashInput, filters: bool
) -> tuple[Unit, ...]:
    def own(unit: B, role: str) -> B:
        residual = replace(unit.residual, filter=_filter(scope, settings, role) if filters else None)
        return replace(unit, name=f"draft {unit.name}", residual=residual)

    layer, count = scope.arch.layers[scope.layer], len(scope.arch.layers)
    assert isinstance(layer.mixer, AttentionShape) and isinstance(layer.ffn, int)
    kind = settings.each("layer_types", count, (FULL, SLIDING), [FULL] * count)[scope.layer]
    mixer, causal = attention(scope, layer.mixer, ropes), settings.flag("is_causal", kind == SLIDING)
    if not causal and (mixer.heads.window or block.block_tokens) < block.block_tokens:
        raise ModelError(
            "A DFlash draft whose sliding_window is shorter than its block_size is not supported."
        )
    mixer = replace(mixer, heads=replace(mixer.heads, causal=causal))
    return own(mixer, "attention"), own(feed_forward(scope, layer.ffn), "ffn")


def _filter(scope: Scope, settings: Config, role: str) -> DynamicConv:
    size, num_taps = scope.arch.hidden_size, settings.integer("conv_kernel_size")
    num_groups, rest = divmod(size, settings.integer("conv_group_size"))
    if rest:
        raise ModelError("The draft's conv_group_size does not divide its hidden_size. Get its files again.")
    taps = scope.vector(f"{role}_taps", 2, num_taps, size)
    return DynamicConv(num_taps, taps, scope.linear(f"{role}_tap_changes", 2 * num_taps * num_groups, size))


def _selector(model: Scope, settings: Config) -> Selector:
    # Its tables' rows are staged where an embedding is.
    rank, vocab_size = settings.integer("selector_rank", most=model.arch.hidden_size), model.arch.vocab_size
    return Selector(
        "draft selector",
        model.linear("selector", rank, model.arch.hidden_size),
        vocab_size,
        settings.integer("selector_top_k"),
        model.tensor("predecessors", vocab_size, rank),
        model.tensor("successors", vocab_size, rank),
    )
