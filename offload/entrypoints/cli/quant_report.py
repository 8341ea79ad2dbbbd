"""Reports a comparison of a repository's quantizations as a JSON object, and formats that object as text."""

import shlex
from collections.abc import Mapping
from typing import Any

from offload.entrypoints.cli.plan_report import GPU_CAUTION, TIER_NAMES, format_rate
from offload.loader.quant_choice import Candidate, Comparison
from offload.sizes import format_size


def build_comparison(comparison: Comparison) -> dict[str, Any]:
    source = "measured" if comparison.measured_quant else "datasheet"
    return {
        "repository": comparison.repo,
        "hardware": {
            "name": comparison.hardware_name,
            "source": source,
            "measured_quant": comparison.measured_quant,
        },
        "unconfirmed_on_gpu": comparison.has_gpu,
        "quantizations": [_entry(comparison.repo, each) for each in comparison.candidates],
        "recommended": {
            "model": f"{comparison.repo}:{comparison.recommended.quant}",
            "quant": comparison.recommended.quant,
            "reason": comparison.reason,
        },
    }


def _entry(repo: str, candidate: Candidate) -> dict[str, Any]:
    prediction = candidate.prediction
    return {
        "model": f"{repo}:{candidate.quant}",
        "quant": candidate.quant,
        "bytes": candidate.nbytes,
        "bits_per_weight": candidate.bits_per_weight,
        "downloaded": candidate.is_downloaded,
        "predicted": prediction
        and {
            "weight_bytes": prediction.weight_nbytes,
            "context": prediction.context,
            "prefill_tokens_per_s": prediction.prefill_tokens_per_s,
            "decode_tokens_per_s": prediction.decode_tokens_per_s,
        },
        "error": candidate.error and str(candidate.error),
    }


def format_comparison(report: Mapping[str, Any]) -> str:
    hardware, recommended, entries = report["hardware"], report["recommended"], report["quantizations"]
    tiers = ["gpu", "cpu", "disk"] if report["unconfirmed_on_gpu"] else ["cpu", "disk"]
    rows = [["", "Size", *(TIER_NAMES[tier] for tier in tiers), "Context", "Prefill", "Decode"]]
    notes = [""]
    for entry in entries:
        cells = [entry["quant"], format_size(entry["bytes"]) if entry["bytes"] else "?"]
        if predicted := entry["predicted"]:
            weights = predicted["weight_bytes"]
            cells += (_format_share(weights[tier] / sum(weights.values())) for tier in tiers)
            cells.append(str(predicted["context"]))
            cells += (format_rate(predicted[f"{phase}_tokens_per_s"]) for phase in ("prefill", "decode"))
        rows.append(cells + [""] * (len(rows[0]) - len(cells)))
        marks = {
            "recommended": entry["quant"] == recommended["quant"],
            "downloaded": entry["downloaded"],
            "cannot run": entry["error"],
        }
        notes.append(", ".join(word for word, applies in marks.items() if applies))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), note]).rstrip()
        for (name, *cells), note in zip(rows, notes, strict=True)
    ]
    lines = [
        f"Machine   {hardware['name']} ({hardware['source']} figures)",
        "",
        *table,
        "",
        "Speeds    predicted tokens/s, without a draft; the shares say where the weights would be",
    ]
    if measured := hardware["measured_quant"]:
        lines.append(f"{'':10}the formats of {measured} were timed, and the others are estimated from them")
    if report["unconfirmed_on_gpu"]:
        lines.append(GPU_CAUTION)
    lines += (f"Refused   {entry['quant']}: {entry['error']}" for entry in entries if entry["error"])
    lines += [
        f"Choice    {recommended['quant']}, {recommended['reason']}",
        f"Next      offload chat {shlex.quote(recommended['model'])}",
    ]
    return "\n".join(lines)


def _format_share(share: float) -> str:
    if share == 0:
        return "-"
    return "<1%" if share < 0.005 else f"{share:.0%}"
