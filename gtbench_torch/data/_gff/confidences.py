"""Read the confidences that `Annotation.write` put in the score column."""

from __future__ import annotations

import numpy as np

from .._transcripts import TranscriptTable
from .keys import FeatureKeys
from .kinds import EXON, GENE
from .rows import FileRows


def add_file_confidences(
    table: TranscriptTable, row_keys: np.ndarray, rows: FileRows, keys: FeatureKeys
) -> TranscriptTable:
    """Return `table` with the scores of the transcript and exon rows whose key and coordinates match exactly.

    `row_keys` has the key of each row of `table`. A transcript gets exon confidences only if all its exons have one.
    """
    transcript_scores = _index_scores_by_location(
        rows.parents, keys.parent_keys, rows.parent_scores, rows.parents["kind"] != GENE
    )
    exon_scores = _index_scores_by_location(
        rows.children, keys.child_keys, rows.child_scores, rows.children["kind"] == EXON
    )
    confidence = table["confidence"].copy()
    exon_confidences = table["exon_confidences"].copy()
    chains = table.chains.to_tuples()
    for row, (key, chain) in enumerate(zip(row_keys.tolist(), table["exons"].tolist(), strict=True)):
        exons = chains[chain]
        confidence[row] = transcript_scores.get((key, exons[0][0], exons[-1][1]), np.nan)
        if all((key, *exon) in exon_scores for exon in exons):
            exon_confidences[row] = tuple(exon_scores[key, start, end] for start, end in exons)
    return table.replace_columns(confidence=confidence, exon_confidences=exon_confidences)


def _index_scores_by_location(
    rows: np.ndarray, key: np.ndarray, scores: np.ndarray, is_selected: np.ndarray
) -> dict[tuple[int, int, int], float]:
    """Return the `scores` of those `rows` that are flagged in `is_selected`, by (key, start, end)."""
    scores = scores[is_selected[scores["row"]]]
    columns = (column[scores["row"]].tolist() for column in (key, rows["start"], rows["end"]))
    return dict(zip(zip(*columns, strict=True), scores["score"].tolist(), strict=True))
