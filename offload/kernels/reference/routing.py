"""Choosing experts."""

import torch
from torch import Tensor

from offload.kernels.interface import RoutingWeights
from offload.kernels.reference.basics import tensor


def route(scores: Tensor, weights: RoutingWeights) -> tuple[Tensor, Tensor]:
    spec = weights.spec
    shares = scores.sigmoid() if spec.sigmoid else scores.softmax(-1)
    ranks = shares if weights.bias is None else shares + tensor(weights.bias)
    if spec.num_groups > 1:
        groups = ranks.unflatten(1, (spec.num_groups, -1))
        best = groups.topk(2).values.sum(-1).topk(spec.num_chosen_groups).indices
        shut = torch.ones(groups.shape[:2], dtype=torch.bool).scatter(1, best, False)
        ranks = groups.masked_fill(shut[..., None], -torch.inf).flatten(1)
    choices = ranks.topk(spec.num_chosen).indices
    shares = shares.gather(1, choices)
    if spec.normalized:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return choices, shares * spec.gain * (1 if weights.gains is None else tensor(weights.gains)[choices])
