"""Decode the score arrays of a genome, one group of keys at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from ..data._genome import Genome
from ..data._transcripts import TranscriptTable
from ..decode import Decoder
from ..metrics._options import BackendName
from .batch_genes import decode_score_batch
from .dna_checks import DirectionCheck, SiteCheck
from .score_batches import read_batches, split_keys_into_groups


def decode_genome(
    arrays: Mapping[str, np.ndarray],
    keys: Sequence[str],
    genome: Genome,
    decoder: Decoder,
    *,
    genome_name: str,
    device: torch.device,
    backend: BackendName,
    report_progress: Callable[[int, int], None],
) -> list[TranscriptTable]:
    """Decode ``arrays[key]`` for each of `keys`, and return one table of transcripts per batch.

    Args:
        arrays: the scores by key. Each is read once, so the mapping may load them on demand.
        keys: the keys to decode, each the name of a sequence of `genome` followed by ``+`` or ``-``.
        genome_name: the name of `genome` in error messages.
        backend: the back end of the `DirectionCheck`.
        report_progress: called after each group of keys, with the number of decoded keys and ``len(keys)``.

    Raises:
        ValueError: if an array has an invalid shape or value, or if the scores do not match the DNA or the labels.
    """
    direction_check = DirectionCheck(decoder, backend)
    site_check = SiteCheck(decoder)

    def decode_group(group_keys: list[str]) -> list[TranscriptTable]:
        """Decode the arrays of `group_keys`. They are freed on return, before the next group is read."""
        group_tables = []
        for batch in read_batches(arrays, group_keys, genome, decoder):
            group_tables.append(decode_score_batch(batch, decoder, device))
            site_check.add_batch(batch)
            direction_check.add_batch(batch, device)
        return group_tables

    tables = []
    decoded_count = 0
    for group_keys in split_keys_into_groups(keys, genome.lengths):
        tables += decode_group(group_keys)
        decoded_count += len(group_keys)
        report_progress(decoded_count, len(keys))
    direction_check.check_direction()
    site_check.check_samples(genome_name)
    return tables
