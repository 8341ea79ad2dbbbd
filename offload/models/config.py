"""Typed access to a model's settings, so that an error names the setting that is wrong."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from offload.errors import ModelError

T = TypeVar("T")

MAX_INTEGER = 1 << 30
MAX_ITEMS = 1 << 16  # This bounds sections and lists, since each layer may go through all their items.


@dataclass(frozen=True)
class Config:
    """The contents of `config.json`. A null counts as absent, and a setting with no default is required."""

    values: Mapping[str, Any]

    def __post_init__(self) -> None:
        if len(self.values) > MAX_ITEMS:
            raise ModelError(f"The model's configuration has over {MAX_ITEMS:,} keys. Get its files again.")

    def __bool__(self) -> bool:
        return bool(self.values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_INTEGER
    ) -> int:
        # The bounds may follow from other settings, and so rule out the default.
        if default is not None and not least <= default <= most:
            default = None
        wanted = f"a whole number from {least} to {most}"
        return self._get(key, default, wanted, lambda v: type(v) is int and least <= v <= most)

    def number(self, key: str, default: float | None = None) -> float:
        wanted = "from 1e-15 to 1e15"
        return float(self._get(key, default, wanted, lambda v: type(v) in (int, float) and 1e-15 < v < 1e15))

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, "true or false", lambda v: type(v) is bool)

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "a string", lambda v: isinstance(v, str))

    def per_layer(
        self, key: str, count: int, choices: Collection[T], default: Sequence[T] | None = None
    ) -> Sequence[T]:
        """Return a list that has one of `choices` for each of `count` layers."""

        def valid(values: Any) -> bool:
            return isinstance(values, list) and len(values) == count and all(v in choices for v in values)

        return self._get(key, default, f"{' or '.join(map(str, choices))} for each of {count} layers", valid)

    def integers(self, key: str, default: Sequence[int] | None = None) -> Sequence[int]:
        def valid(values: Any) -> bool:
            is_list = isinstance(values, list) and len(values) <= MAX_ITEMS
            return is_list and all(type(v) is int and 0 <= v < 1 << 63 for v in values)

        return self._get(key, default, f"a list of up to {MAX_ITEMS:,} whole numbers", valid)

    def with_defaults(self, **defaults: Any) -> "Config":
        """Fill in the settings that are omitted. A null stays, since it can turn a feature off."""
        return Config({**defaults, **self.values})

    def with_overrides(self, /, **changes: Any) -> "Config":
        return Config({**self.values, **changes})

    def section(self, key: str) -> "Config":
        return Config(self._get(key, {}, "an object", lambda v: isinstance(v, dict)))

    def require(self, key: str, supported: float | str) -> None:
        """Refuse a setting that is present with any value but the one that the decoder implements."""
        value = self.values.get(key)
        if value is not None and not (isinstance(value, int | float | str) and value == supported):
            raise ModelError(f"The model sets {key} to {value!r:.80}. Only {supported!r} is supported.")

    def _get(self, key: str, default: T | None, wanted: str, valid: Callable[[Any], bool]) -> T:
        if key not in self:
            if default is None:
                raise ModelError(f"The model's configuration lacks {key}. Get the model's files again.")
            return default
        value = self.values[key]
        if not valid(value):
            raise ModelError(f"The model's configuration sets {key} to {value!r:.80}, which is not {wanted}.")
        return cast(T, value)
