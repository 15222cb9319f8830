"""The six levels of one covered region. A transcript is a tuple of its sections, from left to right."""

import itertools

from .gene_match import find_genes, is_match
from .ratios import ratio
from .tracks import find_introns, measure_overlap

LEVELS = ("base", "exon", "intron", "intron_chain", "transcript", "locus")


def collect_level_items(transcripts):
    return {
        "base": {x for chain in transcripts for start, end in chain for x in range(start, end)},
        "exon": {exon for chain in transcripts for exon in chain},
        "intron": {intron for chain in transcripts for intron in find_introns(chain)},
        "intron_chain": {tuple(find_introns(chain)) for chain in transcripts if len(chain) > 1},
        "transcript": set(transcripts),
    }


def group_loci(transcripts):
    """Return the groups of `transcripts` that are connected by overlapping exons."""
    groups = []
    for chain in transcripts:
        linked = [
            group for group in groups if any(measure_overlap(a, b) for other in group for a in other for b in chain)
        ]
        groups = [group for group in groups if group not in linked] + [{chain}.union(*linked)]
    return groups


def exons_match(true, predicted, tolerance):
    """Return whether two exons match. Each is given as (interval, is first, is last)."""
    max_offset = 100 if tolerance == "any" else tolerance
    ends_fit = (abs(true[0][k] - predicted[0][k]) <= max_offset * (true[1 + k] and predicted[1 + k]) for k in (0, 1))
    return measure_overlap(true[0], predicted[0]) > 0 and all(ends_fit)


def list_exons_with_terminal_flags(transcripts):
    return {(exon, exon == chain[0], exon == chain[-1]) for chain in transcripts for exon in chain}


def count_level_matches(predicted, true, tolerance=0):
    """Return, by level, the counts of matched true, all true, correct predicted and all predicted items."""
    predicted_items = collect_level_items(predicted)
    true_items = collect_level_items(true)
    counts = {}
    for level in predicted_items:
        both = len(predicted_items[level] & true_items[level])
        counts[level] = both, len(true_items[level]), both, len(predicted_items[level])
    exon_pairs = itertools.product(list_exons_with_terminal_flags(true), list_exons_with_terminal_flags(predicted))
    matches = {
        "exon": [(g[0], p[0]) for g, p in exon_pairs if exons_match(g, p, tolerance)],
        "transcript": [(g, p) for g in true for p in predicted if is_match(g, p, tolerance)],
    }
    for level, pairs in matches.items():
        counts[level] = (
            len({g for g, _ in pairs}),
            len(true_items[level]),
            len({p for _, p in pairs}),
            len(predicted_items[level]),
        )
    is_locus_matched = [any(g in locus for g, _ in matches["transcript"]) for locus in group_loci(true)]
    is_locus_correct = [any(p in locus for _, p in matches["transcript"]) for locus in group_loci(predicted)]
    return counts | {
        "locus": (sum(is_locus_matched), len(is_locus_matched), sum(is_locus_correct), len(is_locus_correct))
    }


def count_in_interval(track, start, transcripts, scheme, truncated, tolerance=0):
    """``track`` holds the predicted roles from ``start`` on, and ``transcripts`` all of its sequence and strand."""
    shifted = {tuple((low - start, high - start) for low, high in chain) for chain in transcripts if chain}
    contained_chains = {chain for chain in shifted if chain[0][0] >= 0 and chain[-1][1] <= len(track)}

    def overlaps(gene, chains):
        return any(measure_overlap(gene, (chain[0][0], chain[-1][1])) for chain in chains)

    exons, at_edge = find_genes(track, scheme)
    kept = [
        tuple(exons[gene])
        for gene in exons
        if truncated == "score"
        or overlaps(gene, contained_chains)
        or not (gene in at_edge or overlaps(gene, shifted - contained_chains))
    ]
    return count_level_matches(kept, contained_chains, tolerance)


def compute_level_scores(all_counts):
    result = {}
    for level in LEVELS:
        tp, true, correct_count, predicted = (sum(counts[level][k] for counts in all_counts) for k in range(4))
        precision = ratio(correct_count, predicted)
        recall = ratio(tp, true)
        result[level] = {"tp": tp, "fp": predicted - correct_count, "fn": true - tp}
        result[level] |= {"precision": precision, "recall": recall}
        result[level]["f1"] = ratio(2 * precision * recall, precision + recall)
    return result
