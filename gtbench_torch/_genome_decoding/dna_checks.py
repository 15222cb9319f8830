"""Checks that a genome's scores belong to its DNA. A decoder would make legal genes of wrong ones too."""

from __future__ import annotations

import itertools

import numpy as np
import torch

from .._consistency.sampling import COLUMN, IS_REVERSED, SAMPLE_LENGTH, sample_sites
from .._consistency.scores import check_site_samples
from .._ops.viterbi.types import FLOOR
from ..decode import Decoder
from ..decode._decoder import convert_to_logits
from ..metrics._options import BackendName
from .score_batches import ScoreBatch

#: The direction of a file's minus strands is checked on about this many bases, at the cost of decoding them twice more.
_DIRECTION_BASES = 200_000
#: In logits. Below this sum of score gaps, one atypical gene could decide the result.
_MIN_SCORE_GAP_SUM = 1_000
#: The row that is read between two arrays. It is masked, and so ends a sequence.
_SEPARATOR_INDEX = -1


class DirectionCheck:
    """Detects scores of a minus strand that were saved in the genome's order, and not in that of their strand.

    It compares the sum of the score gaps along the decoded path, in the stored and in the reversed order.
    """

    def __init__(self, decoder: Decoder, backend: BackendName) -> None:
        self._decoder = decoder
        # A bias would cause score gaps even where the scores match the DNA.
        self._logit_decoder = decoder.replace_options(probabilities=False, bias=None, class_dim=-1, backend=backend)
        self._remaining_base_count = _DIRECTION_BASES
        self._forward_gap_sum = 0.0
        self._reversed_gap_sum = 0.0

    def check_direction(self) -> None:
        """Raise a ValueError if the added minus strands match their DNA far better in reverse order."""
        if self._forward_gap_sum > max(3 * self._reversed_gap_sum, _MIN_SCORE_GAP_SUM):
            raise ValueError(
                "the minus strands fit their DNA far better when turned round; row 0 of a key such as "
                "'chr1-' must be the last base of chr1, so save scores[::-1]"
            )

    def add_batch(self, batch: ScoreBatch, device: torch.device) -> None:
        """Decode the middle of each minus strand of `batch` in both directions. Chromosome ends hold few genes."""
        forward_indices = []
        reversed_indices = []
        for key, (start, stop) in zip(batch.keys, itertools.pairwise(batch.bounds.tolist()), strict=True):
            if key[-1] == "-" and (size := min(self._remaining_base_count, stop - start)):
                self._remaining_base_count -= size
                offsets = np.arange(size) + (stop - start - size) // 2
                forward_indices.append(np.append(start + offsets, _SEPARATOR_INDEX))
                reversed_indices.append(np.append(stop - 1 - offsets, _SEPARATOR_INDEX))
        if forward_indices:
            rows = np.concatenate(forward_indices)
            dna, mask, forward_scores, reversed_scores = (
                torch.from_numpy(track).to(device)
                for track in (
                    batch.dna[rows],
                    rows != _SEPARATOR_INDEX,
                    batch.scores[rows],
                    batch.scores[np.concatenate(reversed_indices)],
                )
            )
            self._forward_gap_sum += self._sum_score_gaps(forward_scores, dna, mask)
            self._reversed_gap_sum += self._sum_score_gaps(reversed_scores, dna, mask)

    def _sum_score_gaps(self, scores: torch.Tensor, dna: torch.Tensor, mask: torch.Tensor) -> float:
        """Decode `scores`, and return the sum over `mask` of the best logit minus the decoded label's logit."""
        logits = convert_to_logits(self._decoder, scores[None])[0].float()
        score_gaps = (
            (logits.amax(1, keepdim=True) - logits).nan_to_num_(0.0).clamp_(max=FLOOR)
        )  # NaN: infinity less itself
        labels = self._logit_decoder(-score_gaps, dna, mask)
        return float(score_gaps.gather(1, labels[:, None])[mask].sum())


class SiteCheck:
    """Detects scores that belong to other DNA or other labels, with `check_site_samples`."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._samples: list[np.ndarray] = []
        self._keys: list[str] = []

    def add_batch(self, batch: ScoreBatch) -> None:
        """Sample the arrays of `batch`."""
        is_scored = np.ones(len(batch.dna), dtype=bool)
        is_scored[batch.bounds[:-1]] = False  # so that no sample spans two arrays
        scores, bases, mask = (torch.from_numpy(track[None]) for track in (batch.scores, batch.dna, is_scored))
        config = self._decoder.label_config
        are_probabilities = self._decoder.settings["probabilities"]
        samples = sample_sites(config, scores, are_probabilities, bases, mask=mask).numpy()
        centres = samples[:, COLUMN] + np.where(samples[:, IS_REVERSED], -1, 1) * (SAMPLE_LENGTH // 2)
        self._keys += [batch.keys[index] for index in batch.bounds[:-1].searchsorted(centres, side="right") - 1]
        self._samples.append(samples)

    def check_samples(self, genome_name: str) -> None:
        """Raise a ValueError if the samples contradict the labels, or the DNA that is called `genome_name`."""
        if self._samples:
            names = [key[:-1] for key in self._keys]
            is_minus = np.array([key[-1] == "-" for key in self._keys])
            check_site_samples(self._decoder, np.concatenate(self._samples), names, is_minus, genome_name)
