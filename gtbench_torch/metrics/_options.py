"""The options that metrics share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, TypedDict, TypeVar

from .._engine.levels import Tolerance, validate_tolerance
from .._engine.tables import StopCodon as StopCodon
from .._labels import LabelConfig

BackendName = Literal["auto", "torch", "numba", "triton"]
ClassDim = Literal[1, 2, -2, -1]
ScoreKind = Literal["logits", "probabilities"]
Truncated = Literal["skip", "score"]
Unit = Literal["sequence", "gene"]

# The type of ``key``, which decides whether ``compute()`` gives a dict or one tensor.
if TYPE_CHECKING:  # `typing.TypeVar` has no `default` in Python 3.12, and only type checkers use it
    import typing_extensions

    Key = typing_extensions.TypeVar("Key", bound=str | list[str] | None, default=None)
else:
    Key = TypeVar("Key", bound=str | list[str] | None)


class SyncOptions(TypedDict, total=False):
    """The options of ``torchmetrics.Metric``."""

    process_group: Any
    sync_on_compute: bool
    dist_sync_fn: Callable[..., Any] | None
    distributed_available_fn: Callable[[], bool] | None
    dist_sync_on_step: Literal[False]
    compute_on_cpu: bool
    compute_with_cache: bool


@dataclasses.dataclass(frozen=True)
class MetricOptions:
    """Those options of a metric that do not decide what it counts."""

    #: As it was given, with the phases and marks that `Settings` leaves out.
    label_config: LabelConfig
    key: Any
    prefix: str
    zero_division: float
    #: For `Stitched`, which may add a reference, and takes the gene for the unit unless one was given.
    truncated: str = "skip"
    is_unit_given: bool = False
    terminal_tolerance: Tolerance = 0

    def __post_init__(self) -> None:
        if not isinstance(self.prefix, str):
            raise ValueError(f"prefix must be a string, not {self.prefix!r}")
        if isinstance(self.key, list | tuple):
            if not self.key:
                raise ValueError("key is an empty list; give at least one key, or None for all")
            object.__setattr__(self, "key", tuple(self.key))
        object.__setattr__(self, "zero_division", validate_zero_division(self.zero_division))
        object.__setattr__(self, "terminal_tolerance", validate_tolerance(self.terminal_tolerance))

    def __deepcopy__(self, _memo: object) -> MetricOptions:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain dict of the fields."""
        return dict, (vars(self),)


def validate_zero_division(value: float) -> float:
    """Return `value` as a float. Raise if it is not a number."""
    if not isinstance(value, SupportsFloat):
        raise ValueError(f"zero_division must be a number, not {value!r}")
    return float(value)
