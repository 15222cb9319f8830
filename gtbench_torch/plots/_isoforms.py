"""Find the genes and the alternative isoforms of a reference, for ``plot_tracks``."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._engine.rows import RowId
from .._labels import UTR_ROLES, LabelConfig, get_roles
from .._report import Report
from .._report.tracks import add_plot_margin
from ..data._annotation import Annotation
from ..data._chains import Chain, clip_chain, count_chain_bases, get_chain_gaps
from ..data._transcripts import Transcript, get_length_sort_key, group_isoforms_by_gene


class Isoform(NamedTuple):
    transcript: Transcript
    #: The number of further transcripts with the same sections in scope.
    duplicate_count: int

    def get_model_parts(self, config: LabelConfig) -> dict[str, Chain]:
        """Return the intervals of each part of the gene model that the labels of `config` distinguish."""
        exons = self.transcript.exons
        cds = self.transcript.cds
        if config.cds_label is None or not cds:
            return {"intron": get_chain_gaps(exons), "exon": exons}
        if set(UTR_ROLES) & set(get_roles(config)):
            return {"intron": get_chain_gaps(exons), "UTR": exons, "exon": cds}
        return {"intron": get_chain_gaps(cds), "exon": cds}


def find_other_isoforms(
    transcripts: Iterable[Transcript], scope: str, target: np.ndarray, scored: np.ndarray
) -> list[Isoform]:
    """Return one isoform for each distinct chain of sections in `transcripts`, except those that the target shows.

    Args:
        scope: the evaluation scope, which selects the sections.
        target: the target's sections, as ``[2, n]`` starts and ends.
        scored: the scored intervals, in the same form.
    """
    sections = set(zip(*target.tolist(), strict=True))

    def is_in_target(chain: Chain) -> bool:
        overlapping = scored[:, (scored[0] < chain[-1][1]) & (scored[1] > chain[0][0])]
        return all(sections.issuperset(clip_chain(chain, start, end)) for start, end in overlapping.T.tolist())

    isoforms = []
    for gene in sorted(group_isoforms_by_gene(transcripts), key=lambda gene: gene[0].exons):
        transcripts_by_chain: dict[Chain, list[Transcript]] = {}
        for transcript in sorted(gene, key=lambda transcript: (get_length_sort_key(transcript), transcript.id)):
            transcripts_by_chain.setdefault(transcript.sections(scope), []).append(transcript)
        target_chain = max(filter(is_in_target, transcripts_by_chain), key=count_chain_bases, default=None)
        isoforms += [
            Isoform(group[0], len(group) - 1) for chain, group in transcripts_by_chain.items() if chain != target_chain
        ]
    return isoforms


def compute_gene_extents(transcripts: Iterable[Transcript], scope: str) -> list[tuple[int, int, Transcript]]:
    """Return the start and end in `scope` of each gene in `transcripts`, with one of its isoforms, sorted."""
    return sorted(
        (
            min(transcript.sections(scope)[0][0] for transcript in gene),
            max(transcript.sections(scope)[-1][1] for transcript in gene),
            gene[0],
        )
        for gene in group_isoforms_by_gene(transcripts)
    )


def find_gene_region(
    reports: Sequence[Report], gene: str, id: RowId | None, start: int | None, end: int | None, reverse: bool | None
) -> tuple[RowId, int, int, bool]:
    """Return the (id, start, end, reverse) of ``plot_tracks`` that shows `gene` with a margin.

    Those of `id`, `start`, `end` and `reverse` that are not None select among the locations of `gene`.

    Raises:
        ValueError: no report has a reference, or not exactly one location matches.
    """
    report = next((report for report in reports if report.reference is not None), None)
    if report is None:
        raise ValueError("gene= needs a report that knows genes by name; score with Stitched(metric, reference=...)")
    reference: Annotation = report.reference  # type: ignore[assignment]
    scope = report.label_config.evaluation_scope
    gene_ids = reference.table["gene_id"].tolist()
    gene_transcripts = reference.table.take(np.flatnonzero([gene_id == gene for gene_id in gene_ids])).rows
    if not gene_transcripts:
        similar_ids = difflib.get_close_matches(str(gene), set(gene_ids), 3, 0)
        parent_gene_ids = [
            gene_id for gene_id, name in zip(gene_ids, reference.table["id"], strict=True) if name == gene
        ]
        hint = f"it is an isoform of {parent_gene_ids[0]!r}" if parent_gene_ids else f"the nearest are {similar_ids}"
        raise ValueError(f"no gene in what was scored has the id {gene!r}; {hint}")
    locations = [
        (sequence, low, high, transcript.strand == "-")
        for sequence in dict.fromkeys(transcript.sequence for transcript in gene_transcripts)
        for low, high, transcript in compute_gene_extents(
            (transcript for transcript in gene_transcripts if transcript.sequence == sequence), scope
        )
    ]
    matches = [
        (sequence, low, high, is_minus)
        for sequence, low, high, is_minus in locations
        if (id is None or str(id) == sequence)
        and reverse in (None, is_minus)
        and (start is None or start < high)
        and (end is None or low < end)
    ]
    if len(matches) != 1:
        hint = "choose one with id, start, end or reverse" if matches else "leave out id, start, end and reverse"
        raise ValueError(f"{gene!r} lies at {' and '.join(map(str, locations[:5]))}; {hint}")
    sequence, low, high, is_minus = matches[0]
    low, high = add_plot_margin(low, high)
    row_id = next(name for name in report.sequence_ids if str(name) == sequence)
    return row_id, low if start is None else start, high if end is None else end, is_minus
