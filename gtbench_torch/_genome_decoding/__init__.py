"""Decode the scores of whole sequences into genes. Invalid scores raise ValueError.

The scores are a mapping from keys such as ``"chr1+"`` and ``"chr1-"`` to ``[length, classes]`` arrays in 5′→3′ order.

- ``driver``: `decode_genome`, the loop over all keys.
- ``score_batches``: validates the arrays and concatenates short ones into batches.
- ``batch_genes``: decodes one batch.
- ``dna_checks``: detects scores that do not match the DNA.
"""
