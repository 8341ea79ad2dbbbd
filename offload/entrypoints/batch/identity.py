"""Hashes of all that shapes a job's results, apart from its lines and their flags.

Outputs store them, so a change to what is hashed stops every unfinished job from resuming.
"""

import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from offload.checkpoint import layout
from offload.checkpoint.locate import Checkpoint
from offload.checkpoint.parsing import read_file
from offload.config import EngineConfig
from offload.engine.sampling.defaults import model_sampling_defaults, published_settings
from offload.loader.identity import model_identity, weights_digest
from offload.tokenizer.loading import read_chat_template


class JobIdentity(NamedTuple):
    model: str  # its config, its compression and every byte of its weights
    settings: str  # its tokenizer, chat templates and sampling defaults, and the KV cache's compression
    sampled_model: str  # what an output of version 1 has in place of both

    @classmethod
    def of(cls, checkpoint: Checkpoint, config: EngineConfig) -> Self:
        sampled = model_identity(checkpoint, config.compression)
        facts: list[object] = [_tokenizer_facts(checkpoint), _sampling_facts(checkpoint), config.cache_bits]
        if config.chat_template is not None:
            facts.append(config.chat_template)
        return cls(
            model=_hash(sampled + weights_digest(checkpoint)),
            settings=_hash(json.dumps(facts, sort_keys=True, default=np.ndarray.tolist).encode()),
            sampled_model=sampled[:8].hex(),
        )

    def continued_from_version_1(self) -> Self:
        """Return the identity of the same job with `version_1_sampling`, whose results differ."""
        return self._replace(settings=_hash(f"{self.settings} from version 1".encode()))


def version_1_sampling(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the sampling defaults behind an output of version 1, which were greedy for more models."""
    stated = checkpoint.generation_config
    names = {"repetition_penalty"}
    if stated.get("do_sample") is True:
        names |= {"do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"}
    in_gguf = {key: value for key, value in checkpoint.config.items() if key.startswith("general.sampling.")}
    return model_sampling_defaults({name: stated[name] for name in names & stated.keys()}, in_gguf)


def _sampling_facts(checkpoint: Checkpoint) -> Mapping[str, object]:
    """Return the generation config, or without one the maker's settings, which a release may revise."""
    if stated := checkpoint.generation_config:
        return {key: value for key, value in stated.items() if key != "transformers_version"}
    template = read_chat_template(checkpoint.path, checkpoint.config if checkpoint.is_gguf else None)
    return published_settings(checkpoint.config, template)


def _tokenizer_facts(checkpoint: Checkpoint) -> Mapping[str, object]:
    if checkpoint.is_gguf:
        return {key: value for key, value in checkpoint.config.items() if key.startswith("tokenizer.")}
    folder = checkpoint.path
    present = {name for name in (*layout.PACK_SETTINGS, layout.TOOL_TEMPLATE) if (folder / name).is_file()}
    unused = set(itertools.chain(*layout.TOKENIZERS)).difference(layout.tokenizer_files(present))
    names = present - unused - {layout.CONFIG, layout.GENERATION_CONFIG}
    return {name: _hash(read_file(folder / name)) for name in names}


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
