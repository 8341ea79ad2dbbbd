"""The answer of `/status`: what the engine is doing, and where the model is."""

from typing import Any

from offload.runtime import Runtime


def status_report(runtime: Runtime, model_name: str) -> dict[str, Any]:
    state = runtime.engine.status
    tiers = {
        tier: {
            "budget_bytes": use.budget_nbytes,
            "weight_bytes": use.weight_nbytes,
            "cache_bytes": use.cache_nbytes,
        }
        for tier, use in state.tiers.items()
    }
    return {
        "model": model_name,
        "context": runtime.context,
        "running": state.num_running,
        "waiting": state.num_waiting,
        "prefixes": state.num_prefixes,
        "sweeps": state.num_sweeps,
        "read_bytes": state.nbytes_read,
        "tiers": tiers,
    }
