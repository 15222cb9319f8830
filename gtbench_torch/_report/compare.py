"""`compare`: test the difference between two models with a paired bootstrap."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from .._engine.gene_scalars import resample_gene_scalars
from .._engine.ratios import Ratio
from .._engine.statistics import Units, compute_wilson_interval
from .._public import public
from .changed_genes import find_changed_genes
from .comparability import check_comparable, find_family
from .pairing import PairedReports, cache_by_pair, group_sequences
from .report import Report
from .selection import Groups

_RESAMPLE_COUNT = 2000
_MAX_REPR_NAME_COUNT = 3


@public()
@dataclasses.dataclass(frozen=True)
class Comparison:
    """How one scalar differs between two reports, as `compare` gives it.

    ``difference`` is a − b, and ``low`` and ``high`` bound its 95% interval. ``p_value`` is two-sided.

    ``only_in_a`` and ``only_in_b`` name the genes that this report has right and the other has not, in genome order: by
    the reference's ``gene_id``, or else as in ``chr1:100-900(+)``, from 1 and with the last base. They are None unless
    both reports have GENE_MATCH.
    """

    key: str
    difference: float
    low: float
    high: float
    p_value: float
    only_in_a: tuple[str, ...] | None = None
    only_in_b: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        fields = (f"{field.name}={_format_truncated(getattr(self, field.name))}" for field in dataclasses.fields(self))
        return f"Comparison({', '.join(fields)})"


def _format_truncated(value: object) -> str:
    """Return the ``repr`` of `value`, with a tuple truncated to `_MAX_REPR_NAME_COUNT` elements."""
    if not isinstance(value, tuple) or len(value) <= _MAX_REPR_NAME_COUNT:
        return repr(value)
    return f"({', '.join(map(repr, value[:_MAX_REPR_NAME_COUNT]))}, and {len(value) - _MAX_REPR_NAME_COUNT:,} more)"


def compare(a: Report, b: Report, key: str, groups: Groups | None = None) -> Comparison:
    """Return the difference in the scalar ``key`` between two reports on the same sequences, and the changed genes.

    The bootstrap is paired. With fewer than 20 sequences and no ``groups``, it resamples loci, cut where the target and
    both predictions are background, unless the scalar is about whole sequences. Reports with one reference, as those of
    `Stitched` and of `evaluate` on annotations, need only cover the same bases. It rejects what `table` rejects.

    Args:
        groups: a mapping or function from ids to groups that are resampled together, such as the two strands of a
            locus or the windows of a chromosome.

    >>> from gtbench_torch import LabelConfig, evaluate
    >>> config, target = LabelConfig(background_label=0, exon_label=1, intron_label=2), [[0, 1, 0]] * 20
    >>> poor = evaluate([[0, 1, 0], [0, 0, 0]] * 10, target, config)
    >>> result = compare(evaluate(target, target, config), poor, "gene_recall")
    >>> result.difference, result.low > 0
    (0.5, True)
    >>> result.only_in_a[:2], result.only_in_b
    (('1:2-2(+)', '3:2-2(+)'), ())
    """
    for report in (a, b):
        _check_resampled_key(report, key)
    check_comparable(a, b, [key])
    ratio_a, ratio_b = _get_bootstrap(a, b).resample((a, b), key, groups)
    differences = ratio_a.values() - ratio_b.values()
    differences = differences[~np.isnan(differences)]
    difference = a.ratios[key].value(math.nan) - b.ratios[key].value(math.nan)
    if not len(differences):
        return Comparison(key, difference, np.nan, np.nan, np.nan, *find_changed_genes(a, b))
    low, high = np.quantile(differences, [0.025, 0.975]).tolist()
    if low == high:
        low, high = _compute_newcombe_interval(a, b, key) or (low, high)
    tail_count = int(min((differences <= 0).sum(), (differences >= 0).sum()))
    p_value = min(2 * (tail_count + 1) / (len(differences) + 1), 1.0)
    return Comparison(key, difference, low, high, p_value, *find_changed_genes(a, b))


def _compute_newcombe_interval(a: Report, b: Report, key: str) -> tuple[float, float] | None:
    """Return the interval of a − b from both Wilson intervals, for rates of 0 or 1, on which all resamples agree."""
    interval_a, interval_b = (compute_wilson_interval(key, report.ratios[key]) for report in (a, b))
    if interval_a is None or interval_b is None:
        return None
    value_a = a.ratios[key].value(math.nan)
    value_b = b.ratios[key].value(math.nan)
    lower_margin = math.hypot(value_a - interval_a[0], interval_b[1] - value_b)
    upper_margin = math.hypot(interval_a[1] - value_a, value_b - interval_b[0])
    return value_a - value_b - lower_margin, value_a - value_b + upper_margin


class _PairedBootstrap:
    """Resamples two reports together. It caches each family's resampled counters for further keys."""

    def __init__(self, a: Report, b: Report) -> None:
        self._pair = PairedReports(a, b)
        #: By family name.
        self._loci: dict[str, list[Units] | None] = {}
        #: By family name, and whether the units are loci.
        self._sums: dict[tuple[str, bool], list[np.ndarray]] = {}

    def resample(self, reports: Sequence[Report], key: str, groups: Groups | None) -> list[Ratio]:
        """Return the scalar `key` of each of the two `reports` in each resample."""
        family = find_family(reports[0], key)
        assert family is not None
        loci = None if groups is not None else self._find_loci(reports, family.name, key)
        units = loci or (self._pair.get_sequence_units(key) if groups is None else group_sequences(reports, groups))
        if (unit_count := len(units[0].rows)) < 2:
            noun = "sequences or loci" if groups is None else "groups"
            raise ValueError(f"a bootstrap needs several {noun}, not {unit_count}")
        if key in reports[0].gene_scalars:
            scalars = [(report.gene_scalars[key], paired) for report, paired in zip(reports, units, strict=True)]
            return [ratios[key] for ratios in resample_gene_scalars(scalars, _RESAMPLE_COUNT)]

        slots = [report.layout.per_sequence[family.name] for report in reports]
        sums = self._sums if groups is None else {}
        if (cache_key := (family.name, loci is not None)) not in sums:
            left, right = (paired.columns(part.first, part.stop) for paired, part in zip(units, slots, strict=True))
            joined = Units(np.hstack([left.rows, right.rows]), np.append(left.unknown, right.unknown), left.locate)
            sums[cache_key] = np.hsplit(joined.resample_counters(_RESAMPLE_COUNT), [len(left.unknown)])
        return [
            report.family_scores[family.name].family.scalars(part.unpack(report_sums))[key]
            for report, part, report_sums in zip(reports, slots, sums[cache_key], strict=True)
        ]

    def _find_loci(self, reports: Sequence[Report], family_name: str, key: str) -> list[Units] | None:
        """Return the loci of `reports` with the counters of `family_name`, or None if `key` needs whole sequences."""
        if family_name not in self._loci:
            self._loci[family_name] = self._pair.count_by_locus(family_name)
        if (loci := self._loci[family_name]) is None:
            return None
        pairs = zip(reports, loci, strict=True)
        return (
            None
            if any(key in units.find_unavailable_keys(report.compute_row_ratios) for report, units in pairs)
            else loci
        )


@cache_by_pair
def _get_bootstrap(a: Report, b: Report) -> _PairedBootstrap:
    return _PairedBootstrap(a, b)


def _check_resampled_key(report: Report, key: str) -> None:
    """Raise `ValueError` if `report` cannot resample the scalar `key`."""
    if not isinstance(report, Report):
        raise ValueError(f"compare takes two Reports, not {type(report).__name__}; call the metric's report()")
    report.require_ratio(key)
    report.require_records("compare")
    if not report.ratios[key].denominator:
        raise ValueError(f"{key} is undefined in one of the reports, as its denominator is empty")
    if find_family(report, key) is None:
        raise ValueError(report.layout.describe_missing_families(report.family_counts))
