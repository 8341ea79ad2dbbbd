"""TODO."""

from dataclasses import dataclass

from offload.layers.residual import ResidualBlock
from offload.ops.attention import Heads
from offload.ops.linear import Linear, Norm, PerHeadLinear, Widths


@dataclass(frozen=True, eq=False)
class MLA(ResidualBlock):
    """Every head attends to one short latent. The keys' matrices act on the queries, the values' afterwards.

    In `heads`, the rotated channels come first.
    """

    heads: Heads
    query_down: Linear | None
    query_norm: Norm | None
    query: Linear  # for each head, plain channels and then rotated ones
    latent: Linear  # the latent, then the rotated key
    latent_norm: Norm
    keys: PerHeadLinear
    values: PerHeadLinear
    output: Linear

    @property
    def widths(self) -> Widths:
        sizes = self.heads.input_size, *(each.num_outputs for each in (self.query, self.query_down) if each)
        most = max(*sizes, self.output.num_inputs)
        return super().widths + [(name, most) for name in ("inner", "mixed", "spare", "gate")]
