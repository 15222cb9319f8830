"""Base by base."""

import math
from collections import Counter

from .ratios import compute_macro_scores, compute_micro_scores, ratio


def mcc(pairs, classes):
    """The correlation of the two tracks as one-hot vectors."""
    counts = Counter(pairs)

    def both(a, b, c):
        return sum(count for pair, count in counts.items() if pair[a] == c == pair[b])

    def covariance(a, b):
        return sum(len(pairs) * both(a, b, c) - both(a, a, c) * both(b, b, c) for c in classes)

    return ratio(covariance(0, 1), math.sqrt(covariance(0, 0) * covariance(1, 1)))


def score(sequences, scheme, **_options):
    roles = [pair for gt, pred in sequences for pair in zip(gt, pred, strict=True)]
    each = [[(g in scheme.scope, p in scheme.scope) for g, p in zip(*tracks, strict=True)] for tracks in sequences]
    counts = [(pairs.count((1, 1)), pairs.count((0, 1)), pairs.count((1, 0))) for pairs in each]
    pairs = [pair for sequence_pairs in each for pair in sequence_pairs]
    return {
        "NUCLEOTIDE_CLASSIFICATION": {
            "nucleotide": compute_micro_scores(counts)
            | compute_macro_scores(counts)
            | {"tn": pairs.count((0, 0)), "mcc": mcc(pairs, (0, 1))},
            "confusion_matrix": [[roles.count((g, p)) for p in scheme.roles] for g in scheme.roles],
            "label_accuracy": ratio(sum(g == p for g, p in roles), len(roles)),
            "label_mcc": mcc(roles, scheme.roles),
        }
    }
