"""The IDs under which transcripts are written, to an annotation file and to a protein file alike."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ._transcripts import TranscriptTable


def assign_unique_ids(table: TranscriptTable) -> TranscriptTable:
    """Return `table` with unique IDs. A repeat, as in an operon, gets a suffix, and an empty one a default."""
    original_ids = set(table["id"])
    unique_ids: dict[str, None] = {}
    repeats = defaultdict[str, int](int)
    for original_id, gene_id in zip(table["id"], table["gene_id"], strict=True):
        name = stem = original_id or gene_id or "unnamed"
        while name in unique_ids or (name != original_id and name in original_ids):
            repeats[stem] += 1
            name = f"{stem}.{repeats[stem] + 1}"
        unique_ids[name] = None
    ids = np.fromiter(unique_ids, object)
    return table.replace_columns(id=ids, gene_id=np.where(table["gene_id"] == "", ids, table["gene_id"]))
