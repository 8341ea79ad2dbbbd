"""The answer of `/status`: what the engine is doing, and where the model is."""

import contextlib
import weakref
from typing import Any

from offload.chat.capabilities import prompt_for_reply
from offload.engine.input_processor import InputProcessor
from offload.engine.reasoning import with_think
from offload.engine.sampling.sampler import make_sampler_chain
from offload.errors import OffloadError
from offload.runtime import Runtime
from offload.sampling_params import THINK_EFFORTS

# Finding them renders the chat template many times, and the page asks every second.
_THINK_CHOICES = weakref.WeakKeyDictionary[Runtime, list[str]]()


def status_report(runtime: Runtime, model_name: str) -> dict[str, Any]:
    state = runtime.engine.status
    model = runtime.input_processor
    if runtime not in _THINK_CHOICES:
        _THINK_CHOICES[runtime] = _think_choices(model)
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
        "limit": runtime.engine.decode_bottleneck,
        "has_chat_template": model.tokenizer.has_chat_template,
        "think_choices": _THINK_CHOICES[runtime],
        "temperature": make_sampler_chain(model.sampling_defaults, {}).temperature,
    }


def _think_choices(model: InputProcessor) -> list[str]:
    """Return the values of `think` that the model accepts, and that make a difference to its prompt."""
    template = model.tokenizer.chat_template
    if not template:
        return []

    def changes_prompt(one: Any, other: Any) -> bool:
        with contextlib.suppress(OffloadError):
            variables = (with_think({}, think, template, model.dialect) for think in (one, other))
            return len({prompt_for_reply(template, each) for each in variables}) > 1
        return False

    switch = ["off", "on"] if changes_prompt("off", "on") else []
    levels = THINK_EFFORTS if changes_prompt("low", "high") else ()
    return [*switch, *levels]
