"""The benchmarks `update`, `epoch`, `annotations`, `peer` and `gpu`. Run one as ``python -m benchmarks.NAME``."""
