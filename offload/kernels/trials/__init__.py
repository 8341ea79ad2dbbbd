"""Trying each of a set of kernels on random operands, against the reference on the CPU."""

from offload.kernels.trials.bench import Bench, failures
from offload.kernels.trials.needs import Needs
from offload.kernels.trials.operands import random_floats, random_weights

__all__ = ["Bench", "Needs", "failures", "random_floats", "random_weights"]
