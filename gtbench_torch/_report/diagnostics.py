"""Diagnose input errors that bring a metric's scores near 0, from the patterns that they cause in the results.

Each check reads the families' counters where those suffice, and the runs where there are records.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from .._engine.ratios import Counts
from .._engine.records import RUNS, SEQUENCES, Records
from .._errors import LABEL_CONFIG, Message
from .._labels import EXONIC_ROLES, LabelConfig, Role, get_role_code, get_roles
from .._ops.runs import get_pred_code, get_run_start, get_target_code, make_pair_code, pack_run, shift_run_groups

NOTHING_SCORED_NOTE = Message(
    "No position was scored, so the scores say nothing about the model. Probably the mask is inverted: it must be True "
    "or 1 where a position is scored. Else the target is {ignore_index} throughout."
)
_WRONG_IDS_NOTE = Message(
    "The prediction finds genes but not their roles: they open with an intron, or change role within each codon. "
    "Probably its ids mean something else than in {}, as when scores with 5 channels meet a preset with 15 ids. Use "
    "the model's own preset.",
    LABEL_CONFIG,
)
_SHIFTED_NOTE = (
    "Nearly all predicted exons are shifted against the target's, at both ends alike. Probably the predictions are "
    "off by one base or a few. Check for a start token, padding on the left, or coordinates that count from 1."
)
_REVERSED_NOTE = (
    "Predictions fit the target only when read backwards. Probably a minus strand was predicted on the reverse "
    "complement and not flipped back. Flip those predictions along the sequence."
)
_MISPLACED_EXONS_NOTE = Message(
    "The prediction has about as many exons as the target, but in other places. If the model is trained, check for a "
    "minus strand that was not flipped back, rows in another order, or ids that mean something else than in {}.",
    LABEL_CONFIG,
)
_NO_MATCHING_GENE_NOTE = Message(
    "The prediction has about as many genes as the target, but none has the right start and introns. If the model is "
    "trained, check for predictions shifted by a base, a minus strand that was not flipped back, or ids that mean "
    "something else than in {}. With details=True, the note can tell these apart.",
    LABEL_CONFIG,
)
_MULTI_GENE_DRIFT_WARNING = (
    "The sequences hold several genes each, and a drift carries over from one to the next, so phase_in_frame_rate and "
    "phase_skipped_rate do not measure the genes. Leave PHASE_DRIFT out, or score rows with one gene each."
)

#: With fewer boundaries, a match may be chance. With fewer exons or genes, a fair model may miss them all.
_MIN_BOUNDARY_COUNT = 6
_MIN_MISS_COUNT = 20
_MAX_SHIFT = 6
#: An alternative interpretation of the predictions must match this many times as often as the literal one.
_MIN_MATCH_RATIO = 4


def diagnose_input_errors(
    config: LabelConfig, counts: Mapping[str, Counts], records: Records | None
) -> dict[str, str | None]:
    """Return notes on the most likely input error by topic, in the format of `Family.notes`."""
    regions = counts.get("REGION_DISCOVERY")
    transitions = counts.get("STATE_TRANSITIONS")
    changes = None if records is None else _RoleTransitions(records)
    if (transitions and _has_wrong_id_transitions(config, transitions)) or (changes and changes.has_wrong_ids(config)):
        return {"cause": _WRONG_IDS_NOTE, "fragments": None}  # a decoder cannot repair wrong ids
    if (regions and _has_shifted_exons(regions)) or (changes and changes.is_shifted()):
        return {"cause": _SHIFTED_NOTE}
    if changes and changes.is_reversed():
        return {"cause": _REVERSED_NOTE}
    if regions:
        return {"cause": _MISPLACED_EXONS_NOTE if _has_misplaced_exons(regions) else None}
    genes = counts.get("GENE_MATCH")
    has_no_matching_gene = (
        genes and not changes and _has_similar_counts(genes) and not genes["correct"] + genes["right_but_for_end"]
    )
    return {"cause": _NO_MATCHING_GENE_NOTE if has_no_matching_gene else None}


def describe_multi_gene_drift(counts: Mapping[str, Counts], sequence_count: int) -> str | None:
    """Return a warning if sequences with several genes distort the phase scores, which assume one gene each."""
    phase = counts.get("PHASE_DRIFT")
    genes = counts.get("GENE_MATCH")
    if not phase or not genes or genes["gt"] + genes["truncated"] <= sequence_count:
        return None
    return _MULTI_GENE_DRIFT_WARNING if phase["frames"][1:].any() or phase["fate"][1:-1].any() else None


def _has_similar_counts(counts: Counts) -> bool:
    """Return whether `counts` has enough true items, and a predicted count within a factor of 2 of theirs."""
    return bool(counts["gt"] >= _MIN_MISS_COUNT and counts["gt"] / 2 <= counts["pred"] <= 2 * counts["gt"])


def _has_misplaced_exons(regions: Counts) -> bool:
    """Return whether the exon counts in `regions` are similar, but few exons overlap and almost none is exact."""
    overlap_rate, exact_rate = (
        regions[f"{tier}_hit"] / max(regions["gt"], 1) for tier in ("neighborhood", "perfect_boundary")
    )
    return _has_similar_counts(regions) and bool(overlap_rate < 0.6 and exact_rate < 0.02)


def _has_shifted_exons(regions: Counts) -> bool:
    """Return whether significantly fewer than half of the matched exons in `regions` are nested.

    Of exons whose ends have independent errors, half lie within their target or cover it. A shifted one does neither.
    """
    matched_count = int(regions["neighborhood_hit"])
    exact_count = int(regions["perfect_boundary_hit"])
    nested_count = int(regions["internal_hit"] + regions["full_coverage_hit"]) - exact_count
    is_significant = matched_count - 2 * nested_count >= 3 * math.sqrt(matched_count) > 0
    return (
        is_significant
        and 3 * nested_count < matched_count
        and 20 * exact_count <= matched_count
        and bool(2 * matched_count > regions["gt"])
    )


def _get_exonic_codes(config: LabelConfig) -> list[int]:
    return [get_role_code(config, role) for role in get_roles(config) if role in EXONIC_ROLES]


def _has_intron_starts(intron_start_count: int, exon_start_count: int) -> bool:
    """Return whether most predicted genes at a true gene's first base start with an intron and not with an exon."""
    return intron_start_count >= _MIN_BOUNDARY_COUNT // 2 and intron_start_count > _MIN_MATCH_RATIO * exon_start_count


def _has_wrong_id_transitions(config: LabelConfig, transitions: Counts) -> bool:
    """Return whether the `transitions` counters indicate that the predicted ids do not follow `config`."""
    if config.intron_label is None:
        return False
    background, intron = (get_role_code(config, role) - 1 for role in (Role.NONCODING, Role.INTRON))
    exonic = np.array(_get_exonic_codes(config)) - 1
    entered_counts = transitions["failures"][background, exonic].sum(0)
    spurious = transitions["spurious"].sum((1, 2))
    stable = transitions["stable"]
    # Phase ids that are read as two roles change at two of three steps in an exon. Noise would also affect background.
    alternates_in_exons = 2 * spurious[exonic].sum() > stable[exonic].sum() >= _MIN_MISS_COUNT
    is_background_stable = 20 * spurious[background] < stable[background]
    return bool(
        is_background_stable
        and (alternates_in_exons or _has_intron_starts(entered_counts[intron], entered_counts[exonic].sum()))
    )


class _RoleTransitions:
    """The role transitions of both tracks, packed like runs: global position, source role and destination role."""

    def __init__(self, records: Records) -> None:
        sequences = records.tables[SEQUENCES]
        packed = records.tables[RUNS]["packed"]
        self.lengths = sequences["end"] - sequences["start"]
        self.offsets = np.cumsum(self.lengths) - self.lengths
        runs = shift_run_groups(packed, self.offsets, sequences[RUNS])
        is_inner = get_run_start(packed) > 0

        def find_transitions(roles: np.ndarray) -> np.ndarray:
            indices = np.flatnonzero(is_inner[1:] & (roles[1:] != roles[:-1]))
            return pack_run(get_run_start(runs[indices + 1]), make_pair_code(roles[indices], roles[indices + 1]))

        true_transitions = find_transitions(get_target_code(runs))
        self.predicted = find_transitions(get_pred_code(runs))
        self.positions = get_run_start(true_transitions)
        self.source_roles = get_target_code(true_transitions)
        self.destination_roles = get_pred_code(true_transitions)
        self.is_exact = self._is_predicted(self.positions, self.source_roles, self.destination_roles)

    def _is_predicted(
        self, positions: np.ndarray, source_roles: np.ndarray, destination_roles: np.ndarray | int
    ) -> np.ndarray:
        """Return whether the prediction has each transition from `source_roles` to `destination_roles`."""
        queries = pack_run(positions, make_pair_code(source_roles, destination_roles))
        return np.searchsorted(self.predicted, queries, side="right") > np.searchsorted(self.predicted, queries)

    def has_wrong_ids(self, config: LabelConfig) -> bool:
        """Return whether predicted genes start with an intron, as when the ids do not follow `config`."""
        if config.intron_label is None:
            return False
        is_gene_start = (self.source_roles == get_role_code(config, Role.NONCODING)) & np.isin(
            self.destination_roles, _get_exonic_codes(config)
        )
        is_predicted_intron = self._is_predicted(self.positions, self.source_roles, get_role_code(config, Role.INTRON))
        has_few_transitions = 3 * len(self.predicted) < self.lengths.sum()
        return bool(has_few_transitions) and _has_intron_starts(
            int(is_predicted_intron[is_gene_start].sum()), int(self.is_exact[is_gene_start].sum())
        )

    def is_shifted(self) -> bool:
        """Return whether far more transitions match after a shift of up to `_MAX_SHIFT` bases than without one."""
        min_match_count = max(_MIN_BOUNDARY_COUNT, _MIN_MATCH_RATIO * self.is_exact.sum() + 1, len(self.positions) / 4)
        if min_match_count > 2 * len(self.positions):  # which no shift can reach
            return False
        for shift in range(1, _MAX_SHIFT + 1):
            # Test both directions, because one shift of a row has opposite signs on its two strands.
            before, after = (
                self._is_predicted(self.positions + offset, self.source_roles, self.destination_roles)
                for offset in (-shift, shift)
            )
            is_ascending = self.source_roles < self.destination_roles
            match_counts = [
                (is_match[is_ascending].sum(), is_match[~is_ascending].sum()) for is_match in (before, after)
            ]
            if (
                2 * sum(min(counts) for counts in match_counts) >= min_match_count
            ):  # a stop codon offset shifts only one end
                return True
        return False

    def is_reversed(self) -> bool:
        """Return whether far more transitions match when the prediction of a sequence is reversed."""
        sequence_indices = np.searchsorted(self.offsets, self.positions, side="right") - 1
        is_reversed_match = self._is_predicted(
            (2 * self.offsets + self.lengths)[sequence_indices] - self.positions,
            self.destination_roles,
            self.source_roles,
        )
        reversed_counts, forward_counts, true_counts = (
            np.bincount(sequence_indices, weights, len(self.lengths))
            for weights in (is_reversed_match, self.is_exact, None)
        )
        predicted_counts = np.diff(
            np.searchsorted(get_run_start(self.predicted), self.offsets), append=len(self.predicted)
        )
        expected_counts = (
            true_counts * predicted_counts / self.lengths / 2
        )  # there are at least two kinds of transition
        significant_count = reversed_counts[
            (reversed_counts >= 2) & (reversed_counts > _MIN_MATCH_RATIO * np.maximum(forward_counts, expected_counts))
        ].sum()
        return bool(significant_count >= max(_MIN_BOUNDARY_COUNT, forward_counts.sum() / 10))


def describe_missing_windows(count: int) -> dict[str, str]:
    """Return the note on `count` missing windows by its topic, or nothing for 0."""
    note = (
        f"{count:,} of the windows that n_windows announces did not come, so a part of the genome is not scored. Check "
        "the loader for drop_last=True, and the Trainer for a limit on batches."
    )
    return {"missing windows": note} if count else {}


def describe_masked_genes(count: int) -> dict[str, str]:
    """Return the note on `count` genes on unknown bases by its topic, or nothing for 0."""
    note = (
        f"{count:,} gene(s) of the reference start or end on unknown bases (N), as in a masked region, where no gene "
        "finder can predict them. They are scored like any other; to leave them out, pass regions=."
    )
    return {"masked genes": note} if count else {}
