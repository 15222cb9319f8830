"""The reading frame at each shared coding base."""

from .indels import find_indels


def score(sequences, scheme, **_options):
    result = dict.fromkeys(["n_skipped_no_overlap", "n_skipped_short", "n_skipped_non_divisible"], 0)
    frames = [0, 0, 0]
    lengths = []
    for gt, pred in sequences:
        lengths += [end - start for _, start, end, left, right in find_indels(gt, pred, scheme) if left != right]
        if "CDS" not in gt or "CDS" not in pred:
            result["n_skipped_no_overlap"] += 1
        elif pred.count("CDS") < 3:
            result["n_skipped_short"] += 1
        elif gt.count("CDS") % 3:
            result["n_skipped_non_divisible"] += 1
        else:
            drift = 0
            for g, p in zip(gt, pred, strict=True):
                drift += (p == "CDS") - (g == "CDS")
                frames[drift % 3] += g == p == "CDS"
    result |= {"boundary_indel_total": len(lengths), "boundary_indel_in_frame": sum(n % 3 == 0 for n in lengths)}
    return {"PHASE_DRIFT": result | {"gt_frame_counts": frames}}
