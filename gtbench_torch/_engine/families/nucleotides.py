"""Per-base classification metrics."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ..._labels import get_roles
from ..counters import Counters
from ..family import Family, Scores
from ..ratios import Counts, Hits, Ratio
from ..tables import Tables


@dataclasses.dataclass(frozen=True)
class NucleotidesFamily(Family):
    name = "NUCLEOTIDE_CLASSIFICATION"
    headline = ("nucleotide_f1", "nucleotide_mcc", "label_accuracy")

    #: Off where one track holds both strands. Each is counted alone, so a base would count twice.
    label_scores: bool = True

    def count(self, tables: Tables, counters: Counters) -> None:
        bases = tables.length * tables.scored
        roles = len(get_roles(self.config))
        counters.add("roles", bases, (tables.gt.code - 1, roles), (tables.pred.code - 1, roles))
        counters.add("scope", bases, (tables.gt.in_scope + 0, 2), (tables.pred.in_scope + 0, 2))

    def tiers(self, counts: Counts) -> dict[str, Hits]:
        scope = counts["scope"]
        return {"nucleotide": Hits(scope[..., 1, 1], scope[..., 0, 1], scope[..., 1, 0])}

    def scalars(self, counts: Counts) -> dict[str, Ratio]:
        roles = counts["roles"]
        scalars = {**super().scalars(counts), "nucleotide_mcc": _compute_mcc(counts["scope"])}
        if self.label_scores:
            scalars["label_accuracy"] = Ratio(np.einsum("...ii", roles), roles.sum((-2, -1)))
            scalars["label_mcc"] = _compute_mcc(roles)
        return scalars

    def results(self, scores: Scores) -> dict[str, Any]:
        results: dict[str, Any] = scores.tier_results(macro=True)
        values = {key: scores.value(ratio) for key, ratio in self.scalars(scores.counts).items()}
        results["nucleotide"] |= {"tn": int(scores.counts["scope"][0, 0]), "mcc": values["nucleotide_mcc"]}
        results |= {key: values[key] for key in ("label_accuracy", "label_mcc") if key in values}
        return {self.name: {**results, "confusion_matrix": scores.counts["roles"].tolist()}}


def _compute_mcc(confusion: np.ndarray) -> Ratio:
    """Return Gorodkin's multiclass MCC of `confusion`, in floats: products of genome-sized counts overflow int64."""
    cells = confusion.astype(np.float64)
    true = cells.sum(-1)
    predicted = cells.sum(-2)
    total = cells.sum((-2, -1))[..., None]
    # Summed class by class, so that one dominant class cancels no digits.
    covariance = (np.einsum("...ii->...i", cells) * total - true * predicted).sum(-1)
    spread = np.sqrt((true * (total - true)).sum(-1) * (predicted * (total - predicted)).sum(-1))
    return Ratio(covariance, spread, basis=total[..., 0])
