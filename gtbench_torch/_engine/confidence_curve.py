"""The locus counts of decoded genes at each confidence threshold, and the scalars over all thresholds."""

from __future__ import annotations

import numpy as np

from .family import Columns
from .levels import LEVEL_KEYS, compute_level_ratios
from .ratios import Ratio

CONFIDENCE_KEYS = ("locus_best_f1", "locus_average_precision")
#: The keys that need a reference.
REFERENCE_KEYS = (*LEVEL_KEYS, *CONFIDENCE_KEYS)


class ConfidenceCurve:
    """The table `CONFIDENCE` of some records, ranked from the highest confidence down.

    Attributes:
        is_known: whether each gene has a confidence. Those of stored windows that were decoded one by one have none.
    """

    def __init__(self, genes: Columns) -> None:
        confidences = genes["confidence"].view(np.float64)
        self.is_known = not np.isnan(confidences).any()
        self._order = np.argsort(-confidences, kind="stable")
        self._confidences = confidences[self._order]
        self._is_correct = genes["right"][self._order]
        self._found_counts = genes["found"][self._order]

    @property
    def thresholds(self) -> np.ndarray:
        """The distinct confidences, in descending order."""
        return np.unique(self._confidences)[::-1]

    def count_loci(
        self, thresholds: np.ndarray, true_count: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the level counts ``[..., thresholds, 4]`` of the genes with at least each of `thresholds`.

        Args:
            true_count: ``[...]``, the number of true loci.
            weights: ``[..., genes]``, how often each gene of the table counts. By default each counts once.
        """
        weights = np.ones(len(self._order), dtype=np.int64) if weights is None else weights[..., self._order]
        kept_counts = np.searchsorted(-self._confidences, -thresholds, side="right")

        def sum_kept(values: np.ndarray) -> np.ndarray:
            return np.insert(values.cumsum(-1), 0, 0, axis=-1)[..., kept_counts]

        found = sum_kept(weights * self._found_counts)
        true = np.broadcast_to(np.asarray(true_count)[..., None], found.shape)
        return np.moveaxis(np.stack([found, true, sum_kept(weights * self._is_correct), sum_kept(weights)]), 0, -1)

    def compute_ratios(self, true_count: np.ndarray, weights: np.ndarray | None = None) -> dict[str, Ratio]:
        """Return the ratio of each of `CONFIDENCE_KEYS`. The arguments are those of `count_loci`."""
        if not self.is_known:
            return dict.fromkeys(CONFIDENCE_KEYS, Ratio(np.nan * true_count, np.ones_like(true_count), basis=0))
        # Recall rises, and so F1 can be highest, only at a correct gene. The first threshold keeps no gene.
        thresholds = np.append(np.inf, np.unique(self._confidences[self._is_correct > 0])[::-1])
        rates = compute_level_ratios(self.count_loci(thresholds, true_count, weights))
        f1_values = np.nan_to_num(rates["f1"].values())
        precisions = np.nan_to_num(rates["precision"].values())
        precision_sum = (precisions[..., 1:] * np.diff(rates["recall"].numerator)).sum(-1)
        best_f1 = Ratio(f1_values.max(-1), np.sign(true_count), basis=true_count)
        ratios = best_f1, Ratio(precision_sum, true_count)
        return dict(zip(CONFIDENCE_KEYS, ratios, strict=True))
