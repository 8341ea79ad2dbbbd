"""Decisions about memory and work, as pure functions of the model, the machine and the user's wishes."""

from offload.plan.cost import CostModel
from offload.plan.hardware import Curve, Hardware, Rates
from offload.plan.plan import Plan
from offload.plan.planner import check_context, fitting_context, make_plan
from offload.plan.policy import Policy
from offload.plan.request import Budget, Request, Tuning
from offload.plan.work import Shape

__all__ = [
    "Budget",
    "CostModel",
    "Curve",
    "Hardware",
    "Plan",
    "Policy",
    "Rates",
    "Request",
    "Shape",
    "Tuning",
    "check_context",
    "fitting_context",
    "make_plan",
]
