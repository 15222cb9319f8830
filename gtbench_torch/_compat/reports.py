"""Saved reports of version 1, and pickles of reports and of the objects that they return.

The pickles also name six classes in modules of ``_report`` that still exist: ``report.Report``, ``compare.Comparison``,
``errors.Errors``, ``roles.RoleTensor``, and ``score_table.Table`` and ``Score``. If one of those files is renamed, its
former path belongs in ``FORMER_MODULES``. They call ``Report(layout, state, records, zero_division)``, perhaps with
``was_fed`` and ``reference`` too, and set the attributes of the others.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from .._engine.records import Records

FORMER_MODULES: dict[str, dict[str, Any]] = {"_counting.records": {"Records": Records}}


def migrate_report_content(content: dict[str, Any]) -> dict[str, Any]:
    """Return the `content` of a saved report of version 1 as that of version 2, with its arrays decoded."""
    content = dict(content)
    content["tables"] = {
        table: {name: np.array(column["values"], np.int64).reshape(column["shape"]) for name, column in columns.items()}
        for table, columns in content.get("tables", {}).items()
    }
    if "confidence_table" in content:
        content["confidence_table"] = {
            name: np.array(column, np.int64) for name, column in content["confidence_table"].items()
        }
    if "reference" in content:
        content["reference"] = _migrate_reference(content["reference"])
    return content


def _migrate_reference(rows: list[list[Any]]) -> dict[str, Any]:
    """Return the columns of a reference that was saved as `rows`, one for each transcript. They had no biotype."""
    sequences, strands, gene_ids, ids, exons, cds = zip(*rows, strict=True) if rows else [()] * 6
    sequence_indices = {name: index for index, name in enumerate(dict.fromkeys(sequences))}
    intervals = itertools.chain.from_iterable(exons + cds)
    starts, ends = np.fromiter(itertools.chain.from_iterable(intervals), np.int64).reshape(-1, 2).T
    return {
        "sequence_names": list(sequence_indices),
        "chains": {"sizes": np.fromiter(map(len, exons + cds), np.int64), "starts": starts, "ends": ends},
        "is_minus": np.array([strand == "-" for strand in strands], dtype=bool),
        "columns": {
            "sequence": [sequence_indices[name] for name in sequences],
            "exons": np.arange(len(rows)),
            "cds": len(rows) + np.arange(len(rows)),
            "gene_id": gene_ids,
            "id": ids,
        },
    }
