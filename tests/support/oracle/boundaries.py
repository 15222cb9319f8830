"""The ends of matched sections."""

from .ratios import ratio, summarize_values
from .tracks import find_sections, match_greedily, measure_overlap


def score(sequences, scheme, **_options):
    exons = [(find_sections(gt, scheme), find_sections(pred, scheme)) for gt, pred in sequences]
    pairs = [pair for gt, pred in exons for pair in match_greedily(gt, pred)]
    ious = [measure_overlap(g, p) / (max(g[1], p[1]) - min(g[0], p[0])) for g, p in pairs]
    offsets = [(p[0] - g[0], p[1] - g[1]) for g, p in pairs]
    bias = [[0] * 21 for _ in range(21)]
    for d5, d3 in offsets:
        bias[min(max(d5, -10), 10) + 10][min(max(d3, -10), 10) + 10] += 1
    n_gt = sum(len(gt) for gt, _ in exons)
    wrong = [(d5 != 0) + (d3 != 0) for d5, d3 in offsets]
    fuzzy = {
        "bias_matrix": bias,
        "reliability_matrix": [
            [ratio(sum(abs(d5) <= a and abs(d3) <= b for d5, d3 in offsets), n_gt) for b in range(11)]
            for a in range(11)
        ],
        "sidedness": {
            "total": len(pairs),
            **{name: wrong.count(ends) for ends, name in enumerate(("exact", "one_sided", "two_sided"))},
            "one_sided_fraction": ratio(wrong.count(1), wrong.count(1) + wrong.count(2)),
            "clipped_from_bias_matrix": sum(max(abs(d5), abs(d3)) > 10 for d5, d3 in offsets),
        },
    }
    return {
        "BOUNDARY_EXACTNESS": {
            "iou_scores": ious,
            "iou_stats": summarize_values(ious),
            "first_sec_correct_3_prime_boundary": [
                sum(p[1] == g[1] for g in gt[:1] for p in pred) for gt, pred in exons
            ],
            "last_sec_correct_5_prime_boundary": [
                sum(p[0] == g[0] for g in gt[-1:] for p in pred) for gt, pred in exons
            ],
            "fuzzy_metrics": fuzzy,
        }
    }
