"""Roles, sequences, runs and sections. Intervals are (start, end), half-open."""

from itertools import pairwise

FIELDS = {
    "NONCODING": "background_label",
    "EXON": "exon_label",
    "FIVE_PRIME_UTR": "five_prime_utr_label",
    "CDS": "cds_label",
    "THREE_PRIME_UTR": "three_prime_utr_label",
    "UTR": "utr_label",
    "INTRON": "intron_label",
    "SPLICE_DONOR": "splice_donor_label",
    "SPLICE_ACCEPTOR": "splice_acceptor_label",
}
EXONIC = {"EXON", "FIVE_PRIME_UTR", "CDS", "THREE_PRIME_UTR", "UTR"}


class Scheme:
    """The roles in use, the role of each id, and the roles in scope."""

    def __init__(self, label_config):
        self.roles = [role for role, field in FIELDS.items() if field in label_config]
        self.role_of = {}
        for role in self.roles:
            ids = label_config[FIELDS[role]]
            for label in [ids] if isinstance(ids, int) else ids:
                self.role_of[label] = role
        self.scope = {"CDS"} if label_config.get("evaluation_scope") == "cds" else EXONIC


def cut_sequences(preds, target, mask, scheme, ignore_index, infer_introns):
    """Return each maximal interval of scored positions, as a list of GT roles and a list of predicted roles."""
    sequences = []
    for row in range(len(target)):
        in_sequence = False
        for i in range(len(target[row])):
            scored = (mask is None or mask[row][i]) and target[row][i] != ignore_index
            if scored:
                if not in_sequence:
                    sequences.append(([], []))
                sequences[-1][0].append(scheme.role_of[target[row][i]])
                sequences[-1][1].append(scheme.role_of[preds[row][i]])
            in_sequence = scored
    if infer_introns:
        return [(fill_introns(gt), fill_introns(pred)) for gt, pred in sequences]
    return sequences


def fill_introns(track):
    exonic = [i for i, role in enumerate(track) if role in EXONIC]
    return [
        "INTRON" if role == "NONCODING" and exonic and exonic[0] < i < exonic[-1] else role
        for i, role in enumerate(track)
    ]


def find_runs(track):
    """Return each maximal interval of one value, as (value, start, end)."""
    run_list = []
    start = 0
    for i in range(1, len(track) + 1):
        if i == len(track) or track[i] != track[start]:
            run_list.append((track[start], start, i))
            start = i
    return run_list


def find_sections(track, scheme):
    return [(start, end) for in_scope, start, end in find_runs([role in scheme.scope for role in track]) if in_scope]


def find_introns(exons):
    return [(left[1], right[0]) for left, right in pairwise(exons)]


def measure_overlap(a, b):
    return min(a[1], b[1]) - max(a[0], b[0]) if a[0] < b[1] and b[0] < a[1] else 0


def match_greedily(gt, pred):
    """Match `gt` and `pred` intervals one to one: longest overlap first, leftmost first among equals."""
    candidates = sorted(
        (-measure_overlap(g, p), max(g[0], p[0]), g, p) for g in gt for p in pred if measure_overlap(g, p)
    )
    partners = {}
    taken = set()
    for _, _, g, p in candidates:
        if g not in partners and p not in taken:
            partners[g] = p
            taken.add(p)
    return sorted(partners.items())
