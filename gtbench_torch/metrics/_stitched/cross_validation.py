"""Score one decoding at several confidence thresholds and on blocks of the genome, and cross-validate a choice."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._engine.confidence_curve import CONFIDENCE_KEYS, ConfidenceCurve
from ..._engine.gene_scalars import OUTCOME_BY_KEY, locate_confidence_items
from ..._engine.layout import StateLayout
from ..._engine.levels import compute_level_ratios
from ..._engine.loci import ScoredRecords, count_by_locus
from ..._engine.ratios import Ratio
from ..._engine.records import CONFIDENCE, Records, join_confidence_tables
from ..._report import Report
from ..._report.pairing import get_sequence_keys

BLOCK_COUNT = 10
#: From the summaries of some blocks to a scalar on all of them together.
_ScoreBlocks = Callable[[Sequence[Any]], Ratio]


class ThresholdScores(NamedTuple):
    """One scalar of one decoding, for each of ``thresholds``."""

    thresholds: np.ndarray
    values: np.ndarray  # [thresholds], on all blocks
    training_values: np.ndarray  # [thresholds, BLOCK_COUNT], on all blocks but one
    #: By threshold and then by block, a summary of what the scalar needs of that block.
    summaries: Sequence[Sequence[Any]] | np.ndarray
    score_blocks: _ScoreBlocks


def is_scored_by_curve(key: str) -> bool:
    """Return whether the confidence curve of one report gives the scalar `key` at every threshold."""
    return key in ("locus_precision", "locus_recall", "locus_f1")


def score_thresholds(make_report: Callable[[float], Report], key: str, thresholds: np.ndarray) -> ThresholdScores:
    """Return the scalar `key` at `thresholds`. `make_report` gives the report, with details, at one threshold."""
    if is_scored_by_curve(key):
        return _score_curve(_require_sequences(make_report(0.0)), key, thresholds)
    values = []
    training_values = []
    summaries = []
    for threshold in thresholds.tolist():
        report = _require_sequences(make_report(threshold))
        blocks, score_blocks = _summarize_blocks(report, key)
        values.append(report.ratios[key].value(np.nan))
        training_sets = (blocks[:index] + blocks[index + 1 :] for index in range(BLOCK_COUNT))
        training_values.append([score_blocks(training_set).value(np.nan) for training_set in training_sets])
        summaries.append(blocks)
    return ThresholdScores(thresholds, np.array(values), np.array(training_values), summaries, score_blocks)


def cross_validate(decodings: Sequence[ThresholdScores], to_objective: Callable[[np.ndarray], np.ndarray]) -> float:
    """Return the scalar over all blocks, if each has the decoding and threshold that are best on the others."""
    choices = to_objective(np.concatenate([scores.training_values for scores in decodings])).argmax(0)
    summaries = [blocks for scores in decodings for blocks in scores.summaries]
    return decodings[0].score_blocks([summaries[choice][block] for block, choice in enumerate(choices)]).value(np.nan)


def _require_sequences(report: Report) -> Report:
    if not report.n_sequences:
        raise ValueError("tune has no scores to decode; call update() with at least one scored position first")
    return report


def _split_into_blocks(report: Report) -> tuple[ScoredRecords, np.ndarray]:
    """Return the records of `report` on one axis, and the starts of `BLOCK_COUNT` equal blocks of it.

    The sequences are sorted, so that the blocks do not depend on the order of the windows or on the ranks.
    """
    keys = [(str(name), *location) for name, *location in get_sequence_keys(report)]
    scored = ScoredRecords(
        report.layout, report.require_records("tune"), sorted(range(len(keys)), key=keys.__getitem__)
    )
    return scored, int((scored.lengths + 1).sum()) * np.arange(BLOCK_COUNT) // BLOCK_COUNT


def _flag_blocks(report: Report, sequence: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Return ``[BLOCK_COUNT, items]``: whether each block of `report` contains each item at `start` of `sequence`."""
    scored, block_starts = _split_into_blocks(report)
    return block_starts.searchsorted(scored.offsets[sequence] + start, side="right") - 1 == np.c_[:BLOCK_COUNT]


def _split_decoded_genes(report: Report) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each block of `report` contains each decoded gene, and each block's number of true loci."""
    sequence, start, true_counts = locate_confidence_items(report.require_records("tune"))
    has_gene, has_cluster = np.split(_flag_blocks(report, sequence, start), [len(start) - len(true_counts)], axis=1)
    return has_gene, has_cluster @ true_counts


def _score_curve(report: Report, key: str, thresholds: np.ndarray) -> ThresholdScores:
    """Return the locus rate `key` at all `thresholds`, from a `report` that has all decoded genes."""

    def compute_rate(counts: np.ndarray) -> Ratio:
        return compute_level_ratios(counts)[key.removeprefix("locus_")]

    assert report.confidence_curve is not None
    has_gene, true_counts = _split_decoded_genes(report)
    counts = report.confidence_curve.count_loci(thresholds, true_counts, has_gene).swapaxes(0, 1)  # [T, blocks, 4]
    totals = counts.sum(1)
    training_values = compute_rate(totals[:, None] - counts).values()
    return ThresholdScores(
        thresholds,
        compute_rate(totals).values(),
        training_values,
        counts,
        lambda blocks: compute_rate(np.sum(blocks, 0)),
    )


def _summarize_blocks(report: Report, key: str) -> tuple[list[Any], _ScoreBlocks]:
    """Return a summary of each block of `report`, and the function that computes `key` from such summaries."""
    if key in CONFIDENCE_KEYS:
        genes = report.get_record_table(CONFIDENCE)
        blocks = [
            (Records([], {CONFIDENCE: {name: column[has_gene] for name, column in genes.items()}}), true_count)
            for has_gene, true_count in zip(*_split_decoded_genes(report), strict=True)
        ]
        return blocks, functools.partial(_score_pooled_genes, key)
    if key in OUTCOME_BY_KEY:
        scalars = report.gene_scalars[key]
        rate = scalars.compute_ratios(_flag_blocks(report, scalars.sequence, scalars.start))[key]
        return list(np.column_stack(rate[:2])), lambda summaries: Ratio(*np.sum(summaries, 0))
    return list(count_by_locus(*_split_into_blocks(report)).rows), functools.partial(
        _score_counters, report.layout, key
    )


def _score_pooled_genes(key: str, blocks: Sequence[tuple[Records, int]]) -> Ratio:
    """Return the scalar `key` over all thresholds, from the decoded genes and the true locus count of `blocks`."""
    genes, true_counts = zip(*blocks, strict=True)
    return ConfidenceCurve(join_confidence_tables(genes)).compute_ratios(np.sum(true_counts))[key]


def _score_counters(layout: StateLayout, key: str, blocks: Sequence[np.ndarray]) -> Ratio:
    """Return the scalar `key` of the summed counters of `blocks`."""
    return layout.scalars(layout.unpack_sequence_counts(np.sum(blocks, 0), layout.totals))[key]
