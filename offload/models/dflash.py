"""DFlash and DFlash 2, draft heads of a few Qwen3 layers that are trained for one target model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from offload.errors import ModelError, UsageError
from offload.layers.attention import AttentionShape
from offload.layers.base import Unit
from offload.layers.head import Selector
from offload.layers.inputs import DFlashInput
from offload.layers.loading import Architecture, Scope
from offload.layers.mlp import MLPShape
from offload.layers.model import DraftHead, ModelSpec
from offload.layers.residual import DynamicConv, ResidualBlock
from offload.models import names
from offload.models.config import FULL, SLIDING, Config
from offload.models.gguf import GGUFMetadata, with_gguf_names
from offload.models.qwen import qwen3
from offload.quant.formats import TensorInfo

B = TypeVar("B", bound=ResidualBlock)

_V1, _V2 = "DFlashDraftModel", "DFlash2DraftModel"
_HIT_RATE = 0.8  # the acceptance rate to assume until it is measured
_NAMES = {
    "aux_projection": "fc",
    "aux_norm": "hidden_norm",
    **names.in_layer(
        attention_taps="attention_conv.base_kernel",
        attention_tap_changes="attention_conv.kernel_projection",
        ffn_taps="mlp_conv.base_kernel",
        ffn_tap_changes="mlp_conv.kernel_projection",
    ),
    "selector": "candidate_selector.hidden_projection",
    "predecessors": "candidate_selector.predecessor_codebook",
    "successors": "candidate_selector.successor_codebook",
}
_IGNORED = r"rotary_emb\.inv_freq$|^(embed_tokens|lm_head)\."  # The target model's are used instead.
_GGUF_NAMES = {
    "aux_projection": "fc",
    "aux_norm": "enc.output_norm",
    **names.under(
        "blk.{}.",
        {
            "attention_taps": "attn_conv_base",
            "attention_tap_changes": "attn_conv_proj",
            "ffn_taps": "ffn_conv_base",
            "ffn_tap_changes": "ffn_conv_proj",
        },
    ),
    "selector": "selector_hidden",
    "predecessors": "selector_predecessor",
    "successors": "selector_successor",
}
_GGUF_IGNORED = r"^(token_embd|output)\.weight$"


def is_dflash(config: Mapping[str, Any]) -> bool:
    """Return whether this is a DFlash draft, including the variants that `with_dflash` refuses."""
    kinds = config.get("architectures"), config.get("general.architecture")
    return "dflash_config" in config or "dflash" in str(kinds).lower()


def with_dflash(spec: ModelSpec, values: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> ModelSpec:
    """Return the target model's `spec` with this DFlash checkpoint as its draft head."""
    is_gguf = "general.architecture" in values
    config, arch, is_v2 = _read_gguf(spec, values, tensors) if is_gguf else _read_config(values)
    model = Scope.of(arch, tensors)
    size = arch.hidden_size
    aux_layers = _aux_layers(config, len(spec.layers), len(arch.layers))
    _check_fit(spec, config, aux_layers)
    block = DFlashInput(
        "draft input",
        config.integer("block_size", 16, least=2),
        config.integer("mask_token_id", least=0, most=spec.vocab_size - 1),
        model.linear("aux_projection", size, len(aux_layers) * size),
        model.norm("aux_norm", size),
    )
    cap = "final_logit_softcapping"
    draft = replace(
        spec,
        position_embedding=None,
        project_in=block,
        layers=tuple(_layer(model.at(n), config, block, is_v2) for n in range(len(arch.layers))),
        final_norm=model.norm("final_norm", size),
        head=(*spec.head, _selector(model, config)) if is_v2 else spec.head,
        embedding_norm=None,
        # Gemma's embeddings are scaled as in the `dflash` package's MLX version. Its PyTorch one omits that.
        embedding_gain=spec.embedding_gain * config.number("input_embedding_scale", 1.0),
        logit_gain=config.number("output_multiplier", 1.0),
        logit_cap=config.number(cap) if config.values.get(cap) else None,
        draft_head=None,
    )
    if is_gguf and model.stores("token_embedding"):  # It may have a trained row for the mask token.
        draft = replace(draft, token_embedding=model.tensor("token_embedding", spec.vocab_size, size))
    model.claims.refuse_the_rest("DFlash", arch.ignored)
    return replace(spec, draft_head=DraftHead(draft, _HIT_RATE, aux_layers=tuple(aux_layers)))


def _read_config(values: Mapping[str, Any]) -> tuple[Config, Architecture, bool]:
    """Return the config, with the keys of `dflash_config` first, its layers, and whether it is DFlash 2."""
    kinds = values.get("architectures") or [_V1]
    if kinds not in ([_V1], [_V2]):
        raise ModelError(f"The draft's architecture {kinds!r:.80} is not supported. Supported: {_V1}, {_V2}.")
    section = Config(values).section("dflash_config")
    for key in ("use_swa", "causal"):  # other runtimes' ways to set the mask
        section.require(key, False)
    config = Config(values).with_overrides(**{**section.values, "model_type": "qwen3"})
    arch = qwen3(config)
    arch = replace(arch, names={**arch.names, **_NAMES}, prefixes=(), ignored=_IGNORED)
    return config, arch, kinds == [_V2]


def _read_gguf(
    spec: ModelSpec, values: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> tuple[Config, Architecture, bool]:
    """Do as `_read_config`, by translating the metadata that llama.cpp's converter writes."""
    metadata = GGUFMetadata.of("dflash", values, {"token_embd.weight": spec.token_embedding, **tensors})
    settings = metadata.optional(
        block_size="block_size",
        conv_kernel_size="conv_kernel_size",
        conv_group_size="conv_group_size",
        selector_rank="selector_rank",
        selector_top_k="selector_top_k",
        output_multiplier="logit_scale",
        final_logit_softcapping="final_logit_softcapping",
        is_causal="attention.causal",
    )
    settings["mask_token_id"] = values.get("tokenizer.ggml.mask_token_id")
    if isinstance(tokens := values.get("tokenizer.ggml.tokens"), list):
        settings["vocab_size"] = len(tokens)
    # The file names the layers whose input is read, and its scale includes the model's own.
    settings["target_layer_ids"] = [layer - 1 for layer in metadata.integers("target_layers")]
    scale = metadata.number("embedding_scale", spec.embedding_gain)
    settings["input_embedding_scale"] = scale / spec.embedding_gain
    if window := metadata.integer("attention.sliding_window", 0, least=0):
        flags = metadata.layer_flags("attention.sliding_window_pattern")
        kinds = [SLIDING if is_sliding else FULL for is_sliding in flags]
        settings |= {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}
    config = metadata.dense_config(**settings).with_overrides(model_type="qwen3")
    arch = with_gguf_names(qwen3(config), tensors)
    metadata.refuse_the_rest()
    arch = replace(arch, names={**arch.names, **_GGUF_NAMES}, ignored=_GGUF_IGNORED)
    return config, arch, "selector_hidden.weight" in tensors


def _aux_layers(config: Config, num_layers: int, num_draft_layers: int) -> Sequence[int]:
    """Return the target's layers that feed the draft: by default, from the second to the third from last."""
    if num_draft_layers == 1:
        return config.integers("target_layer_ids", [num_layers // 2])
    evenly = [round(1 + i * (num_layers - 4) / (num_draft_layers - 1)) for i in range(num_draft_layers)]
    return config.integers("target_layer_ids", evenly)


def _check_fit(spec: ModelSpec, config: Config, aux_layers: Sequence[int]) -> None:
    num_layers = len(spec.layers)
    sizes = {
        "hidden_size": spec.residual_size,
        "vocab_size": spec.vocab_size,
        "num_target_layers": num_layers,
    }
    faults = [
        f"its {key} is {config.integer(key)} where the model has {size}"
        for key, size in sizes.items()
        if config.integer(key, size) != size
    ]
    if not aux_layers or not all(0 <= layer < num_layers for layer in aux_layers):
        faults.append(f"its target_layer_ids are {aux_layers!r:.80} where the model has {num_layers} layers")
    if spec.project_in or spec.project_out:
        faults.append("the model's embeddings are not as wide as its hidden state")
    if faults:
        raise UsageError(
            f"This DFlash draft does not fit the model: {faults[0]}. Give --draft one trained for it."
        )


def _layer(scope: Scope, config: Config, block: DFlashInput, has_conv: bool) -> tuple[Unit, ...]:
    def as_draft(unit: B, role: str) -> B:
        residual = replace(unit.residual, conv=_dynamic_conv(scope, config, role) if has_conv else None)
        return replace(unit, name=f"draft {unit.name}", residual=residual)

    layer = scope.arch.layers[scope.layer]
    num_layers = len(scope.arch.layers)
    assert isinstance(layer.mixer, AttentionShape) and isinstance(layer.ffn, MLPShape)
    kind = config.per_layer("layer_types", num_layers, (FULL, SLIDING), [FULL] * num_layers)[scope.layer]
    mixer = layer.mixer.load(scope)
    causal = config.flag("is_causal", kind == SLIDING)
    if not causal and (mixer.heads.window or block.block_tokens) < block.block_tokens:
        raise ModelError(
            "A DFlash draft whose sliding_window is shorter than its block_size is not supported."
        )
    mixer = replace(mixer, heads=replace(mixer.heads, causal=causal))
    return as_draft(mixer, "attention"), as_draft(layer.ffn.load(scope), "ffn")


def _dynamic_conv(scope: Scope, config: Config, role: str) -> DynamicConv:
    size = scope.arch.hidden_size
    num_taps = config.integer("conv_kernel_size")
    num_groups, rest = divmod(size, config.integer("conv_group_size"))
    if rest:
        raise ModelError("The draft's conv_group_size does not divide its hidden_size.")
    taps = scope.vector(f"{role}_taps", 2, num_taps, size)
    return DynamicConv(num_taps, taps, scope.linear(f"{role}_tap_changes", 2 * num_taps * num_groups, size))


def _selector(model: Scope, config: Config) -> Selector:
    # A row of its codebooks must fit the buffer that stages a token's embedding.
    rank = config.integer("selector_rank", most=model.arch.hidden_size)
    vocab_size = model.arch.vocab_size
    return Selector(
        "draft selector",
        model.linear("selector", rank, model.arch.hidden_size),
        vocab_size,
        config.integer("selector_top_k"),
        model.tensor("predecessors", vocab_size, rank),
        model.tensor("successors", vocab_size, rank),
    )
