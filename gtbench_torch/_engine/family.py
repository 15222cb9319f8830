"""The `Family` base class, and the data passed to its methods."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from .._labels import LabelConfig
from .counters import OUT_OF_RANGE, Counters
from .family_names import EvalMetrics
from .ratios import Counts, Hits, Ratio
from .statistics import Units, compute_bootstrap_sums, compute_defined_mean, compute_standard_error
from .tables import Tables

Columns = dict[str, np.ndarray]

#: The keys of ``Report.to_dict()`` that are not a user's family.
_RESERVED = (
    *EvalMetrics, "annotation_levels", "decoder", "label_names", "n_sequences", "scalars", "notes",
    "transition_failures", "false_transitions",
)  # fmt: skip
#: The families that users have defined so far, by name, for opening saved reports.
USER_FAMILIES: dict[str, type[Family]] = {}


@dataclasses.dataclass(frozen=True)
class Family:
    """Something to count, and what the counts mean. Subclass it, and pass the subclass in ``metrics=[...]``.

    A subclass sets ``name`` and writes `count` and `scalars`. For options, make it a frozen dataclass whose fields
    have defaults, and pass an instance. Checkpoints and saved reports rely on its name, options and counters.

    >>> import torch
    >>> from gtbench_torch import GeneStructureMetrics
    >>> class Microexons(Family):
    ...     name = "MICROEXONS"
    ...     def count(self, tables, counters):
    ...         counters.add("true", tables.gt.sections.length <= 2)
    ...         counters.add("found", tables.overlaps.equal & (tables.overlaps.length <= 2))
    ...     def scalars(self, counts):
    ...         return {"microexon_recall": Ratio(counts["found"], counts["true"])}
    >>> metric = GeneStructureMetrics(LabelConfig(background_label=0, exon_label=1), metrics=[Microexons])
    >>> metric(torch.tensor([1, 0, 0, 0, 1, 1, 1]), torch.tensor([1, 0, 1, 0, 1, 1, 1]))
    {'microexon_recall': tensor(0.5000, dtype=torch.float64)}
    """

    #: Its key in ``Report.to_dict()``, and in what is stored.
    name: ClassVar[str]
    #: Its main scalars, for a short table, where the configuration has them. By default, all.
    headline: ClassVar[tuple[str, ...] | None] = None

    #: The metric fills this in.
    config: LabelConfig = dataclasses.field(default=None, kw_only=True, repr=False)  # type: ignore[assignment]

    def __init_subclass__(cls) -> None:
        # A class without a name is a base class, or is rejected by `bound`.
        if "name" not in vars(cls) or is_built_in(cls):
            return
        if not (isinstance(cls.name, str) and cls.name.isidentifier()):
            raise ValueError(f"a family's name must be letters, digits and underscores, not {cls.name!r}")
        if cls.name in _RESERVED:
            raise ValueError(f"the name {cls.name!r} is taken by gtbench_torch; give {cls.__name__} another")
        USER_FAMILIES[cls.name] = cls  # a notebook's cell may be run again

    @classmethod
    def applies_to(cls, config: LabelConfig) -> bool:
        """Return whether the family can be counted under the labels of `config`."""
        return True

    def count(self, tables: Tables, counters: Counters) -> None:
        """Declare what to count, in lazy columns. This runs once for a configuration, not for each batch."""
        raise NotImplementedError(f"{type(self).__name__} must implement count(self, tables, counters)")

    def tiers(self, counts: Counts) -> dict[str, Hits]:
        """Return `Hits` by name. They give ``tp``, ``fp`` and ``fn``, and by default the scalars."""
        return {}

    def scalars(self, counts: Counts) -> dict[str, Ratio]:
        """Return the ratios of ``compute()``. Index with ``...``: counts may lead with sequences or resamples."""
        return {
            key: ratio for tier, hits in self.tiers(counts).items() for key, ratio in hits.ratios(f"{tier}_").items()
        }

    def results(self, scores: Scores) -> dict[str, Any]:
        """Return the family's entries in ``Report.to_dict()``. By default, its counters under its name."""
        counts = scores.counts.items()
        return {self.name: {name: count.tolist() for name, count in counts if not name.endswith(OUT_OF_RANGE)}}

    def notes(self, counts: Counts) -> dict[str, str | None]:
        """Likely artefacts by topic, for the report and the warning of ``compute()``.

        A later family overrules an earlier one, also with None.
        """
        return {}

    def warning(self, counts: Counts) -> str | None:
        """Return a warning, which is also emitted by ``report()`` and `evaluate`, unlike `notes`."""
        return None

    def sequence_columns(self, details: Details) -> Columns:
        """Return the columns that ``Report.per_sequence`` has in addition to the scalars."""
        return {}

    def gene_columns(self, details: Details) -> Columns:
        """Return ``Report.per_gene`` columns, including ``sequence``, ``start`` and ``end`` of each kept GT gene."""
        return {}


def is_built_in(family_class: type[Family]) -> bool:
    return family_class.__module__.startswith(f"{__package__}.")


def get_option_defaults(family_class: type[Family]) -> dict[str, Any]:
    """Return the default of each option of `family_class`, by name."""
    return {field.name: field.default for field in dataclasses.fields(family_class) if field.name != "config"}


def bind_family(family: Family | type[Family], config: LabelConfig) -> Family:
    """Validate `family`, a class or an instance, and return an instance whose ``config`` is `config`."""
    family_class = family if isinstance(family, type) else type(family)
    if "name" not in vars(family_class):
        raise ValueError(
            f"{family_class.__name__} needs a name of its own: a class attribute such as name = 'MY_FAMILY'"
        )
    family = family_class() if isinstance(family, type) else family
    if unknown := vars(family).keys() - get_option_defaults(family_class).keys() - {"config"}:
        raise ValueError(
            f"{family_class.__name__} has the attribute {min(unknown)!r}; make it a field of a frozen dataclass"
        )
    for name in get_option_defaults(family_class):
        if not isinstance(value := getattr(family, name), int | float | str | None):
            raise ValueError(
                f"the option {name} of {family_class.__name__} must be a number, a string or None, not {value!r}"
            )
    if not is_built_in(family_class) and not family_class.applies_to(config):  # those say why, in count()
        raise ValueError(f"{family_class.name} does not apply to {config}")
    return dataclasses.replace(family, config=config)


@dataclasses.dataclass
class Details:
    """One family's records."""

    rows: np.ndarray  # [sequences, W]
    unpack: Callable[[np.ndarray], Counts]
    lists: Mapping[str, Columns]
    #: Called only for standard errors, as loci have to be counted first.
    units: Callable[[], Units]

    @functools.cached_property
    def per_sequence(self) -> Counts:
        return self.unpack(self.rows)

    def resample_ratios(self, compute_ratios: Callable[[Counts], dict[str, Ratio]]) -> dict[str, Ratio]:
        """Return the result of `compute_ratios` for each resample, by sequence for ratios unavailable by locus."""
        ratios = compute_ratios(self._by_unit)
        if not (unknown := self.units().find_unavailable_keys(lambda row: compute_ratios(self.unpack(row)))):
            return ratios
        by_sequence = compute_ratios(self._by_sequence)
        return ratios | {key: by_sequence[key] for key in unknown}

    @functools.cached_property
    def _by_unit(self) -> Counts:
        return self.unpack(self.units().resample_counters())

    @functools.cached_property
    def _by_sequence(self) -> Counts:
        return self.unpack(compute_bootstrap_sums(self.rows))


@dataclasses.dataclass
class Scores:
    """All that was counted for one family."""

    family: Family
    counts: Counts
    details: Details | None
    zero_division: float

    def value(self, ratio: Ratio) -> float:
        return ratio.value(self.zero_division)

    def tier_results(self, macro: bool) -> dict[str, dict[str, Any]]:
        """Return each tier's counts and ratios; with details, also standard errors and, if `macro`, macro averages."""
        results: dict[str, dict[str, Any]] = {}
        for tier, hits in self.family.tiers(self.counts).items():
            results[tier] = {name: int(count) for name, count in hits._asdict().items()}
            results[tier] |= {name: self.value(ratio) for name, ratio in hits.ratios().items()}
        if self.details is None:
            return results
        for tier, hits in self.family.tiers(self.details.per_sequence).items() if macro else ():
            for name, ratio in hits.ratios().items():
                results[tier][f"{name}_macro"] = compute_defined_mean(ratio.values(), self.zero_division)
        for tier, tier_values in results.items():
            ratios = self.details.resample_ratios(lambda counts: self.family.tiers(counts)[tier].ratios())  # noqa: B023
            tier_values |= {f"{name}_stderr": compute_standard_error(ratio) for name, ratio in ratios.items()}
        return results
