"""Time gene-calling-benchmark on one job. `benchmarks.peer` runs this module in the peer's environment.

The only argument is a directory that contains ``job.json`` and ``rows.npz``, and receives ``output.json``.
"""

from __future__ import annotations

import importlib.metadata
import json
import platform
import sys
from pathlib import Path

import gene_calling_benchmark as peer
import numpy as np

from .timing import measure_min_seconds


def main(directory: Path) -> None:
    job = json.loads((directory / "job.json").read_text())
    with np.load(directory / "rows.npz") as file:
        target, preds = (np.split(file[key].astype(np.int64), file["split_indices"]) for key in ("target", "preds"))
    mode = peer.AnnotationMode["UTR_CDS_INTRON" if "cds_label" in job["labels"] else "EXON_INTRON"]
    config = peer.LabelConfig(annotation_mode=mode, **job["labels"])
    families = [peer.EvalMetrics[name] for name in job["families"]]

    def add_rows() -> peer.StreamingBenchmark:
        benchmark = peer.StreamingBenchmark(config, families)
        for target_row, pred_row in zip(target, preds, strict=True):
            benchmark.add(target_row, pred_row)
        return benchmark

    (seconds,) = measure_min_seconds(add_rows, repeats=job["repeats"])
    versions = (
        f"gene-calling-benchmark {importlib.metadata.version('gene-calling-benchmark')}, "
        f"Python {platform.python_version()}, numpy {np.__version__}"
    )
    output = {"seconds": seconds, "results": add_rows().result(), "versions": versions}
    (directory / "output.json").write_text(json.dumps(output, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
