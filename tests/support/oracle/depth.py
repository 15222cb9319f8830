"""Section lengths, and the relative positions of incorrect bases."""

from .ratios import summarize_values
from .tracks import find_sections


def wasserstein(a, b):
    """The area between the two cumulative distributions."""
    return sum(abs(sum(n <= x for n in a) / len(a) - sum(n <= x for n in b) / len(b)) for x in range(max(a + b)))


def score(sequences, scheme, **_options):
    lengths = [
        [[end - start for start, end in find_sections(track, scheme)] for track in tracks] for tracks in sequences
    ]
    missed = [0] * 100
    added = [0] * 100
    for gt, pred in sequences:
        if exons := find_sections(gt, scheme):
            first = exons[0][0]
            stop = exons[-1][1]
            for i in range(first, stop):
                in_gt = gt[i] in scheme.scope
                in_pred = pred[i] in scheme.scope
                bin_index = 100 * (i - first) // (stop - first)
                missed[bin_index] += in_gt and not in_pred
                added[bin_index] += in_pred and not in_gt
    return {
        "DIAGNOSTIC_DEPTH": {
            "gt_segment_lengths": [n for gt, _ in lengths for n in gt],
            "pred_segment_lengths": [n for _, pred in lengths for n in pred],
            "length_emd": summarize_values([wasserstein(gt, pred) for gt, pred in lengths if gt and pred]),
            "position_bias_histogram_fn": missed,
            "position_bias_histogram_fp": added,
        }
    }
