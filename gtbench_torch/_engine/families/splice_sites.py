"""The part of structural coherence that scores donor and acceptor runs."""

from __future__ import annotations

from typing import Any

from ..._errors import Message
from ..._labels import LabelConfig, Role
from ..._ops.count.columns import Column, where
from ..counters import Counters
from ..family import Scores
from ..intervals import Intervals
from ..ratios import Counts, Hits, Ratio
from ..tables import Tables, Track

_SITE_ROLES = {"donor": Role.SPLICE_DONOR, "acceptor": Role.SPLICE_ACCEPTOR}
_MIN_MALFORMED_FRACTION = 0.8


def has_splice_labels(config: LabelConfig) -> bool:
    return config.intron_label is not None and config.splice_donor_label is not None


def _find_junctions(track: Track) -> tuple[Column, Column]:
    """Return, for each donor run of `track`, whether it starts a junction, and the acceptor's expected run index."""
    next_run = track.with_role(Role.SPLICE_DONOR).runs.stop
    introns = track.with_role(Role.INTRON)
    next_run = where(introns.flag[next_run], introns.runs.stop[introns.at(next_run)], next_run)
    return track.has(Role.SPLICE_ACCEPTOR)[next_run], next_run


def _is_same_interval(gt: Intervals, pred: Intervals, first_run: Column) -> Column:
    """Return whether the `gt` interval that starts at `first_run` is also an interval of `pred`."""
    same_end = gt.runs.stop[gt.at(first_run)] == pred.runs.stop[pred.at(first_run)]
    return pred.opens[first_run] & same_end


def count_junctions(tables: Tables, counters: Counters) -> None:
    """Count the donor runs, acceptor runs and junctions of both tracks in `tables`."""
    junction, acceptor_run = _find_junctions(tables.gt)
    first_runs = {"donor": junction.table.source, "acceptor": acceptor_run}
    hits = []
    for site, role in _SITE_ROLES.items():
        gt = tables.gt.with_role(role)
        pred = tables.pred.with_role(role)
        counters.add(f"gt_{site}s", gt.opens)
        counters.add(f"pred_{site}s", pred.opens)
        hits.append((_is_same_interval(gt, pred, first_runs[site]) + 0, 2))
    counters.add("junctions", junction, *hits)
    counters.add("pred_junctions", _find_junctions(tables.pred)[0])


def _compute_site_hits(counts: Counts) -> dict[str, Hits]:
    """Return the `Hits` of donors and of acceptors in `counts`."""
    outcomes = counts["junctions"]
    correct_counts = {"donor": outcomes[..., 1, :].sum(-1), "acceptor": outcomes[..., 1].sum(-1)}
    return {
        site: Hits.among(correct_counts[site], counts[f"pred_{site}s"], outcomes.sum((-2, -1))) for site in _SITE_ROLES
    }


def _count_malformed_runs(counts: Counts) -> tuple[int, int]:
    """Return the numbers of GT and of predicted donor or acceptor runs that belong to no junction."""
    return (
        int(counts["gt_donors"] + counts["gt_acceptors"] - 2 * counts["junctions"].sum()),
        int(counts["pred_donors"] + counts["pred_acceptors"] - 2 * counts["pred_junctions"]),
    )


def compute_scalars(counts: Counts) -> dict[str, Ratio]:
    """Return the precision and recall of donors and of acceptors."""
    hits = _compute_site_hits(counts)
    return {f"{site}_{name}": hits[site].ratios()[name] for site in _SITE_ROLES for name in ("precision", "recall")}


def build_results(scores: Scores) -> dict[str, Any]:
    """Return the report's ``splice_site_results`` entry."""
    (neither, acceptor_only), (donor_only, both) = scores.counts["junctions"].tolist()
    gt_malformed, pred_malformed = _count_malformed_runs(scores.counts)
    return {
        "both_correct": both,
        "donor_only": donor_only,
        "acceptor_only": acceptor_only,
        "neither": neither,
        "gt_malformed_junctions": gt_malformed,
        "pred_malformed_junctions": pred_malformed,
        **{
            f"{site}_{name}": int(n)
            for site, hits in _compute_site_hits(scores.counts).items()
            for name, n in hits._asdict().items()
        },
        **{key: scores.value(ratio) for key, ratio in compute_scalars(scores.counts).items()},
    }


def describe_malformed_junctions(counts: Counts) -> str | None:
    """Return a warning if either track has malformed junctions."""
    gt, pred = _count_malformed_runs(counts)
    if not gt and not pred:
        return None
    return (
        f"malformed splice junctions: {gt:,} donor or acceptor runs in the target and {pred:,} in the predictions "
        "are not part of a donor, an optional intron and an acceptor in a row"
    )


def describe_strand_mismatch(counts: Counts) -> str | None:
    """Return a note if at least `_MIN_MALFORMED_FRACTION` of the target's splice runs are malformed."""
    malformed = _count_malformed_runs(counts)[0]
    runs = int(counts["gt_donors"] + counts["gt_acceptors"])
    if not runs or malformed < _MIN_MALFORMED_FRACTION * runs:
        return None
    return Message(
        "Nearly all of the target's splice junctions are malformed ({:,} of {:,} donor and acceptor runs). A minus "
        "strand that was not flipped looks like this: pass {reverse} for those rows. So do swapped donor and "
        "acceptor labels.",
        malformed,
        runs,
        reverse=True,
    )
