"""From counts to ratios. Counts may have leading axes, for sequences or bootstrap draws."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from .._public import public
from .counters import ONE

#: A family's counters by name: NumPy arrays, or in `Family.tiers` tensors as well.
Counts = Mapping[str, Any]


@public()
class Ratio(NamedTuple):
    """One scalar, as two counts. Where the denominator is 0, ``compute()`` gives ``zero_division``."""

    numerator: Any
    denominator: Any
    #: None where neither direction is better.
    higher_is_better: bool | None = True
    #: How many things the ratio is about, where the denominator does not say.
    basis: Any = None

    @property
    def n(self) -> Any:
        return self.denominator if self.basis is None else self.basis

    def value(self, if_empty: float) -> float:
        return float(self.numerator) / float(self.denominator) if self.denominator else if_empty

    def values(self) -> np.ndarray:
        """Return the quotients, with NaN where the denominator is 0."""
        empty = np.full(np.shape(self.denominator), np.nan)
        return np.divide(self.numerator, self.denominator, out=empty, where=self.denominator != 0)


@public()
class Hits(NamedTuple):
    """True positives, false positives and false negatives, which give precision, recall and F1."""

    tp: Any
    fp: Any
    fn: Any

    @classmethod
    def among(cls, tp: Any, predicted: Any, true: Any) -> Hits:
        """Build from the true positives `tp`, and the total `predicted` and `true` counts."""
        return cls(tp, predicted - tp, true - tp)

    def ratios(self, prefix: str = "") -> dict[str, Ratio]:
        predicted = self.tp + self.fp
        true = self.tp + self.fn
        return {
            f"{prefix}precision": Ratio(self.tp, predicted),
            f"{prefix}recall": Ratio(self.tp, true),
            f"{prefix}f1": Ratio(2 * self.tp, predicted + true),
        }


class Distribution:
    """Reads what `Counters.add_distribution` counted."""

    def __init__(self, counts: Counts, name: str) -> None:
        self._counts = counts
        self._name = name
        self.count = self._part("count")

    def _part(self, part: str) -> Any:
        return self._counts.get(f"{self._name}.{part}", 0)

    def mean(self, higher_is_better: bool | None) -> Ratio:
        return Ratio(self._part("whole") + self._part("fraction") / ONE, self.count, higher_is_better)

    def std_of_whole_numbers(self) -> Ratio:
        squares = self._part("whole_square.high") * float(ONE) + self._part("whole_square.low")
        return Ratio(np.sqrt(np.maximum(self.count * squares - (1.0 * self._part("whole")) ** 2, 0)), self.count, False)

    def summary(self, if_empty: float, values: np.ndarray | None) -> dict[str, Any]:
        """Return summary statistics, in exact arithmetic. The minimum and maximum require `values`."""

        def compute_mean(part: str, units: int = 1) -> Fraction:
            return Fraction(int(self._part(part)), units * max(int(self.count), 1))

        def compute_product_mean(part: str, units: int) -> Fraction:
            return compute_mean(f"{part}.high", units) * ONE + compute_mean(f"{part}.low", units)

        mean = compute_mean("whole") + compute_mean("fraction", ONE)
        square = (
            compute_product_mean("whole_square", 1)
            + 2 * compute_product_mean("cross", ONE)
            + compute_product_mean("fraction_square", ONE * ONE)
        )
        summary = {
            "mean": mean,
            "mae": compute_mean("magnitude") + compute_mean("fraction", ONE),
            "rmse": math.sqrt(square),
            "std": math.sqrt(square - mean**2),
        }
        if values is not None:
            summary |= {"min": values.min(initial=2**62), "max": values.max(initial=-(2**62))}
        float_summary = {name: float(value) if self.count else if_empty for name, value in summary.items()}  # type: ignore[arg-type]
        return {"count": int(self.count), **float_summary}
