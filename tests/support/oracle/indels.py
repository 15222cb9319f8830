"""Intervals that are in scope in exactly one track."""

from .tracks import find_runs, find_sections

TYPES = {
    (True, False): "five_prime_terminal_exon",
    (False, False): "internal_exon",
    (False, True): "three_prime_terminal_exon",
    (True, True): "single_exon_gene",
}
#: (left anchored, right anchored): the insertion's bucket and the deletion's.
BUCKETS = {
    (False, True): ("5_prime_extensions", "5_prime_deletions"),
    (True, False): ("3_prime_extensions", "3_prime_deletions"),
    (True, True): ("joined", "split"),
    (False, False): ("whole_insertions", "whole_deletions"),
}


def find_indels(gt, pred, scheme):
    """Each as (is a deletion, start, end, left anchored, right anchored)."""
    states = [(g in scheme.scope, p in scheme.scope) for g, p in zip(gt, pred, strict=True)]
    return [
        (in_gt, start, end, start > 0 and all(states[start - 1]), end < len(states) and all(states[end]))
        for (in_gt, in_pred), start, end in find_runs(states)
        if in_gt != in_pred
    ]


def map_exon_types(track, scheme):
    padded = ["NONCODING", *track, "NONCODING"]
    exon_types = {}
    for start, end in find_sections(track, scheme):
        name = TYPES[tuple(role == "NONCODING" or "UTR" in role for role in (padded[start], padded[end + 1]))]
        exon_types |= dict.fromkeys(range(start, end), name)
    return exon_types


def score(sequences, scheme, **_options):
    lengths = {name: {bucket: [] for pair in BUCKETS.values() for bucket in pair} for name in TYPES.values()}
    types = []
    for gt, pred in sequences:
        gt_types = map_exon_types(gt, scheme)
        pred_types = map_exon_types(pred, scheme)
        types += [gt_types[start] for start, _ in find_sections(gt, scheme)]
        for deleted, start, end, left, right in find_indels(gt, pred, scheme):
            if deleted:
                name = gt_types[start]
            elif left and right:
                name = "internal_exon"
            else:
                name = gt_types[start - 1] if left else gt_types[end] if right else pred_types[start]
            lengths[name][BUCKETS[left, right][deleted]].append(end - start)
    return {
        "INDEL": {
            "by_boundary": lengths,
            "counts": {
                name: {bucket: len(bucket_lengths) for bucket, bucket_lengths in buckets.items()}
                for name, buckets in lengths.items()
            },
            "exon_opportunities": {name: types.count(name) for name in TYPES.values()},
            "n_gt_segments": len(types),
            "n_pred_segments": sum(len(find_sections(pred, scheme)) for _, pred in sequences),
        }
    }
