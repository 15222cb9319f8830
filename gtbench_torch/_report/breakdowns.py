"""``Report.breakdown``: the outcomes of true genes by group, and all scalars by group of sequences."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, get_args

import numpy as np

from .._engine.families.gene_match import OUTCOMES
from .._engine.family import Scores
from .._engine.ratios import Ratio
from .._engine.records import SEQUENCES, Records
from .._engine.rows import RowId
from .._errors import validate_integer
from ..data._annotation import Annotation
from ..data._genome import Genome, encode_letters
from ..data._reference_sites import check_against_genome
from ..decode._genetic_codes import STANDARD_CODE, lookup_stop_codons
from .selection import Frame, Groups, assign_group_indices, sum_rows_by_group

GeneProperty = Literal["exon_count", "length", "gc_content", "strand", "biotype"]
#: A FASTA file, or the letters of each sequence by its id.
GenomeSource = str | os.PathLike[str] | Mapping[Any, str | bytes]

#: The default lower edge of each bin. The first is the lowest possible value.
_DEFAULT_BINS = {
    "exon_count": (1, 2, 3, 5, 10, 20),
    "length": (1, 1_000, 3_000, 10_000, 30_000, 100_000),
    "gc_content": (0, 30, 35, 40, 45, 50, 55, 60, 65),
}


class _Source(Protocol):
    """The members of `Report` that a breakdown reads."""

    reference: Annotation | None

    @property
    def per_gene(self) -> Frame: ...
    @property
    def sequence_ids(self) -> list[RowId]: ...
    def find_gene_transcript_rows(self) -> np.ndarray: ...
    def require_records(self, needed_by: str) -> Records: ...
    def require_family_scores(self, name: str) -> Scores: ...
    def compute_row_ratios(self, rows: np.ndarray) -> dict[str, Ratio]: ...


def compute_breakdown(
    report: _Source, by: Any, bins: Sequence[int] | None, gene_groups: Groups | None, genome: GenomeSource | None
) -> Frame:
    """Return the columns of ``Report.breakdown`` for its arguments."""
    if (by is None) == (gene_groups is None):
        raise ValueError("breakdown takes either by=, such as 'exon_count', or gene_groups=")
    name = by if isinstance(by, str) else "group"
    if isinstance(by, str) and by not in get_args(GeneProperty):
        properties = ", ".join(map(repr, get_args(GeneProperty)))
        raise ValueError(f"by must be {properties}, or a mapping or function from ids to groups, not {by!r}")
    edges = _resolve_bin_edges(name, bins) if name in _DEFAULT_BINS else []
    records = report.require_records("breakdown")
    if by is not None and name == "group":
        if not _maps_gene_ids(report, by):
            return _break_down_sequences(report, records, by)
        gene_groups = by

    report.require_family_scores("GENE_MATCH")
    genes = report.per_gene
    labels: Sequence[Hashable]
    if edges:
        values = _compute_gc_percentages(report, genes, genome) if name == "gc_content" else np.array(genes[name])
        labels = [*_format_bin_labels(name, edges), "unknown"]
        group_indices = np.where(np.isnan(values), len(edges), np.searchsorted(edges, values, side="right") - 1)
    elif name == "strand":
        labels = "+", "-"
        group_indices = np.array(genes["reverse"], dtype=np.int64)
    elif gene_groups is not None:
        _require_reference(report, "groups of gene ids")
        labels, group_indices = _assign_gene_groups(genes["gene_id"], gene_groups)
    else:
        labels, group_indices = assign_group_indices(_get_biotypes(report), lambda biotype: biotype or None)
    return _compute_outcome_rates(genes, name, labels, group_indices)


def _break_down_sequences(report: _Source, records: Records, groups: Groups) -> Frame:
    """Return every scalar of `report` that has counters, for each of the `groups` of its sequences."""
    group_names, group_indices = assign_group_indices(report.sequence_ids, groups)
    rows = sum_rows_by_group(records.tables[SEQUENCES]["counts"], group_indices, len(group_names))
    return {
        "group": group_names,
        "n_sequences": np.bincount(group_indices, minlength=len(group_names)).tolist(),
        **{key: ratio.values().tolist() for key, ratio in report.compute_row_ratios(rows).items()},
    }


def _maps_gene_ids(report: _Source, groups: Any) -> bool:
    """Return whether `groups` is a mapping that has a gene id of the reference, and no id of a sequence."""
    if callable(groups) or not hasattr(groups, "keys") or report.reference is None:
        return False
    keys = set(groups.keys())
    return keys.isdisjoint(report.sequence_ids) and not keys.isdisjoint(report.reference.table["gene_id"])


def _require_reference(report: _Source, needed_by: str) -> Annotation:
    if report.reference is None:
        raise ValueError(
            f"a breakdown by {needed_by} needs a report with a reference, as in Stitched(config, reference)"
        )
    return report.reference


def _assign_gene_groups(gene_ids: list[Any], groups: Any) -> tuple[list[Hashable], np.ndarray]:
    """Return the distinct `groups` of `gene_ids`, and each gene's index among them. Unlisted genes get None."""
    if not callable(groups) and hasattr(groups, "keys"):
        if gene_ids and set(groups.keys()).isdisjoint(gene_ids):
            raise ValueError(f"gene_groups has no id of a scored gene; those look like {gene_ids[0]!r}")
        groups = groups.get
    return assign_group_indices(gene_ids, groups)


def _get_biotypes(report: _Source) -> list[str]:
    """Return the biotype of each true gene of `report`: that of its scored isoform."""
    biotypes = _require_reference(report, "biotype").table["biotype"]
    if len(biotypes) and not biotypes.any():
        raise ValueError(
            "the reference of this report has no biotypes, as its file states none or the report was saved in format "
            "version 1; group the genes by their ids with gene_groups="
        )
    return np.append(biotypes, "")[report.find_gene_transcript_rows()].tolist()


def _compute_gc_percentages(report: _Source, genes: Frame, genome: GenomeSource | None) -> np.ndarray:
    """Return the percentage of G and C among the known bases of each gene's extent, or NaN if it has none."""
    if not isinstance(genome, str | os.PathLike | Mapping):
        raise ValueError(
            "a breakdown by gc_content needs the DNA; pass genome=, a FASTA file or a dict of strings by id"
        )
    fasta = None if isinstance(genome, Mapping) else Genome(genome, set(map(str, genes["id"])))
    percentages = []
    for name, start, end in zip(genes["id"], genes["start"], genes["end"], strict=True):
        if fasta is not None:
            bases = fasta.read_bases(str(name), start, min(end, fasta.lengths.get(str(name), 0)))
        else:
            letters = genome.get(name, "")[start:end]  # type: ignore[union-attr]
            bases = encode_letters(letters if isinstance(letters, bytes) else str(letters).encode("ascii", "replace"))
        if len(bases) < end - start:
            raise ValueError(f"genome lacks the bases of {name!r} from {start:,} to {end:,}; pass the scored assembly")
        known_count = np.count_nonzero(bases < 4)
        percentages.append(100 * np.count_nonzero((bases == 1) | (bases == 2)) / known_count if known_count else np.nan)
    if fasta is not None and report.reference is not None:
        table = report.reference.table.select_sequences(list(fasta.lengths))
        check_against_genome(table, report.reference.source, fasta, lookup_stop_codons(STANDARD_CODE))
    return np.array(percentages)


def _resolve_bin_edges(name: str, bins: Sequence[int] | None) -> list[int]:
    """Validate `bins`, or take the default for the property `name`, and return the lower edges of all its values."""
    if bins is not None and not isinstance(bins, Iterable):
        raise ValueError(f"bins must be rising lower edges, such as [1, 2, 5], not {bins!r}")
    edges = [validate_integer("each of bins", edge) for edge in (_DEFAULT_BINS[name] if bins is None else bins)]
    if edges != sorted(set(edges)):
        raise ValueError(f"bins must be rising lower edges, not {edges}")
    minimum = _DEFAULT_BINS[name][0]
    return [minimum, *(edge for edge in edges if edge > minimum)]


def _format_bin_labels(name: str, edges: list[int]) -> list[str]:
    """Return the label of each bin of the property `name`, from the lower `edges`."""
    if name == "gc_content":
        return [f"{low}–{high}%" for low, high in itertools.pairwise([*edges, 100])]
    labels = [f"{low:,}" + (f"–{high - 1:,}" if high - low > 1 else "") for low, high in itertools.pairwise(edges)]
    return [*labels, f"{edges[-1]:,}+"]


def _compute_outcome_rates(genes: Frame, name: str, labels: Sequence[Hashable], group_indices: np.ndarray) -> Frame:
    """Return the rate of each outcome among `genes` in each non-empty group, whose `labels` form the column `name`."""
    nonempty_groups, indices = np.unique(group_indices, return_inverse=True)
    gene_counts = np.bincount(indices)
    outcomes = np.array(genes["outcome"], dtype=object)
    rates = {
        "gene_recall" if outcome == "correct" else f"{outcome}_rate": np.bincount(indices, outcomes == outcome)
        / gene_counts
        for outcome in OUTCOMES
    }
    rates["exon_recall"] = np.bincount(indices, genes["exact_exons"]) / np.bincount(indices, genes["exon_count"])
    return {
        name: [labels[index] for index in nonempty_groups],
        "n_genes": gene_counts.tolist(),
        **{key: values.tolist() for key, values in rates.items()},
    }
