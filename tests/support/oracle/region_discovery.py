"""Greedy one-to-one matching of sections, in four tiers."""

from .ratios import compute_macro_scores, compute_micro_scores
from .tracks import find_sections, match_greedily

TIERS = ("neighborhood_hit", "internal_hit", "full_coverage_hit", "perfect_boundary_hit")


def score(sequences, scheme, **_options):
    counts = {tier: [] for tier in TIERS}
    for gt_track, pred_track in sequences:
        gt = find_sections(gt_track, scheme)
        pred = find_sections(pred_track, scheme)
        pairs = match_greedily(gt, pred)
        hits = {
            "neighborhood_hit": len(pairs),
            "internal_hit": sum(g[0] <= p[0] and p[1] <= g[1] for g, p in pairs),
            "full_coverage_hit": sum(p[0] <= g[0] and g[1] <= p[1] for g, p in pairs),
            "perfect_boundary_hit": len(set(gt) & set(pred)),
        }
        for tier, tp in hits.items():
            counts[tier].append((tp, len(pred) - tp, len(gt) - tp))
    return {
        "REGION_DISCOVERY": {
            tier: compute_micro_scores(counts[tier]) | compute_macro_scores(counts[tier]) for tier in TIERS
        }
    }
