"""Decisions about memory and work, as pure functions of the model, the machine and the user's limits."""

from offload.plan.budget import ram_budget
from offload.plan.memory import Plan, Request, make_plan
from offload.plan.prefill import chunk_tokens

__all__ = ["Plan", "Request", "chunk_tokens", "make_plan", "ram_budget"]
