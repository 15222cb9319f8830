"""Whole genes. Each is known by its extent."""

from .ratios import compute_micro_scores
from .tracks import find_introns, find_runs, find_sections, match_greedily, measure_overlap


def find_genes(track, scheme):
    """Return the sections of each gene of `track` by extent, and the extents of the genes that touch an edge."""
    exons = {}
    at_edge = set()
    all_sections = find_sections(track, scheme)
    for inside, start, end in find_runs([role != "NONCODING" for role in track]):
        gene_sections = [section for section in all_sections if start <= section[0] < end]
        if inside and gene_sections:
            extent = gene_sections[0][0], gene_sections[-1][1]
            exons[extent] = gene_sections
            if start == 0 or end == len(track):
                at_edge.add(extent)
    return exons, at_edge


def overlaps(gene, others):
    return sum(measure_overlap(gene, other) > 0 for other in others)


def select_kept_genes(tracks, scheme, truncated):
    """Return the GT genes, the predicted genes, and the number of skipped GT genes."""
    (gt, gt_cut), (pred, pred_cut) = (find_genes(track, scheme) for track in tracks)
    if truncated == "score":
        return gt, pred, 0
    gt = {gene: exons for gene, exons in gt.items() if gene not in gt_cut}
    left_out = {gene for gene in pred if not overlaps(gene, gt) and (gene in pred_cut or overlaps(gene, gt_cut))}
    return gt, {gene: exons for gene, exons in pred.items() if gene not in left_out}, len(gt_cut)


def pair_gene_transcripts(tracks, scheme, truncated):
    gt, pred, _ = select_kept_genes(tracks, scheme, truncated)
    partner = dict(match_greedily(gt, pred))
    return [(exons, pred.get(partner.get(gene), [])) for gene, exons in gt.items()]


def is_match(true, predicted, tolerance):
    """Whether two transcripts, given as their exons, match."""
    g, p = ((exons[0][0], exons[-1][1]) for exons in (true, predicted))
    shared = measure_overlap(g, p)
    if shared <= 0 or find_introns(true) != find_introns(predicted):
        return False
    if tolerance != "any":
        return max(abs(g[0] - p[0]), abs(g[1] - p[1])) <= tolerance
    return len(true) > 1 or (100 * shared >= 80 * (g[1] - g[0]) and 100 * shared >= 70 * (p[1] - p[0]))


def score(sequences, scheme, terminal_tolerance=0, truncated="skip", **_options):
    result = dict.fromkeys(["truncated", "missed", "invented", "split", "fused"], 0)
    counts = []
    for tracks in sequences:
        gt, pred, left_out = select_kept_genes(tracks, scheme, truncated)
        result["truncated"] += left_out
        for track_genes, other, unmatched_key, multiple_key in (
            (gt, pred, "missed", "split"),
            (pred, gt, "invented", "fused"),
        ):
            result[unmatched_key] += sum(overlaps(gene, other) == 0 for gene in track_genes)
            result[multiple_key] += sum(overlaps(gene, other) > 1 for gene in track_genes)
        tp = sum(is_match(gt[g], pred[p], terminal_tolerance) for g, p in match_greedily(gt, pred))
        counts.append((tp, len(pred) - tp, len(gt) - tp))
    return {"GENE_MATCH": result | {"gene": compute_micro_scores(counts)}}
