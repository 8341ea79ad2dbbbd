"""Plans every quantization of a GGUF repository for one machine, and recommends one."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from offload.checkpoint import layout
from offload.checkpoint.locate import Checkpoint
from offload.checkpoint.quantizations import Quantization, read_quantizations
from offload.config import EngineConfig
from offload.errors import BudgetError, ModelError, OffloadError
from offload.loader.bundle import ModelBundle, OpenModel, open_bundle
from offload.loader.devices import Devices
from offload.loader.planning import Host, Planner, described_machine, local_host
from offload.ops.device import Tier
from offload.planner.cost import forecast
from offload.planner.hardware import Hardware, with_estimated_kinds
from offload.trace import Trace

_READING_TOKENS_PER_S = 10  # about as fast as people read
_GOOD_BITS = range(4, 9)  # Quality falls quickly below this range, and hardly rises above it.
_COARSER_BITS = 3  # worth its loss of quality only if it keeps the model off the disk
_MEASURED_BITS = 4.8  # The quantization that is nearest to this, usually Q4_K_M, has its formats measured.


class Prediction(NamedTuple):
    weight_nbytes: dict[Tier, int]
    context: int
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


@dataclass(frozen=True)
class Candidate:
    quant: str
    file: str
    is_downloaded: bool
    nbytes: int | None = None  # None if its header cannot be read
    bits_per_weight: float | None = None
    prediction: Prediction | None = None
    error: OffloadError | None = None  # why it has no prediction

    @property
    def nominal_bits(self) -> int:
        """Return the bits in its name, as 4 for Q4_K_M, or else its average."""
        has_quant = layout.quant_of(self.file) != self.file
        return layout.nominal_bits(self.file) if has_quant else int(self.bits_per_weight or 0)


class Comparison(NamedTuple):
    repo: str
    candidates: list[Candidate]  # smallest first
    recommended: Candidate
    reason: str
    hardware_name: str
    has_gpu: bool
    measured_quant: str | None  # the one whose formats were timed, or None for a described machine


def compare_quantizations(
    repo: str,
    config: EngineConfig,
    hardware_file: str | os.PathLike[str] | None,
    on_progress: Callable[[int, int], None],  # with how many are planned, and how many there are
) -> Comparison:
    """Plan each quantization from its header. If none can run, raise the error of the smallest."""
    host = None
    if hardware_file is not None:
        config, host = described_machine(hardware_file, config)
    opened = [_open(repo, each, config) for each in read_quantizations(repo)]
    opened.sort(key=lambda pair: pair[0].nbytes or math.inf)
    if not opened:
        raise ModelError(f"{repo} holds only draft heads. Give the repository of their model.")
    candidates = []
    hardware = measured_quant = None
    with contextlib.ExitStack() as resources:
        if host is None and (supported := [(each, bundle) for each, bundle in opened if bundle]):
            typical, bundle = min(supported, key=lambda pair: _distance_from_typical(pair[0]))
            host = _measured_once(bundle, Devices(config, Trace(), resources))
            measured_quant = typical.quant
        for candidate, supported_bundle in opened:
            if host and supported_bundle:
                try:
                    prediction, hardware = _predict(Planner(supported_bundle, config, host))
                    candidate = replace(candidate, prediction=prediction)
                except BudgetError as error:
                    candidate = replace(candidate, error=error)
            candidates.append(candidate)
            on_progress(len(candidates), len(opened))
    if hardware is None:
        assert candidates[0].error
        raise candidates[0].error
    recommended, reason = recommend(candidates)
    has_gpu = hardware.gpu is not None
    return Comparison(repo, candidates, recommended, reason, hardware.name, has_gpu, measured_quant)


def recommend(candidates: Sequence[Candidate]) -> tuple[Candidate, str]:
    """Apply the first rule that any candidate meets. Return its choice, and the rule in words."""
    plans = [(each, each.prediction) for each in candidates if each.prediction]
    speeds = {each.file: plan.decode_tokens_per_s for each, plan in plans}
    runnable = [each for each, _ in plans]
    in_memory = [each for each, plan in plans if not plan.weight_nbytes[Tier.DISK]]
    good = [each for each in runnable if each.nominal_bits in _GOOD_BITS]
    bits = f"{_GOOD_BITS[0]} to {_GOOD_BITS[-1]} bits"
    largest: Callable[..., Candidate] = functools.partial(max, key=lambda each: each.nbytes)
    fastest: Callable[..., Candidate] = functools.partial(max, key=lambda each: speeds[each.file])

    if not good:
        return fastest(runnable), f"the fastest, as none of {bits} can run"
    speed = f"{_READING_TOKENS_PER_S} tokens/s"
    if quick := [each for each in good if each in in_memory and speeds[each.file] >= _READING_TOKENS_PER_S]:
        return largest(quick), f"the largest of {bits} that fits in memory and is predicted to reach {speed}"
    best = fastest(good)
    if best not in in_memory and speeds[best.file] < _READING_TOKENS_PER_S:
        coarser = [each for each in in_memory if each.nominal_bits == _COARSER_BITS]
        if faster := [each for each in coarser if speeds[each.file] >= 2 * speeds[best.file]]:
            gain = f"is predicted to be at least twice as fast as any of {bits}"
            return largest(faster), f"the largest of {_COARSER_BITS} bits that fits in memory and {gain}"
    return best, f"the fastest of {bits}, as none both fits in memory and is predicted to reach {speed}"


def _open(repo: str, found: Quantization, config: EngineConfig) -> tuple[Candidate, ModelBundle | None]:
    candidate = Candidate(found.quant, found.file, found.is_downloaded)
    if isinstance(found.header, ModelError):
        return replace(candidate, error=found.header), None
    nbytes = _files_nbytes(found.header)
    num_weights = sum(math.prod(tensor.shape) for tensor in found.header.tensors.values())
    weight_nbytes = sum(tensor.nbytes for tensor in found.header.tensors.values())
    candidate = replace(candidate, nbytes=nbytes, bits_per_weight=8 * weight_nbytes / max(num_weights, 1))
    try:
        model = OpenModel(f"{repo}:{found.quant}", config, dry_run=True, described=found.header)
        return candidate, open_bundle(model, config)[0]
    except ModelError as error:
        return replace(candidate, error=error), None


def _files_nbytes(header: Checkpoint) -> int:
    in_order = sorted(header.tensors.values(), key=lambda tensor: tensor.offset)
    return sum({tensor.path: tensor.offset + tensor.nbytes for tensor in in_order}.values())


def _distance_from_typical(candidate: Candidate) -> tuple[bool, float]:
    return "Q4_K_M" not in candidate.quant.upper(), abs((candidate.bits_per_weight or 0) - _MEASURED_BITS)


def _measured_once(typical: ModelBundle, devices: Devices) -> Host:
    """Describe this machine by one model's formats, since timing a format means compiling its kernels."""
    host = local_host(typical, devices, dry_run=True)
    measured: Hardware | None = None

    def rates(bundle: ModelBundle, room_nbytes: int) -> Hardware:
        nonlocal measured
        measured = measured or host.rates(typical, room_nbytes)
        return with_estimated_kinds(measured, bundle.weight_kinds)

    return host._replace(rates=rates)


def _predict(planner: Planner) -> tuple[Prediction, Hardware]:
    planned = planner.plan()
    plan = planned.plan
    speeds = forecast(plan, planned.hardware, plan.workload)
    weight_nbytes = speeds.costs.placement.weight_nbytes(plan.spec)
    prediction = Prediction(
        weight_nbytes, plan.context, speeds.prefill_tokens_per_s, speeds.decode_tokens_per_s
    )
    return prediction, planned.hardware
