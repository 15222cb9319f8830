"""The operations that read every position or run, each with three back ends: `torch`, `numba` and `triton`.

========= ============================================================
encode    converts a batch to a table of runs
count     runs a program of columns on that table
update    does both, in bounded memory
motifs    counts the splice motifs of the target's introns before a batch is decoded
viterbi   decodes scores into the best legal labelling: complete rows, or segments (`viterbi.segments`)
quantize  stores the scores and DNA of windows, for decoding in segments
========= ============================================================

Each operation is a subpackage, whose docstring specifies it. `<back end>.py` implements it, as a function with the
subpackage's name. `torch.py` is the reference that the others must equal. A further kernel of a back end goes into that
file, or into `<back end>_<topic>.py`. Callers get the operations from `backends`.

A new operation needs such a subpackage, a field in `backends.Backend`, a line in `backends._import_backend`, and an
entry in `kernel_check.CHECKS`.
"""
