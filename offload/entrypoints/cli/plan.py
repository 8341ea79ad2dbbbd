"""`offload plan`."""

import json
from dataclasses import replace
from typing import Annotated

from offload.entrypoints.cli import options
from offload.entrypoints.cli.options import option


def plan(
    *,
    model: options.Model,
    plan_flags: options.PlanFlags,
    sequences: Annotated[int | None, option("Requests in flight. Default: the policy's.", "N")] = None,
    prompt_tokens: Annotated[int | None, option("Of each request. Default: 512.", "N")] = None,
    max_tokens: Annotated[int | None, option("Of each reply. Default: 128.", "N")] = None,
    hardware: Annotated[
        str | None, option("Plan for a described machine, such as rtx-3060-12g, not this one.", "NAME|FILE")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what would go where, the peaks and the predicted speed. No weights are read or downloaded."""
    from offload.entrypoints.cli.plan_report import build_report, format_report
    from offload.entrypoints.cli.terminal import Terminal
    from offload.loader.planning import dry_run

    config = plan_flags.to_config()
    config = replace(config, policy=config.policy.with_workload(sequences, prompt_tokens, max_tokens))
    with Terminal() as terminal:
        report = build_report(dry_run(model, config, hardware))
        terminal.write(json.dumps(report) if as_json else format_report(report))
        if sequences or prompt_tokens or max_tokens:
            terminal.note("To run with this plan, put the same numbers in the [workload] of a --policy file.")
