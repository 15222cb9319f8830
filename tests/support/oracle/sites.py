"""Starts, ends, donors and acceptors, and the prediction that ``stop_codon="either"`` scores."""

from .ratios import compute_micro_scores

CHANGES = {
    ("other", "exon"): "start",
    ("exon", "other"): "end",
    ("exon", "intron"): "donor",
    ("intron", "exon"): "acceptor",
}


def find_site_positions(track, scheme, site):
    """Return the first position after each change of the kind `site` in `track`."""
    intronic = ("INTRON", "SPLICE_DONOR", "SPLICE_ACCEPTOR")
    kinds = ["exon" if role in scheme.scope else "intron" if role in intronic else "other" for role in track]
    return {i for i in range(1, len(track)) if CHANGES.get((kinds[i - 1], kinds[i])) == site}


def align_stop_codons(gt, pred, scheme):
    corrected = list(pred)
    for first, other in ((gt, pred), (pred, gt)):
        for e in find_site_positions(first, scheme, "end"):
            if (
                e + 3 in find_site_positions(other, scheme, "end")
                and not any(role in scheme.scope for role in first[e : e + 4])
                and all(role in scheme.scope for role in other[e - 1 : e + 3])
            ):
                corrected[e : e + 3] = gt[e : e + 3]
    return corrected


def score(sequences, scheme, **_options):
    result = {}
    for site in CHANGES.values():
        site_positions = [[find_site_positions(track, scheme, site) for track in tracks] for tracks in sequences]
        result[site] = compute_micro_scores(
            [(len(gt & pred), len(pred - gt), len(gt - pred)) for gt, pred in site_positions]
        )
    return {"SITES": result}
