"""What the user asks of a plan. Whatever is left as None, the planner chooses."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from offload.errors import UsageError
from offload.inputs import COUNT, Validator, count_up_to, is_number, one_of
from offload.memory.placement import Split
from offload.ops.device import Tier
from offload.planner.toml_file import read_settings

MAX_SEQUENCES = 4096
USUAL_PROMPT_TOKENS = 512
LARGEST_MICRO_BATCH = 1024  # More tokens than this gain nothing.

_FLEXGEN_DEFAULT_BATCH_SIZE = 4
_PERCENT = Validator("a percentage from 0 to 100", lambda value: is_number(value, 100))
_DEVICE = one_of("auto", "cpu", "gpu")
_SPLIT_NAMES = ("weights", "kv_cache", "activations")
RULES = {
    "goal": one_of("latency", "throughput"),
    "workload.sequences": count_up_to(MAX_SEQUENCES),
    "workload.prompt_tokens": COUNT,
    "workload.max_tokens": COUNT,
    **{f"{name}.{tier}": _PERCENT for name in _SPLIT_NAMES for tier in Tier},
    "weights.compute": _DEVICE,
    "kv_cache.compute": _DEVICE,
    "sweep.micro_batch_tokens": count_up_to(8192),
    "sweep.max_tokens": count_up_to(1 << 17),
    "sweep.read_ahead": count_up_to(64),
    "sweep.upload_ahead": count_up_to(64),
}


@dataclass(frozen=True)
class Policy:
    """docs/planning.md describes each field under its key in a policy file."""

    goal: str = "latency"
    num_sequences: int | None = None
    prompt_tokens: int | None = None
    max_tokens: int | None = None
    weights: Split | None = None
    kv_cache: Split | None = None
    activations: Split | None = None
    weights_device: Tier | None = None
    attention_device: Tier | None = None
    micro_batch_tokens: int | None = None
    sweep_tokens: int | None = None
    read_ahead: int | None = None
    upload_ahead: int | None = None
    # The rest cannot be set in a file.
    gpu_batch_size: int | None = None  # the sequences whose prompts make one micro-batch
    num_requests: int | None = None  # This is set for a batch job, whose lengths are then only a guide.
    sequence_nbytes: int = 0  # the heap that each sequence of a batch job holds

    @classmethod
    def load(cls, source: str | os.PathLike[str], goal: str = "latency") -> Self:
        """Load a preset by its name, or a file. `goal` applies unless the policy names its own."""
        values = read_settings(source, RULES, kind="policy", presets_folder=".")
        devices = {"cpu": Tier.CPU, "gpu": Tier.GPU}
        policy = cls(
            goal=values.get("goal", goal),
            num_sequences=values.get("workload.sequences"),
            prompt_tokens=values.get("workload.prompt_tokens"),
            max_tokens=values.get("workload.max_tokens"),
            weights=_split(values, "weights", str(source)),
            kv_cache=_split(values, "kv_cache", str(source)),
            activations=_split(values, "activations", str(source)),
            weights_device=devices.get(values.get("weights.compute", "auto")),
            attention_device=devices.get(values.get("kv_cache.compute", "auto")),
            micro_batch_tokens=values.get("sweep.micro_batch_tokens"),
            sweep_tokens=values.get("sweep.max_tokens"),
            read_ahead=values.get("sweep.read_ahead"),
            upload_ahead=values.get("sweep.upload_ahead"),
        )
        if policy.sweep_tokens and policy.sweep_tokens < (policy.micro_batch_tokens or 0):
            raise UsageError(f"sweep.max_tokens in {source} is less than sweep.micro_batch_tokens. Raise it.")
        return policy

    def with_percent(self, percent: Iterable[float]) -> Self:
        """Apply FlexGen's six percentages: the GPU's and RAM's, of weights, KV cache and activations."""
        numbers = list(percent) if isinstance(percent, Iterable) else []
        if len(numbers) != 2 * len(_SPLIT_NAMES):
            raise UsageError(f"percent must be six numbers, WG WC KG KC AG AC, not {percent!r:.80}.")
        for number in numbers:
            _PERCENT.check("Each number of percent", number)
        keys = (f"{name}.{tier}" for name in _SPLIT_NAMES for tier in (Tier.GPU, Tier.CPU))
        values = dict(zip(keys, numbers, strict=True))
        weights, kv_cache, activations = (_split(values, name, "--percent") for name in _SPLIT_NAMES)
        return replace(self, weights=weights, kv_cache=kv_cache, activations=activations)

    def with_batches(self, gpu_batch_size: int | None, num_gpu_batches: int | None) -> Self:
        """Apply FlexGen's two batch sizes, which multiply to give the number of sequences in flight."""
        if gpu_batch_size is None and num_gpu_batches is None:
            return self
        for name, count in ("gpu_batch_size", gpu_batch_size), ("num_gpu_batches", num_gpu_batches):
            if count is not None:
                COUNT.check(name, count)
        size = gpu_batch_size or _FLEXGEN_DEFAULT_BATCH_SIZE
        count = size * (num_gpu_batches or 1)
        count_up_to(MAX_SEQUENCES).check("gpu_batch_size times num_gpu_batches", count)
        return replace(self, goal="throughput", gpu_batch_size=size).with_workload(count, None, None)

    def with_workload(
        self, num_sequences: int | None, prompt_tokens: int | None, max_tokens: int | None
    ) -> Self:
        given = {"sequences": num_sequences, "prompt_tokens": prompt_tokens, "max_tokens": max_tokens}
        for name, count in given.items():
            if count is not None:
                RULES[f"workload.{name}"].check(name, count)
        prompt_tokens = prompt_tokens or self.prompt_tokens
        micro_batch_tokens = self.micro_batch_tokens
        if size := self.gpu_batch_size:
            micro_batch_tokens = min(size * (prompt_tokens or USUAL_PROMPT_TOKENS), LARGEST_MICRO_BATCH)
        return replace(
            self,
            num_sequences=num_sequences or self.num_sequences,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens or self.max_tokens,
            micro_batch_tokens=micro_batch_tokens,
        )

    def gpu_uses(self) -> Iterator[str]:
        """Yield a phrase for each part of the policy that needs a GPU."""
        for name, split in zip(_SPLIT_NAMES, (self.weights, self.kv_cache, self.activations), strict=True):
            if split and split.gpu:
                yield f"puts {split.gpu:.0%} of the {name.replace('kv_', 'KV ')} on the GPU"
        if Tier.GPU in (self.weights_device, self.attention_device):
            yield "computes on the GPU"


def _split(values: Mapping[str, Any], name: str, source: str) -> Split | None:
    given = {tier: values[f"{name}.{tier}"] for tier in Tier if f"{name}.{tier}" in values}
    total = round(sum(given.values()), 6)
    if total > 100 or (Tier.DISK in given and total < 100):
        parts = " + ".join(f"{share:g} {tier}" for tier, share in given.items())
        limit = "100" if Tier.DISK in given else "at most 100; the rest goes to disk"
        raise UsageError(f"The split of {name} in {source} is {parts} = {total:g}%. It must be {limit}.")
    return Split(given.get(Tier.GPU, 0) / 100, given.get(Tier.CPU, 0) / 100) if given else None
