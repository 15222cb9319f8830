"""The metrics as plain loops over positions. Nothing here imports the package, and nothing is meant to be fast.

A family is one file with ``score(sequences, scheme, **options)``, and one line in ``FAMILIES``.
"""

from . import (
    boundaries,
    depth,
    gene_match,
    indels,
    nucleotides,
    phase,
    region_discovery,
    sites,
    state_transitions,
    structural_coherence,
)
from .tracks import Scheme, cut_sequences

FAMILIES = {
    "REGION_DISCOVERY": region_discovery.score,
    "STRUCTURAL_COHERENCE": structural_coherence.score,
    "STATE_TRANSITIONS": state_transitions.score,
    "GENE_MATCH": gene_match.score,
    "NUCLEOTIDE_CLASSIFICATION": nucleotides.score,
    "BOUNDARY_EXACTNESS": boundaries.score,
    "INDEL": indels.score,
    "PHASE_DRIFT": phase.score,
    "DIAGNOSTIC_DEPTH": depth.score,
    "SITES": sites.score,
}


def get_applicable_families(label_config):
    return [family for family in FAMILIES if family != "PHASE_DRIFT" or label_config.get("evaluation_scope") == "cds"]


def evaluate(preds, target, label_config, metrics=None, mask=None, ignore_index=None, infer_introns=False, **options):
    """What ``Report.to_dict()`` must contain, standard errors aside.

    ``preds``, ``target`` and ``mask`` are lists of rows, and ``label_config`` is a dict of keyword arguments.
    """
    scheme = Scheme(label_config)
    sequences = cut_sequences(preds, target, mask, scheme, ignore_index, infer_introns)
    if options.get("stop_codon") == "either":
        sequences = [(gt, sites.align_stop_codons(gt, pred, scheme)) for gt, pred in sequences]
    result = {"label_names": scheme.roles, "n_sequences": len(sequences)}
    for family in get_applicable_families(label_config) if metrics is None else metrics:
        result |= FAMILIES[family](sequences, scheme, **options)
    return result
