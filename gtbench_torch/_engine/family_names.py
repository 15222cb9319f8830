"""The names of the built-in families."""

from __future__ import annotations

import enum
from collections.abc import Collection
from typing import Literal

from .._errors import make_value_error
from .._public import public


@public()
class EvalMetrics(enum.StrEnum):
    """The metric families, in the order of all results."""

    REGION_DISCOVERY = "REGION_DISCOVERY"
    STRUCTURAL_COHERENCE = "STRUCTURAL_COHERENCE"
    STATE_TRANSITIONS = "STATE_TRANSITIONS"
    GENE_MATCH = "GENE_MATCH"
    NUCLEOTIDE_CLASSIFICATION = "NUCLEOTIDE_CLASSIFICATION"
    BOUNDARY_EXACTNESS = "BOUNDARY_EXACTNESS"
    INDEL = "INDEL"
    PHASE_DRIFT = "PHASE_DRIFT"
    DIAGNOSTIC_DEPTH = "DIAGNOSTIC_DEPTH"
    SITES = "SITES"


DEFAULT_FAMILIES = tuple(EvalMetrics)[:4]
#: Those of a `Stitched` that is made from a `LabelConfig`.
SHORT_FORM_FAMILIES = (*DEFAULT_FAMILIES, EvalMetrics.NUCLEOTIDE_CLASSIFICATION, EvalMetrics.SITES)

FamilyName = Literal[
    "all", "REGION_DISCOVERY", "STRUCTURAL_COHERENCE", "STATE_TRANSITIONS", "GENE_MATCH", "NUCLEOTIDE_CLASSIFICATION",
    "BOUNDARY_EXACTNESS", "INDEL", "PHASE_DRIFT", "DIAGNOSTIC_DEPTH", "SITES",
]  # fmt: skip


def check_names(names: Collection[object], allow_empty: bool = False) -> None:
    """Raise ValueError if `names` has an unknown family name, or is empty without `allow_empty`."""
    unknown = [name for name in names if name != "all" and str(name).upper() not in EvalMetrics.__members__]
    if unknown or not (names or allow_empty):
        problem = f"holds {unknown[0]!r}" if unknown else "is empty"
        raise make_value_error("{metrics} {}; give 'all', or some of {}", problem, ", ".join(EvalMetrics))
