"""Checks of scores, targets, annotations and DNA against each other. A decoder makes legal genes of wrong input too.

| File | Job |
|---|---|
| `sampling` | copy the positions around a batch's clearest boundaries, on its device and without a synchronization |
| `boundaries` | find the exact boundaries in those samples |
| `scores` | `check_site_samples`: the scores and the target against the label configuration and the DNA |
| `annotation` | `check_annotation_sites`: an annotation against the DNA and the genetic code |
| `signals` | match bases against motifs and codons; an unknown base is no evidence |

A check raises only on clear evidence, so an untrained or a weak model passes.
"""
