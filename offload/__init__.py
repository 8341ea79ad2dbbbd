"""Run language models that are larger than the machine's memory."""

from typing import TYPE_CHECKING, Any

from offload.errors import BudgetError, ModelError, OffloadError, UsageError
from offload.outputs import Finished, Progress, Reasoning, Reply, Text, ToolCall

if TYPE_CHECKING:
    from offload.llm import LLM

__all__ = [
    "LLM",
    "BudgetError",
    "Finished",
    "ModelError",
    "OffloadError",
    "Progress",
    "Reasoning",
    "Reply",
    "Text",
    "ToolCall",
    "UsageError",
]


def __getattr__(name: str) -> Any:
    """`LLM` brings in the compiler, which `offload --help` should not wait for."""
    if name == "LLM":
        from offload.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
