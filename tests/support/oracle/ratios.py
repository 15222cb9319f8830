"""Ratios, averages and summaries."""

import math


def ratio(numerator, denominator):
    return numerator / denominator if denominator else 0.0


def mean(values):
    return ratio(sum(values), len(values))


def get_fractions(tp, fp, fn):
    return {"precision": (tp, tp + fp), "recall": (tp, tp + fn), "f1": (2 * tp, 2 * tp + fp + fn)}


def compute_micro_scores(counts):
    """The sums of each sequence's (tp, fp, fn), and their ratios."""
    totals = {name: sum(count[k] for count in counts) for k, name in enumerate(("tp", "fp", "fn"))}
    return totals | {name: ratio(*fraction) for name, fraction in get_fractions(**totals).items()}


def compute_macro_scores(counts):
    """The means of the per-sequence ratios that are defined."""
    each = [get_fractions(*count) for count in counts]
    return {
        f"{name}_macro": mean([ratio(*sequence_ratios[name]) for sequence_ratios in each if sequence_ratios[name][1]])
        for name in ("precision", "recall", "f1")
    }


def summarize_values(values):
    if not values:
        return {"count": 0}
    centre = mean(values)
    return {
        "count": len(values),
        "mean": centre,
        "mae": mean([abs(value) for value in values]),
        "rmse": math.sqrt(mean([value**2 for value in values])),
        "std": math.sqrt(mean([(value - centre) ** 2 for value in values])),
        "min": float(min(values)),
        "max": float(max(values)),
    }
