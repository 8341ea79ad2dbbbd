"""The causal convolution, and the gated delta rule, which solves a chunk of steps as a triangular system."""

import torch
from torch import Tensor
from torch.nn import functional

from offload.backends.reference.pointwise import chunks, tensor
from offload.ops.recurrent import LENGTH_EPS, NOWHERE, IntTable, RecurrentState, RuleWeights

_CHUNK_STEPS = 64


def convolve(x: Tensor, taps: Tensor, recurrence: RecurrentState, out: Tensor) -> None:
    floats, places = tensor(recurrence.floats), tensor(recurrence.placed.taps)
    width = taps.shape[1]
    for rows in chunks(len(x), taps.numel()):
        out[rows, :width].copy_(functional.silu((_gather(x, floats, places[rows], width) * taps).sum(1)))
    out[:, width:].copy_(x[:, width:])


def copy_state(x: Tensor, width: int, floats: Tensor, moves: IntTable) -> None:
    for source, target in moves.tolist():
        floats[target : target + width].copy_(x[~source, :width] if source < 0 else floats[source:][:width])


def delta_rule(x: Tensor, weights: RuleWeights, recurrence: RecurrentState, out: Tensor) -> None:
    spec = weights.spec
    floats, steps = tensor(recurrence.floats), tensor(recurrence.placed.steps)
    shape = spec.num_heads, spec.key_dim, spec.value_dim
    size = spec.key_dim * spec.output_size
    for before, after, first, stop in recurrence.schedule.runs.tolist():
        state = x.new_zeros(shape) if before == NOWHERE else floats[before : before + size].view(shape)
        for start in range(first, stop, _CHUNK_STEPS):
            chunk = slice(start, min(start + _CHUNK_STEPS, stop))
            results, state = _advance(_gather(x, floats, steps[chunk, 0], spec.input_size), weights, state)
            count = int((recurrence.schedule.steps[chunk, 1] >= 0).sum())  # Steps with an output come last.
            if count:
                out[steps[chunk, 1][-count:]] = results[-count:]
        if after != NOWHERE:
            floats[after : after + size].copy_(state.flatten())


def _gather(x: Tensor, floats: Tensor, places: Tensor, width: int) -> Tensor:
    from_state = floats.unfold(0, width, 1)[places.clamp(min=0)]
    from_batch = x[(~places).clamp(0, len(x) - 1), :width]
    return torch.where(places[..., None] >= 0, from_state, from_batch).masked_fill(
        places[..., None] == NOWHERE, 0
    )


def _advance(inputs: Tensor, weights: RuleWeights, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the results of a chunk of steps, and the state after them."""
    spec = weights.spec
    group = spec.num_heads // spec.num_key_heads
    key_size = spec.num_key_heads * spec.key_dim
    q, k, v, beta, rate = inputs.split([key_size, key_size, spec.output_size, *[spec.num_heads] * 2], dim=1)

    def by_head(values: Tensor) -> Tensor:
        values = values.unflatten(1, (-1, spec.key_dim)).transpose(0, 1)
        values = values * (values.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt()
        return values.repeat(group, 1, 1) if spec.tiled else values.repeat_interleave(group, dim=0)

    q = by_head(q) * spec.key_dim**-0.5
    k = by_head(k)
    v = v.unflatten(1, (-1, spec.value_dim)).transpose(0, 1)
    beta = beta.sigmoid().T[..., None]
    log_decay = tensor(weights.decay) * functional.softplus(rate + tensor(weights.decay_bias))
    log_decay = log_decay.T.cumsum(1)[..., None]  # [head, step, 1], from the start of the chunk
    decay = log_decay.exp()
    between = (log_decay - log_decay.mT).tril().exp().tril()  # the decay from each step to each later one
    # What a step writes depends on what the earlier ones wrote.
    system = (beta * between * (k @ k.mT)).tril(-1)
    wanted = beta * (v - decay * (k @ state))
    written = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    results = decay * (q @ state) + (between * (q @ k.mT)) @ written
    state = decay[:, -1:] * state + (k * between[:, -1, :, None]).mT @ written
    return results.transpose(0, 1).flatten(1), state
