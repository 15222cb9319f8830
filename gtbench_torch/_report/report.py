"""`Report`: a metric's counters and records, and the results that are computed from them."""

from __future__ import annotations

import functools
import os
import textwrap
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._engine.confidence_curve import CONFIDENCE_KEYS, ConfidenceCurve
from .._engine.coordinates import to_genome_intervals
from .._engine.families.transitions import FALSE_TRANSITIONS
from .._engine.family import Columns, Details, Scores
from .._engine.gene_scalars import (
    OUTCOME_BY_KEY,
    GeneScalars,
    build_confidence_scalars,
    build_outcome_scalars,
    resample_gene_scalars,
)
from .._engine.layout import SEQUENCES_SLOT, StateLayout, layout_from_dict
from .._engine.levels import Tolerance, compute_level_ratios
from .._engine.loci import ScoredRecords, build_resampling_units
from .._engine.omitted_genes import add_omitted_genes
from .._engine.ratios import Counts, Ratio
from .._engine.records import CONFIDENCE, SEQUENCES, Records
from .._engine.rows import RowId
from .._engine.statistics import Units, compute_standard_error, compute_wilson_interval
from .._errors import check_choice, escape_unprintable, validate_integer
from .._labels import LabelConfig
from .._public import public
from ..data._annotation import Annotation
from . import breakdowns, selection, storage
from .diagnostics import (
    NOTHING_SCORED_NOTE,
    describe_masked_genes,
    describe_missing_windows,
    describe_multi_gene_drift,
    diagnose_input_errors,
)
from .errors import Errors, find_errors
from .formats import format_html_table, format_text_table
from .gene_names import find_nearest_rows, find_overlapping_gene_ids, get_gene_ids, select_scored_transcripts
from .headline import select_headline_keys
from .roles import RoleTensor

#: The columns that locate a sequence or a gene.
_LOCATION_COLUMNS = ("id", "start", "end", "reverse")
#: The scalars that change with the length of the background.
BACKGROUND_DEPENDENT_KEYS = (
    "nucleotide_mcc",
    "label_accuracy",
    "label_mcc",
    *(f"{kind}_per_kb" for kind in FALSE_TRANSITIONS),
)


@public()
class Report:
    """The results of a metric's ``report()`` or of `evaluate`. Print it for a short table."""

    # Members that the reference does not list are internal. The package's tables, figures and pages read them.

    def __init__(
        self,
        layout: StateLayout,
        state: np.ndarray,
        records: Records | None,
        zero_division: float,
        update_called: bool = False,
        reference: Annotation | None = None,
        unknown_length: str | None = None,
        missing_window_count: int = 0,
        masked_gene_count: int = 0,
        confidence_table: Columns | None = None,
    ) -> None:
        self.layout = layout
        self._state = state
        #: None without ``details=True``.
        self.records = records
        self.zero_division = zero_division
        #: Whether ``update`` received any row. The counts do not show that if no position of it was scored.
        self._update_called = update_called
        #: The true transcripts in the scored regions, if they are known. See `gene_names`.
        self.reference = reference
        #: Between annotations, the name of a sequence of unknown length. If set, no score counts background.
        self.unknown_length_sequence = unknown_length
        #: The number of windows that ``n_windows`` announced to `Stitched`, and that it did not receive.
        self._missing_window_count = missing_window_count
        #: The number of scored reference genes that lie on unknown bases.
        self._masked_gene_count = masked_gene_count
        #: The table `CONFIDENCE` of a report whose records do not have it.
        self._confidence_table = confidence_table
        #: While the metric keeps its scores: maps (id, ascending positions, is_minus) to each role's probability at
        #: those positions, or to None. It is not stored.
        self.role_probability_lookup: Callable[[RowId, np.ndarray, bool], np.ndarray | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        records = self.records
        return {
            "layout": self.layout.to_dict(),
            "state": self._state,
            "records": None if records is None else {"ids": list(records.ids), "tables": records.tables},
            "zero_division": self.zero_division,
            "was_fed": self._update_called,
            "reference": self.reference,
            "unknown_length": self.unknown_length_sequence,
            "missing_window_count": self._missing_window_count,
            "masked_gene_count": self._masked_gene_count,
            "confidence_table": self._confidence_table,
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        layout = layout_from_dict(*stored["layout"].values())
        records = None if stored["records"] is None else Records(**stored["records"])
        fields = stored["zero_division"], stored["was_fed"], stored["reference"], stored.get("unknown_length")
        counts = stored.get("missing_window_count", 0), stored.get("masked_gene_count", 0)
        Report.__init__(self, layout, stored["state"], records, *fields, *counts, stored.get("confidence_table"))

    def __repr__(self) -> str:
        decoder = [textwrap.fill(line, 100, break_on_hyphens=False) for line in self._format_decoder_lines()]
        notes = [textwrap.fill(f"Note: {escape_unprintable(note)}", 100) for note in self.note_messages]
        return "\n".join(
            [
                f"Report on {self.n_sequences:,} sequences",
                format_text_table(self._format_summary_rows()),
                *decoder,
                *notes,
            ]
        )

    def _repr_html_(self) -> str:
        footnotes = [*self._format_decoder_lines(), *(f"Note: {note}" for note in self.note_messages)]
        return format_html_table(self._format_summary_rows(), f"Report on {self.n_sequences:,} sequences", footnotes)

    @property
    def label_config(self) -> LabelConfig:
        return self.layout.settings.config

    @property
    def label_names(self) -> list[str]:
        """The roles, in the order of every matrix axis."""
        return self.label_config.label_names

    @property
    def decoder(self) -> dict[str, Any] | None:
        """The settings of the `Decoder` that the scores went through, or None. ``to_dict()`` then has them too."""
        stage = self.layout.settings.decoding
        return None if stage is None else stage.options

    @property
    def n_sequences(self) -> int:
        return int(self._state[SEQUENCES_SLOT])

    @property
    def scalars(self) -> dict[str, float]:
        """The values of ``compute()``, without its ``prefix``."""
        return {key: ratio.value(self.zero_division) for key, ratio in self.ratios.items() if key not in OUTCOME_BY_KEY}

    @property
    def standard_errors(self) -> dict[str, float]:
        """Each scalar's standard error over 1,000 bootstrap resamples of the sequences. Needs ``details=True``.

        With fewer than 20 sequences their loci are resampled, except for a scalar that is about whole sequences.
        """
        resampled = self._resample_ratios("standard_errors", self.scalars)
        return {key: compute_standard_error(resampled[key]) for key in self.scalars}

    @property
    def notes(self) -> list[str]:
        """Signs that the scores are an artefact of the data, each with a hint on how to fix it."""
        return list(map(str, self.note_messages))

    @property
    def transition_failures(self) -> Tensor:
        """``[GT source, GT target, predicted target]``, over the GT changes whose source the prediction shared."""
        return torch.from_numpy(self.require_family_scores("STATE_TRANSITIONS").counts["failures"].copy())

    @property
    def false_transitions(self) -> dict[str, Tensor]:
        """``[GT role, role left, role entered]`` for each kind, and ``stable_position_counts`` by GT role."""
        counts = self.require_family_scores("STATE_TRANSITIONS").counts
        names = {**{kind: kind for kind in FALSE_TRANSITIONS}, "stable_position_counts": "stable"}
        if self.unknown_length_sequence is not None:
            del names["stable_position_counts"]
        return {name: torch.from_numpy(counts[counter].copy()) for name, counter in names.items()}

    @property
    def per_sequence(self) -> dict[str, list[Any]]:
        """Columns for ``pandas.DataFrame``: each sequence's coordinates and scalars, NaN where one is undefined."""
        details = self.require_details("per_sequence")
        columns = self._get_sequence_coordinates()
        for name, scores in self.family_scores.items():
            columns |= scores.family.sequence_columns(details[name])
        ratios = self.compute_row_ratios(self.get_record_table(SEQUENCES)["counts"])
        columns |= {key: ratio.values() for key, ratio in ratios.items()}
        return {"id": list(self.sequence_ids), **{name: values.tolist() for name, values in columns.items()}}

    @property
    def per_gene(self) -> dict[str, list[Any]]:
        """Columns for ``pandas.DataFrame``: each kept GT gene's extent and outcome.

        With a reference, also its ``gene_id``.
        """
        columns = dict(self.gene_columns)
        sequence, start, end = (columns.pop(name) for name in ("sequence", "start", "end"))
        coordinates = self.locate_genes(sequence, start, end)
        if self.reference is not None:
            coordinates["gene_id"] = get_gene_ids(self.reference, self.find_gene_transcript_rows())
        return coordinates | {name: values.tolist() for name, values in ({"length": end - start} | columns).items()}

    def errors(self) -> Errors:
        """Return columns with a row for each wrong or missed site, and each missed or invented gene.

        They are ``sequence``, ``strand``, ``gene_id`` (None without a reference) and ``kind``; the ``true`` and the
        ``predicted`` position of the site or of the gene's 5′ end, or None; and ``start`` and ``end`` of the wrong
        bases. A position is the number of bases to its left. ``errors().to_bed(path)`` writes them for a genome
        browser. Needs ``details=True``.

        With ``keep_scores``, ``true_probability`` and ``predicted_probability`` are the network's probabilities of the
        site at each position.
        """
        return find_errors(self.layout.settings, self.require_records("errors"), self.reference)

    def precision_recall(self) -> dict[str, list[float]]:
        """Return columns with ``locus_precision`` and ``locus_recall`` at each ``confidence`` threshold.

        The rows run from the highest confidence down, so the last has the report's own scores. It needs the report of
        a `Stitched` with a decoder and a reference.
        """
        if (curve := self.confidence_curve) is None or not curve.is_known:
            raise ValueError("precision_recall needs Stitched with a decoder and a reference")
        rates = compute_level_ratios(curve.count_loci(curve.thresholds, self.ratios["locus_recall"].denominator))
        columns = {f"locus_{rate}": rates[rate].values() for rate in ("precision", "recall")}
        return {name: column.tolist() for name, column in ({"confidence": curve.thresholds} | columns).items()}

    def to_dict(self) -> dict[str, Any]:
        """Return all results for JSON. Lists, macro averages, extremes and standard errors need ``details=True``."""
        results: dict[str, Any] = {"label_names": self.label_names, "n_sequences": self.n_sequences}
        for scores in self.family_scores.values():
            results |= scores.family.results(scores)
        if self.unknown_length_sequence is not None:
            _remove_background(results)
        return {**results, "scalars": self.scalars, "notes": self.notes}

    def transitions(
        self, kind: Literal["transition_failures", "late_catchup", "premature", "spurious"], normalize: bool = False
    ) -> RoleTensor:
        """Return the counts of ``kind``: transition failures or a kind of false transition, with axes indexed by role.

        ``normalize`` gives shares of each GT change, or false transitions per 1,000 stable positions of the GT role.
        """
        check_choice("kind", kind, ("transition_failures", *FALSE_TRANSITIONS))
        if kind == "transition_failures":
            axes = ("GT from", "GT to", "predicted")
            counts = self.transition_failures
            unit = "share of each row"
            rates = counts.double() / counts.sum(2, keepdim=True)
        else:
            axes = ("in GT", "from", "to")
            counts = self.false_transitions[kind]
            unit = "per 1,000 stable positions"
            if normalize:
                self.require_ratio(f"{kind}_per_kb")
            stable = torch.from_numpy(self.require_family_scores("STATE_TRANSITIONS").counts["stable"]).double()
            rates = 1000 * counts / stable.masked_fill(stable == 0, torch.nan)[:, None, None]
        return RoleTensor(
            f"{kind} ({unit})" if normalize else kind, axes, (*self.label_names,), rates if normalize else counts
        )

    def confusion_matrix(self, normalize: bool = False) -> RoleTensor:
        """Return the bases by true and by predicted role. ``normalize`` gives shares of each true role."""
        counts = torch.from_numpy(self.require_family_scores("NUCLEOTIDE_CLASSIFICATION").counts["roles"].copy())
        if self.unknown_length_sequence is not None:
            raise self._make_unknown_length_error("confusion_matrix")
        title = "confusion_matrix (share of each row)" if normalize else "confusion_matrix"
        values = counts.double() / counts.sum(1, keepdim=True) if normalize else counts
        return RoleTensor(title, ("GT", "predicted"), (*self.label_names,), values)

    def worst(self, k: int = 10, by: str | None = None) -> dict[str, list[Any]]:
        """Return the ``k`` worst sequences by a scalar (default: exact exons' F1), or genes with ``by="gene"``.

        Genes are ranked by their share of exact exons, wrong ones first. Where a scalar is undefined, it ranks nothing.
        With a reference, genes have their ``gene_id``, and sequences the ``gene_ids`` that they hold.
        """
        if validate_integer("k", k) < 0:
            raise ValueError(f"k must not be negative, but is {k}")
        if by == "gene":
            self.require_family_scores("GENE_MATCH")
            return selection.select_worst_genes(self.per_gene, k)
        key = by or self.default_ranking_key
        higher_is_better = self.require_ratio(key).higher_is_better
        if key in (*CONFIDENCE_KEYS, *OUTCOME_BY_KEY):
            raise ValueError(f"{key} has no value for a single sequence; rank by another key, or by='gene'")
        ratio = self.compute_row_ratios(self.require_records("worst").tables[SEQUENCES]["counts"])[key]
        rows = selection.select_worst_rows(ratio, higher_is_better, k)
        columns = self._get_sequence_coordinates() | {key: ratio.values()}
        table: selection.Frame = {"id": [self.sequence_ids[row] for row in rows]}
        table |= {name: column[rows].tolist() for name, column in columns.items()}
        if self.reference is not None:
            find_gene_ids = functools.partial(
                find_overlapping_gene_ids, self.reference, self.label_config.evaluation_scope
            )
            table["gene_ids"] = list(map(find_gene_ids, *(table[name] for name in _LOCATION_COLUMNS)))
        return table

    def breakdown(
        self,
        by: breakdowns.GeneProperty | selection.Groups | None = None,
        bins: Sequence[int] | None = None,
        *,
        gene_groups: selection.Groups | None = None,
        genome: breakdowns.GenomeSource | None = None,
    ) -> dict[str, list[Any]]:
        """Return columns with a row for each group: the outcomes of its true genes, or all scalars of its sequences.

        Args:
            by: a property of genes: ``"exon_count"``, ``"length"``, ``"gc_content"``, ``"strand"``, or with a reference
                ``"biotype"``. Or a mapping or function from sequence ids to groups. A mapping whose keys are gene ids
                is taken for ``gene_groups``.
            bins: the lower edges of a numeric property's groups. GC content is in percent.
            gene_groups: in place of ``by``, a mapping or function from the reference's gene ids to groups. Genes that
                a mapping lacks form the group None.
            genome: for ``"gc_content"``, a FASTA file, or each sequence's DNA by its id.
        """
        return breakdowns.compute_breakdown(self, by, bins, gene_groups, genome)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything as versioned JSON, gzipped if the name ends in ``.gz``. A failure leaves the old file."""
        storage.save_report(Path(path), self._stored_fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read what `save` wrote, in this or any earlier release."""
        return cls(*storage.load_report(Path(path)))

    # Counters and scalars.

    @property
    def _stored_fields(self) -> storage.StoredReport:
        """The constructor's arguments, which `save` writes."""
        fields = (
            self.zero_division,
            self._update_called,
            self.reference,
            self.unknown_length_sequence,
            self._missing_window_count,
        )
        return storage.StoredReport(
            self.layout, self._state, self.records, *fields, self._masked_gene_count, self._confidence_table
        )

    @functools.cached_property
    def family_counts(self) -> dict[str, Counts]:
        """Each family's counters, by its name."""
        return self.layout.counts(self._state)

    @functools.cached_property
    def ratios(self) -> dict[str, Ratio]:
        """The numerator and the denominator of each scalar, and with details those of `OUTCOME_BY_KEY`."""
        ratios = self._select_available_ratios(self.layout.scalars(self.family_counts))
        if self.confidence_curve is not None:
            ratios |= self.confidence_curve.compute_ratios(ratios["locus_recall"].denominator)
        if outcome_scalars := self.gene_scalars.get(next(iter(OUTCOME_BY_KEY))):
            ratios |= outcome_scalars.compute_totals()
        return ratios

    @functools.cached_property
    def confidence_curve(self) -> ConfidenceCurve | None:
        """The decoded genes by confidence, if they were compared with a reference."""
        table = self._confidence_table or (self.records and self.records.tables.get(CONFIDENCE))
        return ConfidenceCurve(table) if table else None

    @functools.cached_property
    def gene_scalars(self) -> dict[str, GeneScalars]:
        """By key, the scalars that the records can resample although they have no counters."""
        scalars: dict[str, GeneScalars] = {}
        if self.records is not None and "GENE_MATCH" in self.family_counts:
            scalars |= dict.fromkeys(OUTCOME_BY_KEY, build_outcome_scalars(self.records))
        if self.records is not None and CONFIDENCE in self.records.tables:
            scalars |= dict.fromkeys(CONFIDENCE_KEYS, build_confidence_scalars(self.records))
        return scalars

    @property
    def terminal_tolerance(self) -> Tolerance | None:
        """The ``terminal_tolerance`` of the levels, if there are any."""
        stage = self.layout.settings.levels
        return None if stage is None else stage.terminal_tolerance

    def _select_available_ratios(self, ratios: dict[str, Ratio]) -> dict[str, Ratio]:
        """Return `ratios` without the scalars that count background, if a sequence length is unknown."""
        return {
            key: ratio
            for key, ratio in ratios.items()
            if self.unknown_length_sequence is None or key not in BACKGROUND_DEPENDENT_KEYS
        }

    def require_ratio(self, key: str) -> Ratio:
        """Return the ratio of the scalar `key`, or raise a `ValueError` that says why there is none."""
        if isinstance(key, str) and key in self.ratios:
            return self.ratios[key]
        if key in (*OUTCOME_BY_KEY,):
            self.require_family_scores("GENE_MATCH")
            self.require_records(key)
        self.layout.check_key(key)
        if key in CONFIDENCE_KEYS:
            raise ValueError(f"{key} needs the confidences of the genes, which this report was stored without")
        raise self._make_unknown_length_error(key)

    def _make_unknown_length_error(self, subject: str) -> ValueError:
        return ValueError(
            f"{subject} counts background, but the length of {self.unknown_length_sequence!r} is not known; "
            "pass genome= or regions= to evaluate"
        )

    def compute_row_ratios(self, rows: np.ndarray) -> dict[str, Ratio]:
        """Return each scalar for each of `rows`, which hold the counters of one sequence or a sum of those."""
        return self._select_available_ratios(
            self.layout.scalars(self.layout.unpack_sequence_counts(rows, self.family_counts))
        )

    @functools.cached_property
    def family_scores(self) -> dict[str, Scores]:
        """Each family's counters together with its records, by its name."""
        return {
            family.name: Scores(
                family, self.family_counts[family.name], self._build_family_details(family.name), self.zero_division
            )
            for family in self.layout.families
            if family.name in self.family_counts
        }

    def require_family_scores(self, name: str) -> Scores:
        """Return the scores of the family `name`, or raise `ValueError` if the report lacks it."""
        if name not in self.family_scores:
            raise ValueError(f"this report has no {name}; add it to metrics=[...]")
        return self.family_scores[name]

    # The records of each sequence.

    @property
    def has_confidence(self) -> bool:
        """Whether every predicted gene has a confidence."""
        return self.confidence_curve is not None and self.confidence_curve.is_known

    def require_records(self, needed_by: str) -> Records:
        """Return the records, or raise a `ValueError` that names the caller `needed_by` if there are none."""
        if self.records is None:
            raise ValueError(f"{needed_by} needs the records of each sequence; make the metric with details=True")
        return self.records

    def require_details(self, needed_by: str) -> dict[str, Details]:
        """Return each family's records by its name. `needed_by` names the caller in the error if there are none."""
        self.require_records(needed_by)
        return {name: scores.details for name, scores in self.family_scores.items() if scores.details is not None}

    def _build_family_details(self, family: str) -> Details | None:
        """Return the per-sequence counters and the lists of `family`, or None without records."""
        if self.records is None:
            return None
        slots = self.layout.per_sequence[family]
        names = (name for name in self.layout.lists if name.startswith(f"{family}."))
        lists = {name.partition(".")[2]: self.get_record_table(name) for name in names}
        rows = slots.select_slots(self.get_record_table(SEQUENCES)["counts"])
        return Details(rows, slots.unpack, lists, lambda: self.resampling_units.columns(slots.first, slots.stop))

    def get_record_table(self, name: str) -> Columns:
        """Return the table `name` of the records, which must exist."""
        assert self.records is not None
        return self.records.tables[name]

    @functools.cached_property
    def sequence_ids(self) -> list[RowId]:
        assert self.records is not None
        return self.records.get_sequence_ids()

    def _get_sequence_coordinates(self) -> Columns:
        """Return the ``start``, ``end`` and ``reverse`` columns of the sequences."""
        sequences = self.get_record_table(SEQUENCES)
        return {"start": sequences["start"], "end": sequences["end"], "reverse": sequences["reverse"] != 0}

    def locate_genes(self, sequence: np.ndarray, start: np.ndarray, end: np.ndarray) -> selection.Frame:
        """Return the location columns of genes whose `start` and `end` are offsets from the 5′ end of `sequence`."""
        region_starts, region_ends, reverse = (column[sequence] for column in self._get_sequence_coordinates().values())
        start, end = to_genome_intervals(start, end, region_starts, region_ends, reverse)
        return {
            "id": [self.sequence_ids[row] for row in sequence.tolist()],
            "start": start.tolist(),
            "end": end.tolist(),
            "reverse": reverse.tolist(),
        }

    @functools.cached_property
    def gene_columns(self) -> Columns:
        """The families' columns for each true gene, with its ``sequence``, and its ``start`` and ``end`` in that."""
        details = self.require_details("per_gene")
        columns: Columns = {}
        for name, scores in self.family_scores.items():
            columns |= scores.family.gene_columns(details[name])
        if not columns:
            raise ValueError("per_gene needs GENE_MATCH among the metrics, or structural coherence with unit='gene'")
        return add_omitted_genes(columns, self.require_records("per_gene"))

    def find_gene_transcript_rows(self) -> np.ndarray:
        """Return for each row of `per_gene` the row of its nearest transcript in the reference, or -1."""
        assert self.reference is not None
        sequence, start, end = (self.gene_columns[name] for name in ("sequence", "start", "end"))
        coordinates = self.locate_genes(sequence, start, end)
        starts, ends = (np.array(coordinates[name], dtype=np.int64) for name in ("start", "end"))
        scope = self.label_config.evaluation_scope
        return find_nearest_rows(self.reference, scope, self.require_records("per_gene"), sequence, starts, ends)

    def attach_reference(self, annotation: Annotation) -> Report:
        """Return a copy whose reference is the scored part of `annotation`. Without records, return this report."""
        if self.records is None:
            return self
        reference = select_scored_transcripts(annotation, self.label_config.evaluation_scope, self.records)
        return Report(*self._stored_fields._replace(reference=reference))

    # The bootstrap.

    @functools.cached_property
    def resampling_units(self) -> Units:
        """The bootstrap's resampling units: the sequences, or their loci if there are few sequences."""
        assert self.records is not None
        return build_resampling_units(
            ScoredRecords(self.layout, self.records, range(len(self.get_record_table(SEQUENCES)["row"])))
        )

    def _resample_ratios(self, needed_by: str, keys: Collection[str] | None = None) -> dict[str, Ratio]:
        """Return the scalars in each resample. To save time, only families that compute one of `keys` are resampled."""
        ratios = {key: ratio for key, ratio in self.ratios.items() if keys is None or key in keys}
        for name, details in self.require_details(needed_by).items():  # a family that a loaded state lacked stays NaN
            scalars = self.family_scores[name].family.scalars
            if ratios.keys() & scalars(self.family_counts[name]).keys():
                ratios |= self._select_available_ratios(details.resample_ratios(scalars))
        for gene_scalars in {id(item): item for key, item in self.gene_scalars.items() if key in ratios}.values():
            ratios |= resample_gene_scalars([(gene_scalars, self.resampling_units)])[0]
        return ratios

    def compute_bootstrap_samples(self, keys: Collection[str] | None = None) -> dict[str, np.ndarray]:
        """Return each scalar's value in each bootstrap resample: NaN where it is undefined or has a single unit."""
        samples = {
            key: np.atleast_1d(ratio.values()) for key, ratio in self._resample_ratios("an interval", keys).items()
        }
        if self.n_sequences > 1:
            return samples
        single_unit_keys = (
            self.resampling_units.find_unavailable_keys(self.compute_row_ratios)
            if len(self.resampling_units.rows) > 1
            else samples
        )
        return {
            key: np.full_like(values, np.nan) if key in single_unit_keys else values for key, values in samples.items()
        }

    def compute_confidence_intervals(self, keys: Collection[str] | None = None) -> dict[str, tuple[float, float]]:
        """Return the 95% interval of each scalar that has one: bootstrap percentiles, or Wilson's at 0 and at 1."""
        if self.records is None:
            return {}
        bounds = {}
        for key, samples in self.compute_bootstrap_samples(keys).items():
            if key in self.ratios and len(defined_samples := samples[~np.isnan(samples)]):
                low, high = np.quantile(defined_samples, [0.025, 0.975]).tolist()
                wilson = compute_wilson_interval(key, self.ratios[key]) if low == high else None
                bounds[key] = wilson or (low, high)
        return bounds

    # Notes and warnings.

    @property
    def note_messages(self) -> list[str]:
        """`notes` as messages, in which the command line can substitute its flags for the option names."""
        return list(self._notes_by_topic.values())

    @property
    def report_warnings(self) -> dict[str, str]:
        """The warnings that ``report()`` and `evaluate` emit, by family."""
        by_family = {
            name: text for name, scores in self.family_scores.items() if (text := scores.family.warning(scores.counts))
        }
        return by_family | describe_missing_windows(self._missing_window_count)

    @property
    def warnings_with_notes(self) -> dict[str, str]:
        """The warnings that ``compute()`` emits, by topic. They include the notes, which its caller never sees."""
        drift = describe_multi_gene_drift(self.family_counts, self.n_sequences)
        return self.report_warnings | self._notes_by_topic | ({"drift": drift} if drift else {})

    @functools.cached_property
    def _notes_by_topic(self) -> dict[str, str]:
        """The notes by topic. A later note on a topic replaces an earlier one, and None removes it."""
        settings = self.layout.settings
        notes: dict[str, str | None] = {"lacking": self.layout.describe_missing_families(self.family_counts)}
        notes |= describe_missing_windows(self._missing_window_count) | describe_masked_genes(self._masked_gene_count)
        if self.n_sequences:
            # The decoder's notes come last, because they supersede the advice of other families.
            for scores in sorted(self.family_scores.values(), key=lambda item: item.family is settings.decoding):
                notes |= scores.family.notes(scores.counts)
            notes |= diagnose_input_errors(settings.config, self.family_counts, self.records)
        elif self._update_called or (self.records is not None and self.records.ids):
            notes["cause"] = NOTHING_SCORED_NOTE
        if settings.stop_codon == "either":
            notes.pop("stop codon", None)
        return {topic: note for topic, note in notes.items() if note}

    # The summary table.

    @property
    def headline_keys(self) -> list[str]:
        """The keys of the scalars that the summary table shows."""
        return select_headline_keys([self.layout], self.ratios)

    @property
    def default_ranking_key(self) -> str:
        """The key of the scalar by which sequences are ranked by default."""
        return next(key for key in ("perfect_boundary_hit_f1", "exon_f1", *self.headline_keys) if key in self.ratios)

    def format_scalar_cells(self, key: str) -> tuple[str, str]:
        """Return the value and the denominator of the scalar `key` as text."""
        if (ratio := self.ratios.get(key)) is None:
            return "n/a", "n/a"
        return f"{ratio.value(0):.3f}" if ratio.denominator else "n/a", f"{int(ratio.n):,}"

    def _format_summary_rows(self) -> list[list[str]]:
        return [["", "value", "of"], *([key, *self.format_scalar_cells(key)] for key in self.headline_keys)]

    def _format_decoder_lines(self) -> list[str]:
        """Return one line with the decoder's settings, or no line without a decoder."""
        if self.decoder is None:
            return []
        settings = {name: "/".join(value) if isinstance(value, list) else value for name, value in self.decoder.items()}
        return [escape_unprintable("Decoder: " + ", ".join(f"{name}={value}" for name, value in settings.items()))]


def _remove_background(results: dict[str, Any]) -> None:
    """Delete from `results`, the output of ``to_dict()``, the entries that depend on the length of the background."""
    if bases := results.get("NUCLEOTIDE_CLASSIFICATION"):
        del bases["label_accuracy"], bases["label_mcc"], bases["confusion_matrix"]
        del bases["nucleotide"]["tn"], bases["nucleotide"]["mcc"]
    results.get("false_transitions", {}).pop("stable_position_counts", None)
