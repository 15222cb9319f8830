"""Select the scores that a summary table shows. Those that ``docs/results.md`` recommends come first."""

from __future__ import annotations

from collections.abc import Collection

from .._engine.family import is_built_in
from .._engine.family_names import DEFAULT_FAMILIES
from .._engine.layout import StateLayout

_MAX_ROW_COUNT = 16
_GENE_ERROR_KEYS = tuple(
    f"gene_{error}_rate"
    for error in ("missed", "invented", "split", "fused", "in_fusion", "wrong_introns", "wrong_ends")
)
_MISSED_TRANSCRIPT_KEYS = ("transcript_missed_rate",)
_KEYS_WITH_REFERENCE = (
    "locus_f1",
    "locus_precision",
    "locus_recall",
    "locus_best_f1",
    "exon_f1",
    "base_f1",
    *_GENE_ERROR_KEYS,
    *_MISSED_TRANSCRIPT_KEYS,
)
_KEYS_WITHOUT_REFERENCE = (
    "gene_f1", "gene_precision", "gene_recall", *_GENE_ERROR_KEYS, *_MISSED_TRANSCRIPT_KEYS, "gene_truncated_rate",
    "intron_chain_match_rate", "perfect_boundary_hit_f1", "neighborhood_hit_f1", "nucleotide_f1",
)  # fmt: skip


def select_headline_keys(layouts: Collection[StateLayout], available: Collection[str]) -> list[str]:
    """Return the main built-in keys among `available`, followed by the keys of custom families.

    If one of `layouts` omits a default family, the user has chosen the families, so their headlines fill the table.
    """
    layout = next(iter(layouts))
    empty_counts = layout.counts(layout.make_empty_state())
    built_in_keys: list[str] = []
    custom_keys: list[str] = []
    for family in layout.families:
        (built_in_keys if is_built_in(type(family)) else custom_keys).extend(
            family.headline or family.scalars(empty_counts[family.name])
        )
    has_defaults = all(
        {family.name for family in report_layout.families} >= set(DEFAULT_FAMILIES) for report_layout in layouts
    )
    ranked_keys = (
        *(_KEYS_WITH_REFERENCE if "locus_f1" in available else _KEYS_WITHOUT_REFERENCE),
        *(() if has_defaults else built_in_keys),
    )
    # With unit="gene", a transcript also counts as missed if it was fused with its neighbour.
    is_per_sequence = all(report_layout.settings.unit == "sequence" for report_layout in layouts)
    hidden_keys = () if is_per_sequence else _MISSED_TRANSCRIPT_KEYS
    main_keys = [key for key in dict.fromkeys(ranked_keys) if key in available and key not in hidden_keys]
    return [*main_keys[:_MAX_ROW_COUNT], *(key for key in custom_keys if key in available)]
