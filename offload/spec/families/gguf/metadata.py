"""A GGUF file's settings, and those that every architecture has, under the keys of `config.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from offload.errors import ModelError
from offload.spec.config import Config
from offload.spec.families.architecture import MAX_HEAD_DIM, MAX_LAYERS
from offload.spec.tensors import TensorInfo

_ROPE_SCALING = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}


@dataclass(frozen=True)
class Metadata(Config):
    """Its keys go without the architecture's name, and its arrays are lists."""

    family: str
    tensors: Mapping[str, TensorInfo]

    @classmethod
    def of(cls, family: str, values: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> Self:
        own = {
            key.removeprefix(f"{family}."): value.tolist() if isinstance(value, np.ndarray) else value
            for key, value in values.items()
            if key.startswith(f"{family}.")
        }
        return cls(own, family, tensors)

    @property
    def num_layers(self) -> int:
        """Without those at the end that only draft tokens."""
        num_blocks = self.integer("block_count", most=MAX_LAYERS)
        return num_blocks - self.integer("nextn_predict_layers", 0, least=0, most=num_blocks - 1)

    @property
    def head_dim(self) -> int:
        derived = self.integer("embedding_length") // self.integer("attention.head_count")
        return self.integer("attention.key_length", max(derived, 1), most=MAX_HEAD_DIM)

    def by_layer(self, key: str) -> list[Any]:
        """A size that is an array over the blocks, or one number for all."""
        count = self.num_layers
        if not isinstance(values := self.values.get(key), list):
            return [self.integer(key)] * count
        if len(values) < count:
            raise ModelError(f"The model's {key} does not cover its {count} layers.")
        return values[:count]

    def flags(self, key: str) -> Sequence[bool]:
        """One for each layer."""
        count, values = self.num_layers, self.values.get(key)
        trimmed = self.but(**{key: values[:count]}) if isinstance(values, list) else self
        return trimmed.each(key, count, (False, True))

    def sizes(self, **keys: str) -> dict[str, int]:
        return {name: self.integer(key) for name, key in keys.items()}

    def optional(self, **keys: str) -> dict[str, Any]:
        return {name: self.values[key] for name, key in keys.items() if key in self}

    def config(self, **settings: Any) -> Config:
        """What every architecture has, with `settings` added or in its place."""
        if "token_embd.weight" not in self.tensors:
            raise ModelError(
                "The checkpoint lacks the tensor token_embd.weight. Get the model's files again."
            )
        common = {
            "model_type": self.family,
            "vocab_size": max(self.tensors["token_embd.weight"].shape[:1], default=None),
            "tie_word_embeddings": True,  # unless a head is stored
            "num_hidden_layers": self.num_layers,
            "head_dim": self.head_dim,
            "num_key_value_heads": self.values.get("attention.head_count_kv"),
            "intermediate_size": self.values.get("feed_forward_length"),
            "rope_scaling": self.rope_scaling(),
            **self.sizes(
                hidden_size="embedding_length",
                max_position_embeddings="context_length",
                num_attention_heads="attention.head_count",
            ),
            **self.optional(rms_norm_eps="attention.layer_norm_rms_epsilon", rope_theta="rope.freq_base"),
        }
        return Config(common | settings)

    def experts(self, **keys: str) -> dict[str, int]:
        return self.sizes(num_experts="expert_count", num_experts_per_tok="expert_used_count", **keys)

    def rope_scaling(self, **defaults: Any) -> dict[str, Any]:
        self.require("rope.scaling.attn_factor", 1.0)
        self.require("rope.scaling.yarn_ext_factor", 1.0)
        scaling = self.optional(factor="rope.scale_linear") | self.optional(**_ROPE_SCALING)  # the newer wins
        kind = self.text("rope.scaling.type", "linear" if "factor" in scaling else "none")
        return {**defaults, **scaling, "rope_type": "default" if kind == "none" else kind}

    def require_plain_heads(self) -> None:
        """Values as long as keys, and every channel rotated."""
        self.require("attention.value_length", self.head_dim)
        self.require("rope.dimension_count", self.head_dim)
