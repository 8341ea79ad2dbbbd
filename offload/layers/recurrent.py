"""What the recurrent layers share: a short convolution over time, and a rule that advances their state.

A state cannot be cut back, and a copy for each node of a draft tree would be too large. `ops.recurrent`
describes the second page that a sequence has instead.
"""

from dataclasses import dataclass

import numpy as np

from offload.layers.base import Mixer
from offload.layers.builder import DeviceContext
from offload.layers.loading import Scope
from offload.layers.residual import ResidualBlock
from offload.ops.device import Array
from offload.ops.linear import Vector
from offload.ops.recurrent import Convolution, RecurrentLayout, RecurrentState, StateRule
from offload.quant.formats import Format


@dataclass(frozen=True, eq=False)
class RecurrentMixer(ResidualBlock, Mixer):
    convolution: Convolution  # over the queries, keys and values
    rule: StateRule

    def kv_layout(self, format: Format, bits: int | None, tree_tokens: int) -> RecurrentLayout:
        return RecurrentLayout.of(self.convolution, self.rule, tree_tokens)

    def commit_path(self, device: DeviceContext, state: RecurrentState) -> None:
        no_inputs = device.scratch("inner", 1, self.rule.input_size)  # All come from the tree's log.
        keep_last_inputs(device, self.convolution, state, no_inputs)
        self._advance(device, state, no_inputs)

    def _rule_inputs(self, device: DeviceContext, state: RecurrentState, x: Array) -> Array:
        """Convolve `x`. In a tree, also log each node's row, from which a commit replays a path."""
        inputs = convolve(device, self.convolution, state, x)
        if len(state.schedule.logs):
            logs = state.schedule.logs, state.placed.logs
            device.kernels.copy_state(inputs, self.rule.input_size, state.floats, *logs)
        return inputs

    def _advance(self, device: DeviceContext, state: RecurrentState, x: Array) -> Array:
        """Take the state through the tables' steps, and return their results in the "mixed" buffer."""
        raise NotImplementedError


def load_decay(scope: Scope, role: str, num_heads: int) -> Vector:
    return scope.vector(role, num_heads, adjust=_negated_exp if scope.arch.log_decay else None)


def load_convolution(scope: Scope, role: str, num_taps: int, width: int, dilation: int = 1) -> Convolution:
    taps = Vector(scope.tensor(role, width, num_taps), np.transpose)
    return Convolution(taps, num_taps, width, dilation, scope.bias(role, width))


def convolve(device: DeviceContext, spec: Convolution, state: RecurrentState, x: Array) -> Array:
    """Convolve `x` into the "inner" buffer, and keep the inputs that later tokens will need."""
    out = device.scratch("inner", *x.shape)
    taps = device.vectors[spec.taps].reshape(spec.num_taps, spec.width)
    device.kernels.convolve_and_shift(x, taps, device.vector(spec.bias), state, out)
    return out


def keep_last_inputs(device: DeviceContext, spec: Convolution, state: RecurrentState, x: Array) -> None:
    device.kernels.copy_state(x, spec.width, state.floats, state.schedule.shifts, state.placed.shifts)


def _negated_exp(logarithms: np.ndarray) -> np.ndarray:
    return np.negative(np.exp(logarithms))  # type: ignore[no-any-return]
