"""The methods that a figure compares: each is a report with a name, a color and a marker."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._engine.family import Columns, Scores
from .._engine.ratios import Counts, Ratio
from .._engine.statistics import compute_standard_error
from .._labels import Role
from .._report import Report
from ._text import shorten_names

Reports = Report | Mapping[str, Report]

#: Okabe and Ito's palette, with indigo and grey for its yellow and black, which suit neither lines nor bars.
_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#332288", "#666666")
#: One fewer than the colors, so that a repeated color has a different marker.
_MARKERS = "osD^vPX"


class MissingPlotDataError(ValueError):
    """A report lacks the data that a figure requires."""


@dataclasses.dataclass
class Method:
    """One method in a figure: its name, its style, and accessors for the results of `family` in `report`."""

    name: str
    color: str
    marker: str
    report: Report
    family: str

    @property
    def scores(self) -> Scores:
        return self.report.family_scores[self.family]

    @property
    def counts(self) -> Counts:
        return self.scores.counts

    @property
    def results(self) -> dict[str, Any]:
        """The family's part of ``Report.to_dict()``."""
        return self.scores.family.results(self.scores)[self.family]

    def get_records(self, name: str) -> Columns:
        """Return the columns of the family's record list `name`. Requires details."""
        assert self.scores.details is not None
        return self.scores.details.lists[name]

    def has_scalar(self, key: str) -> bool:
        return key in self.report.ratios

    def get_scalar(self, key: str) -> float:
        """Return the scalar `key`, or NaN if it is absent or undefined, regardless of ``zero_division``."""
        return self.report.ratios[key].value(np.nan) if self.has_scalar(key) else np.nan

    def get_sample_size(self, key: str) -> int:
        """Return the sample size of the scalar `key`, or 0 if it is absent."""
        return int(self.report.ratios[key].n) if self.has_scalar(key) else 0

    def get_standard_error(self, key: str) -> float:
        """Return the standard error of the scalar `key`, or NaN if it has none or there are no details."""
        return compute_standard_error(self._resampled[key]) if key in self._resampled else np.nan

    @functools.cached_property
    def _resampled(self) -> dict[str, Ratio]:
        details = self.scores.details
        return {} if details is None else details.resample_ratios(self.scores.family.scalars)


def make_methods(
    reports: Reports, figure: str, family: str = "", details: bool = False, levels: bool = False
) -> list[Method]:
    """Return a `Method` for each of `reports`. `figure` names the calling function in error messages.

    Raises:
        ValueError: `reports` is neither a `Report` nor a nonempty mapping of them.
        NotCounted: a report lacks the `family`, the `details` or the reference `levels` that are requested.
    """
    reports_by_name = {"Prediction": reports} if isinstance(reports, Report) else reports
    if not isinstance(reports_by_name, Mapping) or not reports_by_name:
        description = "an empty dict" if isinstance(reports_by_name, Mapping) else type(reports_by_name).__name__
        raise ValueError(f"{figure} takes a Report or a dict of them by method name, not {description}")
    for name, report in reports_by_name.items():
        if not isinstance(report, Report):
            raise ValueError(f"{name!r} must be a Report, not {type(report).__name__}; call the metric's report()")
    for name, report in reports_by_name.items():
        subject = "the report" if report is reports else f"the report of {name!r}"
        if family and family not in report.family_scores:
            raise MissingPlotDataError(f"{figure} needs {family}, which {subject} lacks; add it to metrics=[...]")
        if details and report.records is None:
            raise MissingPlotDataError(
                f"{figure} needs records that {subject} lacks; make the metric with details=True"
            )
        if levels and "locus_f1" not in report.ratios:
            raise MissingPlotDataError(
                f"{figure} needs the locus level, which {subject} lacks; score against a reference"
            )
    return [
        Method(name, _COLORS[index % len(_COLORS)], _MARKERS[index % len(_MARKERS)], report, family)
        for index, (name, report) in enumerate(
            zip(shorten_names(reports_by_name), reports_by_name.values(), strict=True)
        )
    ]


def collect_role_names(methods: Sequence[Method]) -> list[str]:
    """Return the names of the roles that any of `methods` has, in the order of `Role`."""
    return [role.name for role in Role if any(role.name in method.report.label_names for method in methods)]


def align_counter_to_roles(method: Method, counter: str, roles: Sequence[str]) -> np.ndarray:
    """Return `method`'s `counter` with each axis indexed by `roles`, and zeros for roles that it lacks."""
    method_counts = method.counts[counter]
    role_indices = [roles.index(name) for name in method.report.label_names]
    counts = np.zeros((len(roles),) * method_counts.ndim, dtype=np.int64)
    counts[np.ix_(*[role_indices] * method_counts.ndim)] = method_counts
    return counts


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator` / `denominator`, with NaN where `denominator` is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def normalize_rows(counts: np.ndarray) -> np.ndarray:
    """Normalize `counts` to a sum of 1 along the last axis. A row of zeros becomes NaN."""
    return divide_or_nan(counts, counts.sum(-1, keepdims=True))
