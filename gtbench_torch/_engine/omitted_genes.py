"""The records of the genes that a track omits because they overlap or touch another. GENE_MATCH counts them too."""

from __future__ import annotations

import numpy as np

from .families.gene_match import GenesFamily
from .family import Columns
from .loci import get_locus_table_name
from .records import Records

#: The table of the genes that a track omits. Its name makes the bootstrap add each row's ``counts`` to its locus.
OMITTED_GENES = get_locus_table_name(GenesFamily.name)
#: The columns of those ``counts``, which are the family's first counters, each with the outcomes that add to it.
OMITTED_GENE_COUNTS = {
    "gt": ("correct", "missed"),
    "pred": ("correct", "invented"),
    "correct": ("correct",),
    "truncated": ("truncated",),
    "missed": ("missed",),
    "invented": ("invented",),
}


def select_omitted_genes(records: Records, counter: str) -> Columns:
    """Return the rows of `OMITTED_GENES` that add to `counter`. Without a reference, `records` have none."""
    names = "sequence", "start", "end", "exon_count", "exact_exons"
    if (table := records.tables.get(OMITTED_GENES)) is None:
        return dict.fromkeys(names, np.zeros(0, dtype=np.int64))
    is_counted = table["counts"][:, list(OMITTED_GENE_COUNTS).index(counter)] != 0
    return {name: table[name][is_counted] for name in names}


def add_omitted_genes(columns: Columns, records: Records) -> Columns:
    """Return the gene `columns` with a row for each omitted true gene, which has None in other families' columns."""
    if "outcome" not in columns:
        return columns
    for outcome in ("correct", "missed"):
        genes = select_omitted_genes(records, outcome)
        if row_count := len(genes["sequence"]):
            genes["outcome"] = np.full(row_count, outcome, dtype=object)
            genes["correct"] = np.full(row_count, outcome == "correct")
            missing = np.full(row_count, None)
            columns = {name: np.append(values, genes.get(name, missing)) for name, values in columns.items()}
    order = np.lexsort((columns["start"], columns["sequence"]))
    return {name: values[order] for name, values in columns.items()}
