"""Finds the tensor for each role, checks it, and refuses those that nothing has claimed."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from offload.errors import ModelError
from offload.models.architecture import Architecture, alternates
from offload.ops.linear import Linear, Norm, Vector
from offload.quant.formats import BF16, F16, F32, FORMATS, FP8, TensorInfo

SELF_CONTAINED = [name for name, format in FORMATS.items() if format != FP8]  # FP8 needs a tensor of scales
FLOATS = [format.name for format in (F32, BF16, F16)]  # no kernel takes another format transposed

_WEIGHT = (".weight", "")
_LAYER = re.compile(r".*?\.\d+\.")
# Only a layer that drafts the token after the next has these.
_DRAFT_LAYER = re.compile(r"(.*\.\d+\.)(nextn\.)?(eh_proj|enorm|hnorm)\.weight")


class Claims:
    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        self.tensors = tensors
        self._unclaimed = set(tensors)

    def peek(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise ModelError(f"The checkpoint lacks the tensor {name}. Get the model's files again.")
        return self.tensors[name]

    def claim(self, name: str, *shape: int, formats: Collection[str] = SELF_CONTAINED) -> TensorInfo:
        """Dimensions of 1 do not count, since converters drop them. The result has the shape asked for."""
        tensor = self.peek(name)
        if tensor.format.name not in formats:
            raise ModelError(
                f"{name} in {tensor.path.name} is stored as {tensor.format.name}, which is not supported. "
                + (
                    f"Use a copy of the model in {', '.join(SELF_CONTAINED)}, such as a Q4_K_M or Q8_0 file."
                    if len(formats) >= len(SELF_CONTAINED)
                    else f"It must be {' or '.join(formats)}."
                )
            )
        self._unclaimed.discard(name)
        if tensor.shape == shape:
            return tensor
        if _squeezed(tensor.shape) != _squeezed(shape) or shape[-1] % tensor.format.block_size:
            raise ModelError(
                f"{name} in {tensor.path.name} has shape {list(tensor.shape)}, but the model's configuration "
                f"implies {list(shape)}. They seem to come from different models."
            )
        return replace(tensor, shape=shape)

    def scaled(self, linear: Linear, names: Sequence[str], *stack: int) -> Linear:
        """With its scales, if it is FP8. The named tensors are `stack` times its shape."""
        if linear.weight.format != FP8:
            return linear
        shape = *stack, *linear.scales_shape
        first, *others = (self.claim(f"{name}_scale_inv", *shape, formats=FLOATS) for name in names)
        return replace(linear, scales=Vector(first, following=tuple(others)))

    def refuse_the_rest(self, family: str, ignored: str) -> None:
        drafts = {match[1] for name in self._unclaimed if (match := _DRAFT_LAYER.fullmatch(name))}
        unused = [
            name
            for name in self._unclaimed
            if not (((layer := _LAYER.match(name)) and layer[0] in drafts) or re.search(ignored, name))
        ]
        if unused:
            raise ModelError(
                f"The checkpoint holds {len(unused)} tensor(s) that a {family} model with this "
                f"configuration does not use, such as {min(unused)}. Running without them would change "
                "its output."
            )


@dataclass(frozen=True)
class Scope:
    """Claims the parts of one layer by role. `role in scope` says whether the architecture names it."""

    arch: Architecture
    claims: Claims
    prefix: str
    layer: int = 0

    def at(self, layer: int) -> "Scope":
        return replace(self, layer=layer)

    def __contains__(self, role: str) -> bool:
        return role in self.arch.names

    def stores(self, role: str, endings: tuple[str, ...] = _WEIGHT) -> bool:
        return role in self and self._is_stored(self.name(role, endings))

    def name(self, role: str, endings: tuple[str, ...] = _WEIGHT) -> str:
        """The first of its names that is stored, or else the first of all, for the error to give."""
        prefix = "" if role == "head" else self.prefix
        stems = (prefix + name.format(self.layer) for name in alternates(self.arch.names[role]))
        names = [stem + ending for stem in stems for ending in endings]
        return next(filter(self._is_stored, names), names[0])

    def tensor(self, role: str, *shape: int) -> TensorInfo:
        return self.claims.claim(self.name(role), *shape)

    def vector(
        self, role: str, *shape: int, adjust: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> Vector:
        return Vector(self.claims.claim(self.name(role, ("", ".weight")), *shape), adjust)

    def optional_vector(self, role: str, size: int) -> Vector | None:
        return self.vector(role, size) if role in self else None

    def bias(self, role: str, *shape: int) -> Vector | None:
        if role not in self.arch.biased:
            return None
        return Vector(self.claims.claim(self.name(role, (".bias", "_bias")), *shape))

    def norm_weight(self, role: str, size: int) -> Vector:
        return Vector(self.tensor(role, size), _plus_one if self.arch.norms_less_one else None)

    def norm(self, role: str, size: int) -> Norm:
        weight = self.norm_weight(role, size) if self.arch.affine_norms else None
        return Norm(weight, self.bias(role, size), self.arch.norm_eps, self.arch.centred_norms)

    def optional_norm(self, role: str, size: int) -> Norm | None:
        return self.norm(role, size) if role in self else None

    def linear(self, role: str, num_outputs: int, num_inputs: int) -> Linear:
        shape = (num_inputs, num_outputs) if self.arch.transposed else (num_outputs, num_inputs)
        weight = self.claims.claim(
            self.name(role), *shape, formats=FLOATS if self.arch.transposed else FORMATS
        )
        return self.claims.scaled(
            Linear(weight, self.bias(role, num_outputs), self.arch.transposed), [weight.name]
        )

    def side_by_side(self, merged: str, num_inputs: int, **outputs: int) -> tuple[Linear, ...]:
        """The matrices of those roles, or the one that holds them all."""
        if self.stores(merged) or not all(role in self for role in outputs):
            return (self.linear(merged, sum(outputs.values()), num_inputs),)
        return tuple(self.linear(role, size, num_inputs) for role, size in outputs.items())

    def apart(self, merged: str, num_inputs: int, **outputs: int) -> tuple[Linear, ...]:
        """A matrix for each of those roles, even if one tensor holds them all."""
        if not self.stores(merged):
            return tuple(self.linear(role, size, num_inputs) for role, size in outputs.items())
        whole = self.tensor(merged, sum(outputs.values()), num_inputs)
        bounds = itertools.accumulate(outputs.values(), initial=0)
        return tuple(Linear(whole.rows(*rows)) for rows in itertools.pairwise(bounds))

    def _is_stored(self, name: str) -> bool:
        return name.replace("*", "0") in self.claims.tensors


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _plus_one(weight: NDArray[np.float32]) -> NDArray[np.float32]:
    return weight + np.float32(1)
