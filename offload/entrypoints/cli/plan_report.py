"""Reports a plan as a JSON object, and formats that object as text."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from offload.entrypoints.reserves import BATCH_NBYTES, SERVER_NBYTES
from offload.errors import BudgetError
from offload.loader.draft_search import describe_suggestion
from offload.loader.planning import PlannedModel, Planner
from offload.memory.kv_layout import KVCapacity
from offload.memory.placement import ExpertSlots
from offload.ops.device import Tier
from offload.ops.pages import pages_for
from offload.planner.cost import (
    Forecast,
    SweepCost,
    describe_zstd_speedup,
    forecast,
    sustained_s,
    zstd_speedup,
)
from offload.planner.draft import forecast_draft
from offload.planner.plan import draft_nbytes
from offload.planner.search import fitting_context
from offload.sizes import format_size

TIER_NAMES = {"gpu": "GPU", "cpu": "RAM", "disk": "Disk"}
GPU_CAUTION = "Caution   these speeds are predictions that no run on a card has confirmed"

_SHADES = {"gpu": "█", "cpu": "▒", "disk": "·"}
_PARTS = {"weight_bytes": "Weights", "kv_cache_bytes": "KV cache", "activation_bytes": "Activations"}
_BOTTLENECK_NAMES = {"gpu": "the GPU", "cpu": "the CPU", "disk": "the disk", "bus": "the bus to the GPU"}
_WEIGHT_VERBS = {"gpu": "are uploaded", "cpu": "are multiplied by the CPU"}
_KV_VERBS = {"gpu": "is uploaded", "cpu": "is attended to by the CPU"}
_USE_NAMES = {"prompt_cache": "--prompt-cache", "serve": "serve", "batch": "batch"}
_BAR_WIDTH = 30


def build_report(run: PlannedModel) -> dict[str, Any]:
    plan = run.plan
    speeds = forecast(plan, run.hardware, plan.workload)
    placement = speeds.costs.placement
    count, prompt, reply = speeds.workload
    cache = plan.placer.place(KVCapacity(min(count * pages_for(prompt + reply), plan.max_pages), count)).cache
    slots = {tier: placement.experts.get(tier, ExpertSlots(0, 0)).count for tier in (Tier.GPU, Tier.CPU)}
    hidden_nbytes = 4 * plan.spec.residual_size * plan.tuning.sweep_tokens
    budgets = plan.request.budgets
    source = "measured" if run.planner.host.is_measured else "datasheet"
    return {
        "hardware": {"name": run.hardware.name, "source": source, "gpu_executor": _gpu_executor(run)},
        "unconfirmed_on_gpu": Tier.GPU
        in budgets,  # No prediction has yet been compared with a run on a card.
        "workload": {"sequences": count, "prompt_tokens": prompt, "max_tokens": reply},
        "context": plan.context,
        "weight_bytes": placement.weight_nbytes(plan.spec),
        "experts": {"total": len(plan.spec.slots), "cached": slots} if plan.spec.moe_layers else None,
        "kv_cache_bytes": {tier: cache.nbytes(tier) for tier in Tier},
        "activation_bytes": {
            tier: round(plan.tuning.activations.share(tier) * hidden_nbytes) for tier in Tier
        },
        "peak_bytes": run.planner.peak_nbytes(plan),
        "budget_bytes": {
            tier: budgets[tier].nbytes if tier in budgets else 0 for tier in (Tier.GPU, Tier.CPU)
        },
        "reserved_bytes": run.planner.reserves(),
        "uses": _uses(run.planner),
        "sweep": {
            "micro_batch_tokens": plan.tuning.micro_batch_tokens,
            "max_tokens": plan.tuning.sweep_tokens,
            "read_ahead": plan.tuning.read_ahead,
            "upload_ahead": plan.tuning.upload_ahead if Tier.GPU in budgets else 0,
        },
        "prefill_tokens_per_s": speeds.prefill_tokens_per_s,
        "decode_tokens_per_s": speeds.decode_tokens_per_s,
        "sustained_tokens_per_s": count * reply / sustained_s(plan, speeds),
        "draft": _draft(run, speeds),
        "suggested_draft": run.suggestion and run.suggestion._asdict(),
        "zstd": _zstd(run),
        "prefill": _phase(speeds.prefill),
        "decode": _phase(speeds.decode),
    }


def _gpu_executor(run: PlannedModel) -> str | None:
    if Tier.GPU not in run.plan.ledgers:
        return None
    return "native" if run.hardware.is_native else "python"


def _uses(planner: Planner) -> dict[str, Any]:
    """Fit the model again as each use that `plan` has no flag for would configure it."""
    config = planner.config
    configs = {
        "prompt_cache": replace(config, prompt_folder=config.spill_folder),  # Only a run opens the folder.
        "serve": replace(config, with_extras=True, reserved_nbytes=SERVER_NBYTES),
        "batch": replace(config, with_extras=True, reserved_nbytes=BATCH_NBYTES),
    }
    uses = {}
    for name, use_config in configs.items():
        use = replace(planner, config=use_config)
        fitted = None
        with contextlib.suppress(BudgetError):
            bundle, request, _ = use.fit()
            context = fitting_context(request)
            fitted = {"context": context, "draft": bundle.method, "logit_rows": request.wanted_outputs}
        extra_nbytes = use.estimated_nbytes() - planner.estimated_nbytes()
        uses[name] = {"reserved_bytes": use.reserves(), "extra_bytes": extra_nbytes, "fit": fitted}
    return uses


def _draft(run: PlannedModel, speeds: Forecast) -> dict[str, Any] | None:
    if run.bundle.method == "none":
        return None
    gain = forecast_draft(run.plan, run.hardware, speeds, run.draft)
    return {
        "method": run.bundle.method,
        "name": run.bundle.draft_title,
        "found": run.bundle.is_found,
        "bytes": draft_nbytes(run.plan),
        "context": run.draft.plan.context if run.draft else run.plan.context,
        "assumed_hit_rate": gain and gain.hit_rate,
        "tokens_per_sweep": gain and gain.tokens_per_sweep,
        "tokens_per_s": gain and gain.tokens_per_s,
    }


def _zstd(run: PlannedModel) -> dict[str, Any] | None:
    decompression = run.hardware.decompression
    if not decompression:
        return None
    return {
        "stored_share": decompression.stored_share,
        "decompress_bytes_per_s": decompression.core_bytes_per_s * decompression.num_threads,
        "disk_bytes_per_s": run.hardware.disk.bytes_per_s,
        "decode_speedup": zstd_speedup(run.plan, run.hardware),
    }


def _phase(cost: SweepCost) -> dict[str, Any]:
    return {
        "bottleneck": cost.bottleneck,
        "weights_compute": cost.compute_placement.weights,
        "kv_cache_compute": cost.compute_placement.attention,
        "sweep_s": {
            "all": cost.seconds,
            "disk": cost.disk_s,
            "bus": cost.bus_s,
            "cpu": cost.compute.cpu_s,
            "gpu": cost.compute.gpu_s,
            "host": cost.compute.host_s,
        },
        "gpu_launches": cost.compute.num_launches,
        "host_waits": cost.compute.num_waits,
    }


def format_report(report: Mapping[str, Any]) -> str:
    hardware, workload, sweep = report["hardware"], report["workload"], report["sweep"]
    count = workload["sequences"]
    has_gpu = report["budget_bytes"]["gpu"] > 0
    tiers = ["gpu", "cpu", "disk"] if has_gpu else ["cpu", "disk"]
    draft = report["draft"] if report["draft"] and report["draft"]["tokens_per_s"] else None

    def row(title: str, cells: list[str], end: str = "") -> str:
        return f"{title:12}{''.join(f'{cell:>11}' for cell in cells)}  {end}".rstrip()

    def sizes(nbytes: Mapping[str, int]) -> list[str]:
        return [format_size(nbytes[tier]) if nbytes.get(tier) else "-" for tier in tiers]

    legend = "  ".join(f"{_SHADES[tier]} {TIER_NAMES[tier]}" for tier in tiers)
    lines = [
        f"Machine   {hardware['name']} ({hardware['source']} figures)",
        f"Workload  {count} sequence{'s' if count > 1 else ''} of {workload['prompt_tokens']} + "
        f"{workload['max_tokens']} tokens, in a context of {report['context']}",
        "",
        row("", [TIER_NAMES[tier] for tier in tiers], legend),
        *(row(title, sizes(report[key]), _bar(report[key])) for key, title in _PARTS.items()),
        *([row("Draft", sizes(draft["bytes"]), draft["name"])] if draft else []),
        row("Peak", sizes(report["peak_bytes"]), "with the context full"),
        row("Budget", sizes(report["budget_bytes"])),
        "",
    ]
    for name in ("prefill", "decode"):
        phase = report[name]
        speed = format_rate(report[f"{name}_tokens_per_s"])
        bottleneck = _BOTTLENECK_NAMES[phase["bottleneck"]]
        lines.append(f"{name.capitalize():10}{speed} tokens/s predicted, limited by {bottleneck}")
        if has_gpu and report["weight_bytes"]["cpu"] + report["weight_bytes"]["disk"]:
            lines.append(f"{'':10}weights outside the GPU {_WEIGHT_VERBS[phase['weights_compute']]}")
        if has_gpu and report["kv_cache_bytes"]["cpu"] + report["kv_cache_bytes"]["disk"]:
            lines.append(f"{'':10}KV cache outside the GPU {_KV_VERBS[phase['kv_cache_compute']]}")
    if count > 1:
        speed = format_rate(report["sustained_tokens_per_s"])
        lines.append(f"Batch     {speed} tokens/s generated, predicted for a long job, prompts included")
    if draft:
        gained = draft["tokens_per_sweep"]
        speed = format_rate(draft["tokens_per_s"])
        gain = f"{speed} tokens/s predicted, at {gained:.1f} tokens a sweep" if gained > 1 else "no faster"
        lines.append(
            f"Drafted   {gain}, assuming that {draft['assumed_hit_rate']:.0%} of draft tokens are right"
        )
    if suggested := report["suggested_draft"]:
        lines.append(f"Tip       {describe_suggestion(**suggested)}")
    if hardware["gpu_executor"] == "python":
        lines.append(f"{'':10}Python launches each of the GPU's kernels, as the native loop is not in use")
    if report["unconfirmed_on_gpu"]:
        lines.append(GPU_CAUTION)
    if zstd := report["zstd"]:
        disk, decompress = (zstd[f"{name}_bytes_per_s"] / 1e9 for name in ("disk", "decompress"))
        lines += [
            f"Pack      {zstd['stored_share']:.0%} of the size, read at {disk:.1f} GB/s "
            f"and decompressed at {decompress:.1f} GB/s",
            f"{'':10}{describe_zstd_speedup(zstd['decode_speedup'])}",
        ]
    if experts := report["experts"]:
        places = {"gpu": "on the GPU", "cpu": "in RAM"}
        cached = " and ".join(f"{experts['cached'][tier]} {places[tier]}" for tier in tiers[:-1])
        lines.append(
            f"Experts   {experts['total']}, with room for {cached}; predicted as if all were used alike"
        )
    lines.append(
        f"Sweeps    up to {sweep['max_tokens']} tokens, in micro-batches of {sweep['micro_batch_tokens']}"
    )
    return "\n".join([*lines, *_use_lines(report)])


def _use_lines(report: Mapping[str, Any]) -> Iterator[str]:
    title = "Reserves"
    method = report["draft"]["method"] if report["draft"] else "none"
    for name, use in report["uses"].items():
        text = f"{_USE_NAMES[name]} takes {format_size(use['extra_bytes'])} more of the RAM"
        fitted = use["fit"]
        if not fitted:
            text += ", and does not fit"
        else:
            if name != "prompt_cache":
                text += f", and scores up to {fitted['logit_rows']} tokens a sweep"
            if fitted["context"] != report["context"]:
                text += f"; its context is {fitted['context']}"
            if fitted["draft"] != method:
                text += "; n-grams draft alone" if fitted["draft"] == "ngram" else "; its own head drafts"
        yield f"{title:10}{text}"
        title = ""


def format_rate(rate: float) -> str:
    return f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"


def _bar(nbytes: Mapping[str, int]) -> str:
    bar = ""
    done = 0
    for tier, shade in _SHADES.items():
        done += nbytes[tier]
        bar = bar.ljust(round(_BAR_WIDTH * done / sum(nbytes.values())), shade)
    return bar
