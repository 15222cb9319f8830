"""Chains, transcript classes, boundary shifts and splice sites."""

from collections import Counter

from .gene_match import pair_gene_transcripts
from .ratios import compute_micro_scores, ratio, summarize_values
from .tracks import find_introns, find_runs, find_sections, measure_overlap

ELIGIBLE = ("exact", "boundary_shift_internal", "boundary_shift_terminal")
CLASSES = (*ELIGIBLE, "missing_segments", "extra_segments", "partial_overlap", "substitution", "no_overlap", "missed")


def score(sequences, scheme, intron_chain=True, unit="sequence", truncated="skip", **_options):
    transcripts = [(find_sections(gt, scheme), find_sections(pred, scheme)) for gt, pred in sequences]
    transcripts = [(gt, pred) for gt, pred in transcripts if gt]
    if unit == "gene":
        transcripts = [pair for tracks in sequences for pair in pair_gene_transcripts(tracks, scheme, truncated)]
    classes = [classify(gt, pred) for gt, pred in transcripts]
    shifts = [list_boundary_shifts(gt, pred) for gt, pred in transcripts]
    result = {
        "transcript_match_class": classes,
        "transcript_match_distribution": {name: classes.count(name) for name in CLASSES},
        "exon_recall_per_transcript": [ratio(len({*gt} & {*pred}), len(gt)) for gt, pred in transcripts],
        "exon_precision_per_transcript": [ratio(len({*gt} & {*pred}), len(pred)) for gt, pred in transcripts],
        "false_exon_count_per_transcript": [len({*pred} - {*gt}) for gt, pred in transcripts],
        "segment_count_delta": summarize_values([len(pred) - len(gt) for gt, pred in transcripts]),
        "boundary_shift_count": [len(records) for records in shifts],
        "boundary_shift_total": [sum(abs(record["offset"]) for record in records) for records in shifts],
        "boundary_shift_offsets": [record for records in shifts for record in records],
    }
    multi = [(gt, pred) for gt, pred in transcripts if len(gt) > 1]
    result |= score_chains("exon_chain", transcripts) | score_chains("exon_chain_multi", multi)
    result["exon_chain_single"] = compute_match_rate([gt == pred for gt, pred in transcripts if len(gt) == 1])
    if intron_chain:
        result |= score_chains("intron_chain", [(find_introns(gt), find_introns(pred)) for gt, pred in multi])
    if {"INTRON", "SPLICE_DONOR", "SPLICE_ACCEPTOR"} <= set(scheme.roles):
        result["splice_site_results"] = score_splice_sites(sequences)
    return {"STRUCTURAL_COHERENCE": result}


def compute_match_rate(hits):
    counts = compute_micro_scores([(1, 0, 0) if hit else (0, 1, 1) for hit in hits])
    return counts | {"match_rate": ratio(sum(hits), len(hits))}


def score_chains(name, transcripts):
    sets = [(set(gt), set(pred)) for gt, pred in transcripts]
    return {
        name: compute_match_rate([bool(pred) and pred == gt for gt, pred in sets]),
        f"{name}_subset": compute_match_rate([bool(pred) and pred <= gt for gt, pred in sets]),
        f"{name}_superset": compute_match_rate([bool(pred) and pred >= gt for gt, pred in sets]),
    }


def classify(gt, pred):
    if not pred:
        return "missed"
    if gt == pred:
        return "exact"
    if len(gt) == len(pred) and all(map(measure_overlap, gt, pred)):
        ends_agree = gt[0][0] == pred[0][0] and gt[-1][1] == pred[-1][1]
        return "boundary_shift_internal" if ends_agree else "boundary_shift_terminal"
    if set(pred) < set(gt):
        return "missing_segments"
    if set(gt) < set(pred):
        return "extra_segments"
    if set(gt) & set(pred):
        return "partial_overlap"
    return "substitution" if any(measure_overlap(g, p) for g in gt for p in pred) else "no_overlap"


def list_boundary_shifts(gt, pred):
    if classify(gt, pred) not in ELIGIBLE:
        return []
    offsets = [p[side] - g[side] for g, p in zip(gt, pred, strict=True) for side in (0, 1)]
    return [
        {"offset": offset, "position": "terminal" if k in (0, len(offsets) - 1) else "internal"}
        for k, offset in enumerate(offsets)
        if offset
    ]


def find_junctions(track_runs):
    """Each (donor run, acceptor run) that has at most an intron run in between."""
    roles = [role for role, _, _ in track_runs]
    junction_list = []
    for k in range(len(roles)):
        for pattern in (["SPLICE_DONOR", "SPLICE_ACCEPTOR"], ["SPLICE_DONOR", "INTRON", "SPLICE_ACCEPTOR"]):
            if roles[k : k + len(pattern)] == pattern:
                junction_list.append((track_runs[k], track_runs[k + len(pattern) - 1]))
    return junction_list


def score_splice_sites(sequences):
    outcomes = Counter()
    malformed = Counter()
    predicted = Counter()
    for gt_track, pred_track in sequences:
        gt = find_runs(gt_track)
        pred = find_runs(pred_track)
        for side, track_runs in (("gt", gt), ("pred", pred)):
            joined = {run for junction in find_junctions(track_runs) for run in junction}
            malformed[side] += sum(run[0].startswith("SPLICE") and run not in joined for run in track_runs)
        outcomes.update((donor in pred, acceptor in pred) for donor, acceptor in find_junctions(gt))
        predicted.update(role for role, _, _ in pred)
    result = {
        "both_correct": outcomes[True, True],
        "donor_only": outcomes[True, False],
        "acceptor_only": outcomes[False, True],
        "neither": outcomes[False, False],
        "gt_malformed_junctions": malformed["gt"],
        "pred_malformed_junctions": malformed["pred"],
    }
    for site in ("donor", "acceptor"):
        tp = result["both_correct"] + result[f"{site}_only"]
        calls = predicted[f"SPLICE_{site.upper()}"]
        result |= {f"{site}_tp": tp, f"{site}_fn": outcomes.total() - tp, f"{site}_fp": calls - tp}
        result |= {f"{site}_precision": ratio(tp, calls), f"{site}_recall": ratio(tp, outcomes.total())}
    return result
